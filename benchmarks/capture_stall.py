"""How long one 20-step capture blocks the training thread, beyond waiting for the device.

python benchmarks/capture_stall.py [--rounds N]
"""

import argparse
import functools
import itertools
import statistics
import time
from pathlib import Path

import flax.linen as nn
import jax
import jax.numpy as jnp
from harness import describe_machine, timed

import flax_profiling as fp

STEPS = 20
MODEL = nn.Sequential([layer for _ in range(8) for layer in (nn.Dense(128), nn.gelu)])
BATCH = jnp.ones((64, 128))


@jax.jit
def step(params: dict, batch: jax.Array) -> tuple[dict, dict]:
    loss, grads = jax.value_and_grad(lambda p: MODEL.apply(p, batch).var())(params)
    return jax.tree.map(lambda p, g: p - 0.01 * g, params, grads), {"loss": loss}


def by_hand(params: dict, python_level: int, blocked: list[float], folder: Path) -> None:
    options = jax.profiler.ProfileOptions()
    options.python_tracer_level = python_level
    began = time.perf_counter()
    jax.profiler.start_trace(folder, profiler_options=options)
    starting = time.perf_counter() - began
    for number in range(STEPS):
        with jax.profiler.StepTraceAnnotation("train", step_num=number):
            params, _ = step(params, BATCH)
    jax.block_until_ready(params)
    began = time.perf_counter()
    jax.profiler.stop_trace()
    blocked.append(starting + time.perf_counter() - began)


def ours(params: dict, blocked: list[float], folder: Path) -> None:
    callbacks = [fp.ProfileCallback(num_steps=STEPS, strict=True)]
    trainer = fp.Trainer(step, output_dir=folder, callbacks=callbacks)
    summary = fp.load_job(
        trainer.fit(params, itertools.repeat(BATCH, 3 * STEPS)).directory
    ).summary()
    if summary["captures"][0]["summary"]["steps"] != list(range(2, 2 + STEPS)):
        raise SystemExit("The capture does not hold its steps.")
    blocked.append(summary["goodput"]["seconds"]["profiler"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=9)
    rounds = parser.parse_args().rounds
    params = MODEL.init(jax.random.key(0), BATCH)
    jax.block_until_ready(step(params, BATCH))
    variants = {
        "flax_profiling": functools.partial(ours, params),
        "start_trace and stop_trace": functools.partial(by_hand, params, 1),
        "the same, without the Python tracer": functools.partial(by_hand, params, 0),
    }
    blocked: dict[str, list[float]] = {name: [] for name in variants}
    print(describe_machine())
    for _ in range(rounds):
        for name, variant in variants.items():
            timed(functools.partial(variant, blocked[name]))
    medians = {name: statistics.median(times) for name, times in blocked.items()}
    for name, seconds in medians.items():
        print(f"{name:<38}{seconds * 1e3:8.1f} ms")
    first, *peers = medians.values()
    print(f"flax_profiling blocks for {first / min(peers):.3f} of the cheaper peer's time")


if __name__ == "__main__":
    main()
