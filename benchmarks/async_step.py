"""What every built-in callback together adds to a 30 ms asynchronous step with a 10 ms loader.

    python benchmarks/async_step.py [--steps N] [--rounds N]

The step sleeps in native code on JAX's CPU runtime, as the host would see an accelerator. It needs
a C compiler, `cc`: a sleep in Python would compete with the callbacks for the GIL.
"""

import argparse
import collections
import ctypes
import logging
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import jax
from harness import added, describe_machine, print_by_thread, thread_seconds

import flax_profiling as fp

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from support.sleepy_device import initial_state, interface_version, step_calling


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


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=1000)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    logging.getLogger("flax_profiling").setLevel(logging.ERROR)
    steps, step = options.steps, step_calling(register_native_sleep())
    starts: list[float] = []
    ends: list[float] = []
    first_batches: list[float] = []
    evals: list[float] = []
    by_thread: dict[str, collections.Counter[str]] = {}

    def batches(completed_steps: int = 0) -> Iterator[int]:
        first_batches.append(time.time())
        for number in range(steps):
            if number == steps // 2:
                before = thread_seconds()
            time.sleep(0.010)
            yield 0
        used = thread_seconds() - before
        by_thread["all" if len(used) > 2 else "bare"] = used

    def bare(folder: Path) -> None:
        state = initial_state()
        for batch in batches():
            state, _ = step(state, batch)
        state.block_until_ready()

    def evaluate(state: jax.Array) -> dict[str, jax.Array]:
        evals.append(time.time())
        return {"mean": state.mean()}

    def everything(folder: Path) -> None:
        callbacks = [
            fp.ProfileCallback(on_anomaly=True),
            fp.MetricsCallback(tokens_per_step=8192),
            fp.GoodputCallback(),
            fp.CheckpointCallback(every=steps),
            fp.HealthCallback(),
            fp.EvalCallback(evaluate, every=steps),
            fp.ProgressCallback(),
        ]
        trainer = fp.Trainer(step, name="job", output_dir=folder, callbacks=callbacks)
        began = time.time()
        trainer.fit(initial_state(), batches)
        starts.append(first_batches[-1] - began)
        ends.append(time.time() - evals[-1])

    print(describe_machine())
    results = added(bare, {"all": everything}, options.rounds)
    base, extra = results["bare"], results["all"]
    print(f"bare loop: {base.wall:.2f} s for {steps} steps")
    print(f"every callback adds {extra.wall * 1e3:.0f} ms: {extra.wall / base.wall:.2%}")
    print(f"of that, opening and the trial save: {statistics.median(starts[1:]) * 1e3:.0f} ms")
    print(f"of that, the eval, checkpoint and closing: {statistics.median(ends[1:]) * 1e3:.0f} ms")
    print(f"CPU time added, on all threads: {extra.cpu / steps * 1e6:.0f} µs a step")
    print("by thread, in the second half of the last round:")
    print_by_thread(by_thread["all"] - by_thread["bare"], steps - steps // 2)


if __name__ == "__main__":
    main()
