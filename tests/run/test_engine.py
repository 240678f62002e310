"""Hook order, error rules, names and stopping."""

import itertools
import json
import re
import subprocess
import sys
import threading
from pathlib import Path

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
import pytest
from flax import nnx
from flax.training.train_state import TrainState

import flax_profiling as fp
from support.helpers import At, ListSink, findings, fit, summary, tiny_step, wait_until, warnings_in


class Recording(fp.Callback):
    def __init__(self, label, calls, fail_in=()):
        self.label, self.calls, self.fail_in = label, calls, fail_in

    def _called(self, hook, *details):
        self.calls.append((self.label, hook, *details))
        if hook in self.fail_in:
            raise RuntimeError(f"{self.label} {hook}")

    def on_run_begin(self, run):
        self._called("run_begin")

    def on_step_begin(self, run, step):
        self._called("step_begin", step.number)

    def on_step_end(self, run, step):
        self._called("step_end", step.number)

    def on_run_end(self, run, error):
        self._called("run_end", error and str(error))


def test_begin_hooks_run_in_order_and_end_hooks_in_reverse(tmp_path):
    calls = []
    result = fit(tmp_path, Recording("a", calls), Recording("b", calls), max_steps=1)
    assert calls == [
        ("a", "run_begin"),
        ("b", "run_begin"),
        ("a", "step_begin", 1),
        ("b", "step_begin", 1),
        ("b", "step_end", 1),
        ("a", "step_end", 1),
        ("b", "run_end", None),
        ("a", "run_end", None),
    ]
    assert (result.step, result.stop_reason, float(result.state)) == (1, "max_steps", 1.0)


def test_only_callbacks_that_began_are_ended(tmp_path):
    calls = []
    callbacks = [Recording("a", calls), Recording("b", calls, ["run_begin"]), Recording("c", calls)]
    with pytest.raises(RuntimeError, match="b run_begin"):
        fit(tmp_path, *callbacks, max_steps=1)
    assert calls == [("a", "run_begin"), ("b", "run_begin"), ("a", "run_end", "b run_begin")]


def test_a_clean_up_error_never_hides_the_first(tmp_path):
    calls = []
    callbacks = [Recording("a", calls, ["step_end"]), Recording("b", calls, ["run_end"])]
    with pytest.raises(RuntimeError, match="a step_end") as caught:
        fit(tmp_path, *callbacks, max_steps=3)
    assert "b run_end" in caught.value.__notes__[0]
    assert calls[-1] == ("a", "run_end", "a step_end")
    [attempt] = summary(tmp_path / "job")["history"]
    assert (attempt["status"], attempt["error"]) == ("failed", "RuntimeError: a step_end")


def test_an_error_in_the_last_hook_is_raised_and_fails_the_job(tmp_path):
    with pytest.raises(RuntimeError, match="a run_end"):
        fit(tmp_path, Recording("a", [], ["run_end"]), max_steps=1)
    assert summary(tmp_path / "job")["status"] == "failed"


def test_events_arrive_on_the_training_thread(tmp_path):
    seen = []

    class Listener(fp.Callback):
        def on_event(self, run, event):
            seen.append((threading.get_ident(), event))

    fit(tmp_path, Listener(), max_steps=4)
    assert {thread for thread, _ in seen} == {threading.get_ident()}
    steps = [event for _, event in seen if event["type"] == "step"]
    assert [(event["step"], event["metrics"]["loss"]) for event in steps[:2]] == [(1, 1), (2, 0.5)]
    assert len(steps) == 4


def test_state_is_valid_only_inside_the_hook(tmp_path):
    kept = []

    class Keeper(fp.Callback):
        def on_step_end(self, run, step):
            kept.append((step, float(step.state)))

    fit(tmp_path, Keeper(), max_steps=2)
    assert [(step.state, value) for step, value in kept] == [(None, 1.0), (None, 2.0)]


def test_trainer_and_a_hand_written_loop_give_the_same_records(tmp_path):
    def callbacks(sink):
        return [
            fp.ProfileCallback(skip_first=2, num_steps=2),
            fp.MetricsCallback(sinks=[sink], tokens_per_step=8),
            fp.EvalCallback(lambda state: {"count": state}, every=3),
            fp.GoodputCallback(),
        ]

    def records(folder, sink):
        lines = (folder / "job/job-0/events-0001.jsonl").read_text().splitlines()
        events = [e for e in map(json.loads, lines) if e["type"] != "heartbeat"]
        told = summary(folder / "job")
        return (
            [(event["type"], event.get("step"), event.get("name")) for event in events],
            {tag: [step for step, _ in points] for tag, points in sink.series.items()},
            sink.series["loss"],
            [(capture["first_step"], capture["last_step"]) for capture in told["captures"]],
            (told["status"], told["step"]),
        )

    start = jnp.float32(0)
    tiny_step(start, 0)
    by_trainer, by_hand = ListSink(), ListSink()
    fit(tmp_path / "a", *callbacks(by_trainer), state=start, max_steps=7)
    state = start
    with fp.Run(
        name="job", output_dir=tmp_path / "b", callbacks=callbacks(by_hand), max_steps=7
    ) as run:
        for batch in run.batches(itertools.repeat(0)):
            with run.step() as step:
                state, metrics = tiny_step(state, batch)
                step.report(metrics, state=state)
    assert records(tmp_path / "a", by_trainer) == records(tmp_path / "b", by_hand)
    assert len(by_hand.series["loss"]) == 7


