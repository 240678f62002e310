"""The stored scalars of a process, without those that a rollback replaced: as rows or as series."""

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from flax_profiling._job.history import sources
from flax_profiling._job.log import totals
from flax_profiling._job.log.layout import STEP_INTERVAL, STEP_TIME, Event, loss_key
from flax_profiling._job.log.reader import RunLog, rows_of
from flax_profiling._job.log.totals import Chapter, Chapters
from flax_profiling._job.stretches import LONG_JOB_EVENTS, STORED_EVENTS, stretch_size
from flax_profiling._storage.store import StoredFile, map_files

# For each key, steps and their values. In stored totals a value that is not finite is a string.
Series = dict[str, tuple[list[int], list[Any]]]


def surviving_rows(log: RunLog) -> Iterator[tuple[int, dict[str, float]]]:
    """Yields `(step, scalars)` as written. A step comes again for each call of `Run.log`."""
    last_kept = limits(log)
    for attempt, file in log.files("metrics").items():
        for records, _ in log.read(file):
            for record in records:
                yield from (row for row in rows_of(record) if row[0] <= last_kept[attempt])


def limits(log: RunLog) -> dict[int, float]:
    """For each attempt, the last step that no later one did again."""
    starts = {source.number: source.start_step for source in sources(log, log.files("events"))}
    found, limit = {}, math.inf
    for attempt in reversed(log.attempts):
        found[attempt] = limit
        if (start := starts.get(attempt)) is not None:
            limit = min(limit, start)
    return found


def recent_rows(log: RunLog) -> list[tuple[int, dict[str, float]]]:
    """The last surviving rows, read from the end of the log alone."""
    limit = math.inf
    for attempt in reversed(log.attempts):
        records = log.last_records("metrics", attempt)
        if rows := [row for record in records for row in rows_of(record) if row[0] <= limit]:
            return rows
        if attempt != log.attempts[0]:
            for source in sources(log, log.files("events", attempt)):
                limit = limit if source.start_step is None else min(limit, source.start_step)
    return []


def final_values(log: RunLog) -> dict[str, float]:
    """The last surviving value of every metric, however long ago it was logged."""
    files, stored = log.files("metrics"), log.files(totals.stream_of("metrics"))
    last_kept = limits(log)

    def of_attempt(number: int) -> dict[str, float]:
        file, limit = files[number], last_kept[number]
        values, start, end = {}, 0, None
        for chapter in Chapters(file, stored.get(number)).backwards():
            lowest, highest = chapter["steps"]
            if highest <= limit:
                values, start = {k: float(v) for k, v in chapter["latest"].items()}, chapter["end"]
                break
            if lowest > limit:
                end = chapter["start"]
        for records, _ in log.read(file, start, end):
            for record in records:
                values.update(_last_row(record, limit))
        return values

    found = map_files(of_attempt, files, any(file.remote for file in files.values()))
    return {key: value for values in found for key, value in values.items()}


def _last_row(record: Event, limit: float) -> dict[str, float]:
    try:
        at = max(at for at, step in enumerate(record["steps"]) if step <= limit)
        return dict(zip(map(str, record["keys"]), map(float, record["values"][at]), strict=True))
    except (LookupError, TypeError, ValueError, OverflowError):
        return {}


def last_loss(rows: list[tuple[int, dict[str, float]]]) -> float | None:
    key = loss_key(dict.fromkeys(key for _, scalars in rows for key in scalars))
    return None if key is None else last_value(rows, key)


def last_value(rows: list[tuple[int, dict[str, float]]], key: str) -> float | None:
    return next((scalars[key] for _, scalars in reversed(rows) if key in scalars), None)


def mean_rate(
    rows: list[tuple[int, dict[str, float]]], key: str, interval: float | None = None
) -> float | None:
    """Of a tag that is a step's work over its interval: all the work over all the time.

    Format 1.0 divided by the step time. Given the job's mean `interval`, that is corrected.
    """
    rates = []
    for _, scalars in rows:
        rate = scalars.get(key, 0.0)
        if interval and STEP_INTERVAL not in scalars:
            rate *= scalars.get(STEP_TIME, interval) / interval
        if 0 < rate < math.inf:
            rates.append(rate)
    return len(rates) / math.fsum(1 / rate for rate in rates) if rates else None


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
