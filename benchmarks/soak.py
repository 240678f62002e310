"""Stops a two-process job again and again while its bucket fails, and checks that nothing is lost.

    python benchmarks/soak.py [--stops N] [--seed N]

It checks correctness, not speed, and exits with 1 at the first thing that is wrong. The seed fixes
what is aimed at, not where a stop lands. The emulator comes with the `test` extra.
"""

import argparse
import collections
import contextlib
import functools
import hashlib
import itertools
import math
import multiprocessing
import os
import random
import signal
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.multihost_utils import process_allgather
from jax.sharding import NamedSharding, PartitionSpec

import flax_profiling as fp

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from support import fork_server, processes
from support.gcs import Bucket, Emulator
from support.helpers import tensorboard_scalars, traced_steps, wait_until

SAVE_EVERY = 20
KEEP = 2
CAPTURE_EVERY = 15
SHAPE = (256, 256)
# Compiling the default generator would take half of each attempt's time.
KEY_KIND = "unsafe_rbg"
MOMENTS = ("start-up", "step", "save", "capture", "upload")
# Each process leads a group with its loader's workers, as it would on a machine of its own.
STOPS = {
    "SIGKILL": (signal.SIGKILL, "process"),
    "SIGTERM": (signal.SIGTERM, "process"),
    "SIGTERM to a group": (signal.SIGTERM, "group"),
    "SIGTERM to all": (signal.SIGTERM, "all"),
    "Ctrl-C": (signal.SIGINT, "all"),
}
STATUSES = {signal.SIGTERM: "preempted", signal.SIGINT: "interrupted"}
STOP_WEIGHTS = (3, 2, 1, 2, 2)
# What each attempt would import for itself.
IMPORTS = (
    "soak",
    "gcsfs",
    "google.cloud.storage_control_v2",
    "psutil",
    "tensorboardX",
    "flax_profiling._run.trainer",
    "flax_profiling._checkpoint.archive",
    "flax_profiling._storage.bucket.store",
)
# Everything but the checkpoints, whose failure is meant to end a job.
RECORDS = r"^soak/(soak-\d|plugins)/"


@jax.jit(donate_argnums=0)
def train_step(state: Any, batch: int) -> tuple[Any, Any]:
    """Any step that is left out, repeated or given other data changes the result."""
    key, noise = jax.random.split(state["key"])
    weights = state["weights"]
    weights = jnp.sin(3 * weights + weights.mean() + batch) + jax.random.uniform(noise, SHAPE)
    return {"key": key, "weights": weights}, {"loss": weights.mean()}


def first_state() -> Any:
    mesh = jax.sharding.Mesh(np.array(jax.devices()), ("data",))
    whole, split = NamedSharding(mesh, PartitionSpec()), NamedSharding(mesh, PartitionSpec("data"))
    return jax.jit(
        lambda: {"key": jax.random.key(0, impl=KEY_KIND), "weights": jnp.zeros(SHAPE)},
        out_shardings={"key": whole, "weights": split},
    )()


def digest(state: Any) -> str:
    return hashlib.sha256(process_allgather(state["weights"], tiled=True).tobytes()).hexdigest()


class Announce(fp.Callback):
    """Added last, so that it speaks before a save begins and after a capture has."""

    def on_run_begin(self, run: fp.Run) -> None:
        self.steps = 0
        processes.say("start-up")

    def on_step_begin(self, run: fp.Run, step: fp.Step) -> None:
        if self.steps and run.completed_steps % SAVE_EVERY == 0:
            processes.say("saving", run.completed_steps)

    def on_step_end(self, run: fp.Run, step: fp.Step) -> None:
        self.steps += 1
        if self.steps == 1:
            processes.say("step")
        if self.steps == CAPTURE_EVERY + 2:
            processes.say("capture")
        if step.number % SAVE_EVERY == 0:
            processes.say("save")


def load(index: int) -> int:
    time.sleep(0.02)
    return index


def batches(done: int) -> Iterator[int]:
    """From two worker processes, which run a few batches ahead."""
    # Forked workers would inherit JAX's handler and outlive a SIGTERM. Spawned ones do not.
    mortal = functools.partial(signal.signal, signal.SIGTERM, signal.SIG_DFL)
    with ProcessPoolExecutor(2, multiprocessing.get_context("fork"), mortal) as pool:
        ahead = collections.deque(pool.submit(load, index) for index in range(done, done + 3))
        for index in itertools.count(done + 3):
            ahead.append(pool.submit(load, index))
            yield ahead.popleft().result()