def test_a_linen_train_state_with_donation_learns(tmp_path):
    model, x = nn.Dense(1), jnp.ones((4, 3))
    params = model.init(jax.random.key(0), x)
    state = TrainState.create(apply_fn=model.apply, params=params, tx=optax.sgd(0.05))

    def update(state, x):
        loss, grads = jax.value_and_grad(lambda p: ((model.apply(p, x) - 3) ** 2).mean())(
            state.params
        )
        return state.apply_gradients(grads=grads), {"loss": loss}

    step_fn = jax.jit(update, donate_argnums=0)
    result = fit(tmp_path, step_fn=step_fn, state=state, batches=[x] * 10)
    rows = fp.load_job(result.directory).metrics()
    assert (result.stop_reason, int(result.state.step), len(rows)) == ("data_exhausted", 10, 10)
    assert rows[-1]["loss"] < rows[0]["loss"] / 100


def test_nnx_objects_and_their_metrics_work(tmp_path):
    model = nnx.Linear(3, 1, rngs=nnx.Rngs(0))
    optimizer = nnx.Optimizer(model, optax.sgd(0.05), wrt=nnx.Param)
    running = nnx.MultiMetric(loss=nnx.metrics.Average("loss"))

    @nnx.jit
    def update(model, optimizer, running, x):
        loss, grads = nnx.value_and_grad(lambda m: ((m(x) - 3) ** 2).mean())(model)
        optimizer.update(model, grads)
        running.update(loss=loss)
        return loss

    def step_fn(state, x):
        return state, {"loss": update(*state, running, x), "mean": running}

    result = fit(
        tmp_path, step_fn=step_fn, state=(model, optimizer), batches=[jnp.ones((4, 3))] * 4
    )
    rows = fp.load_job(result.directory).metrics()
    losses = [row["loss"] for row in rows]
    assert losses == sorted(losses, reverse=True)
    means = [sum(losses[:count]) / count for count in range(1, 5)]
    assert [row["mean/loss"] for row in rows] == pytest.approx(means)


def test_no_batch_is_taken_past_the_last_step(tmp_path):
    data = iter(range(10))
    fit(tmp_path, batches=data, max_steps=3)
    assert next(data) == 3


def test_a_function_of_batches_gets_the_completed_steps(tmp_path):
    asked = []
    result = fit(tmp_path, batches=lambda done: asked.append(done) or [0, 0], start_step=40)
    assert (asked, result.step) == ([40], 42)


def test_a_loop_over_epochs_goes_on_after_the_data_ends(tmp_path, caplog):
    with fp.Run(output_dir=tmp_path, max_steps=5) as run:
        for _ in range(4):
            for _ in run.batches([0, 0]):
                with run.step():
                    pass
    assert (run.completed_steps, run.stop_reason, warnings_in(caplog)) == (5, "max_steps", [])


def test_request_stop_gives_the_callers_reason(tmp_path):
    result = fit(tmp_path, At(3, lambda run: run.request_stop("converged")), max_steps=100)
    assert (result.step, result.stop_reason) == (3, "converged")
    assert summary(result)["status"] == "finished"


def test_unnamed_fits_are_separate_jobs_with_run_0(tmp_path):
    infos = []
    noting = At(1, lambda run: infos.append(run.info))
    first, second = (fit(tmp_path, noting, name=None, max_steps=1) for _ in range(2))
    assert first.directory != second.directory
    assert [(info.run_name, info.group, info.attempt) for info in infos] == [
        ("run-0", "run", 1)
    ] * 2
    assert summary(first)["processes"] == ["run-0"]


def test_a_finished_job_is_not_overwritten_but_can_go_on(tmp_path):
    fit(tmp_path, max_steps=3)
    before = sorted(tmp_path.rglob("*"))
    with pytest.raises(FileExistsError, match=r"another name, or pass start_step=3"):
        fit(tmp_path, max_steps=3)
    assert sorted(tmp_path.rglob("*")) == before
    told = summary(fit(tmp_path, max_steps=5, start_step=3))
    assert (told["step"], told["attempts"], told["goodput"]["lost_steps"]) == (5, 2, 0)
    assert told["goodput"]["seconds"]["downtime"] == 0


