"""Notes when the device finishes or fails each step, without making the training thread wait."""

import itertools
import operator
import queue
import threading
import time
from collections.abc import Callable, Iterable
from typing import Any

import jax

from flax_profiling._common.errors import describe
from flax_profiling._common.frames import uninterrupted
from flax_profiling._common.signals import ignoring_errors, pass_on_interrupt
from flax_profiling._common.worker import spawn
from flax_profiling._run.recording.findings import Findings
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
        is_idle = self._submitted == self._finished
        if is_idle and all_ready(arrays[-1:]) and self._rest_is_ready(arrays):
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
                # Each wait hands over the GIL, and one program's results are ready together.
                wait_for(arrays[-1:])
                if not self._rest_is_ready(arrays):
                    wait_for(arrays)
            except Exception as error:
                self._on_error(item, error)
            self._finish(item)
            self._finished += 1
            del entry, item, arrays

    def _rest_is_ready(self, arrays: list[jax.Array]) -> bool:
        """Whether the others are ready, given that the last one is."""
        if (count := len(arrays)) <= 1:
            return True
        if count == self._together and time.perf_counter() < self._together_until:
            return True
        if is_ready := all_ready(arrays[:-1]):
            self._together, self._together_until = count, time.perf_counter() + _TRUSTED_SECONDS
        return is_ready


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


def error_in(values: Iterable[Any]) -> Exception | None:
    """What the device raised while it computed any of them."""
    try:
        wait_for([value for value in values if isinstance(value, jax.Array)])
    except jax.errors.JaxRuntimeError as error:
        return error.with_traceback(None)  # Its frames would keep the arrays alive.
    return None


class DeviceFailure:
    """A step that failed on the device raises nothing until a result is read. For any thread."""

    def __init__(self, findings: Findings) -> None:
        self.error: Exception | None = None
        self._findings = findings
        self._lock = threading.Lock()
        self._step = -1

    def add(self, step: int, error: Exception) -> None:
        with self._lock:
            if step <= self._step:
                return
            self.error, self._step = self.error or error, step
        message = f"A step failed on the device: {describe(error).rstrip('.')}."
        advice = "JAX raises this error where its results are next read."
        self._findings.report("step_failed", message, advice, step=step)

    def add_success(self, step: int, values: Iterable[Any]) -> None:
        """A failure spreads to all that uses its results, so a later result shows a recovery."""
        with self._lock:
            if step > self._step and any(isinstance(value, jax.Array) for value in values):
                self.error = None

    def check_state(self, step: int, state: Any) -> None:
        """For a loop whose metrics do not come from the device. It waits for nothing."""
        with ignoring_errors():  # A state that is no pytree.
            leaves = [leaf for leaf in jax.tree.leaves(state) if isinstance(leaf, jax.Array)]
            if error := error_in(leaf for leaf in leaves if all_ready([leaf])):
                self.add(step, error)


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
