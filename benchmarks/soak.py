"""Kills a two-process job again and again while its bucket fails, and checks that nothing is lost.

    python benchmarks/soak.py [--kills N] [--seed N]

It checks correctness, not speed, and exits with 1 at the first thing that is wrong. The seed fixes
what is aimed at, not where a kill lands. The emulator comes with the `test` extra.
"""

import argparse
import collections
import contextlib
import hashlib
import itertools
import math
import os
import random
import signal
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.multihost_utils import process_allgather
from jax.sharding import NamedSharding, PartitionSpec

import flax_profiling as fp

sys.path.append(str(Path(__file__).parents[1] / "tests"))
import processes
from gcs import Bucket, Emulator
from helpers import tensorboard_scalars, traced_steps, wait_until

SAVE_EVERY = 20
KEEP = 2
CAPTURE_EVERY = 15
SHAPE = (256, 256)
MOMENTS = ("start-up", "step", "save", "capture", "upload")
# Everything but the checkpoints, whose failure is meant to end a job.
RECORDS = r"^soak/(soak-\d|plugins)/"


@jax.jit(donate_argnums=0)
def train_step(state: Any, batch: int) -> tuple[Any, Any]:
    """Any step that is left out, repeated or given other data changes the result."""
    key, noise = jax.random.split(state["key"])
    weights = state["weights"]
    weights = jnp.sin(3 * weights + weights.mean() + batch) + jax.random.normal(noise, SHAPE)
    return {"key": key, "weights": weights}, {"loss": weights.mean()}


def first_state() -> Any:
    mesh = jax.sharding.Mesh(np.array(jax.devices()), ("data",))
    whole, split = NamedSharding(mesh, PartitionSpec()), NamedSharding(mesh, PartitionSpec("data"))
    return jax.jit(
        lambda: {"key": jax.random.key(0), "weights": jnp.zeros(SHAPE)},
        out_shardings={"key": whole, "weights": split},
    )()


def digest(state: Any) -> str:
    return hashlib.sha256(process_allgather(state["weights"], tiled=True).tobytes()).hexdigest()


class Announce(fp.Callback):
    """Added last, so that it speaks before a save begins and after a capture has."""

    def on_run_begin(self, run: fp.Run) -> None:
        self.steps = 0
        processes.say("start-up")

    def on_step_end(self, run: fp.Run, step: fp.Step) -> None:
        self.steps += 1
        if self.steps == 1:
            processes.say("step")
        if self.steps == CAPTURE_EVERY + 2:
            processes.say("capture")
        if step.number % SAVE_EVERY == 0:
            processes.say("save")


def train(url: str, max_steps: int | None) -> list[Any]:
    def batches(done: int) -> Iterator[int]:
        for batch in itertools.count(done):
            time.sleep(0.02)
            yield batch

    callbacks = [
        fp.CheckpointCallback(every=SAVE_EVERY, keep=KEEP),
        fp.ProfileCallback(num_steps=3, every=CAPTURE_EVERY, all_processes=True),
        fp.MetricsCallback(),
        fp.GoodputCallback(upload_interval_seconds=1),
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


def kill_once(bucket: Bucket, dice: random.Random) -> tuple[str, str, str]:
    moment, number = dice.choice(MOMENTS), dice.choice([signal.SIGKILL, signal.SIGTERM])
    victim, fault = dice.randrange(2), "nothing"
    with processes.Processes(train, bucket.url, None, count=2) as job:
        job.wait_for("start-up" if moment == "start-up" else "step", victim)
        if moment == "upload":
            held = bucket.hang(match=f"soak-{victim}", kinds=["upload"])
            wait_until(lambda: held.hits)
        if moment != "start-up":
            fault = break_store(bucket, dice)
        if moment in ("save", "capture"):
            job.wait_for(moment, victim)
        time.sleep(dice.uniform(0, {"step": 2.0, "capture": 0.1}.get(moment, 0.6)))
        assert [child.poll() for child in job.children] == [None, None], job.output(victim)
        job.signal(number, victim)
        # The scheduler leaves the other process a moment, or the store comes back.
        time.sleep(dice.uniform(0, 2))
        if number == signal.SIGTERM:
            bucket.heal()
            first, second = job.results()
            assert first[:3] == second[:3] and first[0] == "preempted", (first, second)
            assert first[1] == max(saved_steps(bucket), default=0), "the last step is not saved"
    bucket.heal()
    return number.name, moment, fault


def saved_steps(bucket: Bucket) -> list[int]:
    paths = [name.split("/")[2:] for name in bucket.names("soak/checkpoints/")]
    return sorted(int(path[0]) for path in paths if path[1:] == ["commit_success.txt"])


def read_summary(bucket: Bucket) -> dict[str, Any]:
    summary = fp.load_job(f"{bucket.url}/soak").summary()
    seconds, history = summary["goodput"]["seconds"], summary["history"]
    wall = history[-1]["end_time"] - history[0]["start_time"] if history else 0.0
    assert min(seconds.values()) >= 0, seconds
    assert abs(math.fsum(seconds.values()) - wall) < 0.001, (seconds, wall)
    assert not [found for found in summary["findings"] if found["kind"] == "internal_error"]
    return summary


def finish(bucket: Bucket, scratch: Path, began: float) -> None:
    last = max(saved_steps(bucket), default=0) + SAVE_EVERY + 5
    first, second = processes.run(train, bucket.url, last, count=2)
    summary = read_summary(bucket)
    expected, losses = processes.run(train_unbroken, last, count=2)[0]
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

    goodput, by_this_clock = summary["goodput"], first[3] - began
    # The job's last record precedes its last uploads.
    assert abs(goodput["wall_seconds"] - by_this_clock) < 5, (goodput, by_this_clock)
    print(f"Step {last} after {summary['attempts']} attempts: the state equals an unbroken job's.")
    print(f"Each step's loss is stored once and is right; {len(traces)} traces open.")
    print(f"Lost steps: {goodput['lost_steps']}.")
    print(f"Categories: {goodput['wall_seconds']:.1f} s. This clock: {by_this_clock:.1f} s.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--kills", type=int, default=50)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    dice = random.Random(options.seed)
    with contextlib.ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        emulator = stack.enter_context(Emulator())
        os.environ.update(
            emulator.environment,
            JAX_PLATFORMS="cpu",
            XDG_CACHE_HOME=str(scratch / "cache"),
            FLAX_PROFILING_STAGING_DIR=str(scratch / "staging"),
        )
        bucket, began = emulator.new_bucket(), time.time()
        counts: collections.Counter[str] = collections.Counter()
        for kill in range(1, options.kills + 1):
            name, moment, fault = kill_once(bucket, dice)
            counts.update([name, moment])
            summary = read_summary(bucket)
            print(
                f"{kill:3} {name} in {moment:8} store: {fault:13} step {summary['step']:5} "
                f"{summary['status']:9} saved {saved_steps(bucket)}",
                flush=True,
            )
        finish(bucket, scratch, began)
        print(", ".join(f"{key} {count}" for key, count in sorted(counts.items())))


if __name__ == "__main__":
    main()
