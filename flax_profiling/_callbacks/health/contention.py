"""Measures how long this process's threads wait for a free CPU core. Only Linux tells."""

import contextlib
import os
import threading
from collections import deque
from collections.abc import Callable

from flax_profiling._callbacks.health.cores import Reading

_TASKS = "/proc/self/task"
_MAX_SCAN_INTERVAL_SECONDS = 30.0
_BUSIEST = 6
_HISTORY = 1024


class Contention:
    """Create it on the training thread, and use it on one other."""

    def __init__(self, now: Callable[[], float], computes_on_host: bool) -> None:
        self._now = now
        self._training = str(threading.get_native_id())
        self._threads = {self._training: _Thread(self._training)}
        self.readings = deque([Reading(now(), 0, 0.0, 0.0)], maxlen=_HISTORY)
        # The same of the training thread alone.
        own = self._threads[self._training].seconds
        self.own_readings = deque([Reading(now(), 0, *own)], maxlen=_HISTORY)
        self._scanned: dict[str, float] = {}
        self._scan_interval = 0.5
        self._scan_at = now() if computes_on_host else float("inf")

    def read(self, step: int) -> None:
        now = self._now()
        _, _, ran, waited = self.readings[-1]
        for thread in self._threads.values():
            before, after = thread.seconds, thread.read()
            ran += max(0.0, after[0] - before[0])
            waited += max(0.0, after[1] - before[1])
        self.readings.append(Reading(now, step, ran, waited))
        self.own_readings.append(Reading(now, step, *self._threads[self._training].seconds))
        if now >= self._scan_at:
            self._scan_interval = min(2 * self._scan_interval, _MAX_SCAN_INTERVAL_SECONDS)
            self._scan_at = now + self._scan_interval
            self._follow_the_busiest()

    def forget(self) -> None:
        """Keeps only the latest reading."""
        for readings in (self.readings, self.own_readings):
            latest = readings[-1]
            readings.clear()
            readings.append(latest)

    def close(self) -> None:
        self._scan_at = float("inf")
        for thread in self._threads.values():
            thread.close()

    def _follow_the_busiest(self) -> None:
        """On the CPU backend, XLA's threads are the device."""
        with contextlib.suppress(OSError):
            # Loaders and writers may wait for a core without delaying a step.
            python = {str(thread.native_id) for thread in threading.enumerate() if thread.daemon}
            ran = {}
            for each in set(os.listdir(_TASKS)) - python:
                with contextlib.closing(_Thread(each)) as thread:
                    ran[each] = thread.seconds[0]
            busiest = sorted(ran, key=lambda each: self._scanned.get(each, 0.0) - ran[each])
            self._scanned = ran
            for thread in self._threads.values():
                thread.close()
            self._threads = {each: _Thread(each) for each in {self._training, *busiest[:_BUSIEST]}}


class _Thread:
    """Keeps its file open, since finding it takes ten times as long as reading it."""

    def __init__(self, native_id: str) -> None:
        self._descriptor = -1
        with contextlib.suppress(OSError):
            self._descriptor = os.open(f"{_TASKS}/{native_id}/schedstat", os.O_RDONLY)
        self.seconds = self.read()

    def read(self) -> tuple[float, float]:
        """Its seconds on a core, and in the queue for one."""
        try:
            ran, waited, _ = os.pread(self._descriptor, 128, 0).split()
            self.seconds = int(ran) * 1e-9, int(waited) * 1e-9
        except (OSError, ValueError):
            self.seconds = 0.0, 0.0
        return self.seconds

    def close(self) -> None:
        descriptor, self._descriptor = self._descriptor, -1
        if descriptor >= 0:
            os.close(descriptor)