def train(url: str, max_steps: int | None) -> list[Any]:
    callbacks = [
        fp.CheckpointCallback(every=SAVE_EVERY, keep=KEEP),
        fp.ProfileCallback(num_steps=3, every=CAPTURE_EVERY, all_processes=True),
        fp.MetricsCallback(),
        fp.GoodputCallback(upload_interval_seconds=0.5),
        Announce(),
    ]
    trainer = fp.Trainer(train_step, name="soak", output_dir=url, callbacks=callbacks)
    result = trainer.fit(first_state(), batches, max_steps=max_steps)
    return [result.stop_reason, result.step, digest(result.state), time.time()]


def train_unbroken(steps: int) -> list[Any]:
    state, losses = first_state(), []
    for batch in range(steps):
        state, metrics = train_step(state, batch)
        losses.append(float(metrics["loss"]))
    return [digest(state), losses]


def break_store(bucket: Bucket, dice: random.Random) -> str:
    faults = {
        "nothing": lambda: None,
        "503": lambda: bucket.fail(503, match=RECORDS, times=dice.randint(1, 12)),
        "429": lambda: bucket.fail(429, match=RECORDS, times=dice.randint(1, 12)),
        "outage": lambda: bucket.fail(503, match=RECORDS),
        "lost answers": lambda: bucket.lose_answers(match=RECORDS, times=dice.randint(1, 6)),
        "slow": lambda: bucket.hang(dice.uniform(0.1, 1.0), match=RECORDS),
        "503 in a save": lambda: bucket.fail(503, match="checkpoints/", times=2),
    }
    name = dice.choice(list(faults))
    faults[name]()
    return name


def send(job: processes.Processes, stop: str, victim: int) -> None:
    number, target = STOPS[stop]
    if target == "process":
        job.signal(number, victim)
    else:
        for child in job.children if target == "all" else [job.children[victim]]:
            child.signal_group(number)


def stop_once(
    server: fork_server.Server, bucket: Bucket, dice: random.Random
) -> tuple[str, str, str]:
    moment, stop = dice.choice(MOMENTS), dice.choices(list(STOPS), STOP_WEIGHTS)[0]
    victim, fault, number = dice.randrange(2), "nothing", STOPS[stop][0]
    with (
        processes.Processes(train, bucket.url, None, count=2, server=server) as job,
        explained(job, stop, moment),
    ):
        for process in range(2):
            job.wait_for("start-up" if moment == "start-up" else "step", process)
        if moment == "upload":
            held = bucket.hang(match=f"soak-{victim}", kinds=["upload"])
            wait_until(lambda: held.hits)
        if moment != "start-up":
            fault = break_store(bucket, dice)
        if moment in ("save", "capture"):
            job.wait_for(moment, victim)
        time.sleep(dice.uniform(0, {"step": 0.8, "capture": 0.05}.get(moment, 0.3)))
        assert [child.poll() for child in job.children] == [None, None], "it ended by itself"
        begun = min(max(job.said("saving", process), default=0) for process in range(2))
        send(job, stop, victim)
        # The scheduler leaves the other process a moment, or the store comes back.
        time.sleep(dice.uniform(0, 0.5))
        if number != signal.SIGKILL:
            bucket.heal()
        if number == signal.SIGTERM:
            first, second = job.results()
            assert first[:3] == second[:3] and first[0] == "preempted", (first, second)
            assert first[1] == max(saved_steps(bucket), default=0), "the last step is not saved"
        elif number == signal.SIGINT:
            assert all(job.wait()), "an interrupted process reported success"
            assert begun <= max(saved_steps(bucket), default=0), f"the save of {begun} was dropped"
    bucket.heal()
    return stop, moment, fault


@contextlib.contextmanager
def explained(job: processes.Processes, stop: str, moment: str) -> Iterator[None]:
    try:
        yield
    except AssertionError as error:
        error.add_note(f"{stop} in {moment}")
        for process in range(2):
            if f"--- process {process}" not in str(error):
                error.add_note(f"--- process {process} ---\n{job.output(process)[-6000:]}")
        raise


def saved_steps(bucket: Bucket) -> list[int]:
    paths = [name.split("/")[2:] for name in bucket.names("soak/checkpoints/")]
    return sorted(int(path[0]) for path in paths if path[1:] == ["commit_success.txt"])


