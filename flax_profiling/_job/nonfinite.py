"""Finds the step at which an attempt's training went non-finite for good."""

import math
from collections.abc import Iterable, Mapping

from flax_profiling._job.log import totals
from flax_profiling._job.log.layout import Event, loss_key
from flax_profiling._job.log.reader import RunLog, parse_block, records_of_all_runs, rows_of
from flax_profiling._job.log.totals import Chapters

_TAIL_BYTES = 1 << 18


def nonfinite_step(log: RunLog, attempt: int, stop_reason: object) -> float:
    """The steps after it were in vain. Infinite if there is none."""
    if stop_reason == "nonfinite":
        steps = (
            note.get("step")
            for note in records_of_all_runs(log.store, "notes", attempt)
            if (note.get("kind"), note.get("key")) == ("nonfinite", "stop")
        )
        if known := [step for step in steps if type(step) is int and step >= 0]:
            return min(known)
    return _loss_lost_at(log, attempt)


class LossWatch:
    """A loss that comes back, as after an overflow that a loss scale skips, was never lost."""

    def __init__(self, key: str | None = None) -> None:
        self.key = key
        # The first step of the latest unbroken run of non-finite losses.
        self.lost_at = math.inf

    def add(self, rows: Iterable[tuple[int, Mapping[str, float]]]) -> None:
        for step, scalars in rows:
            self.key = self.key or loss_key(scalars)
            if self.key and self.key in scalars:
                finite = math.isfinite(scalars[self.key])
                self.lost_at = math.inf if finite else min(self.lost_at, step)

    def add_records(self, records: Iterable[Event]) -> None:
        self.add(row for record in records for row in rows_of(record))


def _loss_lost_at(log: RunLog, attempt: int) -> float:
    """For a job that nothing stopped. Only one whose last loss is not finite costs a search."""
    if (file := log.files("metrics", attempt).get(attempt)) is None:
        return math.inf
    tail = file.read(max(0, file.size - _TAIL_BYTES), file.size)
    if b'NaN"' not in tail and b'Infinity"' not in tail:
        return math.inf
    latest = LossWatch()
    latest.add_records(parse_block(tail))
    if latest.lost_at == math.inf:
        return math.inf
    watch, position = LossWatch(latest.key), 0
    stored = log.files(totals.stream_of("metrics"), attempt).get(attempt)
    chapters = list(Chapters(file, stored))
    losses = [chapter["series"].get(latest.key, ((), ())) for chapter in chapters]
    finite = [at for at, (_, values) in enumerate(losses) if any(map(_is_finite, values))]
    if finite:
        position = chapters[finite[-1]]["start"]
    for at in range(finite[-1] + 1 if finite else 0, len(chapters)):
        for records, _ in log.read(file, position, chapters[at]["start"]):
            watch.add_records(records)
        # The totals keep the first non-finite value of every few rows.
        watch.lost_at = min([watch.lost_at, *losses[at][0]])
        position = chapters[at]["end"]
    for records, _ in log.read(file, position):
        watch.add_records(records)
    return watch.lost_at


def _is_finite(value: float | str) -> bool:
    return math.isfinite(float(value))
