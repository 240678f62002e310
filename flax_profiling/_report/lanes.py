"""The timeline: each process's attempts, cut into cells that hold seconds by category."""

import itertools
import sys
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

from flax_profiling._job import goodput
from flax_profiling._job.history import sources
from flax_profiling._job.log.reader import RunLog
from flax_profiling._job.stretches import Cell, Stretch, read_stretches, stretch_size
from flax_profiling._report.curves import Curve, PhaseCurve

_CELLS_A_LANE = 3000
_CELLS_IN_ALL = 20_000
# Processes that seem to start further apart than this disagree about the time.
_MAX_SKEW_SECONDS = 120.0


@dataclass
class Slot:
    """Where an attempt lies on the job's own clock, which stands still after a clean finish."""

    attempt: int
    status: str
    start: float
    end: float
    next_start: float
    wall_start: float
    # Later steps were done again.
    last_kept_step: int


def slots_of(history: list[dict[str, Any]]) -> list[Slot]:
    slots, start = [], 0.0
    for attempt, following in zip(history, [*history[1:], None], strict=False):
        end = next_start = start + attempt["end_time"] - attempt["start_time"]
        if following:
            times = attempt["end_time"], following["start_time"]
            next_start += goodput.downtime(attempt["status"], *times)
        identity = attempt["attempt"], attempt["status"]
        slots.append(Slot(*identity, start, end, next_start, attempt["start_time"], sys.maxsize))
        start = next_start
    kept = sys.maxsize
    for slot, attempt in zip(reversed(slots), reversed(history), strict=True):
        if attempt["lost_steps"] and kept == sys.maxsize:  # They came after a non-finite one.
            slot.last_kept_step = attempt["last_step"] - attempt["lost_steps"]
        else:
            slot.last_kept_step = kept
        if attempt["start_step"] is not None:
            kept = min(kept, attempt["start_step"])
    return slots


@dataclass
class Lane:
    """Stretches too short to see share a cell, so that a million steps need few of them."""

    resolution: float
    cells: list[Cell] = field(default_factory=list)
    checkpoints: list[int] = field(default_factory=list)
    interval: Curve = field(default_factory=Curve)
    phases: PhaseCurve = field(default_factory=PhaseCurve)

    def paint(self, start: float, end: float, seconds: dict[str, float]) -> None:
        if self.cells:
            first, last, known = self.cells[-1]
            small = last - first < self.resolution and end - start < self.resolution
            alike = len(known) == 1 and known.keys() == seconds.keys()
            if abs(start - last) < 1e-3 and (small or alike):
                for category, value in seconds.items():
                    known[category] = known.get(category, 0.0) + value
                self.cells[-1] = first, end, known
                return
        self.cells.append((start, end, seconds))

    def packed(self, categories: list[str]) -> list[list[float]]:
        """Each cell as its start, its end, and pairs of a category's index and its share."""
        packed = []
        for start, end, seconds in self.cells:
            shares = (
                (categories.index(k), round(v / (end - start), 3)) for k, v in seconds.items()
            )
            pairs = itertools.chain.from_iterable(sorted(pair for pair in shares if pair[1]))
            packed.append([round(start, 5), round(end, 5), *pairs])
        return packed


def draw_lane(log: RunLog, slots: list[Slot], lanes: int) -> Lane:
    cells = min(_CELLS_A_LANE, _CELLS_IN_ALL // lanes)
    lane = Lane(sum(slot.end - slot.start for slot in slots) / cells)
    files = log.files("events")
    size, found = stretch_size(files), {source.number: source for source in sources(log, files)}
    intervals: list[tuple[int, float]] = []
    for slot in slots:
        if source := found.get(slot.attempt):
            source.limit = slot.last_kept_step
            intervals += _draw_attempt(lane, read_stretches(log, source, size, True), slot)
    lane.interval.add([step for step, _ in intervals], [seconds for _, seconds in intervals], size)
    return lane


def _draw_attempt(
    lane: Lane, stretches: Iterable[Stretch], slot: Slot
) -> Iterator[tuple[int, float]]:
    """Yields the extreme intervals of each stretch once it is drawn."""
    shift, reached = None, slot.start
    for stretch in stretches:
        for start, end, seconds in stretch.cells:
            if shift is None:
                skewed = abs(start - slot.wall_start) > _MAX_SKEW_SECONDS
                shift = slot.start - (start if skewed else slot.wall_start)
            left, right = max(start + shift, slot.start), min(end + shift, slot.next_start)
            if right > left and seconds:
                share = (right - left) / (end - start)
                lane.paint(left, right, {name: share * value for name, value in seconds.items()})
                reached = right
        lane.checkpoints += stretch.checkpoints
        if stretch.steps:
            lane.phases.add(stretch.last_step, reached, stretch.steps, stretch.phases)
        yield from stretch.intervals
    if shift is not None and slot.next_start > max(slot.end, reached):
        lane.paint(reached, slot.next_start, {"downtime": slot.next_start - reached})
