"""Times variants of a loop in interleaved rounds, so that drift in the machine hits all alike."""

import contextlib
import gc
import io
import os
import platform
import statistics
import tempfile
import time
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


def added(bare: Variant, variants: Mapping[str, Variant], rounds: int) -> dict[str, Seconds]:
    """The bare loop's median under "bare", and the median of what each variant adds to it."""
    everything = {"bare": bare, **variants}
    for variant in everything.values():
        timed(variant)  # Imports and compiles.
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
