"""Made-up secrets go in by every way, and none comes out. Each has the mark, and its way's name."""

import itertools
import re
import sys

import jax.numpy as jnp
import pytest

import flax_profiling as fp
from support.cli import cli
from support.folders import every_byte
from support.helpers import At, ListSink, findings, fit, summary, tiny_step

pytest_plugins = ["support.clean_environment"]
pytestmark = pytest.mark.usefixtures("no_secrets")
MARK = "Zq81kLm3"


def database(way):
    return f"postgres://me:{MARK}{way}@db/data"


def slack(way):
    return f"https://hooks.slack.com/services/T0MADEUP1/B0MADEUP2/{MARK}{way}"


def discord(way):
    return f"https://discord.com/api/webhooks/123456789012345678/{MARK}{way}"


def teams(way):
    return f"https://acme.webhook.office.com/webhookb2/1@2/IncomingWebhook/{MARK}{way}/3"


class EverythingSink(ListSink):
    def __init__(self):
        super().__init__()
        self.events, self.files = [], []

    def write_event(self, event):
        self.events.append(event)

    def write_capture(self, capture, files):
        self.files += [file.read_bytes() for file in files]


class FailingSink(ListSink):
    def close(self):
        raise OSError(f"404 for {discord('SinkError')}")


class FailingObserver(fp.Callback):
    def observe(self, run, events):
        raise OSError(f"404 for {teams('ObserverError')}")


def failing_reporter(capture):
    raise OSError(f"404 for {slack('ReporterError')}")


def plant(run):
    for repeat in ("First", "Repeat"):
        run.report_finding(
            "planted",
            f"Cannot post to {slack('Message')} with {MARK}Variable.",
            advice=f"Try {discord('Advice')}.",
            key=f"{teams('Key' + repeat)} {MARK}Named",
            api_key=f"{MARK}Named",
            nested={database("NestedKey"): [(slack(repeat),), OSError(teams("Object"))]},
        )
    run.report_finding("planted", "-", key=teams("Ongoing") + f" {MARK}Named", ongoing=True, n=1)
    run.record("mine", where=database("Note"), password=f"{MARK}NoteField", rows=[1, 2.5, None])
    text = f"next token: the, from {slack('Text')} and {MARK}Config"
    run.log({"sample": fp.Text(text), "loss": {database("Metric"): 1.0}})
    run.log({"bad": database("NoNumber")})


def crash(run):
    run.request_stop(f"lost {database('StopReason')}")
    try:
        # A traceback is cut to its last 20,000 characters, and that falls inside this password.
        raise OSError(f"postgres://me:{f'{MARK}Cut' * 300}@db " + "x" * 17_000)
    except OSError as error:
        failure = RuntimeError(f"Refused {MARK}Config, {MARK}Flag and {MARK}VariableUrl")
        failure.add_note(discord("ErrorNote"))
        raise failure from error


def test_no_secret_is_stored_sent_or_shown(tmp_path, monkeypatch, caplog, capsys):
    monkeypatch.setenv("HF_TOKEN", f"{MARK}Variable")
    monkeypatch.setenv("DATABASE", database("VariableUrl"))
    monkeypatch.setenv("LIBTPU_INIT_ARGS", f"--notify={slack('Xla')}")
    argv = ["train.py", f"{MARK}Config", "--hub_token", f"{MARK}Flag", f"to={teams('Argument')}"]
    monkeypatch.setattr(sys, "argv", argv)
    config = {"api_key": f"{MARK}Config", "data": database("ConfigUrl"), "rate": 0.25}
    config["notify"] = [slack("Slack"), discord("Discord"), teams("Teams")]
    sink = EverythingSink()
    callbacks = [
        fp.MetricsCallback(sinks=[fp.TensorBoardSink(), fp.JsonlSink(), sink, FailingSink()]),
        fp.ProfileCallback(num_steps=1, reporters=[failing_reporter]),
        *(fp.HealthCallback(), FailingObserver(), At(3, plant), At(4, crash)),
    ]
    options = {"name": "job", "output_dir": tmp_path, "config": config, "callbacks": callbacks}
    with pytest.raises(RuntimeError, match=MARK):
        fp.Trainer(tiny_step, **options).fit(jnp.float32(0), itertools.repeat(0))
    job = tmp_path / "job"
    assert cli("report", job, "--output", job / "report.html").code == 0

    stored, sent = every_byte(job).decode("latin-1"), repr(vars(sink))
    shown = caplog.text + "".join(capsys.readouterr())
    assert re.findall(rf"{MARK}\w*", stored + sent + shown) == []
    # Each way was taken, and what stood beside a secret is still there.
    kinds = [finding["kind"] for finding in summary(job)["findings"]]
    assert {"bad_metric", "callback_failed", "crash"} < set(kinds)
    assert kinds.count("delivery_failed") == 2 and len(sink.files) == 1
    (finding,) = findings(job, "planted")
    assert (finding["count"], finding["n"], finding["api_key"]) == (2, 1, "<redacted>")
    message = "Cannot post to https://hooks.slack.com/<redacted> with <redacted>."
    assert all(message in text for text in (stored, sent, shown))
    assert '"password":"<redacted>","rows":[1,2.5,null]' in stored
    assert "next token: the, from" in sent and "'rate': 0.25" in sent
    assert "loss/postgres://me:<redacted>@db/data" in sink.series
    assert sink.events[-1]["stop_reason"] == "lost postgres://me:<redacted>@db/data"


def test_a_password_that_is_an_ordinary_word_leaves_the_job_readable(tmp_path, monkeypatch):
    for word in ("finding", "profile", "message", "planted"):
        monkeypatch.setenv(f"{word.upper()}_PASSWORD", word)
    report = At(1, lambda run: run.report_finding("planted", "It is odd."))
    result = fit(tmp_path, fp.ProfileCallback(num_steps=1), report, max_steps=2)

    assert [finding["message"] for finding in findings(result, "planted")] == ["It is odd."]
    (capture,) = summary(result)["captures"]
    assert capture["files"] == list(map(str, tmp_path.glob("job/plugins/profile/*/*.xplane.pb")))
