"""`observe` around loops that know nothing of it. Their steps were jitted before the block."""

import contextlib
import signal
import threading
import time

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import pytest
from flax import nnx

import flax_profiling as fp
from flax_profiling._script import stepper
from flax_profiling._storage.lock import JobLock

X = np.ones((8, 4), np.float32)


def loss_of(w, x):
    return jnp.mean((x @ w - 1) ** 2)


def update(state, x):
    loss, grads = jax.value_and_grad(loss_of)(state["w"], x)
    counts = {key: value + 1 for key, value in state.items() if key != "w"}
    return {"w": state["w"] - 0.01 * grads, **counts}, loss


train_step = jax.jit(update, donate_argnums=0)
eval_step = jax.jit(lambda w, x: loss_of(w, x) + 0)
many_steps = jax.jit(lambda state, xs: (jax.lax.scan(update, state, xs)[0], xs.mean()))


def fresh(**counts):
    return {"w": jnp.zeros(4), **{key: jnp.int32(value) for key, value in counts.items()}}


def fit(state, count, step=train_step):
    for _ in range(count):
        state, _loss = step(state, X)
    return state


class Crash(Exception):
    pass


@pytest.fixture
def block(tmp_path):
    """A block that may end in a `Crash`. What it gives gets the job's summary and rows."""

    class Result(dict):
        __getattr__ = dict.__getitem__

    @contextlib.contextmanager
    def block(name="job", callbacks=(), **options):
        result = Result()
        settings = {"name": name, "output_dir": tmp_path, "callbacks": callbacks, **options}
        with contextlib.suppress(Crash), fp.observe(**settings) as run:
            yield result
        job = fp.load_job(run.info.directory)
        result.update(job.summary(), rows=job.metrics())
        result["kinds"] = [finding["kind"] for finding in result.findings]
        result["spans"] = [(each["start_step"], each["last_step"]) for each in result.history]

    return block


def curve(job, tag):
    return {row["step"]: row[tag] for row in job.rows if tag in row}


def test_a_cell_that_runs_twice_gives_the_hooks_every_step_and_leaves_jax_as_it_was(block):
    class Count(fp.Callback):
        def on_run_begin(self, run):
            self.seen = []

        def on_step_begin(self, run, step):
            self.seen.append(-step.number)

        def on_step_end(self, run, step):
            self.seen.append(step.number)
            self.state = step.state and eval_step(step.state[0]["w"], X)

    def jax_and_signals():
        kinds = type(train_step), jax.stages.Compiled
        handlers = map(signal.getsignal, signal.valid_signals())
        calls = [vars(kind)["__call__"] for kind in kinds]
        return [jax.jit, jax.grad, jax.pmap, jax.profiler.trace, signal.signal, *calls, *handlers]

    before, count, expected = jax_and_signals(), Count(), fit(fresh(), 6)["w"]
    for name in ("job", "job-2"):
        with block(callbacks=[count, fp.ProfileCallback(num_steps=2)], config={"a": 1}) as job:
            state = fit(fresh(), 6)
        assert (job.name, job.step, job.status, job.kinds) == (name, 6, "finished", [])
        assert count.seen == [sign * number for number in range(1, 7) for sign in (-1, 1)]
        assert [(each["first_step"], each["last_step"]) for each in job.captures] == [(2, 3)]
        assert list(curve(job, "loss")) == [1, 2, 3, 4, 5, 6] and not curve(job, "eval/loss")
        assert (state["w"] == expected).all() and count.state == loss_of(expected, X)
        assert jax_and_signals() == before and signal.set_wakeup_fd(-1) == -1


def test_the_counter_joins_the_attempts_and_shows_the_lost_steps(block):
    with block() as job:
        fit(fresh(step=0, rng_count=7), 9)
        raise Crash
    with block() as job:
        fit(fresh(step=0), 1)  # A warm-up, whose result is dropped.
        state = fit(fresh(step=5), 7)
    assert (job.spans, job.goodput["lost_steps"]) == ([(0, 9), (5, 12)], 4)
    with block() as job:
        fit(state, 3)
    assert (job.name, job.step, job.attempts, job.kinds) == ("job", 15, 3, [])
    assert list(curve(job, "loss")) == list(range(1, 16))
    with block("job-3") as job:
        fit(fresh(step=0), 3)
        raise Crash
    for name, attempts in ("job-2", 1), ("job-2", 2):
        with block() as job:
            fit(fresh(step=0), 3)
            raise Crash
        assert (job.name, job.attempts) == (name, attempts)


def test_a_job_that_is_running_is_not_joined(block, tmp_path):
    (lock := JobLock(f"{tmp_path}/job", "watched")).acquire()
    with block() as job:
        fit(fresh(), 2)
    lock.release()
    assert job.name == "job-2"


