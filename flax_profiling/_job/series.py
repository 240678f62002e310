"""A process's metrics as series, thinned to the lowest and highest value of every few rows."""

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from flax_profiling._job.log import totals
from flax_profiling._job.log.layout import Event
from flax_profiling._job.log.reader import RunLog
from flax_profiling._job.log.totals import Chapter, Chapters
from flax_profiling._job.metrics import limits
from flax_profiling._job.stretches import LONG_JOB_EVENTS, STORED_EVENTS, stretch_size
from flax_profiling._storage.files import StoredFile

# For each key, steps and their values. In stored totals a value that is not finite is a string.
Series = dict[str, tuple[list[int], list[Any]]]


class Thinner:
    """Keeps of each `size` rows the lowest, the highest and one non-finite value of each metric."""

    def __init__(self, size: int, limit: float = math.inf) -> None:
        self._size = size
        self._limit = limit
        self._series: Series = {}
        self._waiting: dict[tuple[str, ...], tuple[list[int], list[Any]]] = {}
        self._rows = 0

    def add(self, records: Iterable[Event]) -> None:
        for record in records:
            try:
                keys = tuple(map(str, record["keys"]))
                steps, rows = list(map(int, record["steps"])), list(record["values"])
                if len(steps) != len(rows) or set(map(len, rows)) != {len(keys)}:
                    continue
            except (KeyError, TypeError, ValueError, OverflowError):
                continue
            if not 0 <= min(steps) <= max(steps) <= min(self._limit, 2**53):
                kept = [0 <= step <= min(self._limit, 2**53) for step in steps]
                steps, rows = (list(itertools.compress(one, kept)) for one in (steps, rows))
            waiting = self._waiting.setdefault(keys, ([], []))
            waiting[0].extend(steps)
            waiting[1].extend(rows)
            self._rows += len(steps)
            if self._rows >= STORED_EVENTS:
                self._thin()

    def take(self) -> Series:
        self._thin()
        series, self._series = self._series, {}
        return series

    def _thin(self) -> None:
        for keys, (steps, rows) in self._waiting.items():
            parts = max(1, round(len(steps) / self._size)) if self._size > 1 else 1
            edges = [len(steps) * part // parts for part in range(parts + 1)]
            for start, end in itertools.pairwise(edges):
                part, columns = steps[start:end], zip(*rows[start:end], strict=True)
                for key, column in zip(keys, columns, strict=False):
                    self._add_column(key, part, column)
        self._waiting, self._rows = {}, 0

    def _add_column(self, key: str, steps: list[int], values: Sequence[Any]) -> None:
        try:
            values = list(map(float, values))
        except (TypeError, ValueError, OverflowError):
            return
        if self._size > 1:
            places = _extremes(values)
            steps, values = [steps[at] for at in places], [values[at] for at in places]
        series = self._series.setdefault(key, ([], []))
        series[0].extend(steps)
        series[1].extend(values)


def _extremes(values: Sequence[float]) -> list[int]:
    finite, places = values, set()
    if not math.isfinite(sum(values)):
        finite = list(filter(math.isfinite, values))
        places.update([at for at, value in enumerate(values) if not math.isfinite(value)][:1])
    if finite:
        places.update((values.index(min(finite)), values.index(max(finite))))
    return sorted(places)


def read_series(log: RunLog) -> tuple[int, Iterator[Series]]:
    """The number of rows that a point may stand for, and the surviving points in batches."""
    files, stored = log.files("metrics"), log.files(totals.stream_of("metrics"))
    chapters = {number: Chapters(file, stored.get(number)) for number, file in files.items()}
    rows = sum(each.last["rows"] for each in chapters.values() if each.last)
    long = rows >= LONG_JOB_EVENTS or stretch_size(log.files("events")) == STORED_EVENTS
    size, last_kept = STORED_EVENTS if long else 1, limits(log)
    return size, itertools.chain.from_iterable(
        _of_attempt(log, file, chapters[number] if long else (), size, last_kept[number])
        for number, file in files.items()
    )


def _of_attempt(
    log: RunLog, file: StoredFile, chapters: Iterable[Chapter], size: int, limit: float
) -> Iterator[Series]:
    thinner, position = Thinner(size, limit), 0

    def from_log(end: int | None) -> Iterator[Series]:
        for records, _ in log.read(file, position, end) if position != end else ():
            thinner.add(records)
            yield thinner.take()

    for chapter in chapters:
        lowest, highest = chapter["steps"]
        if not lowest <= limit < highest:
            yield from from_log(chapter["start"])
            if highest <= limit:
                yield chapter["series"]
            position = chapter["end"]
    yield from from_log(None)
