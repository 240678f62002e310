"""What logging ten scalars at every step adds to a very short step, beside other ways to do it.

    python benchmarks/overhead.py [--steps N] [--rounds N]

The library should add at most 1/15 of the wall time that tensorboardX adds.
Keras and CLU join in when the `benchmark` extra is installed.
"""

import argparse
import contextlib
import functools
import importlib.util
import io
import itertools
import logging
import os
import tempfile
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
from harness import Variant, added, describe_machine, print_by_thread, thread_seconds, timed

import flax_profiling as fp

OURS = "flax_profiling"


class Loops:
    def __init__(self, steps: int, scalars: int = 10) -> None:
        self.steps = steps
        self.state = jnp.full((96, 96), 0.01, jnp.float32)

        @jax.jit
        def step(state: jax.Array, batch: int) -> tuple[jax.Array, dict[str, jax.Array]]:
            state = jnp.sin(state @ state + 0.1) / 10
            values = state.ravel()[:scalars] + state.mean()
            return state, {f"metric{index}": values[index] for index in range(scalars)}

        self.step = step

    def loop(self, log: Callable[[int, dict[str, Any]], object] | None = None) -> None:
        state = self.state
        for number in range(1, self.steps + 1):
            state, metrics = self.step(state, 0)
            if log:
                log(number, metrics)
        state.block_until_ready()

    def bare(self, folder: Path) -> None:
        self.loop()

    def ours(self, folder: Path, batches: Iterable[int] | None = None) -> None:
        callbacks = [
            # The window lies past the last step, so this is the cost between captures.
            fp.ProfileCallback(skip_first=self.steps + 1),
            fp.MetricsCallback(),
            fp.GoodputCallback(),
        ]
        trainer = fp.Trainer(self.step, name="job", output_dir=folder, callbacks=callbacks)
        trainer.fit(self.state, batches or itertools.repeat(0, self.steps))

    def print_profile(self, folder: Path) -> None:
        steps, used = 5 * self.steps, Counter[str]()

        def batches() -> Iterator[int]:
            before = thread_seconds()
            yield from itertools.repeat(0, steps)
            used.update(thread_seconds() - before)

        with contextlib.redirect_stdout(io.StringIO()):
            self.ours(folder, batches())
        before = thread_seconds()
        for _ in range(5):
            self.loop()
        print_by_thread(used - (thread_seconds() - before), steps)

    def tensorboardx(self, folder: Path, late: bool = False) -> None:
        from tensorboardX import SummaryWriter

        waiting: list[tuple[int, dict[str, Any]]] = []

        def write(number: int, metrics: dict[str, Any]) -> None:
            for tag, value in metrics.items():
                writer.add_scalar(tag, float(value), number)

        def write_the_one_before(number: int, metrics: dict[str, Any]) -> None:
            if waiting:
                write(*waiting.pop())
            waiting.append((number, metrics))

        with SummaryWriter(str(folder)) as writer:
            self.loop(write_the_one_before if late else write)
            if waiting:
                write(*waiting.pop())

    def keras(self, folder: Path) -> None:
        os.environ.setdefault("KERAS_BACKEND", "jax")
        import keras

        callback = keras.callbacks.TensorBoard(str(folder), update_freq=1, write_graph=False)
        callback.set_model(keras.Sequential([keras.Input((1,)), keras.layers.Identity()]))
        callback.on_train_begin()

        def log(number: int, metrics: dict[str, Any]) -> None:
            callback.on_train_batch_begin(number)
            callback.on_train_batch_end(number, {tag: float(v) for tag, v in metrics.items()})

        self.loop(log)
        callback.on_train_end()

    def clu(self, folder: Path) -> None:
        from clu import metric_writers

        writer = metric_writers.AsyncWriter(metric_writers.SummaryWriter(str(folder)))
        self.loop(writer.write_scalars)
        writer.close()

    def check_nothing_is_dropped(self, folder: Path) -> None:
        self.ours(folder)
        job = fp.load_job(folder / "job")
        if len(job.metrics()) != self.steps or job.summary()["findings"]:
            raise SystemExit(f"The run lost steps or has findings: {job.summary()['findings']}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=4000)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    logging.getLogger("flax_profiling").setLevel(logging.ERROR)  # The window that never comes.
    loops = Loops(options.steps)
    variants: dict[str, Variant] = {
        OURS: loops.ours,
        "tensorboardX add_scalar": loops.tensorboardx,
        "the same, one step late": functools.partial(loops.tensorboardx, late=True),
    }
    if all(map(importlib.util.find_spec, ("tensorflow", "keras"))):
        variants |= {"Keras TensorBoard callback": loops.keras, "CLU async writer": loops.clu}
    print(describe_machine())
    results = added(loops.bare, variants, options.rounds)
    timed(loops.check_nothing_is_dropped)
    print(f"{'µs a step':<30}{'wall':>8}{'CPU':>8}")
    for name, seconds in results.items():
        wall, cpu = (1e6 * value / options.steps for value in seconds)
        print(f"{name if name == 'bare' else '+ ' + name:<30}{wall:8.0f}{cpu:8.0f}")
    peers = [seconds for name, seconds in results.items() if name not in ("bare", OURS)]
    for index, clock in enumerate(("wall", "CPU")):
        share = results[OURS][index] / min(peer[index] for peer in peers)
        inverse = f", or 1/{1 / share:.1f}," if share > 0 else ""
        print(f"{OURS} adds {share:.3f}{inverse} of the cheapest peer's {clock} time")
    print("CPU time that it adds, by thread:")
    with tempfile.TemporaryDirectory() as folder:
        loops.print_profile(Path(folder))


if __name__ == "__main__":
    main()
