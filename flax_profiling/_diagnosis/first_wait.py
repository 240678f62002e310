"""An attempt's wait for its first batch and its pace, alike for this one and the last."""

import itertools
import statistics
from collections.abc import Iterable

from flax_profiling._job.log.layout import Event

_BLOCKS = 5
LEAST_STEPS = 15


def block_means(intervals: list[float]) -> list[float]:
    """Means count a stall in every few steps, and several of them show what was only a blip."""
    if len(intervals) < LEAST_STEPS:
        return []
    edges = [len(intervals) * block // _BLOCKS for block in range(_BLOCKS + 1)]
    return [statistics.fmean(intervals[a:b]) for a, b in itertools.pairwise(edges)]


class FirstWait:
    """The time from an attempt's start to its first batch, less any spans."""

    def __init__(self) -> None:
        self.seconds = 0.0
        self.is_over = False
        self.period = 0.0, 0.0
        self._start: float | None = None
        self._spans: list[tuple[float, float]] = []

    def add(self, event: Event) -> None:
        if event["type"] == "start":
            self._start = event["time"]
        elif self._start is None or self.is_over:
            pass
        elif event["type"] == "span_end" and "inside" not in event:
            self._spans.append((event["start"], event["time"]))
        elif event["type"] == "step":
            end = event["time"] - min(event["before_us"][1:3]) / 1e6
            self.period, self.is_over = (self._start, end), True
            self.seconds = max(0.0, end - self._start - _overlap(self._spans, *self.period))


def _overlap(spans: Iterable[tuple[float, float]], start: float, end: float) -> float:
    return sum(max(0.0, min(end, last) - max(start, first)) for first, last in spans)
