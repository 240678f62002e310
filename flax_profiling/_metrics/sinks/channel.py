"""A thread and a bounded queue for one sink, so that it can slow or break nothing else."""

import contextlib
import errno
import functools
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from flax_profiling._common.errors import describe, logger
from flax_profiling._common.retry import retry
from flax_profiling._common.worker import spawn, take_all
from flax_profiling._job.log import layout
from flax_profiling._job.log.layout import Event
from flax_profiling._job.log.lines import Row
from flax_profiling._metrics.sinks.base import Sink
from flax_profiling._run.callback import RunInfo

MAX_QUEUED_SCALARS = 250_000
# A file sink waits for its disk, which can stall or be full for many minutes.
_FILE_QUEUE_FACTOR = 4
MAX_QUEUED_MEDIA_BYTES = 64 << 20
OPEN_SECONDS = 120.0
STALL_SECONDS = 60.0
_RETRY_SECONDS = 0.5
_MAX_OUTAGES = 10
_DISK_FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
# By the id of its sink, each thread that a run had to leave behind at its shutdown deadline.
_left_behind: dict[int, threading.Thread] = {}


class Channel:
    """It queues from the start, and delivers once it is opened. `report` is `report_finding`."""

    def __init__(
        self, sink: Sink, info: RunInfo, label: str, every: int, report: Callable[..., None]
    ) -> None:
        self._sink: Any = sink
        self._info = info
        self._label = label
        self._report_finding = report
        self.is_file = getattr(sink, "writes_to", None) in ("disk", "job_folder")
        self._every = 1 if self.is_file else every
        self._takes_rows = _takes_rows(sink)
        self._capacity = MAX_QUEUED_SCALARS * (_FILE_QUEUE_FACTOR if self.is_file else 1)
        self._thread: threading.Thread | None = None
        self._outages = 0
        self._changed = threading.Condition()
        self._rows: deque[Row] = deque()
        self._scalars = 0
        self._released = 0
        self._next_release = self._every
        self._tasks: deque[Callable[[], None]] = deque()
        self._media_bytes = 0
        self._in_flight = 0
        self._busy_since: float | None = None
        self._failing_since: float | None = None
        self._last_error = ""
        self._dropped = 0
        self._closing = False
        self._ending: Event | None = None
        self._abandoned = threading.Event()

    def open(self) -> None:
        opened, errors = threading.Event(), list[BaseException]()
        earlier = _left_behind.get(id(self._sink))
        thread = self._start(errors.append, opened.set)
        try:
            if not opened.wait(OPEN_SECONDS):
                why = ", as it is stuck in an earlier run" if earlier and earlier.is_alive() else ""
                raise TimeoutError(
                    f"{self._label} did not open in {OPEN_SECONDS:.0f} s{why}. Check that its "
                    "service can be reached, or leave the sink out."
                )
        except BaseException:
            _left_behind[id(self._sink)], self._thread = thread, None
            raise
        if errors:
            errors[0].add_note(f"{self._label} could not open. Fix it, or leave the sink out.")
            raise errors[0]

    def open_in_background(self) -> None:
        if self._thread is None:
            self._start(lambda error: self._report(f"could not open: {describe(error)}", 0), int)

    def put(self, rows: Sequence[Row]) -> None:
        """Never blocks. A full queue drops its oldest rows."""
        dropped = 0
        with self._changed:
            while self._scalars > self._capacity:
                self._pop(1)
                dropped += 1
            self._rows.extend(rows)
            self._scalars += sum(len(row.scalars) for row in rows)
            # A log or a goodput update can follow the step that released the last batch.
            due = rows[-1].step >= self._next_release or rows[-1].step % self._every == 0
            if due or self._scalars > MAX_QUEUED_SCALARS // 2:
                self._next_release = (rows[-1].step // self._every + 1) * self._every
                self.release()
        since = self._busy_since
        if dropped or (since is not None and time.monotonic() - since > STALL_SECONDS):
            self._report(f"is not keeping up{self._last_error}", dropped)

    def put_event(self, event: Event) -> None:
        """It goes ahead of the rows that wait."""
        if not hasattr(self._sink, "write_event"):
            return
        if event["type"] != "media":
            self._call(lambda: self._attempt(lambda: self._sink.write_event(event)))
        elif self._media_bytes > MAX_QUEUED_MEDIA_BYTES:
            self._lost_media(event, "it is not keeping up")
        else:
            size = 4096 + len(event.get("png") or event.get("text", ""))
            with self._changed:
                self._media_bytes += size
            self._call(functools.partial(self._write_media, event, size))

    def put_capture(self, capture: Event, files: Sequence[Path]) -> None:
        """Most processes make no capture, so one that feeds no sink opens it only now."""
        if hasattr(self._sink, "write_capture"):
            self._call(functools.partial(self._write_capture, capture, files))
            self.open_in_background()

    def release(self) -> None:
        """Sends the rows that `every` is holding back."""
        with self._changed:
            self._released = len(self._rows)
            self._changed.notify()

    def begin_closing(self, ending: Event | None) -> None:
        self._ending, self._closing = ending, True
        self.release()

    def finish_closing(self, deadline: float) -> None:
        if self._thread is None:
            return
        self._thread.join(max(0.0, deadline - time.monotonic()))
        if self._thread.is_alive():
            with self._changed:
                self._abandoned.set()
                left = len(self._pop(len(self._rows))) + self._in_flight
            _left_behind[id(self._sink)] = self._thread
            problem = f"did not finish before the run's shutdown deadline{self._last_error}"
            self._report(problem, left)
        if self.is_file and self._dropped:
            # The finding was shown before this number was known.
            logger.warning("%s has lost %d rows of metrics.", self._label, self._dropped)

    def _start(
        self, failed: Callable[[BaseException], object], tried: Callable[[], object]
    ) -> threading.Thread:
        earlier = _left_behind.pop(id(self._sink), None)

        def serve() -> None:
            if earlier is not None:
                earlier.join()  # It has yet to close the sink, which would then end this run.
            try:
                self._sink.open(self._info)
            except BaseException as error:
                failed(error)
                return
            finally:
                tried()
            self._serve()

        self._thread = spawn(f"sink.{self._label}", serve)
        return self._thread

    def _call(self, task: Callable[[], None]) -> None:
        with self._changed:
            self._tasks.append(task)
            self._changed.notify()

    def _pop(self, count: int) -> list[Row]:
        rows = [self._rows.popleft() for _ in range(count)]
        self._scalars -= sum(len(row.scalars) for row in rows)
        self._released = max(0, self._released - count)
        return rows

    def _serve(self) -> None:
        sink = self._sink
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._released or self._tasks or self._closing)
                tasks = take_all(self._tasks)
                rows = self._pop(self._released if self._takes_rows else min(1, self._released))
                self._in_flight = len(rows)
            if rows:
                write = functools.partial(self._write, rows)
                tasks.append(functools.partial(self._attempt, write, len(rows)))
            if not tasks:
                break
            for task in tasks:
                if not self._abandoned.is_set():
                    task()
            self._in_flight = 0
        if self._ending and hasattr(sink, "write_event"):
            self._attempt(lambda: sink.write_event(self._ending))
        self._attempt(sink.close, 0, "failed to close", again=hasattr(sink, "may_retry"))

    def _write(self, rows: list[Row]) -> None:
        if self._takes_rows:
            self._sink.write_rows(rows)
        else:
            self._sink.write_scalars(rows[0].step, dict(rows[0].scalars))

    def _write_media(self, media: Event, size: int) -> None:
        write = functools.partial(self._sink.write_event, media)
        try:
            # As with a capture, more tries of an upload would hold up the metrics.
            if self.is_file:
                self._attempt(write)
            else:
                write()
        except Exception as error:
            self._lost_media(media, describe(error))
        with self._changed:
            self._media_bytes -= size

    def _lost_media(self, media: Event, why: str) -> None:
        message = f"{self._label} did not get the {media['kind']} {media['key']!r}: {why}."
        advice = f"Training goes on, and all media are kept in {self._info.directory}."
        self._tell(message, advice, f"{self._label} media", step=media["step"])

    def _write_capture(self, capture: Event, files: Sequence[Path]) -> None:
        try:
            self._sink.write_capture(capture, files)
        except Exception as error:
            # The clients retry uploads themselves, and more tries would hold up the metrics.
            message = f"{self._label} could not attach a capture: {describe(error)}."
            advice = f"It is kept in {self._info.directory}/{layout.CAPTURES}."
            self._tell(message, advice, f"{self._label} captures", step=capture["first_step"])

    def _attempt(
        self, action: Callable[[], None], rows: int = 0, failed: str = "failed", again: bool = True
    ) -> None:
        began = self._busy_since = time.monotonic()
        may_retry = getattr(self._sink, "may_retry", lambda _, seconds: seconds <= _RETRY_SECONDS)
        waiting = False

        def may_pass(error: Exception) -> bool:
            nonlocal waiting
            self._last_error = f" (last error: {describe(error)})"
            # A sink that has used up its retries gets one try a call until it works again.
            self._failing_since = self._failing_since or began
            passing = again and bool(may_retry(error, time.monotonic() - self._failing_since))
            if not (self.is_file and isinstance(error, OSError)) or self._closing:
                return passing
            if not waiting and (not passing or error.errno in _DISK_FULL):
                waiting = True
                self._report_outage(error)
            return True

        pauses = {"first_pause": 0.05, "longest_pause": 0.5 if self.is_file else 2.0}
        try:
            retry(action, **pauses, may_pass=may_pass, wait=self._abandoned.wait)
            self._failing_since, self._last_error = None, ""
        except Exception as error:
            if not self._abandoned.is_set():
                self._report(f"{failed}: {describe(error)}", rows, error)
        self._busy_since = None

    def _report_outage(self, error: OSError) -> None:
        if self._shares_full_disk(error):
            return
        self._outages += 1
        message = f"{self._label} cannot write: {describe(error)}."
        advice = "Training goes on, and its rows wait in memory until the disk takes them."
        key = f"{self._label}, outage {min(self._outages, _MAX_OUTAGES)}"
        self._tell(message, advice, key, dropped=0)

    @property
    def _in_job(self) -> bool:
        return getattr(self._sink, "writes_to", None) == "job_folder"

    def _shares_full_disk(self, error: Exception | None) -> bool:
        """Whether the event log has the same trouble, and warns of it."""
        return self._in_job and isinstance(error, OSError) and error.errno in _DISK_FULL

    def _report(self, problem: str, dropped: int, error: Exception | None = None) -> None:
        with self._changed:
            self._dropped += dropped
        if self._shares_full_disk(error):
            return  # The run is ending, and `finish_closing` says what is lost.
        advice = f"Training goes on, and every metric is kept in {self._info.directory}."
        if self._in_job:
            advice = "Training goes on. Check the disk, which also holds the event log."
        self._tell(f"{self._label} {problem}.", advice, self._label, dropped=self._dropped)

    def _tell(self, message: str, advice: str, key: str, **details: Any) -> None:
        with contextlib.suppress(RuntimeError):  # The run has ended, and left this thread behind.
            self._report_finding("delivery_failed", message, advice=advice, key=key, **details)


def _takes_rows(sink: Sink) -> bool:
    """A subclass that overrides only `write_scalars` expects that to be called."""
    for owner in (sink, *type(sink).__mro__):
        if names := {"write_rows", "write_scalars"} & set(getattr(owner, "__dict__", ())):
            return "write_rows" in names
    return False