def paused_seconds(history: list[dict[str, Any]]) -> float:
    """A job that somebody interrupted is not waiting to run, so goodput leaves that time out."""
    return sum(
        later["start_time"] - earlier["end_time"]
        for earlier, later in itertools.pairwise(history)
        if earlier["status"] == "interrupted"
    )


def read_summary(bucket: Bucket) -> dict[str, Any]:
    summary = fp.load_job(f"{bucket.url}/soak").summary()
    seconds, history = summary["goodput"]["seconds"], summary["history"]
    wall = history[-1]["end_time"] - history[0]["start_time"] if history else 0.0
    wall -= paused_seconds(history)
    assert min(seconds.values()) >= 0, seconds
    assert abs(math.fsum(seconds.values()) - wall) < 0.001, (seconds, wall)
    assert not [found for found in summary["findings"] if found["kind"] == "internal_error"]
    return summary


def finish(server: fork_server.Server, bucket: Bucket, scratch: Path, began: float) -> None:
    last = max(saved_steps(bucket), default=0) + SAVE_EVERY + 5
    with processes.Processes(train, bucket.url, last, count=2, server=server) as job:
        first, second = job.results()
    summary = read_summary(bucket)
    with processes.Processes(train_unbroken, last, count=2, server=server) as job:
        expected, losses = job.results()[0]
    assert first[:3] == second[:3] == ["max_steps", last, expected], "the final state differs"
    assert (summary["status"], summary["step"]) == ("finished", last)

    truth = list(enumerate(losses, 1))
    rows = fp.load_job(f"{bucket.url}/soak").metrics()
    assert [(row["step"], row["loss"]) for row in rows if "loss" in row] == truth, "log differs"
    copy = bucket.download("soak", scratch / "copy")
    assert tensorboard_scalars(copy / "soak-0")["loss"] == truth, "TensorBoard differs"
    traces = list(copy.glob("plugins/profile/*/*.xplane.pb"))
    assert all(map(traced_steps, traces)), "a trace is empty"
    for capture in summary["captures"]:
        for file in capture["files"]:
            assert (copy / file.removeprefix(f"{bucket.url}/soak/")).exists(), f"{file} is missing"
    assert sorted(map(int, os.listdir(copy / "checkpoints"))) == saved_steps(bucket)
    assert len(saved_steps(bucket)) == KEEP

    goodput, by_this_clock = (
        summary["goodput"],
        first[3] - began - paused_seconds(summary["history"]),
    )
    # The job's last record precedes its last uploads.
    assert abs(goodput["wall_seconds"] - by_this_clock) < 5, (goodput, by_this_clock)
    print(f"Step {last} after {summary['attempts']} attempts: the state equals an unbroken job's.")
    print(f"Each step's loss is stored once and is right; {len(traces)} traces open.")
    print(f"Lost steps: {goodput['lost_steps']}.")
    print(f"Categories: {goodput['wall_seconds']:.1f} s. This clock: {by_this_clock:.1f} s.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--stops", "--kills", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    dice = random.Random(options.seed)
    with contextlib.ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        emulator = stack.enter_context(Emulator())
        os.environ.update(
            emulator.environment,
            JAX_PLATFORMS="cpu",
            JAX_NUM_CPU_DEVICES="1",
            PYTHONPATH=os.pathsep.join(sys.path),  # The server imports this file.
            XDG_CACHE_HOME=str(scratch / "cache"),
            FLAX_PROFILING_STAGING_DIR=str(scratch / "staging"),
        )
        server = stack.enter_context(fork_server.Server(*IMPORTS))
        bucket, began = emulator.new_bucket(), time.time()
        counts: collections.Counter[str] = collections.Counter()
        for number in range(1, options.stops + 1):
            started = time.monotonic()
            name, moment, fault = stop_once(server, bucket, dice)
            counts.update([name, moment])
            summary = read_summary(bucket)
            print(
                f"{number:3} {name:18} in {moment:8} store: {fault:13} step {summary['step']:5} "
                f"{summary['status']:9} saved {saved_steps(bucket)} "
                f"{time.monotonic() - started:.1f} s",
                flush=True,
            )
            if expected := STATUSES.get(STOPS[name][0]):
                assert summary["status"] == expected, summary["history"][-1]
        finish(server, bucket, scratch, began)
        print(", ".join(f"{key} {count}" for key, count in sorted(counts.items())))


if __name__ == "__main__":
    main()
