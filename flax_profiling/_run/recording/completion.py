"""Notes when the device finishes each step, without making the training thread wait."""

import itertools
import operator
import queue
import threading
import time
from collections.abc import Callable
from typing import Any

import jax

from flax_profiling._common.frames import uninterrupted
from flax_profiling._common.signals import pass_on_interrupt
from flax_profiling._common.worker import spawn
from flax_profiling._run.values.arrays import on_its_device

# How many steps are checked for metrics that finish before the state does.
_TRIAL_STEPS = 8
# Asking every array whether it is ready would slow steps that are far shorter than this.
_TRUSTED_SECONDS = 0.002
_IS_READY = operator.methodcaller("is_ready")
_IS_DELETED = operator.methodcaller("is_deleted")


class Completions:
    """Calls `finish(item)` for each submitted item, in order, as soon as its arrays are ready."""

    def __init__(self, finish: Callable[[Any], None], on_error: Callable[[Any, Exception], None]):
        self._finish = finish
        self._on_error = on_error
        self._queue: queue.SimpleQueue[tuple[Any, list[jax.Array]] | None] = queue.SimpleQueue()
        # Each is written by one thread only, so neither needs a lock.
        self._submitted = 0
        self._finished = 0
        # So many arrays were last seen to be ready together.
        self._together, self._together_until = 0, 0.0
        self._thread = spawn("completions", self._watch)

    @property
    def pending(self) -> int:
        return self._submitted - self._finished

    def submit(self, item: Any, arrays: list[jax.Array]) -> None:
        if self._submitted == self._finished and all_ready(arrays):
            # Waking the thread would cost more than a very short step.
            self._finish(item)
        else:
            self._submitted += 1
            self._queue.put((item, arrays))

    def drain(self, timeout: float | None = None) -> bool:
        if not self.pending:
            return True
        drained = threading.Event()
        self._queue.put((drained, []))
        return drained.wait(timeout)

    def close(self) -> None:
        self._queue.put(None)
        self._thread.join(1.0)

    def _watch(self) -> None:
        while (entry := self._queue.get()) is not None:
            item, arrays = entry
            if isinstance(item, threading.Event):
                item.set()
                continue
            try:
                self._wait(arrays)
            except Exception as error:
                self._on_error(item, error)
            self._finish(item)
            self._finished += 1
            del entry, item, arrays

    def _wait(self, arrays: list[jax.Array]) -> None:
        # Each wait hands over the GIL, and one program's results are ready together.
        wait_for(arrays[-1:])
        count, now = len(arrays), time.perf_counter()
        if count == 1 or (count == self._together and now < self._together_until):
            return
        if all_ready(arrays[:-1]):
            self._together, self._together_until = count, now + _TRUSTED_SECONDS
        else:
            wait_for(arrays)


def all_ready(arrays: list[Any]) -> bool:
    """No thread may delete an array between the two checks, which can crash JAX."""
    try:
        return uninterrupted(all, map(_IS_READY, itertools.filterfalse(_IS_DELETED, arrays)))
    except jax.errors.JaxRuntimeError:
        return False  # A call that runs without the GIL has just taken a donated one.


def wait_for(arrays: list[jax.Array]) -> None:
    for array in arrays:
        try:
            array.block_until_ready()
        except Exception:
            if not array.is_deleted():
                raise


class StateMarker:
    """Stands in for the state when the metrics do not show that the step has finished.

    The state itself cannot be waited for, because the next step may take its buffers.
    """

    def __init__(self, on_error: Callable[[Exception], None]) -> None:
        self._on_error = on_error
        self._failures = 0
        self.in_use = True
        self._needed = False
        self._trials = _TRIAL_STEPS

    def mark(self, state: Any, metrics: list[jax.Array]) -> list[jax.Array]:
        self._trials -= 1
        self.in_use = self._needed or self._trials > 0 or not metrics
        if not self._needed and not all_ready(metrics):
            return metrics
        # Each try that fails may have cost a compile.
        if self._failures >= _TRIAL_STEPS:
            return metrics
        try:
            leaves = [leaf for leaf in jax.tree.leaves(state) if hasattr(leaf, "is_ready")]
            leaf = max(leaves, key=lambda leaf: leaf.size, default=None)
            if leaf is not None and not _can_mark(leaf):
                leaf = max(filter(_can_mark, leaves), key=lambda leaf: leaf.size, default=None)
            if leaf is None or all_ready([leaf]):
                return metrics
            self._needed = self.in_use = True
            marker = on_its_device(flax_profiling_marker, leaf.addressable_data(0))
        except Exception as error:
            pass_on_interrupt(error)
            self._failures += 1
            self._on_error(error)
            return metrics
        self._failures = 0
        return [*metrics, marker]


def _can_mark(leaf: jax.Array) -> bool:
    """A pipeline's stage may be on other hosts, and an optimizer's state in host memory."""
    sharding = leaf.sharding
    return (
        bool(leaf.size and sharding.addressable_devices) and sharding.memory_kind != "pinned_host"
    )


@jax.jit
def flax_profiling_marker(array: jax.Array) -> jax.Array:
    return array[(0,) * array.ndim]
