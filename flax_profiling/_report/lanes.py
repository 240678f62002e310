"""The timeline: each process's attempts, cut into cells that hold seconds by category."""

import itertools
import sys
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

from flax_profiling._analysis import goodput
from flax_profiling._log.layout import Event
from flax_profiling._log.reader import RunLog
from flax_profiling._report.curves import Curve

_BATCH_STEPS = 100_000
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
    for index, attempt in enumerate(history):
        later = history[index + 1 :]
        end = next_start = start + attempt["end_time"] - attempt["start_time"]
        if later:
            ending = {"status": attempt["status"]}
            this = goodput.Attempt(0, attempt["start_time"], attempt["end_time"], ending)
            following = goodput.Attempt(0, later[0]["start_time"], later[0]["end_time"])
            next_start += goodput.downtime(this, following)
        resumes = [each["start_step"] for each in later if each["start_step"] is not None]
        identity = attempt["attempt"], attempt["status"]
        kept = min(resumes, default=sys.maxsize)
        slots.append(Slot(*identity, start, end, next_start, attempt["start_time"], kept))
        start = next_start
    return slots


@dataclass
class Lane:
    """Stretches too short to see share a cell, so that a million steps need few of them."""

    resolution: float
    cells: list[tuple[float, float, dict[str, float]]] = field(default_factory=list)
    checkpoints: list[int] = field(default_factory=list)
    step_time: Curve = field(default_factory=Curve)

    def paint(self, category: str, start: float, end: float) -> None:
        if end <= start:
            return
        if self.cells:
            first, last, seconds = self.cells[-1]
            small = last - first < self.resolution and end - start < self.resolution
            if abs(start - last) < 1e-3 and (small or (len(seconds) == 1 and category in seconds)):
                seconds[category] = seconds.get(category, 0.0) + end - start
                self.cells[-1] = first, end, seconds
                return
        self.cells.append((start, end, {category: end - start}))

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
    for slot in slots:
        if slot.attempt in log.attempts:
            _draw_attempt(lane, log.records("events", slot.attempt), slot)
    return lane


def _draw_attempt(lane: Lane, events: Iterable[Event], slot: Slot) -> None:
    shift: float | None = None
    lost = False

    def watched() -> Iterator[Event]:
        nonlocal lost
        for event in events:
            if isinstance(step := event.get("step"), int):
                if event["type"] == "step":
                    lost = step > slot.last_kept_step
                elif event["type"] == "checkpoint" and step <= slot.last_kept_step:
                    lane.checkpoints.append(step)
            yield event

    def paint(category: str, start: float, end: float) -> None:
        nonlocal shift
        if shift is None:
            skewed = abs(start - slot.wall_start) > _MAX_SKEW_SECONDS
            shift = slot.start - (start if skewed else slot.wall_start)
        category = "lost_work" if lost and category == "productive" else category
        lane.paint(category, max(start + shift, slot.start), min(end + shift, slot.next_start))

    attempt = goodput.replay(slot.attempt, watched(), paint)
    if attempt is None:
        return
    attempt.roll_back(slot.last_kept_step)
    for first in range(0, len(attempt.steps), _BATCH_STEPS):
        batch = slice(first, first + _BATCH_STEPS)
        lane.step_time.add(attempt.steps[batch], attempt.step_seconds[batch])
    if shift is not None and slot.next_start > slot.end:
        lane.paint("downtime", max(attempt.end + shift, slot.start), slot.next_start)
