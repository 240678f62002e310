"""Times variants of a loop in interleaved rounds, so that drift in the machine hits all alike."""

import contextlib
import gc
import io
import os
import platform
import statistics
import tempfile
import threading
import time
from collections import Counter
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import NamedTuple

import jax

# Gets an empty folder. Everything that it does is timed, opening and draining included.
Variant = Callable[[Path], object]


class Seconds(NamedTuple):
    wall: float
    cpu: float


def describe_machine() -> str:
    device = jax.devices()[0].device_kind
    return (
        f"{os.cpu_count()} cores, {device}, Python {platform.python_version()}, "
        f"JAX {jax.__version__}, load {os.getloadavg()[0]:.1f}"
    )


def timed(variant: Variant) -> Seconds:
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
        gc.collect()
        wall, cpu = time.perf_counter(), time.process_time()
        variant(Path(folder))
        return Seconds(time.perf_counter() - wall, time.process_time() - cpu)


def added(
    bare: Variant,
    variants: Mapping[str, Variant],
    rounds: int,
    warm_up: Callable[[Variant], object] = timed,
) -> dict[str, Seconds]:
    """The bare loop's median under "bare", and the median of what each variant adds to it."""
    everything = {"bare": bare, **variants}
    for variant in everything.values():
        warm_up(variant)  # Imports and compiles.
    samples: dict[str, list[Seconds]] = {name: [] for name in everything}
    for number in range(rounds):
        order = list(everything)[:: -1 if number % 2 else 1]
        times = {name: timed(everything[name]) for name in order}
        base = times["bare"]
        for name, (wall, cpu) in times.items():
            extra = base if name == "bare" else Seconds(wall - base.wall, cpu - base.cpu)
            samples[name].append(extra)
    return {
        name: Seconds(*map(statistics.median, zip(*values, strict=True)))
        for name, values in samples.items()
    }


def thread_seconds() -> Counter[str]:
    """The CPU time of each Python thread so far, as Linux counts it."""
    seconds: Counter[str] = Counter()
    for thread in threading.enumerate():
        stat = Path(f"/proc/self/task/{thread.native_id}/schedstat")
        if stat.exists():
            seconds[thread.name] += int(stat.read_text().split()[0]) * 1e-9
    return seconds


def print_by_thread(seconds: Counter[str], steps: int) -> None:
    for name, each in seconds.most_common():
        if (microseconds := each / steps * 1e6) >= 1:
            print(f"  {microseconds:5.0f} µs  {name}")
