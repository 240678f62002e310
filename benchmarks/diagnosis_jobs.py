"""The jobs of diagnosis.py. Their steps are asynchronous and end in a collective."""

import contextlib
import time
import timeit

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import flax_profiling as fp
from support.sleepy_device import initial_state, sleepy_step

_HANG_TIMEOUT_SECONDS = 1.0
_HANG_SECONDS = 2.5


class PlantedError(Exception):
    pass


class StepTimes(fp.Callback):
    def __init__(self):
        self.times = []

    def on_event(self, run, event):
        if event["type"] == "step":
            self.times.append(event["time"])


def run_jobs(plans, folder):
    """Returns, for each job, when each of its steps finished."""
    return [run_job(plan, folder) for plan in plans]


def make_step(mesh, seconds, compute=False, slow_seconds=None):
    """Takes `slow_seconds` where `batch["slow"]` is set.

    Both speeds are in one program, since the collectives of two programs need not meet.
    """

    def work(seconds):
        def multiply(state):
            wide = jnp.resize(state, (384, 384))
            wide = jax.lax.fori_loop(0, int(seconds * 400), lambda _, x: jnp.tanh(x @ x), wide)
            return wide[:16, :16]

        return multiply if compute else lambda state: sleepy_step(seconds)(state, None)[0]

    def train_step(state, batch):
        if slow_seconds:
            state = jax.lax.cond(batch["slow"], work(slow_seconds), work(seconds), state)
        else:
            state = work(seconds)(state)
        return state, {"loss": jax.lax.pmean(state.mean() * batch["x"].mean(), "data")}

    specs = (P("data"), P())
    sharded = jax.shard_map(train_step, mesh=mesh, in_specs=specs, out_specs=specs, check_vma=False)
    return jax.jit(sharded)


def run_job(plan, folder):
    kind, seconds = plan["kind"], plan["seconds"]
    mesh = Mesh(np.array(jax.devices()), ("data",))
    state = jax.make_array_from_process_local_data(
        NamedSharding(mesh, P("data")), np.asarray(initial_state())
    )
    extra = _HANG_SECONDS if kind == "hang" else (plan.get("size", 1) - 1) * seconds
    slow_seconds = seconds + extra if plan.get("phase") == "device" else None
    train_step = make_step(mesh, seconds, plan["compute"], slow_seconds)
    usual_batch = {"x": np.ones(4, np.float32), "slow": np.bool_(False)}

    times = StepTimes()
    timeout = _HANG_TIMEOUT_SECONDS if kind == "hang" else None
    callbacks = [times, fp.HealthCallback(hang_timeout_seconds=timeout), fp.MetricsCallback()]
    if kind == "healthy":
        evaluate = make_step(mesh, 3 * seconds)
        callbacks += [
            fp.CheckpointCallback(every=plan["save_every"]),
            fp.EvalCallback(
                lambda state: evaluate(state, usual_batch)[1], every=plan["eval_every"]
            ),
            fp.ProfileCallback(skip_first=50 if plan["capture"] else None),
        ]

    host_extra = extra
    if plan["compute"] and kind != "hang":
        # What a computing step takes depends on the machine and its load.
        took = timeit.repeat(
            lambda: jax.block_until_ready(train_step(state, usual_batch)), number=1
        )
        host_extra *= np.median(took) / seconds

    def strikes(number, phase=None):
        if kind == "healthy" or plan["process"] not in (None, jax.process_index()):
            return False
        lasting = kind in ("slowdown", "input_bound", "straggler")
        due = number >= plan["step"] if lasting else number == plan["step"]
        return due and phase in (None, plan["phase"])

    def delay(number, phase):
        if not (extra and strikes(number, phase)):
            return
        # A delay on the host costs nothing until the steps ahead of it have finished.
        if kind != "input_bound" or number == plan["step"]:
            jax.block_until_ready(state)
        # A loader that waited in every step would be a read of the result, and blamed as one.
        beside_the_step = host_extra * seconds / extra if kind == "input_bound" else 0.0
        time.sleep(host_extra + beside_the_step)

    def batches():
        for number in range(1, plan["steps"] + 1):
            delay(number, "data")
            if kind == "recompile" and strikes(number):
                yield {"x": np.ones(3, np.float32) if plan["phase"] == "shape" else np.ones(4, int)}
            elif kind == "nonfinite" and strikes(number):
                yield {"x": np.full(4, np.nan, np.float32)}
            else:
                yield usual_batch

    run = fp.Run(name=plan["name"], output_dir=folder, callbacks=callbacks)
    with contextlib.suppress(PlantedError), run:
        state = run.restore(state)
        for number, batch in enumerate(run.batches(batches()), 1):
            delay(number, "between_steps")
            with run.step() as step:
                delay(number, "dispatch")
                if kind == "crash" and strikes(number):
                    raise PlantedError
                slow = np.bool_(strikes(number, "device"))
                state, metrics = train_step(state, {**batch, "slow": slow})
                step.report(metrics, state=state)
    return times.times
