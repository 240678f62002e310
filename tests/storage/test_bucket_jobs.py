"""Whole jobs that write to gs://, through the real client."""

import json
import os
import re
import signal
from pathlib import Path

import pytest

import flax_profiling as fp
from flax_profiling._job.log.reader import RunLog
from flax_profiling._job.summary import Notes
from flax_profiling._storage.backends import open_workspace
from flax_profiling._storage.bucket import store as bucket_module
from flax_profiling._storage.bucket import uploader
from support.helpers import (
    At,
    findings,
    fit,
    summary,
    tensorboard_scalars,
    traced_steps,
    wait_until,
    warnings_in,
)
from support.processes import Processes

pytest_plugins = ["support.gcs"]


def hurry(run):
    run._loop.internals.settle()


def steps_in_tensorboard(run_folder):
    return [step for step, _ in tensorboard_scalars(run_folder)["loss"]]


def steps_of(directory):
    return [row["step"] for row in fp.load_job(directory).metrics() if "loss" in row]


@pytest.mark.parametrize("remote", [False, True])
def test_files_arrive_with_an_empty_path(bucket, tmp_path, monkeypatch, caplog, remote):
    monkeypatch.setenv("PATH", "")
    name = "läuft [1] *?#%20"
    captures = []
    result = fit(
        f"{bucket.url}/my runs/" if remote else tmp_path,
        fp.ProfileCallback(skip_first=1, num_steps=2, reporters=[captures.append]),
        fp.MetricsCallback(sinks=[fp.TensorBoardSink(), fp.JsonlSink()]),
        name=name,
        max_steps=5,
    )
    folder = bucket.download(f"my runs/{name}", tmp_path / name) if remote else tmp_path / name
    assert result.directory == (f"{bucket.url}/my runs/{name}" if remote else str(folder))
    (trace,) = (folder / "plugins/profile").glob("*/*.xplane.pb")
    assert traced_steps(trace) == [2, 3]
    assert captures[0].files == (f"{result.directory}/{trace.relative_to(folder)}",)
    assert steps_in_tensorboard(folder / f"{name}-0") == [1, 2, 3, 4, 5]
    assert steps_of(result.directory) == steps_of(folder) == [1, 2, 3, 4, 5]
    assert summary(result)["status"] == "finished"
    assert summary(result)["goodput"] == summary(folder)["goodput"]
    assert not warnings_in(caplog)
    assert not list(bucket.staging.iterdir())


def test_a_live_job_reads_and_tensorboard_follows_a_rollback(bucket, tmp_path):
    def look(run):
        hurry(run)
        wait_until(lambda: any("tfevents" in name for name in bucket.names()))
        wait_until(lambda: steps_of(run.info.directory) == [1, 2, 3])
        assert summary(run.info.directory)["status"] == "running"

    fit(bucket.url, fp.MetricsCallback(), At(4, hurry), At(3, look), max_steps=8)
    result = fit(bucket.url, fp.MetricsCallback(), start_step=5, max_steps=7)
    folder = bucket.download("job", tmp_path)
    assert len(list(folder.glob("job-0/*tfevents*"))) >= 3
    assert steps_in_tensorboard(folder / "job-0") == list(range(1, 8))
    assert summary(result)["goodput"]["lost_steps"] == 3


@pytest.mark.parametrize("status", [429, 503, None], ids=["429", "503", "hang"])
def test_steps_go_on_through_an_outage_and_all_arrives(bucket, tmp_path, status):
    bucket.one_write_a_second = True

    def begin(run):
        fault = bucket.fail(status) if status else bucket.hang(30)
        hurry(run)
        wait_until(lambda: fault.hits)

    def end(run):
        assert not any(
            "events-" in name and b'"step":200' in bucket.read(name) for name in bucket.names()
        )
        bucket.heal()

    result = fit(bucket.url, fp.MetricsCallback(), At(2, begin), At(300, end), max_steps=310)
    assert steps_of(result.directory) == list(range(1, 311))
    assert steps_in_tensorboard(bucket.download("job", tmp_path) / "job-0") == list(range(1, 311))
    assert max(bucket.writes.values()) == 1


def test_a_failing_upload_warns_once_and_is_counted(bucket, monkeypatch, caplog):
    monkeypatch.setattr(bucket_module, "RETRY_SECONDS", 0.01)
    monkeypatch.setattr(uploader, "_FIRST_PAUSE_SECONDS", 0.02)

    def outage(run):
        fault = bucket.fail(503)
        hurry(run)
        wait_until(lambda: warnings_in(caplog))
        hits = fault.hits
        wait_until(lambda: fault.hits > hits + 1)
        fault.end()

    result = fit(bucket.url, At(2, outage), max_steps=4)
    (warning,) = warnings_in(caplog)
    assert "503" in warning and str(bucket.staging) in warning
    assert len(findings(result, "delivery_failed")) == 1
    assert steps_of(result.directory) == [1, 2, 3, 4]


def test_shutdown_names_what_is_unsent_and_the_next_attempt_sends_it(bucket, monkeypatch, caplog):
    with monkeypatch.context() as patch:
        patch.setenv("FLAX_PROFILING_SHUTDOWN_SECONDS", "2")
        bucket.fail(403, match="manifest|jsonl", kinds=["upload"])
        fit(bucket.url, max_steps=3)
    assert re.search(f"Kept in {bucket.staging}.*job-0/events-0001.jsonl", warnings_in(caplog)[-1])
    assert not bucket.names()
    bucket.heal()

    with pytest.raises(FileExistsError, match="finished at step 3"):
        fit(bucket.url, max_steps=3)
    result = fit(bucket.url, start_step=3, max_steps=5)
    assert [attempt["status"] for attempt in summary(result)["history"]] == ["finished"] * 2
    assert steps_of(result.directory) == [1, 2, 3, 4, 5]
    assert [finding["attempt"] for finding in findings(result, "delivery_failed")] == [1]
    assert not list(bucket.staging.iterdir())


