"""A step that fails on the device after its dispatch, in a loop that reads nothing."""

import jax
import jax.numpy as jnp
import pytest

import flax_profiling as fp
from support.helpers import findings, summary
from support.sleepy_device import initial_state, sleepy_step

slow_step = sleepy_step(0.2)


@jax.jit
def too_large(state):
    """It needs more than a process can address."""
    column = jnp.arange(10**7) * state[0, 0]
    return jnp.sort(column[:, None] * column, axis=0)[1, 1]


@pytest.fixture
def failed():
    """Behind a step that is still running, the call itself cannot raise."""
    compiled = too_large.lower(initial_state()).compile()
    jax.block_until_ready(slow_step(initial_state(), 0))
    return lambda: compiled(slow_step(initial_state(), 0)[0])


@pytest.mark.parametrize("shows_in", ["pending metric", "ready metric", "state"])
def test_the_attempt_fails_with_the_devices_error(tmp_path, caplog, failed, shows_in):
    run = fp.Run(name="job", output_dir=tmp_path, callbacks=[fp.HealthCallback()])
    with run, run.step() as step:
        state = failed()
        if shows_in != "pending metric":
            with pytest.raises(jax.errors.JaxRuntimeError):
                state.block_until_ready()
        step.report({"loss": 1.0 if shows_in == "state" else state}, state=state)
    job = tmp_path / "job"
    [attempt] = summary(job)["history"]
    assert attempt["status"] == "failed" and "Out of memory" in attempt["error"]
    assert findings(job, "step_failed")[0]["step"] == 1 and not findings(job, "bad_metric")
    assert "no metric is called" not in caplog.text


def test_a_loop_that_recovers_has_finished(tmp_path, failed):
    with fp.Run(name="job", output_dir=tmp_path) as run:
        for state in (failed(), jnp.ones(())):
            with run.step() as step:
                step.report({"loss": state}, state=state)
    assert summary(tmp_path / "job")["status"] == "finished"
    assert [each["count"] for each in findings(tmp_path / "job", "step_failed")] == [1]
