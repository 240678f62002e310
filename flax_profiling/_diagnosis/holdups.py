"""Remembers what held the training thread up, for when a step turns out to have been slow."""

import bisect
from collections import Counter, deque

from flax_profiling._job.log.layout import Event

GARBAGE_COLLECTOR = "Python's garbage collector"
CORE_QUEUE = "the queue for a CPU core"
# These delay every phase, and every process through its collectives.
HOST_CAUSES = (GARBAGE_COLLECTOR, CORE_QUEUE)
_MAX_PAUSES = 8192


class Holdups:
    """Takes facts as a rule does."""

    def __init__(self) -> None:
        # Of each collection: its end, its seconds, and those of all up to its end.
        self._pauses: list[tuple[float, float, float]] = [(0.0, 0.0, 0.0)]
        self._places: deque[tuple[float, str]] = deque(maxlen=512)
        self._core_waits: deque[tuple[float, float, float]] = deque(maxlen=1024)

    def on_holdups(self, fact: Event) -> None:
        for end, seconds in fact.get("pauses", ()):
            self._pauses.append((end, seconds, self._pauses[-1][2] + seconds))
        if len(self._pauses) > 2 * _MAX_PAUSES:
            del self._pauses[:_MAX_PAUSES]
        self._places += fact.get("places", ())
        self._core_waits += fact.get("core_waits", ())

    def collecting(self, start: float, end: float) -> float:
        """The seconds of garbage collection in that time."""
        return 0.0 if self._pauses[-1][0] <= start else self._until(end) - self._until(start)

    def queued(self, start: float, end: float) -> float:
        """The seconds of waiting for a core in about that time."""
        return sum(wait for since, until, wait in self._core_waits if since < end and until > start)

    def during(self, start: float, end: float, lost: float) -> str:
        """What explains most of the `lost` seconds, or else where the thread mostly was."""
        if self.collecting(start, end) > lost / 2:
            return GARBAGE_COLLECTOR
        if self.queued(start, end) > lost / 2:
            return CORE_QUEUE
        return self.place(start, end)

    def place(self, start: float, end: float) -> str:
        places = Counter(where for time, where in self._places if start <= time <= end)
        return places.most_common(1)[0][0] if places else ""

    def _until(self, time: float) -> float:
        index = min(bisect.bisect_left(self._pauses, (time,)), len(self._pauses) - 1)
        end, seconds, total = self._pauses[index]
        return total - min(seconds, max(0.0, end - time))
