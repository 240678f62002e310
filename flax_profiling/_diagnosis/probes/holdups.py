"""Gathers what held the training thread up: collections, the queue for a core, and its lines."""

import contextlib
import threading
from collections import deque
from collections.abc import Callable
from pathlib import Path
from typing import Any

from flax_profiling._common.worker import take_all
from flax_profiling._diagnosis.probes.garbage import Collector
from flax_profiling._run.stacks import place

_LEAST_WAIT_SECONDS = 0.01


class HoldupProbe:
    """Create it on the training thread."""

    def __init__(self, now: Callable[[], float]) -> None:
        self.collector = Collector(now)
        self.close = self.collector.close
        self._now = now
        self._thread = threading.get_ident()
        self._places: deque[tuple[float, str]] = deque(maxlen=512)
        self._schedule = Path(f"/proc/self/task/{threading.get_native_id()}/schedstat")
        self._waited = now(), self._core_wait()

    def look(self) -> None:
        """For a thread that sees that a step is overdue."""
        self._places.append((round(self._now(), 6), place(self._thread)))

    def take(self) -> dict[str, Any]:
        """The fields of a `holdups` fact. None of them if nothing has happened."""
        (then, before), (now, waited) = self._waited, (self._now(), self._core_wait())
        self._waited = now, waited
        wait = [round(each, 6) for each in (then, now, waited - before)]
        pauses, triggers = self.collector.take()
        fields = {"pauses": pauses, "triggers": triggers, "places": take_all(self._places)}
        fields["core_waits"] = [wait] if wait[-1] >= _LEAST_WAIT_SECONDS else []
        return {name: values for name, values in fields.items() if values}

    def _core_wait(self) -> float:
        with contextlib.suppress(OSError):  # Only Linux tells.
            return int(self._schedule.read_bytes().split()[1]) * 1e-9
        return 0.0
