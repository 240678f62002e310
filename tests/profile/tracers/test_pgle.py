"""JAX's real PGLE, which on a CPU measures nothing but takes the profiler all the same."""

import itertools

import jax
import jax.numpy as jnp
import pytest

import flax_profiling as fp
from flax_profiling._jax import profiler as jax_profiler
from support.helpers import findings, fit, summary, traced_steps, warnings_in

pytestmark = pytest.mark.filterwarnings("ignore:PGLE collected an empty trace")


@pytest.fixture
def train(tmp_path):
    def train(*callbacks, batches=None, steps=12):
        step = jax.jit(lambda state, batch: (state + batch.sum(), {}))
        batches = batches or itertools.repeat(jnp.ones(2))
        options = {"step_fn": step, "state": jnp.zeros(3), "batches": batches, "max_steps": steps}
        jax.config.update("jax_enable_pgle", True)
        try:
            return fit(tmp_path, *callbacks, fp.HealthCallback(), **options)
        finally:
            jax.config.update("jax_enable_pgle", False)

    return train


def test_the_window_follows_pgles_recompile_which_is_no_mistake(train):
    result = train(fp.ProfileCallback())

    (capture,) = summary(result)["captures"]
    assert traced_steps(capture["files"][0]) == [5, 6, 7, 8, 9]
    assert not findings(result, "recompile") and not findings(result, "capture_failed")


def test_a_function_that_is_new_inside_a_window_is_measured_after_it(train):
    batches = [jnp.ones(2)] * 5 + [jnp.ones(4)] * 9
    compiled_at = []

    class Compiles(fp.Callback):
        def on_step_begin(self, run, step):
            self.step = step.number

    def note(event, seconds, fun_name="", **_):
        if event.endswith("backend_compile_duration") and "lambda" in fun_name:
            compiled_at.append(compiles.step)

    compiles = Compiles()
    jax.monitoring.register_event_duration_secs_listener(note)
    try:
        windows = [fp.ProfileCallback(at_steps=[first], num_steps=3) for first in (5, 6)]
        result = train(compiles, *windows, batches=batches, steps=14)
    finally:
        jax.monitoring.unregister_event_duration_listener(note)

    assert compiled_at == [1, 4, 6, 12]
    (finding,) = findings(result, "recompile")
    assert (finding["step"], finding["count"]) == (6, 1) and "shape" in finding["message"]


def test_a_run_that_ends_before_pgle_says_why_it_has_no_capture(train, caplog):
    assert not summary(train(fp.ProfileCallback(), steps=4))["captures"]
    assert any("PGLE had the profiler" in text for text in warnings_in(caplog))


def test_a_window_gives_way_if_pgle_cannot_be_paused(train, monkeypatch):
    monkeypatch.setattr(jax_profiler, "find", lambda name: None)
    result = train(fp.ProfileCallback())

    (finding,) = findings(result, "capture_failed")
    assert "PGLE" in finding["message"] and result.step == 12