def test_a_failure_first_seen_at_shutdown_is_logged_and_stored(bucket, monkeypatch, caplog):
    def leave_a_large_file(run):
        workspace = run._loop.internals.workspace
        (workspace.local / "large.bin").write_bytes(bytes(2 << 20))
        workspace.deliver("large.bin")

    monkeypatch.setenv("FLAX_PROFILING_SHUTDOWN_SECONDS", "3")
    bucket.hang(match="large.bin")
    result = fit(bucket.url, At(1, leave_a_large_file), max_steps=2)
    (warning,) = warnings_in(caplog)
    assert "large.bin" in warning and "deadline" in warning
    assert len(list(bucket.staging.rglob("large.bin"))) == 1
    # The finding has a fraction of a second to get through, or else waits on the disk.
    notes = Notes(open_workspace(result.directory, "job-0").store).read()
    assert ["large.bin" in n["message"] for n in notes if n["type"] == "finding"] == [True]


def train_until_killed(url):
    bucket_module.RETRY_SECONDS = 0.5

    def die(run):
        run._loop.internals.settle()
        workspace = run._loop.internals.workspace

        def is_logged():
            records = RunLog(workspace.store, "job-0").records("metrics", 1)
            return any(6 in record["steps"] for record in records)

        wait_until(is_logged)
        sink = next(file for path, file in workspace._growing.items() if "tfevents" in path)
        sink.append(b"\xff\0\0\0\0\0\0\0torn")
        workspace.open_growing("job-0/events-0001.jsonl").append(b'{"type":"step","st')
        os.kill(os.getpid(), signal.SIGKILL)

    fit(url, fp.MetricsCallback(), At(6, die), max_steps=10)


def test_the_attempt_after_a_kill_sends_what_is_left(bucket, tmp_path):
    bucket.fail(503, match="manifest|jsonl|tfevents", kinds=["upload"])
    with Processes(train_until_killed, bucket.url) as killed:
        assert killed.wait() == [-signal.SIGKILL], killed.output()
    bucket.heal()
    result = fit(bucket.url, fp.MetricsCallback(), fp.GoodputCallback(), start_step=4, max_steps=8)
    assert [attempt["status"] for attempt in summary(result)["history"]] == ["lost", "finished"]
    assert summary(result)["goodput"]["lost_steps"] == 2
    assert steps_of(result.directory) == list(range(1, 9))
    for name in bucket.names("job/job-0/events-"):
        assert all(map(json.loads, bucket.read(name).splitlines()))
    assert steps_in_tensorboard(bucket.download("job", tmp_path) / "job-0")[-4:] == [5, 6, 7, 8]


def refused(output_dir, error, match):
    def never(state, batch):
        raise AssertionError("a step ran")

    with pytest.raises(error, match=match) as caught:
        fit(output_dir, step_fn=never, max_steps=1)
    assert "\n" not in str(caught.value)


def test_a_bucket_that_cannot_be_used_is_refused_before_step_1(bucket, monkeypatch):
    refused("gs://no-such-bucket/runs", FileNotFoundError, "bucket no-such-bucket does not exist")
    fault = bucket.fail(403, kinds=["upload"])
    refused(bucket.url, PermissionError, "Cannot write to .* roles/storage.objectUser")
    assert fault.hits == 1
    fault.end()
    monkeypatch.setattr(bucket_module, "RETRY_SECONDS", 0.01)
    monkeypatch.setattr(bucket_module, "SILENCE_SECONDS", 0.2)
    bucket.hang()
    refused(bucket.url, ConnectionError, "not answering")
    assert not list(bucket.staging.iterdir())


def test_missing_credentials_are_refused_before_step_1(bucket, monkeypatch, tmp_path):
    monkeypatch.delenv("STORAGE_EMULATOR_HOST")
    monkeypatch.setenv("API_ENDPOINT_OVERRIDE", bucket.environment["STORAGE_EMULATOR_HOST"])
    monkeypatch.setenv("GOOGLE_APPLICATION_CREDENTIALS", str(tmp_path / "absent.json"))
    refused(bucket.url, PermissionError, "no usable Google credentials.*application-default login")


def test_an_unwritable_staging_folder_names_the_variable(bucket, monkeypatch, tmp_path):
    (tmp_path / "file").touch()
    monkeypatch.setenv("FLAX_PROFILING_STAGING_DIR", str(tmp_path / "file"))
    refused(bucket.url, OSError, "Set FLAX_PROFILING_STAGING_DIR")


def test_rights_to_create_and_read_objects_are_enough(bucket, caplog):
    bucket.fail(403, kinds=["bucket", "delete"])
    assert summary(fit(bucket.url, max_steps=2))["step"] == 2
    assert not warnings_in(caplog)


@pytest.mark.parametrize("output_dir", ["~/a b/ü", "a b/ü", Path("./x/../a b/ü/")])
def test_local_paths(tmp_path, monkeypatch, output_dir):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    result = fit(output_dir, At(1, lambda run: monkeypatch.chdir("/")), max_steps=2)
    assert result.directory == str(tmp_path / "a b/ü/job")
    assert summary(result)["step"] == 2
