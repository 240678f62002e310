"""Turns records into the lines of the event log, which are strict JSON in ASCII."""

import itertools
import json
from collections.abc import Sequence
from typing import NamedTuple

import orjson

from flax_profiling._job.log import layout
from flax_profiling._job.log.layout import Event

_encode = json.JSONEncoder(separators=(",", ":"), allow_nan=False, default=str).encode


class Row(NamedTuple):
    step: int
    time: float
    scalars: dict[str, float]


def line_of(event: Event) -> bytes:
    try:
        if event["type"] == "step":
            return orjson.dumps(event, option=orjson.OPT_APPEND_NEWLINE)
        text = _encode(event)
    except (TypeError, ValueError):
        text = _encode(json.loads(json.dumps(event, default=str), parse_constant=str))
    return f"{text}\n".encode()


def metric_lines(rows: Sequence[Row]) -> tuple[bytes, list[Event]]:
    """One line for each stretch of rows with the same keys, and the records that they parse to."""
    lines = []
    records: list[Event] = []
    for keys, group in itertools.groupby(rows, lambda row: tuple(row.scalars)):
        steps, times, scalars = zip(*group, strict=True)
        values = [(*row.values(),) for row in scalars]
        record = {"type": "metrics", "keys": keys, "steps": steps, "times": times, "values": values}
        if not (line := _quickly(record)):
            record["values"] = [list(map(layout.json_number, row)) for row in values]
        lines.append(line or line_of(record))
        records.append(record)
    return b"".join(lines), records


def _quickly(record: Event) -> bytes | None:
    """orjson writes floats ten times as fast, but it makes NaN null and escapes no Unicode."""
    try:
        line = orjson.dumps(record, option=orjson.OPT_APPEND_NEWLINE)
    except TypeError:
        return None
    # The numbers that can be NaN come last, after all text.
    return line if line.isascii() and line.find(b"n", line.rfind(b'"')) < 0 else None
