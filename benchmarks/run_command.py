"""What `flax-profiling run` adds to a step, beside what a `Run` with the same callbacks adds.

python benchmarks/run_command.py --rounds 5
"""

import argparse
import contextlib
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import jax
import jax.numpy as jnp
from harness import describe_machine

import flax_profiling as fp

# The first capture and its summary are over by then.
_WARM_UP_SECONDS = 3.0
_LIMIT = 1.5


def train(scalars, steps, with_run):
    """Prints the seconds a step, by a stopwatch in the loop."""

    def loss_of(params, x):
        for weights in params:
            x = jnp.tanh(x @ weights)
        return jnp.mean(x**2)

    @jax.jit
    def train_step(params, x):
        loss, grads = jax.value_and_grad(loss_of)(params, x)
        metrics = {f"loss{number or ''}": loss + number for number in range(scalars)}
        return jax.tree.map(lambda value, grad: value - 1e-3 * grad, params, grads), metrics

    def plain(params):
        return train_step(params, x)[0]

    def in_run(params):
        with run.step() as step:
            params, metrics = train_step(params, x)
            step.report(metrics, state=params)
        return params

    params, x = [jnp.eye(8) for _ in range(10)], jnp.ones((8, 8))
    with contextlib.ExitStack() as stack:
        if with_run:
            callbacks = [fp.ProfileCallback(), fp.MetricsCallback(), fp.GoodputCallback()]
            callbacks.append(fp.HealthCallback(stop_on_nonfinite=()))
            run = stack.enter_context(fp.Run(callbacks=callbacks))
        advance = in_run if with_run else plain
        params = advance(advance(params))
        began = time.perf_counter()
        while time.perf_counter() < began + _WARM_UP_SECONDS:
            params = jax.block_until_ready(advance(params))
        began = time.perf_counter()
        for _ in range(steps):
            params = advance(params)
        jax.block_until_ready(params)
        print((time.perf_counter() - began) / steps)


def timed(variant, scalars, steps):
    command = ["-m", "flax_profiling", "run"] if variant == "command" else []
    words = [Path(__file__).resolve(), "--steps", steps, "--child", scalars, int(variant == "Run")]
    with tempfile.TemporaryDirectory() as folder:
        words = [sys.executable, *command, *map(str, words)]
        done = subprocess.run(words, cwd=folder, capture_output=True, text=True, check=True)
        if variant != "bare":
            assert fp.load_job(next(Path(folder).glob("*runs/*"))).summary()["step"] > steps
    return float(done.stdout.split()[0]) * 1e6


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--steps", type=int, default=20_000)
    parser.add_argument("--child", nargs=2, type=int, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.child:
        return train(options.child[0], options.steps, options.child[1])
    print(describe_machine())
    ratios = []
    for scalars in (10, 0):
        samples = {"bare": [], "Run": [], "command": []}
        for number in range(options.rounds):
            for variant in list(samples)[:: -1 if number % 2 else 1]:
                samples[variant].append(timed(variant, scalars, options.steps))
        bare, run, command = map(statistics.median, samples.values())
        ratios.append((command - bare) / (run - bare))
        print(
            f"{scalars:2} scalars: a bare step takes {bare:.0f} µs. Run adds {run - bare:.0f} µs, "
            f"and the command {command - bare:.0f} µs: {ratios[-1]:.2f} times as much."
        )
    return int(max(ratios) > _LIMIT)


if __name__ == "__main__":
    sys.exit(main())