def test_with_no_counter_a_restart_says_so_and_can_be_told(block):
    with block() as job:
        fit(fresh(), 9)
        raise Crash
    with block(start_step=6) as job:
        fit(fresh(), 4)
        raise Crash
    assert (job.step, job.goodput["lost_steps"], job.kinds) == (10, 3, [])
    with block() as job:
        fit(fresh(), 4)
    assert job.kinds == ["uncertain_step"] and "start_step=N" in job.findings[0]["advice"]


def test_a_restored_checkpoint_gives_the_step_at_which_it_was_saved(block, tmp_path):
    with ocp.StandardCheckpointer() as checkpointer:
        with block() as job:
            checkpointer.save(tmp_path / "epoch_1", state := fit(fresh(), 6))
            checkpointer.wait_until_finished()
            fit(state, 2)
            raise Crash
        for name in ("job", "other"):
            with block(name) as other:
                fit(checkpointer.restore(tmp_path / "epoch_1", fresh()), 3)
            job = other if name == "job" else job
    assert (job.spans, job.goodput["lost_steps"], job.kinds) == ([(0, 8), (6, 9)], 2, [])
    assert min(job.goodput["seconds"][f"checkpoint_{each}"] for each in ("save", "restore")) > 0
    # That job did not save it, and so has only the folder's name.
    assert (other.spans, other.kinds) == ([(1, 4)], ["uncertain_step"])


def test_the_updates_of_a_scan_and_of_the_batches_left_over_are_steps(block, capsys):
    with block() as job:
        state = fresh(step=10, tokens=320)
        for length in (5, 5, 5, 2, 5):
            state = fit(many_steps(state, np.stack([X] * length))[0], 1)
    assert job.spans == [(10, int(state["step"]))] == [(10, 37)]
    assert "A call makes 5 updates" in capsys.readouterr().err


def test_a_counter_that_goes_back_is_told(block, monkeypatch):
    monkeypatch.setattr(stepper, "_CHECK_SECONDS", 0.0)
    with block() as job:
        for _ in range(2):
            state = fresh(step=0)
            for _ in range(20):
                state = jax.block_until_ready(fit(state, 1))
                time.sleep(0.001)  # It is checked only while the device is known to be idle.
    assert (job.step, job.kinds) == (40, ["uncertain_step"])


def test_no_ordinary_step_reads_an_array(block, monkeypatch):
    with block() as job:
        state = fit(fresh(step=0), 3)
        monkeypatch.setattr(stepper, "whole_numbers", None)
        fit(state, 20)
    assert (job.step, job.kinds) == (23, [])


def test_evaluations_and_a_second_trainer_have_curves_of_their_own(block):
    @jax.jit
    def generator_step(state, x):
        return update(state, 2 * x)

    @jax.jit
    def test_step(total, w):
        return total + w[0]

    expected = {"eval/loss": {}, "eval/held_out": {}, "generator_step/loss": {}, "eval/total": {}}
    with block() as job:
        state, other = fresh(step=0), fresh(step=0)
        for number in range(1, 9):
            state = fit(state, 1)
            other, loss = generator_step(other, X)
            expected["generator_step/loss"][number] = float(loss)
            if number % 4 == 0:
                losses = [float(eval_step(state["w"], n * X)) for n in range(3)]
                held_out = eval_step(state["w"], -X)
                total = jnp.zeros(())
                for _ in range(3):
                    total = test_step(total, state["w"])
                for tag, value in (
                    ("loss", np.mean(losses)),
                    ("held_out", held_out),
                    ("total", total),
                ):
                    expected[f"eval/{tag}"][number] = float(value)
    assert (job.step, len(curve(job, "loss"))) == (8, 8) and job.goodput["seconds"]["eval"] > 0
    for tag, values in expected.items():
        assert curve(job, tag) == pytest.approx(values), tag


def test_pmaps_have_a_loss_whenever_they_were_made(block):
    def nnx_step(model, x):
        loss, grads = nnx.value_and_grad(lambda model: jnp.mean(model(x) ** 2))(model)
        nnx.update(model, jax.tree.map(jnp.subtract, nnx.state(model), jax.lax.pmean(grads, "i")))
        return loss

    model, before = nnx.Linear(4, 1, rngs=nnx.Rngs(0)), jax.pmap(update)
    with block() as job:
        mapped = nnx.pmap(nnx_step, axis_name="i", in_axes=(None, 0))
        losses = [float(mapped(model, X[None])[0]) for _ in range(4)]
    assert list(curve(job, "loss").values()) == pytest.approx(losses)
    with block("before") as job:
        state = jax.tree.map(lambda leaf: leaf[None], fresh(step=3))
        for _ in range(4):
            state, _loss = before(state, X[None])
    assert job.spans == [(3, 7)] and len(curve(job, "loss")) == 4


def test_a_target_network_does_not_hide_the_step(block):
    pulled = jax.jit(lambda w, target: w - jax.grad(lambda w: jnp.sum((w - target) ** 2) / 4)(w))
    hook = fp.Callback()
    hook.on_step_end = lambda run, step: seen.append(step.number)
    with block(callbacks=[hook]):
        seen, w, target = [], jnp.zeros(4), jnp.ones(4)
        w = pulled(pulled(w, target), target)
        assert seen == [1, 2]


