"""The lines of the event log, which are strict JSON in ASCII, and the files that take them."""

import itertools
import json
from collections.abc import Sequence
from typing import NamedTuple

import orjson

from flax_profiling._job.log import layout
from flax_profiling._job.log.layout import Event
from flax_profiling._storage.workspace import AppendFile, Workspace

_encode = json.JSONEncoder(separators=(",", ":"), allow_nan=False, default=str).encode


class Row(NamedTuple):
    step: int
    time: float
    scalars: dict[str, float]


class StreamFiles:
    """One attempt's streams. The file of each is made with its first line."""

    def __init__(self, workspace: Workspace, attempt: int) -> None:
        self._workspace = workspace
        self._attempt = attempt
        self._files: dict[str, AppendFile] = {}

    def append(self, stream: str, lines: bytes) -> None:
        if stream not in self._files:
            path = layout.stream_path(self._workspace.run_name, stream, self._attempt)
            self._files[stream] = self._workspace.open_growing(path)
        self._files[stream].append(lines)

    def close(self) -> OSError | None:
        """A network disk reports a failed write only now."""
        failure = None
        while self._files:
            try:
                self._files.popitem()[1].close()
            except OSError as error:
                failure = error
        return failure


def line_of(event: Event) -> bytes:
    try:
        if event["type"] == "step":
            return orjson.dumps(event, option=orjson.OPT_APPEND_NEWLINE)
        text = _encode(event)
    except (TypeError, ValueError):
        text = _encode(json.loads(json.dumps(event, default=str), parse_constant=str))
    return f"{text}\n".encode()


def metric_lines(rows: Sequence[Row]) -> bytes:
    """One line for each stretch of rows with the same keys."""
    lines = []
    for keys, group in itertools.groupby(rows, lambda row: tuple(row.scalars)):
        steps, times, scalars = zip(*group, strict=True)
        values = [[*row.values()] for row in scalars]
        record = {"type": "metrics", "keys": keys, "steps": steps, "times": times, "values": values}
        if not (line := _quickly(record)):
            record["values"] = [list(map(layout.json_number, row)) for row in values]
        lines.append(line or line_of(record))
    return b"".join(lines)


def _quickly(record: Event) -> bytes | None:
    """orjson writes floats ten times as fast, but it makes NaN null and escapes no Unicode."""
    try:
        line = orjson.dumps(record, option=orjson.OPT_APPEND_NEWLINE)
    except TypeError:
        return None
    # The numbers that can be NaN come last, after all text.
    return line if line.isascii() and line.find(b"n", line.rfind(b'"')) < 0 else None
