"""Works out the running totals of an attempt's streams from the bytes that are appended to them."""

import contextlib
import math
from collections.abc import Sequence
from typing import Any

from flax_profiling._common.errors import describe, logger
from flax_profiling._job.log import layout, totals
from flax_profiling._job.log.layout import Event, json_number
from flax_profiling._job.log.reader import parse_block
from flax_profiling._job.metrics import Thinner
from flax_profiling._job.stretches import STORED_EVENTS, Cutter, Stretch
from flax_profiling._storage.workspace import AppendFile, Workspace

# A reader parses up to this many lines of the log for the end of an attempt, and for a rollback.
CHAPTER_LINES = 1024
# Spans wait in the state until a step comes. So many would make the totals longer than the log.
_MAX_WAITING_EDGES = 1000


class TotalsWriter:
    """Stores the totals of what one attempt writes to its log."""

    def __init__(self, workspace: Workspace, attempt: int) -> None:
        self._workspace = workspace
        self._attempt = attempt
        self._streams: dict[str, EventTotals | MetricTotals] = {
            "events": EventTotals(attempt),
            "metrics": MetricTotals(),
        }
        self._files: dict[str, AppendFile] = {}

    def add(self, stream: str, data: bytes, records: Sequence[Event] | None) -> None:
        """Takes the bytes that were just appended to `stream`. Never raises."""
        try:
            if stream in self._streams and (chapters := self._streams[stream].add(data, records)):
                self._append(stream, chapters)
        except OSError:
            pass  # Readers step over a missing chapter, and the log reports a disk that fails.
        except Exception as error:
            del self._streams[stream]
            logger.warning(
                "The running totals of the %s failed, so this job will be slower to open: %s",
                stream,
                describe(error),
            )

    def close(self) -> None:
        while self._files:
            with contextlib.suppress(OSError):
                self._files.popitem()[1].close()

    def _append(self, stream: str, chapters: bytes) -> None:
        if stream not in self._files:
            run = self._workspace.run_name
            path = layout.stream_path(run, totals.stream_of(stream), self._attempt)
            self._files[stream] = self._workspace.open_growing(path)
        self._files[stream].append(chapters)


class _StreamTotals:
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
    """Parses the lines as a reader would, so that the two cannot disagree."""

    def __init__(self, attempt: int) -> None:
        super().__init__()
        self._cutter = Cutter(attempt)
        self._waiting: list[bytes] = []
        self._stretches: list[Stretch] = []
        self._lines = 0

    def add(self, data: bytes, records: Sequence[Event] | None = None) -> bytes:
        """Takes whole lines, and returns the chapters that they complete."""
        waiting, size, chapters = self._waiting, min(STORED_EVENTS, CHAPTER_LINES), b""
        waiting += data.splitlines(keepends=True)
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

    def add(self, data: bytes, records: Sequence[Event] | None = None) -> bytes:
        """`records` are what `data` parses to. Parsing floats would cost more than all the rest."""
        records = parse_block(data[:-1]) if records is None else records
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
