"""Works out the running totals of an attempt's streams from the bytes that are appended to them."""

import math
from typing import Any

from flax_profiling._common.errors import describe, logger
from flax_profiling._job.log import totals
from flax_profiling._job.log.layout import json_number
from flax_profiling._job.log.reader import parse_block
from flax_profiling._job.metrics import Thinner
from flax_profiling._job.stretches import STORED_EVENTS, Cutter, Stretch

# A reader parses up to this many lines of the log for the end of an attempt, and for a rollback.
CHAPTER_LINES = 1024
# Spans wait in the state until a step comes. So many would make the totals longer than the log.
_MAX_WAITING_EDGES = 1000


class Totals:
    """Of what one attempt writes to its log."""

    def __init__(self, attempt: int) -> None:
        self._streams: dict[str, EventTotals | MetricTotals] = {
            "events": EventTotals(attempt),
            "metrics": MetricTotals(),
        }

    def add(self, stream: str, data: bytes) -> bytes:
        """Takes the lines just appended to `stream`, and returns the chapters that they end."""
        try:
            return self._streams[stream].add(data) if stream in self._streams else b""
        except Exception as error:
            del self._streams[stream]
            logger.warning(
                "The running totals of the %s failed, so this job will be slower to open: %s",
                stream,
                describe(error),
            )
            return b""


class _StreamTotals:
    """Parses the lines as a reader would, so that the two cannot disagree."""

    def __init__(self) -> None:
        self._start = 0
        self._end = 0
        self._last_bytes = b""

    def _cover(self, data: bytes) -> None:
        self._end += len(data)
        size = totals.ANCHOR_BYTES
        self._last_bytes = (self._last_bytes + data[-size:])[-size:]

    def _chapter(self, **fields: Any) -> bytes:
        start, self._start = self._start, self._end
        return totals.encode_chapter(start, self._end, self._last_bytes, fields)


class EventTotals(_StreamTotals):
    def __init__(self, attempt: int) -> None:
        super().__init__()
        self._cutter = Cutter(attempt)
        self._waiting: list[bytes] = []
        self._stretches: list[Stretch] = []
        self._lines = 0

    def add(self, data: bytes) -> bytes:
        waiting, size, chapters = self._waiting, min(STORED_EVENTS, CHAPTER_LINES), b""
        waiting += data.splitlines(keepends=True)
        if len(waiting) < size:
            return b""
        whole = len(waiting) - len(waiting) % size
        for at in range(0, whole, size):
            lines = b"".join(waiting[at : at + size])
            self._stretches.append(self._cutter.add(parse_block(lines[:-1])))
            self._cover(lines)
            self._lines += size
            if self._lines % CHAPTER_LINES == 0 and self._cutter.attempt.has_events:
                state = self._cutter.attempt.state()
                if len(state["timeline"]["edges"]) <= _MAX_WAITING_EDGES:
                    chapters += self._chapter(state=state, stretches=self._stretches)
                    self._stretches = []
        del waiting[:whole]
        return chapters


class MetricTotals(_StreamTotals):
    def __init__(self) -> None:
        super().__init__()
        self._thinner = Thinner(STORED_EVENTS)
        self._rows = 0
        self._stored_rows = 0
        self._latest: dict[str, Any] = {}
        self._steps = [math.inf, -math.inf]

    def add(self, data: bytes) -> bytes:
        records = parse_block(data[:-1])
        self._thinner.add(records)
        self._cover(data)
        for record in records:
            steps = record["steps"]
            self._rows += len(steps)
            self._steps = [min(self._steps[0], *steps), max(self._steps[1], *steps)]
            self._latest.update(zip(record["keys"], record["values"][-1], strict=True))
        if self._rows - self._stored_rows < CHAPTER_LINES:
            return b""
        series = {
            key: (steps, values if math.isfinite(sum(values)) else list(map(json_number, values)))
            for key, (steps, values) in self._thinner.take().items()
        }
        chapter = self._chapter(
            rows=self._rows, steps=self._steps, latest=self._latest, series=series
        )
        self._stored_rows, self._steps = self._rows, [math.inf, -math.inf]
        return chapter
