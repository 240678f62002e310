"""Tells steady growth from warm-up, from spikes and from a cache that levels off."""

import itertools
from collections import deque
from typing import NamedTuple

_POINTS = 8
_LEAST_POINTS = 6
_LEAST_BYTES = 32e6
_LEAST_STEPS = 10


class Point(NamedTuple):
    # First, so that the least of two points is the one with less memory.
    bytes: float
    time: float
    step: int


class Trend(NamedTuple):
    first: Point
    last: Point
    bytes_per_second: float

    @property
    def seconds(self) -> float:
        return self.last.time - self.first.time

    @property
    def bytes(self) -> float:
        return self.last.bytes - self.first.bytes


class Growth:
    """Keeps the latest readings, the lower of each two of those, and so on.

    A leak of any speed is then a straight line at some level, and a spike is in none for long.
    """

    def __init__(self) -> None:
        self._levels: list[deque[Point]] = []
        self._count = 0
        self.trend: Trend | None = None

    def add(self, point: Point) -> None:
        self._count, lower = self._count + 1, point
        if self._count == 1 << len(self._levels):
            self._levels.append(deque(maxlen=_POINTS))
        for depth, level in enumerate(self._levels):
            if self._count % (1 << depth) == 0:
                level.append(lower)
                lower = min(list(level)[-2:])
        steady = [list(level) for level in self._levels if _is_steady(list(level), point)]
        if not steady:
            self.trend = None
            return
        longest = steady[-1]
        first = min(longest[0], self.trend.first) if self.trend else longest[0]
        rate = (longest[-1].bytes - longest[0].bytes) / (longest[-1].time - longest[0].time)
        self.trend = Trend(first, point, rate)


def _is_steady(points: list[Point], now: Point) -> bool:
    """Judged by step, since a leak slows down whenever the steps do."""
    if len(points) < _LEAST_POINTS:
        return False
    first, last = points[0], points[-1]
    grown, steps = last.bytes - first.bytes, last.step - first.step
    if grown < _LEAST_BYTES or steps < _LEAST_STEPS:
        return False
    jump = max(b.bytes - a.bytes for a, b in itertools.pairwise(points))
    early, middle, late = (
        (b.bytes - a.bytes) / max(1, b.step - a.step) / (grown / steps)
        for a, b in itertools.pairwise([first, points[2], points[-3], last])
    )
    # A coarse level lags behind. Growth that comes in stairs may be waiting for the next one.
    overdue = now.step - last.step - steps / (len(points) - 1)
    goes_on = now.bytes - last.bytes >= 0.5 * grown / steps * overdue
    return jump < grown / 2 and min(early, middle) > 0.3 and late > 0.6 and goes_on