def test_a_slow_loader_and_a_save_get_their_time_and_other_work_does_not(block):
    def batches():
        for _ in range(6):
            time.sleep(0.05)
            yield X

    def save_weights():
        time.sleep(0.1)

    with block() as job:
        state = fit(fresh(), 3)
        for x in batches():
            state = jax.block_until_ready(train_step(state, x))[0]
        save_weights()
        state = fit(state, 1)
    with block() as other:
        for _ in range(4):
            state = jax.block_until_ready(fit(state, 1))
            time.sleep(0.05)
    seconds = job.goodput["seconds"]
    assert seconds["data_wait"] > 0.1 and seconds["checkpoint_save"] > 0
    assert other.goodput["seconds"]["data_wait"] == 0


def test_a_scripts_own_saves_count_once_each_with_or_without_orbax(block, tmp_path):
    def save_checkpoint(state, number):
        time.sleep(0.1)
        if number % 2:
            ocp.PyTreeCheckpointer().save(tmp_path / f"own{number}", {"w": np.zeros(2)})

    with block() as job:
        state = fit(fresh(), 3)
        for number in range(4):
            save_checkpoint(jax.block_until_ready(state), number)
            state = fit(state, 2)
    assert job.checkpoint_advice["saves"] == 4


def test_a_step_with_no_gradient_is_stored_at_once_and_gives_way_to_one_that_has(block, tmp_path):
    drift = jax.jit(lambda w, x: (w + 1, x.sum()))
    with block(callbacks=None) as job:
        fit(jnp.zeros(4), 30, drift)
        deadline = time.monotonic() + 60
        while fp.load_job(tmp_path / "job").summary()["step"] != 30:
            assert time.monotonic() < deadline
            time.sleep(0.02)
        fit(fresh(), 4)
    assert (job.name, job.spans, len(curve(job, "loss"))) == ("job", [(0, 4)], 4)


def test_an_error_in_a_hook_is_the_users_own(block):
    class Stop(fp.Callback):
        def on_step_end(self, run, step):
            if step.number == 3:
                run.request_stop()

    with pytest.raises(RuntimeError, match="cannot be stopped"), block(callbacks=[Stop()]):
        fit(fresh(), 5)


def test_a_nan_stops_nothing_and_the_run_takes_spans_and_logs(tmp_path):
    with fp.observe(output_dir=tmp_path, callbacks=[fp.HealthCallback()]) as run:
        state = {"w": jnp.full(4, jnp.nan), "step": jnp.int32(20)}
        for number in range(21, 26):
            state = fit(state, 1)
            run.log({"number": number})
        with run.span("plots"):
            run.log({"mine": 2.0})
    job = fp.load_job(run.info.directory)
    assert (job.summary()["step"], job.metrics()[-1]["mine"]) == (25, 2.0)
    assert [(row["step"], row["number"]) for row in job.metrics()] == [
        (n, n) for n in range(21, 26)
    ]
    assert job.summary()["status"] == "finished" and job.summary()["goodput"]["seconds"]["plots"]


def test_after_a_fault_of_ours_the_run_still_takes_the_scripts_logs(tmp_path, monkeypatch, capsys):
    with fp.observe(output_dir=tmp_path, callbacks=[]) as run:
        fit(fresh(), 3)
        monkeypatch.setattr(stepper.Stepper, "after", None)
        with run.span("first"):
            fit(fresh(), 3)
        with run.span("second"):
            run.log({"mine": 1.0})
    assert "no longer observed" in capsys.readouterr().err
    assert fp.load_job(run.info.directory).summary()["step"] == 3


def test_a_block_on_another_thread(block):
    def train():
        with block() as job:
            fit(fresh(), 4)
        steps.append(job.step)

    steps, thread = [], threading.Thread(target=train)
    thread.start()
    thread.join()
    assert steps == [4]


def test_mistakes_are_refused_before_the_block(block, tmp_path):
    for options, error, words in [
        ({"callbacks": [fp.CheckpointCallback(every=5)]}, ValueError, "neither saves nor restores"),
        ({"callbacks": [fp.HealthCallback(on_hang="exit")]}, ValueError, "never stops"),
        ({"callbacks": [fp.MetricsCallback]}, TypeError, r"MetricsCallback\(\)"),
        ({"start_step": -1}, ValueError, "start_step"),
        ({"step_function": 3}, TypeError, "step_function"),
        ({"output_dir": f"{__file__}/runs"}, OSError, "another output_dir"),
    ]:
        with pytest.raises(error, match=words):
            fp.observe(**{"output_dir": tmp_path, **options})
    with block(step_function=train_step) as job:
        with pytest.raises(RuntimeError, match="Another observe"), block():
            pass
        fit(fresh(), 3)
    assert job.step == 3
