"""The stored scalars of a process, without those that a rollback replaced."""

import math
from collections.abc import Iterator

from flax_profiling._job.history import sources
from flax_profiling._job.log import totals
from flax_profiling._job.log.layout import STEP_INTERVAL, STEP_TIME, Event, loss_key
from flax_profiling._job.log.reader import RunLog, rows_of
from flax_profiling._job.log.totals import Chapters
from flax_profiling._storage.files import map_files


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
