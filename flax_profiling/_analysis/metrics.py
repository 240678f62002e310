"""The stored scalars of a process, without those that a rollback replaced."""

import itertools
import math
import statistics
from collections.abc import Iterator

from flax_profiling._log.layout import Event, loss_key
from flax_profiling._log.reader import RunLog


def surviving_rows(log: RunLog) -> Iterator[tuple[int, dict[str, float]]]:
    """Yields `(step, scalars)` as written. A step comes again for each call of `Run.log`."""
    starts = [_start_step(log, attempt) for attempt in log.attempts]
    for index, attempt in enumerate(log.attempts):
        limit = min(starts[index + 1 :], default=math.inf)
        for record in log.records("metrics", attempt):
            yield from (row for row in rows_of(record) if row[0] <= limit)


def recent_rows(log: RunLog) -> list[tuple[int, dict[str, float]]]:
    """The last surviving rows, read from the end of the log alone."""
    limit = math.inf
    for attempt in reversed(log.attempts):
        records = log.last_records("metrics", attempt)
        if rows := [row for record in records for row in rows_of(record) if row[0] <= limit]:
            return rows
        if attempt != log.attempts[0]:
            limit = min(limit, _start_step(log, attempt))
    return []


def last_loss(rows: list[tuple[int, dict[str, float]]]) -> float | None:
    key = loss_key(dict.fromkeys(key for _, scalars in rows for key in scalars))
    return None if key is None else last_value(rows, key)


def last_value(rows: list[tuple[int, dict[str, float]]], key: str) -> float | None:
    return next((scalars[key] for _, scalars in reversed(rows) if key in scalars), None)


def median_value(rows: list[tuple[int, dict[str, float]]], key: str) -> float | None:
    values = [scalars[key] for _, scalars in rows if math.isfinite(scalars.get(key, math.nan))]
    return statistics.median(values) if values else None


def rows_of(record: Event) -> list[tuple[int, dict[str, float]]]:
    try:
        keys = list(map(str, record["keys"]))
        return [
            (int(step), dict(zip(keys, map(float, values), strict=True)))
            for step, values in zip(record["steps"], record["values"], strict=True)
        ]
    except (KeyError, TypeError, ValueError, OverflowError):
        return []


def _start_step(log: RunLog, attempt: int) -> float:
    events = itertools.takewhile(lambda e: e["type"] != "step", log.records("events", attempt))
    for event in events:
        if event["type"] == "start" and isinstance(event.get("step"), int):
            return int(event["step"])
    return math.inf
