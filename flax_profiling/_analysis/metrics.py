"""The stored scalars of a process, without those that a rollback replaced."""

import itertools
import math
from collections.abc import Iterator

from flax_profiling._log.layout import Event
from flax_profiling._log.reader import RunLog


def surviving_rows(log: RunLog) -> Iterator[tuple[int, dict[str, float]]]:
    """Yields `(step, scalars)` as written. A step comes again for each call of `Run.log`."""
    starts = [_start_step(log, attempt) for attempt in log.attempts]
    for index, attempt in enumerate(log.attempts):
        limit = min(starts[index + 1 :], default=math.inf)
        for record in log.records("metrics", attempt):
            yield from (row for row in rows_of(record) if row[0] <= limit)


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
            return float(event["step"])
    return math.inf
