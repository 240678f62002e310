"""How a sink's thread retries, takes turns and ends."""

import errno
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import flax_profiling as fp
from flax_profiling._job.log.lines import Row
from flax_profiling._metrics.sinks.channel import Channel
from flax_profiling._run.run import internals_of
from flax_profiling._storage.workspace import AppendFile
from support.helpers import (
    At,
    ListSink,
    findings,
    fit,
    tensorboard_scalars,
    wait_until,
    warnings_in,
)


class Patient:
    def __init__(self):
        self.calls = []

    def open(self, info):
        pass

    def write_scalars(self, step, scalars):
        raise AssertionError("write_rows takes its place")

    def write_rows(self, rows):
        self.calls.append("rows")

    def may_retry(self, error, seconds):
        return True

    def close(self):
        self.calls.append("close")


def test_anyones_sink_gets_batches_events_and_captures(tmp_path):
    class Full(Patient):
        def join_run(self, run, info):
            self.calls.append(threading.current_thread())

        def write_rows(self, rows):
            self.calls.append([(row.step, row.scalars["loss"]) for row in rows])

        def write_event(self, event):
            self.calls.append((event["type"], event.get("kind") or event.get("status")))

        def write_capture(self, capture, files):
            self.captured = capture["first_step"], [file.stat().st_size > 0 for file in files]

    sink = Full()
    odd = [At(step, lambda run: run.report_finding("odd", "It is odd.")) for step in (1, 2)]
    metrics, profile = fp.MetricsCallback(sinks=[sink], every=9), fp.ProfileCallback(num_steps=1)
    fit(tmp_path, metrics, profile, *odd, max_steps=2)

    assert sink.captured == (2, [True])
    assert sink.calls == [
        threading.current_thread(),
        ("start", None),
        ("finding", "odd"),
        [(1, 1.0), (2, 0.5)],
        ("attempt_end", "finished"),
        "close",
    ]


def test_a_subclass_that_overrides_write_scalars_has_it_called(tmp_path):
    class Doubled(fp.TensorBoardSink):
        def write_scalars(self, step, scalars):
            super().write_scalars(step, {"loss": 2 * scalars["loss"]})

    fit(tmp_path, fp.MetricsCallback(sinks=[Doubled()]), max_steps=2)
    assert tensorboard_scalars(tmp_path / "job/job-0") == {"loss": [(1, 2), (2, 1)]}


def test_a_thread_left_behind_cannot_close_the_next_run(tmp_path, monkeypatch):
    released, calls = threading.Event(), []

    class Stuck(ListSink):
        def open(self, info):
            calls.append(f"open {info.name}")

        def write_scalars(self, step, scalars):
            released.wait(120)

        def close(self):
            calls.append("close")

    def release_when_both_threads_live():
        try:
            wait_until(lambda: sum("sink.Stuck" in t.name for t in threading.enumerate()) == 2)
        finally:
            released.set()

    metrics = fp.MetricsCallback(sinks=[Stuck()])
    with monkeypatch.context() as patch:
        patch.setenv("FLAX_PROFILING_SHUTDOWN_SECONDS", "1")
        fit(tmp_path, metrics, name="first", max_steps=1)
    threading.Thread(target=release_when_both_threads_live).start()
    fit(tmp_path, metrics, name="second", max_steps=1)

    assert calls == ["open first", "close", "open second", "close"]


def test_a_capture_gets_its_turn_while_rows_are_always_waiting(tmp_path):
    class Behind(Patient):
        def join_run(self, run, info):
            self.run = run

        def write_rows(self, rows):
            if "capture" not in self.calls:
                self.run.log({"more": 1.0})
                internals_of(self.run).settle()

        def write_capture(self, capture, files):
            self.calls.append("capture")

    sink = Behind()
    wait = At(3, lambda run: wait_until(lambda: "capture" in sink.calls))
    metrics, profile = fp.MetricsCallback(sinks=[sink]), fp.ProfileCallback(num_steps=1)
    fit(tmp_path, metrics, profile, wait, max_steps=3)

    assert sink.calls == ["capture", "close"]


def test_close_is_tried_again_where_the_sink_allows_it(tmp_path):
    class Flaky(Patient):
        def close(self):
            super().close()
            if self.calls.count("close") == 1:
                raise ConnectionError

    sink = Flaky()
    result = fit(tmp_path, fp.MetricsCallback(sinks=[sink]), max_steps=1)

    assert sink.calls == ["rows", "close", "close"]
    assert not findings(result, "delivery_failed")


def test_an_outage_that_outlasts_the_run_is_reported_with_its_cause(tmp_path, monkeypatch):
    class Down(Patient):
        def write_rows(self, rows):
            super().write_rows(rows)
            raise ConnectionError("no route")

    sink = Down()
    monkeypatch.setenv("FLAX_PROFILING_SHUTDOWN_SECONDS", "1")
    retried = At(2, lambda run: wait_until(lambda: len(sink.calls) > 1))
    result = fit(tmp_path, fp.MetricsCallback(sinks=[sink]), retried, max_steps=2)

    (finding,) = findings(result, "delivery_failed")
    assert "shutdown deadline" in finding["message"] and "no route" in finding["message"]
    wait_until(lambda: sink.calls[-1] == "close")


def test_a_full_disk_is_one_warning_and_each_file_counts_its_loss(tmp_path, monkeypatch, caplog):
    def full(file, data):
        raise OSError(errno.ENOSPC, "No space left on device")

    fill = At(1, lambda run: monkeypatch.setattr(AppendFile, "append", full))
    metrics = fp.MetricsCallback(sinks=[fp.TensorBoardSink(), fp.JsonlSink()])
    fit(tmp_path, metrics, fill, max_steps=3)

    warnings = warnings_in(caplog)
    assert sum("No space left" in warning for warning in warnings) == 1
    assert sum("has lost 3 rows of metrics" in warning for warning in warnings) == 3
    assert len(warnings) == 4 and "is kept" not in "".join(warnings)


def test_rows_are_taken_while_a_failure_is_being_reported():
    reporting, released = threading.Event(), threading.Event()

    class Broken(ListSink):
        def write_scalars(self, step, scalars):
            raise ValueError

    def report(*_, **details):
        reporting.set()
        released.wait(120)

    channel = Channel(
        Broken(), fp.RunInfo("job", "job", "job", 0, 1, 1, "", {}), "Broken", 1, report
    )
    channel.open()
    channel.put([Row(1, 0.0, {"loss": 1.0})])
    assert reporting.wait(60)
    with ThreadPoolExecutor() as pool:
        try:
            pool.submit(channel.put, [Row(2, 0.0, {"loss": 1.0})]).result(30)
        finally:
            released.set()
    channel.begin_closing(None)
    channel.finish_closing(time.monotonic() + 60)