def test_a_step_is_on_disk_while_the_run_goes_on(tmp_path):
    def look(run):
        job = fp.load_job(run.info.directory)
        wait_until(lambda: len(job.metrics()) == 2 and job.summary()["step"] == 2)
        assert job.summary()["status"] == "running"

    assert fit(tmp_path, At(2, look), max_steps=3).step == 3


def test_a_run_leaves_no_thread_behind_and_its_callbacks_serve_again(tmp_path):
    sink = ListSink()
    callbacks = [
        fp.ProfileCallback(),
        fp.MetricsCallback(sinks=[sink]),
        fp.GoodputCallback(),
        fp.ProgressCallback(),
    ]
    before = set(threading.enumerate())
    results = [fit(tmp_path, *callbacks, name=name, max_steps=7) for name in "ab"]
    assert [info.name for info in sink.infos] == ["a", "b"]
    assert [len(summary(result)["captures"]) for result in results] == [1, 1]
    assert not [t for t in set(threading.enumerate()) - before if "flax_profiling" in t.name]


def test_adding_a_built_in_twice_keeps_one(tmp_path, caplog):
    trainer = fp.Trainer(tiny_step, output_dir=tmp_path)
    for _ in range(2):
        trainer.add_callback(fp.ProfileCallback())
        trainer.add_callback(fp.MetricsCallback())
    result = trainer.fit(jnp.float32(0), range(7))
    assert (len(summary(result)["captures"]), summary(result)["findings"]) == (1, [])
    assert len(list(Path(result.directory).rglob("*tfevents*"))) == 1
    assert len(warnings_in(caplog)) == 2


def test_a_fault_in_a_built_in_observer_is_a_finding(tmp_path, monkeypatch):
    monkeypatch.setattr(jax.profiler, "StepTraceAnnotation", None)
    result = fit(tmp_path, fp.ProfileCallback(), max_steps=8)
    assert (result.step, findings(result, "internal_error")[0]["count"]) == (8, 5)


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda: fp.Trainer(3), TypeError, "step_fn must be a function"),
        (lambda: fp.Run(name="a/b"), ValueError, "put parent folders in output_dir"),
        (lambda: fp.Run(output_dir="s3://bucket"), ValueError, "s3://"),
        (lambda: fp.Run(max_steps="10"), TypeError, "max_steps must be a whole number"),
        (lambda: fp.Run(max_steps=5, start_step=10), ValueError, "pass max_steps=15"),
        (lambda: fp.Run(callbacks=[fp.GoodputCallback]), TypeError, "Write GoodputCallback()"),
        (lambda: fp.Run(callbacks=fp.GoodputCallback()), TypeError, "callbacks=[...]"),
        (lambda: fp.Run().info, RuntimeError, "with Run(...) as run"),
        (lambda: fp.ProfileCallback(num_steps=0), ValueError, "num_steps must be 1 or more"),
        (lambda: fp.ProfileCallback(every=3), ValueError, "Raise every"),
        (lambda: fp.ProfileCallback(at_steps=[3, 4]), ValueError, "first step of each window"),
        (lambda: fp.ProfileCallback(backend="perf"), ValueError, "'xplane'"),
        (lambda: fp.ProfileCallback(strict="false"), TypeError, "True or False"),
        (lambda: fp.MetricsCallback(sinks=[fp.JsonlSink]), TypeError, "Pass an instance"),
        (lambda: fp.GoodputCallback(upload_interval_seconds=0), ValueError, "above 0"),
    ],
)
def test_a_bad_option_is_named(make, error, message):
    with pytest.raises(error, match=re.escape(message)):
        make()


def test_a_folder_that_cannot_be_written_is_refused_before_step_1(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(OSError, match="output_dir"):
        fit(tmp_path / "file", step_fn=pytest.fail, max_steps=1)


def test_a_step_that_returns_no_pair_is_told_how(tmp_path):
    with pytest.raises(TypeError, match=re.escape("return (state, {})")):
        fit(tmp_path, step_fn=lambda state, batch: jnp.ones(2), max_steps=1)


def test_importing_starts_no_backend_and_no_heavy_library(tmp_path):
    program = """
import sys
import flax_profiling as fp
fp.load_job(sys.argv[1]).summary()
assert not {"jax", "numpy"} & set(sys.modules)
from flax_profiling import *
from jax._src import xla_bridge
assert not xla_bridge.backends_are_initialized()
heavy = ("orbax", "google.cloud.", "tensorflow", "tensorboardX", "mlflow", "wandb")
assert not [name for name in sys.modules if name.startswith(heavy)]
"""
    subprocess.run(
        [sys.executable, "-c", program, fit(tmp_path, max_steps=1).directory], check=True
    )
