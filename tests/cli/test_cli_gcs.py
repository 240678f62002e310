"""Each command gives on gs:// what it gives on a local copy."""

import flax_profiling as fp
from flax_profiling._profile import triggers
from flax_profiling._storage.bucket import staging
from support.cli import cli, refusal
from support.helpers import fit
from test_cli_tools import ask_from_inside

pytest_plugins = ["support.gcs"]


def test_reading_commands(bucket, tmp_path):
    runs, copy = f"{bucket.url}/runs", tmp_path / "runs"
    fit(runs, fp.ProfileCallback(num_steps=2), max_steps=20)
    bucket.download("runs", copy)
    for command in ("list {0}", "summary {0}/job", "trace {0}/job", "compare {0}/job {0}/job"):
        remote, local = (cli(*command.format(root).split(), "--json") for root in (runs, copy))
        assert (remote.code, remote.out.replace(runs, str(copy))) == (0, local.out)
    [file] = cli("trace", f"{runs}/job", "--json").json["files"]
    assert cli("trace", file, "--json").json["steps"] == [2, 3]
    assert cli("report", f"{runs}/job", "--output", f"{bucket.url}/report.html").code == 0
    assert b"Finished at step 20" in bucket.read("report.html")

    assert f"such as {runs}/job." in refusal("summary", runs)
    assert f"use {runs}/job." in refusal("summary", f"{runs}/job/job-0")
    bucket.put("empty.xplane.pb", b"")
    for name in ("empty", "missing"):
        assert f"{name}.xplane.pb" in refusal("trace", f"{bucket.url}/{name}.xplane.pb")
    bucket.fail(403)
    assert bucket.name in refusal("summary", f"{runs}/job")


def test_capture(bucket, monkeypatch):
    monkeypatch.setattr(staging, "PIECE_SECONDS", 0.1)
    monkeypatch.setattr(triggers, "BUCKET_POLL_SECONDS", 0.1)
    answer, job = ask_from_inside(bucket.url, fp.ProfileCallback(skip_first=None))
    assert answer.code == 0 and [capture["trigger"] for capture in job["captures"]] == ["request"]
