"""Samples the threads to see what a step's calls back into Python cost."""

import contextlib
import threading
import time
from types import FrameType

import jax
import psutil

from flax_profiling._callbacks.health.cores import core_count
from flax_profiling._common.frames import outwards, top_frames

# JAX's own part of each callback, in native code that no Python frame shows.
_HANDOVER_SECONDS = 0.00015


class CallbackCost:
    """Call `look` every few milliseconds, on one thread."""

    def __init__(self) -> None:
        self.seconds = 0.0
        self._on_cpu = jax.default_backend() == "cpu"
        self._inside = 0.0
        self._native_before = _native_seconds()
        self._last = time.perf_counter()
        # One of XLA's threads that served a callback at the last look, and its CPU time then.
        self._server: tuple[int, float] | None = None
        # The seconds in which such a thread was seen to serve, and its CPU time in them.
        self._served = self._worked = 0.0

    def look(self) -> None:
        now = time.perf_counter()
        elapsed, self._last = now - self._last, now
        self.seconds += elapsed
        before, self._server = self._server, None
        for thread, top in top_frames().items():
            if not _is_serving(top, self._on_cpu):
                continue
            self._inside += elapsed
            if self._on_cpu and thread not in _python_threads():
                self._server = thread, _cpu_seconds(thread)
                if before and before[0] == thread:
                    self._served += elapsed
                    self._worked += self._server[1] - before[1]
            break

    def share_saved(self, device: float, callbacks_a_second: float) -> float:
        """`device` is the part of the loop's time that the step takes."""
        inside = self._inside / self.seconds
        callbacks = inside + _HANDOVER_SECONDS * callbacks_a_second
        if not self._on_cpu:
            return min(callbacks, device)
        # A CPU goes on computing beside a callback that waits, and that work stays.
        own = inside * self._worked / self._served if self._served else 0.0
        computing = (_native_seconds() - self._native_before) / self.seconds - own
        left = max(device - callbacks, (device - inside) / 2, min(device, computing / core_count()))
        # It also runs such a program inside its call, so the host's work is not hidden.
        return 1 - max(left, 1 - device)


def _is_serving(top: FrameType, on_cpu: bool) -> bool:
    """A program with callbacks also leaves JAX's fast dispatch, and a CPU waits for that too."""
    names = {frame.f_code.co_name for frame in outwards(top)}
    executes = top.f_code.co_qualname == "ExecuteReplicated.__call__"
    return "_wrapped_callback" in names or (on_cpu and "cache_miss" in names and not executes)


def _python_threads() -> dict[int | None, int | None]:
    """The native id of each, by its ident. Python stands in for XLA's threads with dummies."""
    threads = (each for each in threading.enumerate() if "Dummy" not in type(each).__name__)
    return {each.ident: each.native_id for each in threads}


def _native_seconds() -> float:
    """The CPU time of XLA's threads so far."""
    python = set(_python_threads().values())
    with contextlib.suppress(psutil.Error, OSError):
        threads = [each for each in psutil.Process().threads() if each.id not in python]
        return sum(each.user_time + each.system_time for each in threads)
    return 0.0


def _cpu_seconds(thread: int) -> float:
    with contextlib.suppress(AttributeError, OSError):
        return time.clock_gettime(time.pthread_getcpuclockid(thread))
    return time.perf_counter()  # Where nobody can tell, a callback is taken to compute.
