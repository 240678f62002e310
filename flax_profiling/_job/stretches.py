"""An attempt as a sequence of stretches, each of a few events, for charts and comparisons."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from flax_profiling._job.attempt import Attempt, is_save
from flax_profiling._job.history import Source
from flax_profiling._job.log.layout import Event
from flax_profiling._job.log.reader import RunLog
from flax_profiling._job.timeline import PHASES, with_idle
from flax_profiling._storage.store import StoredFile

# The size of the stretches in the stored totals.
STORED_EVENTS = 128
# A shorter job is read from its log, which is then quick, and shown in more detail.
LONG_JOB_EVENTS = 100_000
_STRETCHES_OF_A_SHORT_JOB = 4096
_BYTES_AN_EVENT = 85
_NO_PHASES = (0.0,) * len(PHASES)

# From a time to a time, with the seconds of each category in between.
Cell = tuple[float, float, dict[str, float]]


class Stretch(NamedTuple):
    """Lost steps show only in its cells."""

    last_step: int
    steps: int
    # Sums over the steps.
    phases: Sequence[float]
    # The steps with the lowest and the highest value, as (step, seconds).
    step_times: Sequence[tuple[int, float]]
    intervals: Sequence[tuple[int, float]]
    checkpoints: Sequence[int]
    cells: Sequence[Cell]


def stretch_size(files: dict[int, StoredFile]) -> int:
    """How many events go into a stretch, for a job with these logs of events."""
    events = sum(file.size for file in files.values()) // _BYTES_AN_EVENT
    if events >= LONG_JOB_EVENTS:
        return STORED_EVENTS
    return max(1, events // _STRETCHES_OF_A_SHORT_JOB)


class Cutter:
    """Gives events to an attempt, and describes each batch of them as a stretch."""

    def __init__(self, number: int, limit: float = math.inf, paints: bool = False) -> None:
        self._cells: list[Cell] = []
        self._paints = paints
        self.attempt = Attempt(number, limit, self._paint if paints else None)

    def add(self, events: Sequence[Event]) -> Stretch:
        attempt = self.attempt
        begun = attempt.has_events
        start, before = attempt.timeline.cursor, dict(attempt.timeline.seconds)
        idle = attempt.timeline.idle_in_steps
        steps = attempt.add(events)
        timeline = attempt.timeline
        cells = self._take_cells(
            start if begun else timeline.start, timeline.cursor, before, timeline.seconds
        )
        if idle := timeline.idle_in_steps - idle:
            share = idle / (sum(seconds.get("productive", 0.0) for *_, seconds in cells) or 1.0)
            cells = [(a, b, with_idle(s, share * s.get("productive", 0.0))) for a, b, s in cells]
        kept = attempt.latest_kept
        others = events if len(events) > len(steps) else ()
        saved = [event.get("step") for event in others if is_save(event)]
        return Stretch(
            kept.steps[-1] if kept.count else 0,
            kept.count,
            kept.phase_sums,
            _extremes(kept.steps, kept.seconds),
            _extremes(kept.steps, kept.intervals),
            [step for step in saved if type(step) is int and step <= attempt.limit],
            _as_lost(cells) if steps and not kept.count else cells,
        )

    def finish(self) -> Stretch:
        """The time after the last step."""
        timeline = self.attempt.timeline
        seconds = timeline.up_to(timeline.latest)
        cells = self._take_cells(timeline.cursor, timeline.latest, timeline.seconds, seconds)
        return Stretch(0, 0, _NO_PHASES, (), (), (), cells)

    def _paint(self, category: str, start: float, end: float) -> None:
        self._cells.append((start, end, {category: end - start}))

    def _take_cells(
        self, start: float, end: float, before: dict[str, float], after: dict[str, float]
    ) -> list[Cell]:
        if self._paints:
            cells, self._cells = self._cells, []
            return cells
        gained = ((name, round(value - before.get(name, 0.0), 6)) for name, value in after.items())
        return [(start, end, {name: s for name, s in gained if s > 0})] if end > start else []


def read_stretches(
    log: RunLog, source: Source, size: int, paints: bool = False
) -> Iterator[Stretch]:
    """`paints` asks for a cell for every change of category, unless the job is long."""
    cutter = Cutter(source.number, source.limit, paints and size < STORED_EVENTS)
    position, previous, limit = 0, None, source.limit

    def from_log(end: int | None) -> Iterator[Stretch]:
        if previous is not None:
            cutter.attempt.skip_to(previous)
        for events, _ in log.read(source.file, position, end):
            for batch in _batches(events, size, limit):
                yield cutter.add(batch)

    for chapter in source.chapters if size == STORED_EVENTS else ():
        state = chapter["state"]
        begins_at = previous["last_step"] if previous else state["start_step"] or 0
        if chapter["start"] != position or begins_at < limit < state["last_step"]:
            yield from from_log(chapter["end"])
        else:
            for stretch in map(Stretch._make, chapter["stretches"]):
                yield _cut_at(stretch, limit)
        position, previous = chapter["end"], state
    yield from from_log(None)
    yield cutter.finish()


def _batches(events: list[Event], size: int, limit: float) -> Iterator[list[Event]]:
    """A new batch begins with the first step that is lost."""
    lost = len(events)
    if limit < math.inf:
        steps = ((n, e.get("step")) for n, e in enumerate(events) if e["type"] == "step")
        lost = next((n for n, step in steps if type(step) is int and step > limit), lost)
    for part in (events[:lost], events[lost : lost + 1], events[lost + 1 :]):
        yield from (part[at : at + size] for at in range(0, len(part), size))


def _cut_at(stretch: Stretch, limit: float) -> Stretch:
    """A stored stretch whose steps are all kept or all lost."""
    if stretch.checkpoints:
        stretch = stretch._replace(checkpoints=[n for n in stretch.checkpoints if n <= limit])
    if stretch.last_step <= limit:
        return stretch
    return Stretch(0, 0, _NO_PHASES, (), (), stretch.checkpoints, _as_lost(stretch.cells))


def _as_lost(cells: Sequence[Cell]) -> list[Cell]:
    return [
        (start, end, {"lost_work" if k == "productive" else k: v for k, v in seconds.items()})
        for start, end, seconds in cells
    ]


def _extremes(steps: Sequence[int], values: Sequence[float]) -> list[tuple[int, float]]:
    if not steps:
        return []
    places = sorted({values.index(min(values)), values.index(max(values))})
    return [(steps[place], round(values[place], 9)) for place in places]
