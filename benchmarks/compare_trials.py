"""How often `flax-profiling compare` flags a planted slowdown, and how often it flags nothing.

    python benchmarks/compare_trials.py [--trials 20] [--steps 100]

Each trial trains real jobs in random order: a base, an identical one, and slower ones that take 10%
longer a step. In the waiting loop each phase is a sleep, and one job is slower in each. The
computing loop multiplies matrices, so it feels whatever else runs on the host.
"""

import argparse
import functools
import itertools
import os
import random
import sys
import tempfile
import time
from collections import Counter, defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp

import flax_profiling as fp
from flax_profiling._job.compare import compare, measure

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from support.sleepy_device import initial_state, sleepy_step

PHASES = ("data", "between_steps", "dispatch", "device")
PHASE_SECONDS = 0.002
LOSS = 0.1

Loop = Callable[[fp.Run], None]


def waiting_loop(slower: str = "", extra: float = 0.0) -> Loop:
    seconds = {phase: PHASE_SECONDS + extra * (phase == slower) for phase in PHASES}
    device_step = sleepy_step(seconds["device"])

    def loop(run: fp.Run) -> None:
        state = initial_state()
        for _ in run.batches(time.sleep(seconds["data"]) for _ in itertools.count()):
            with run.step() as step:
                time.sleep(seconds["dispatch"])
                state, metrics = device_step(state, 0)
                step.report(metrics)
            # Reading the result lines the phases up, so that none hides behind the device.
            state.block_until_ready()
            time.sleep(seconds["between_steps"])

    return loop


def computing_loop(products: int) -> Loop:
    @jax.jit
    def device_step(state: jax.Array) -> tuple[jax.Array, jax.Array]:
        state = jax.lax.fori_loop(0, products, lambda _, x: jnp.tanh(x @ x), state)
        return state, state.mean()

    def loop(run: fp.Run) -> None:
        state = jnp.ones((256, 256))
        for _ in run.batches(itertools.count()):
            with run.step() as step:
                state, loss = device_step(state)
                step.report({"loss": loss})

    return loop


def train(loop: Loop, folder: str, name: str, steps: int) -> Any:
    with fp.Run(name=name, output_dir=folder, max_steps=steps) as run:
        loop(run)
    return measure(*fp.load_job(run.info.directory)._open())


def run_trials(title: str, loops: dict[str, Loop], folder: str, trials: int, steps: int) -> None:
    verdicts: defaultdict[str, Counter[str]] = defaultdict(Counter)
    named: Counter[str] = Counter()
    for trial in range(trials):
        job = functools.partial(train, folder=f"{folder}/{title}{trial}", steps=steps)
        sides = {name: job(loops[name], name=name) for name in random.sample([*loops], len(loops))}
        for name in list(loops)[1:]:
            result = compare(sides["base"], sides[name], threshold=0.05)
            verdicts[name][result["verdict"]] += 1
            named[name] += result["phase"] == name
    print(f"The {title} loop, at a load average of {os.getloadavg()[0]:.1f}")
    for name, counts in verdicts.items():
        phase = f", with its phase in {named[name]}" if name in PHASES else ""
        print(f"  {name}: flagged in {counts['slower']} of {trials}{phase}; {dict(counts)}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=20)
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--keep", metavar="DIR", help="leave the jobs in this folder")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder = options.keep or scratch
        # Sleeps run over, so the loss is a share of the interval as measured.
        usual = train(waiting_loop(), folder, "usual", options.steps)
        extra = LOSS * usual.figures["step_interval_seconds"]
        waiting = {name: waiting_loop(name, extra) for name in ("base", "identical", *PHASES)}
        run_trials("waiting", waiting, folder, options.trials, options.steps)
        work = {"base": 20, "identical": 20, "device": round(20 * (1 + LOSS))}
        computing = {name: computing_loop(products) for name, products in work.items()}
        run_trials("computing", computing, folder, options.trials, options.steps)


if __name__ == "__main__":
    main()
