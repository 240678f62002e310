"""What every built-in callback together adds to a 30 ms asynchronous step with a 10 ms loader.

    python benchmarks/async_step.py [--steps N] [--rounds N] [--without-health]

The step sleeps in native code on JAX's CPU runtime, as the host would see an accelerator. It needs
a C compiler, `cc`: a sleep in Python would compete with the callbacks for the GIL.

A loop written by hand takes turns with it, to show what this machine charges for the same saves and
a log alone. The callbacks should add at most 1.5 times the CPU time that it adds. A round takes
about 90 s. `--without-health` adds a loop that leaves out `HealthCallback`, to show its part.
"""

import argparse
import collections
import ctypes
import functools
import logging
import queue
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import jax
import orbax.checkpoint as ocp
from harness import Variant, added, describe_machine, print_by_thread, thread_seconds, timed

import flax_profiling as fp

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from support.sleepy_device import initial_state, interface_version, step_calling

Function = Callable[..., Any]
LIMIT = 1.5
_WARM_UP_STEPS = 40


def register_native_sleep(milliseconds: int = 30) -> str:
    major, minor = interface_version()
    with tempfile.TemporaryDirectory() as folder:
        library, source = f"{folder}/sleep.so", Path(__file__).with_name("sleep_handler.c")
        flags = ["-shared", "-fPIC", f"-DAPI_MAJOR={major}", f"-DAPI_MINOR={minor}"]
        flags.append(f"-DMILLISECONDS={milliseconds}")
        subprocess.run(["cc", *flags, "-o", library, source], check=True)
        handler = ctypes.CDLL(library).sleep_handler
    name = f"native_sleep_{milliseconds}"
    jax.ffi.register_ffi_target(name, jax.ffi.pycapsule(handler), platform="cpu")
    return name


def by_hand(step: Function, batches: Function, evaluate: Function, folder: Path) -> None:
    """A trial save, a line on disk as each step ends, the eval and one checkpoint. No more."""
    state = initial_state()
    losses: queue.SimpleQueue[jax.Array | None] = queue.SimpleQueue()

    def log() -> None:
        with (folder / "log").open("wb", buffering=0) as file:
            while (loss := losses.get()) is not None:
                file.write(b"%f %f\n" % (float(loss), time.time()))

    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(folder / "trial", {"state": state})
        checkpointer.wait_until_finished()
        checkpointer.restore(folder / "trial", {"state": state})
        logger = threading.Thread(target=log)
        logger.start()
        for batch in batches():
            state, metrics = step(state, batch)
            losses.put(metrics["loss"])
        losses.put(None)
        jax.block_until_ready(evaluate(state.block_until_ready()))
        checkpointer.save(folder / "last", {"state": state})
        logger.join()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=1000)
    parser.add_argument("--rounds", type=int, default=1)
    parser.add_argument("--without-health", action="store_true")
    options = parser.parse_args()
    logging.getLogger("flax_profiling").setLevel(logging.ERROR)
    steps, step = options.steps, step_calling(register_native_sleep())
    # The seconds before the first batch, and from the eval on. Sleeps that overrun blur neither.
    edges: dict[str, list[tuple[float, float]]] = collections.defaultdict(list)
    first_batches: list[float] = []
    evals: list[float] = []
    halves: list[collections.Counter[str]] = []
    by_thread: dict[str, collections.Counter[str]] = {}

    def batches(completed_steps: int = 0) -> Iterator[int]:
        first_batches.append(time.time())
        for number in range(steps):
            if number == steps // 2:
                before = thread_seconds()
            elif number == steps - 1:  # The last step brings the eval and the checkpoint.
                halves.append(thread_seconds() - before)
            time.sleep(0.010)
            yield 0

    def bare(folder: Path) -> None:
        state = initial_state()
        for batch in batches():
            state, _ = step(state, batch)
        state.block_until_ready()
        by_thread["bare"] = halves[-1]

    def evaluate(state: jax.Array) -> dict[str, jax.Array]:
        evals.append(time.time())
        return {"mean": state.mean()}

    def with_callbacks(folder: Path, advises: bool = True) -> None:
        callbacks = [
            fp.ProfileCallback(on_anomaly=True),
            fp.MetricsCallback(tokens_per_step=8192),
            fp.GoodputCallback(),
            fp.CheckpointCallback(every=steps),
            *([fp.HealthCallback()] if advises else []),
            fp.EvalCallback(evaluate, every=steps),
            fp.ProgressCallback(),
        ]
        trainer = fp.Trainer(step, name="job", output_dir=folder, callbacks=callbacks)
        trainer.fit(initial_state(), batches)

    def noting(name: str, variant: Variant) -> Variant:
        def run(folder: Path) -> None:
            began = time.time()
            variant(folder)
            edges[name].append((first_batches[-1] - began, time.time() - evals[-1]))
            by_thread[name] = halves[-1]

        return run

    def warm_up(variant: Variant) -> None:
        nonlocal steps
        steps = _WARM_UP_STEPS
        timed(variant)
        steps = options.steps

    variants: dict[str, Variant] = {
        "every callback": with_callbacks,
        "by hand": functools.partial(by_hand, step, batches, evaluate),
    }
    if options.without_health:
        variants["without HealthCallback"] = functools.partial(with_callbacks, advises=False)
    print(describe_machine())
    variants = {name: noting(name, variant) for name, variant in variants.items()}
    results = added(bare, variants, options.rounds, warm_up)
    base = results.pop("bare")
    print(f"bare loop: {base.wall:.2f} s for {steps} steps")
    for name, (wall, cpu) in results.items():
        opening, closing = map(statistics.median, zip(*edges[name][1:], strict=True))
        print(f"{name}: adds {wall * 1e3:.0f} ms, or {wall / base.wall:.2%}")
        print(f"  opening and the trial save: {opening * 1e3:.0f} ms")
        print(f"  the eval, checkpoint and closing: {closing * 1e3:.0f} ms")
        print(f"  CPU time added, on all threads: {cpu / steps * 1e6:.0f} µs a step")
    ratio = results["every callback"].cpu / results["by hand"].cpu
    print(f"every callback adds {ratio:.2f} times the CPU time by hand; the limit is {LIMIT}")
    for name in ("every callback", "by hand"):
        print(f"{name}, by thread, in the second half of the last round:")
        print_by_thread(by_thread[name] - by_thread["bare"], steps - 1 - steps // 2)


if __name__ == "__main__":
    main()
