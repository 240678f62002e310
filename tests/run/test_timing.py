"""Step time and data waits under real asynchronous dispatch.

The truth is what the device's sleeps really took, so a busy machine changes both sides alike.
"""

import statistics
import threading
import time
from pathlib import Path

import jax
import pytest

import flax_profiling as fp
from flax_profiling._job.timeline import timed_steps
from support import sleepy_device
from support.helpers import fit, strict_json_lines, summary
from support.sleepy_device import initial_state, sleepy_step


def step_times(result):
    return [row["perf/step_time_seconds"] for row in fp.load_job(result.directory).metrics()]


@pytest.fixture(autouse=True)
def slept():
    sleepy_device.slept.clear()
    return sleepy_device.slept


def test_step_time_is_the_devices_without_compile_profiler_or_spans(tmp_path, slept):
    callbacks = fp.ProfileCallback(num_steps=2), fp.EvalCallback(lambda _: time.sleep(0.2), every=2)
    step_fn = sleepy_step(0.3, donate=True)
    result = fit(tmp_path, *callbacks, step_fn=step_fn, state=initial_state(), max_steps=5)
    assert step_times(result) == pytest.approx(list(slept), rel=0.1)
    seconds = summary(result)["goodput"]["seconds"]
    assert seconds["compile"] > 0 and seconds["profiler"] > 0 and seconds["eval"] >= 0.4


@pytest.mark.parametrize("metrics", [None, {"rate": 0.1}, "ready"])
def test_step_time_comes_from_the_state_when_no_metric_waits_for_the_step(tmp_path, slept, metrics):
    update = sleepy_step(0.05, donate=True)
    metrics = (
        {"constant": jax.numpy.ones(()).block_until_ready()} if metrics == "ready" else metrics
    )

    def step_fn(state, batch):
        return update(state, batch)[0], metrics

    result = fit(tmp_path, step_fn=step_fn, state=initial_state(), max_steps=14)
    assert statistics.median(step_times(result)) == pytest.approx(statistics.median(slept), rel=0.1)


def test_the_host_runs_ahead_of_the_device(tmp_path, monkeypatch):
    """The device cannot finish step 1 until step 5 is dispatched, so any wait would hang."""
    dispatched = threading.Event()
    released = []
    clock = type("Gate", (), {"perf_counter": time.perf_counter})
    clock.sleep = lambda seconds: released.append(dispatched.wait(30))
    monkeypatch.setattr(sleepy_device, "time", clock)

    class Open(fp.Callback):
        def on_step_begin(self, run, step):
            if step.number == 6:
                dispatched.set()

    callbacks = fp.MetricsCallback(), fp.GoodputCallback(), fp.ProgressCallback(), Open()
    fit(tmp_path, *callbacks, step_fn=sleepy_step(0.001), state=initial_state(), max_steps=6)
    assert released == [True] * 6


def run_with_loader(tmp_path, seconds, steps):
    """The share of the loop's time that is data_wait, and the time that each batch took."""
    loads = []

    def batches():
        yield 0
        while True:
            began = time.perf_counter()
            time.sleep(seconds)
            loads.append(time.perf_counter() - began)
            yield 0

    step_fn, state = sleepy_step(0.03), initial_state()
    result = fit(tmp_path, step_fn=step_fn, state=state, batches=batches(), max_steps=steps)
    spent = summary(result)["goodput"]["seconds"]
    return spent["data_wait"] / (spent["data_wait"] + spent["productive"]), loads


def test_a_loader_hidden_behind_the_step_is_no_data_wait(tmp_path):
    share, _ = run_with_loader(tmp_path, 0.010, steps=30)
    assert share < 0.01


def test_a_slow_loader_is_data_wait_only_while_the_device_is_idle(tmp_path, slept):
    share, loads = run_with_loader(tmp_path, 0.120, steps=20)
    device = list(slept)
    idle = sum(load - busy for load, busy in zip(loads, device, strict=False))
    assert share == pytest.approx(idle / (idle + sum(device)), abs=0.05)
    assert share == pytest.approx(0.75, abs=0.1)


def test_a_steps_event_has_the_phases_that_a_reader_of_the_log_finds(tmp_path):
    seen = []

    class Watcher(fp.Callback):
        def observe(self, run, events):
            seen.extend(event for event in events if event["type"] == "step")

    result = fit(tmp_path, Watcher(), fp.EvalCallback(lambda _: None, every=2), max_steps=5)
    stored = timed_steps(strict_json_lines(Path(result.directory, "job-0/events-0001.jsonl")))
    assert len(seen) == 5
    for event, step in zip(seen, stored, strict=True):
        assert event["phase_seconds"] == pytest.approx(step.phases)
        assert sum(event["phase_seconds"]) == pytest.approx(event["interval_seconds"])
