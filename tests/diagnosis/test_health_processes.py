"""HealthCallback with checkpoints, and on three real processes."""

import contextlib
import io
import itertools
import signal
import threading
import time
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import flax_profiling as fp
from support.helpers import findings, fit, summary, tiny_step, wait_until
from support.processes import Processes, run


def saved_steps(job):
    return sorted(int(path.name) for path in Path(job, "checkpoints").glob("[0-9]*"))


@jax.jit
def add_up(state, batch):
    """The sum over the batch's shards is a collective."""
    return state + 1, {"loss": batch.sum()}


def train(folder, name, loads, *callbacks, own_loss=None, max_steps=None):
    """`loads` has an item for each batch."""
    mesh = jax.sharding.Mesh(np.array(jax.devices()), ("data",))

    def spread(array, *axes):
        sharding = jax.sharding.NamedSharding(mesh, jax.sharding.PartitionSpec(*axes))
        return jax.make_array_from_process_local_data(sharding, array)

    batch = spread(np.ones(1, np.float32), "data")

    def step(state, number):
        state, metrics = jax.block_until_ready(add_up(state, batch))
        return state, {"loss": own_loss(number)} if own_loss else metrics

    state = spread(np.zeros(1, np.float32))
    callbacks = (*callbacks, fp.HealthCallback())
    options = {"state": state, "batches": loads, "name": name, "max_steps": max_steps}
    return fit(folder, *callbacks, step_fn=step, **options)


def three_jobs(folder):
    index = jax.process_index()

    def loads(seconds):
        for number in itertools.count(1):
            time.sleep(seconds)
            yield number

    class StopOnceNamed(fp.Callback):
        def on_event(self, run, event):
            if event["type"] == "anomaly" and event["kind"] == "straggler":
                run.request_stop("named")

    # No process can read another's folder.
    own = Path(folder, f"disk-{index}")
    slow = train(own, "slow", loads(0.1 if index == 1 else 0), StopOnceNamed(), max_steps=600)
    with contextlib.redirect_stderr(io.StringIO()) as printed:
        train(own, "even", loads(0.1), max_steps=20)
    answers = printed.getvalue().count("Finished at step 20")

    def loss(number):
        return float("nan") if index == 2 and number >= 7 else 1.0

    saver = fp.CheckpointCallback(every=1, keep=100)
    nan = train(folder, "nan", loads(0), saver, own_loss=loss, max_steps=50)

    def fail(number):
        if index == 1 and number == 3:
            raise OSError("the disk is gone")
        return 1.0

    with pytest.raises(Exception, match="the disk is gone"):
        fit(
            folder,
            fp.HealthCallback(),
            name="crash",
            step_fn=lambda s, n: (s, fail(n)),
            batches=loads(0.01),
        )
    return {"slow": slow.stop_reason, "nan": [nan.stop_reason, nan.step], "answers": answers}


@pytest.fixture(scope="module")
def three(tmp_path_factory):
    folder = tmp_path_factory.mktemp("three")
    return folder, run(three_jobs, folder, count=3)


def test_the_process_that_sleeps_in_its_loader_is_named_live_without_a_shared_disk(three):
    folder, results = three
    assert [result["slow"] for result in results] == ["named"] * 3
    [finding] = findings(folder / "disk-0/slow", "straggler")
    assert (finding["process"], finding["phase"]) == (1, "data")
    assert not findings(folder / "disk-0/slow", "input_bound")


def test_nobody_is_named_when_all_loaders_are_alike(three):
    job = three[0] / "disk-0/even"
    assert not findings(job, "straggler")
    assert len(findings(job, "input_bound")) == 1


def test_only_the_first_process_prints_the_answer(three):
    assert [result["answers"] for result in three[1]] == [1, 0, 0]


def test_one_processes_nan_stops_all_at_one_step_before_any_bad_checkpoint(three):
    folder, results = three
    [(reason, step)] = {tuple(result["nan"]) for result in results}
    [finding] = findings(folder / "nan", "nonfinite")
    assert (reason, finding["step"], finding["process"]) == ("nonfinite", 7, 2)
    assert step < 10 and saved_steps(folder / "nan") == [1, 2, 3, 4, 5, 6]


def test_only_the_process_that_failed_has_a_crash_record(three):
    assert [finding["process"] for finding in findings(three[0] / "crash", "crash")] == [1]


@pytest.mark.parametrize("order", [1, -1])
def test_no_checkpoint_is_written_from_the_bad_step_on(tmp_path, order):
    @jax.jit
    def step(state, batch):
        return state + 1, {"loss": jnp.where(state == 6, jnp.nan, 1.0)}

    callbacks = [fp.CheckpointCallback(every=3), fp.HealthCallback()][::order]
    result = fit(tmp_path, *callbacks, step_fn=step, max_steps=100)
    assert findings(result, "nonfinite")[0]["step"] == 7
    assert saved_steps(result.directory) == [3, 6]
    assert not findings(result, "recompile")


def hang_after_a_checkpoint(folder):
    def step(state, number):
        if number == 5:
            threading.Event().wait()
        return tiny_step(state, 0)

    # The save of step 4 begins only when that of step 2 is whole.
    callbacks = [fp.CheckpointCallback(every=2), fp.HealthCallback(hang_timeout_seconds=1)]
    fit(folder, *callbacks, step_fn=step, batches=itertools.count(1))


def test_a_hang_survives_a_kill_and_names_the_last_good_checkpoint(tmp_path):
    def reported():
        notes = tmp_path.glob("job/job-0/**/notes*")
        return any('"key":"step 5"' in path.read_text() for path in notes if path.is_file())

    with Processes(hang_after_a_checkpoint, tmp_path) as job:
        wait_until(reported, 200)
        job.signal(signal.SIGKILL)
    [finding] = [f for f in summary(tmp_path / "job")["findings"] if f["step"] == 5]
    assert finding["kind"] == "hang" and finding["last_checkpoint"] in (2, 4)
    assert finding["last_checkpoint"] in saved_steps(tmp_path / "job")
    assert "hang_after_a_checkpoint" in finding["stacks"]
