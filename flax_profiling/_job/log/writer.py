"""Writes one process's event log from a background thread."""

import contextlib
import functools
import itertools
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from typing import Protocol

from flax_profiling._common.errors import describe
from flax_profiling._common.redact import redact_record
from flax_profiling._common.worker import Ticker, spawn, take_all
from flax_profiling._job.log import layout
from flax_profiling._job.log.backlog import Backlog
from flax_profiling._job.log.clock import ClockWatch
from flax_profiling._job.log.events import ENGINE_TYPES
from flax_profiling._job.log.layout import Event
from flax_profiling._job.log.lines import Row, line_of, metric_lines
from flax_profiling._job.log.repeats import Repeats
from flax_profiling._storage.workspace import AppendFile, Workspace

TICK_SECONDS = 0.25
HEARTBEAT_SECONDS = 5.0
STALL_SECONDS = 60.0
# A disk that keeps filling and clearing warns this many times, and then at this interval.
_PROMPT_WARNINGS = 10
_WARNING_SECONDS = 3600.0


class Totals(Protocol):
    def add(self, stream: str, data: bytes, records: Sequence[Event] | None) -> None: ...

    def close(self) -> None: ...


class LogWriter:
    """Any thread may add records; none of them ever waits for the disk.

    `on_failure` gets a message and the number of records lost, with none of our locks held.
    """

    def __init__(
        self,
        workspace: Workspace,
        attempt: int,
        now: Callable[[], float],
        on_failure: Callable[[str, int], None],
        totals: Totals | None = None,
    ) -> None:
        self.clock_watch = ClockWatch()
        self._workspace = workspace
        self._attempt = attempt
        self._now = now
        self._on_failure = on_failure
        self._events: deque[Event] = deque()
        self._notes: deque[Event] = deque()
        self._rows: deque[Sequence[Row]] = deque()
        self._files: dict[str, AppendFile] = {}
        self._backlogs = {"events": Backlog(), "notes": Backlog(), "metrics": Backlog()}
        self._totals = totals
        # The latest metrics as bytes and as records, which spares the totals parsing them again.
        self._encoded: tuple[bytes, list[Event]] = (b"", [])
        self._repeats = Repeats()
        self._last_event = now()
        self._started = False
        self._ended = False
        self._hurried = False
        self._writing_since: float | None = None
        self._failing = False
        self._failures = 0
        self._warned = 0.0
        self._dropping = False
        self._counted = 0
        self._encode_lock = threading.Lock()
        self._late_lock = threading.Lock()
        self.add_event = self._events.append
        self.add_note = self._notes.append
        self._ticker = Ticker("log", TICK_SECONDS, self._write)
        self.wake: Callable[[], None] = self._ticker.wake
        self.flush = self._ticker.flush

    def add_rows(self, rows: Sequence[Row]) -> None:
        self._rows.append(rows)
        since = self._writing_since
        if since is None or (waited := time.monotonic() - since) < TICK_SECONDS:
            return
        # The log's thread is stuck, and only encoded records have a bound.
        self._encode()
        dropped = self._dropped()
        if (dropped and not self._dropping) or (waited > STALL_SECONDS and not self._failing):
            # The warning may go to a file on the same disk.
            spawn("stall", lambda: self._fail(f"the disk has not answered for {waited:.0f} s"))

    def hurry(self) -> None:
        """Has everything so far written and delivered soon."""
        self._hurried = True
        self.wake()

    def close(self, timeout: float) -> None:
        if self._ticker.stop(timeout):
            self._finish()
            reason = "the disk did not take them before the run ended"
        else:
            self._encode()
            spawn("log", self._finish)
            reason = (
                f"the disk did not answer in {timeout:.0f} s. What was not dropped is still "
                "written if it answers before the process exits"
            )
        if self._dropped() or any(backlog.waiting for backlog in self._backlogs.values()):
            self._count_losses(reason, unwritten=True)

    def _finish(self) -> None:
        self._ticker.stop(threading.TIMEOUT_MAX)
        if self._totals:
            self._totals.close()
        self.wake = self._write_late_notes
        self.wake()

    def _write_late_notes(self) -> None:
        """Uploads end after the log does, and a finding about them must still be stored."""
        with self._late_lock:
            self._encode_notes(ended=True)
            problem = self._drain("notes")
            while self._files:
                try:
                    self._files.popitem()[1].close()
                except OSError as error:  # A network disk reports a failed write only now.
                    problem = describe(error)
        if problem:
            self._fail(problem)

    def _write(self) -> None:
        if self._write_lone_step():
            return
        self._encode()
        hurried, self._hurried = self._hurried, False
        if hurried:
            self._encode()  # What was added just before `hurry`.
        self._writing_since = time.monotonic()
        problems = [problem for stream in self._backlogs if (problem := self._drain(stream))]
        self._write_repeats()
        self._writing_since = None
        if hurried:
            self._workspace.hurry()
        if problems:
            self._fail(problems[0])
            return
        self._failing = self._dropping = False
        if self._dropped():
            self._count_losses("more waited for the disk than is kept in memory", unwritten=False)

    def _write_lone_step(self) -> bool:
        """The short way for the usual reason to wake, at less than half the cost."""
        events, (backlog, notes, rows) = self._events, self._backlogs.values()
        with self._encode_lock:
            has_more = self._rows or self._notes or backlog.waiting or notes.waiting or rows.waiting
            is_unusual = self._hurried or self._failing or self.clock_watch.offset
            if has_more or is_unusual or len(events) != 1 or events[0]["type"] != "step":
                return False
            self._last_event = events[0]["time"]
            line = line_of(events.popleft())
            backlog.begin_writing(line)
        self._writing_since = time.monotonic()
        try:
            self._append("events", line)
        except OSError:
            return False  # The long way tries again, and reports it.
        finally:
            self._writing_since = None
        backlog.end_writing()
        return True

    def _encode(self) -> None:
        with self._encode_lock:
            self._encode_events()
            self._encode_notes()
            if rows := list(itertools.chain.from_iterable(take_all(self._rows))):
                self._encoded = metric_lines(rows)
                self._backlogs["metrics"].add(self._encoded[0], len(rows))

    def _encode_notes(self, ended: bool = False) -> None:
        if notes := self._repeats.sift(take_all(self._notes), ended or self._ended):
            self._backlogs["notes"].add(b"".join(map(_note_line, notes)), len(notes))

    def _encode_events(self) -> None:
        events = take_all(self._events)
        now = self._now()
        stepped = self.clock_watch.has_stepped()
        quiet = stepped or now - self._last_event > HEARTBEAT_SECONDS
        if not events and not self._ended and quiet:
            events = [{"type": "heartbeat", "time": round(now, 6)}]
        if not events:
            return
        self._last_event = now
        self._ended = self._ended or events[-1]["type"] == "attempt_end"
        if not self._started and any(event["type"] == "start" for event in events):
            # An earlier attempt that is still alive stops when it sees this record.
            self._started = self._hurried = True
        lines = b"".join(map(line_of, events))
        if not self._ended and (stepped or self.clock_watch.is_buried(len(lines))):
            offset = self.clock_watch.offset
            lines += line_of({"type": "clock", "time": events[-1]["time"], "offset": offset})
            self._hurried |= stepped
        self._backlogs["events"].add(lines, len(events))

    def _drain(self, stream: str) -> str | None:
        try:
            self._backlogs[stream].drain(functools.partial(self._append, stream))
        except OSError as error:
            return describe(error)
        return None

    def _append(self, stream: str, data: bytes) -> None:
        if stream not in self._files:
            path = layout.stream_path(self._workspace.run_name, stream, self._attempt)
            self._files[stream] = self._workspace.open_growing(path)
        self._files[stream].append(data)
        if self._totals:
            encoded, records = self._encoded
            self._totals.add(stream, data, records if data == encoded else None)

    def _write_repeats(self) -> None:
        with self._encode_lock:
            repeats = self._repeats.take_changed()
        if repeats:
            path = layout.repeats_path(self._workspace.run_name, self._attempt)
            # The end of the attempt adds them to the notes, and reports a disk that fails.
            with contextlib.suppress(OSError):
                self._workspace.replace(path, b"".join(map(line_of, repeats)))

    def _dropped(self) -> int:
        return sum(backlog.dropped for backlog in self._backlogs.values()) - self._counted

    def _fail(self, reason: str) -> None:
        """Warns once when writing begins to fail, and once when records begin to be dropped."""
        dropping = bool(self._dropped())
        if self._failing and (self._dropping or not dropping):
            return
        self._failing, self._dropping = True, dropping
        often = time.monotonic() - self._warned < _WARNING_SECONDS
        if self._failures >= _PROMPT_WARNINGS and often and not dropping:
            return
        self._failures += 1
        self._warned = time.monotonic()
        again = f" (warning {self._failures})" if self._failures > 1 else ""
        fate = "The oldest records are being dropped" if dropping else "Records wait in memory"
        where = self._workspace.local
        self._on_failure(f"Cannot write the event log in {where}{again}: {reason}. {fate}.", 0)

    def _count_losses(self, reason: str, unwritten: bool) -> None:
        self._counted += self._dropped()
        events, notes, rows = (
            backlog.dropped + unwritten * backlog.waiting for backlog in self._backlogs.values()
        )
        self._on_failure(
            f"The event log in {self._workspace.local} has lost {rows} rows of metrics, {events} "
            f"timing records and {notes} notes in this attempt: {reason}.",
            events + notes + rows,
        )


def _note_line(note: Event) -> bytes:
    """The engine's own notes come redacted, and their paths must stay whole."""
    return line_of(note if note["type"] in ENGINE_TYPES else redact_record(note, keep=("type",)))
