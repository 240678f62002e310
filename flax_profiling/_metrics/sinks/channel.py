"""A thread and a bounded queue for one sink, so that it can slow or break nothing else."""

import contextlib
import errno
import functools
import math
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from pathlib import Path
from typing import Any

from flax_profiling._common.errors import describe, logger
from flax_profiling._common.retry import retry
from flax_profiling._common.worker import Ticker, take_all
from flax_profiling._job.log import layout
from flax_profiling._job.log.backlog import Backlog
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
_left_behind: dict[int, Ticker] = {}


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
        limit = MAX_QUEUED_SCALARS * (_FILE_QUEUE_FACTOR if self.is_file else 1)
        self._backlog = Backlog[Sequence[Row]](limit)
        # The rows that `every` is holding back.
        self._held: list[Row] = []
        self._held_scalars = 0
        self._next_release = self._every
        # For a sink that takes one row at a time: the rest of the batch that it has begun.
        self._unsent: deque[Row] = deque()
        self._tasks: deque[Callable[[], None]] = deque()
        # Each is written by one thread only, so neither needs a lock.
        self._media_bytes = self._media_bytes_done = 0
        self._ticker: Ticker | None = None
        self._opened = Future[None]()
        self._must_open = self._is_open = False
        self._outages = 0
        self._busy_since: float | None = None
        self._failing_since: float | None = None
        self._last_error = ""
        self._given_up = 0
        self._closing = False
        self._ending: Event | None = None
        self._abandoned = threading.Event()

    def open(self) -> None:
        is_stuck = id(self._sink) in _left_behind and not _left_behind[id(self._sink)].stop(0)
        self._must_open = True
        self._start()
        try:
            error = self._opened.exception(OPEN_SECONDS)
        except TimeoutError:
            why = ", as it is stuck in an earlier run" if is_stuck else ""
            raise TimeoutError(
                f"{self._label} did not open in {OPEN_SECONDS:.0f} s{why}. Check that its "
                "service can be reached, or leave the sink out."
            ) from None
        if error:
            error.add_note(f"{self._label} could not open. Fix it, or leave the sink out.")
            raise error

    def open_in_background(self) -> None:
        def report(opened: Future[None]) -> None:
            if error := opened.exception():
                self._report(f"could not open: {describe(error)}")

        if self._ticker is None:
            self._opened.add_done_callback(report)
            self._start()

    def put(self, rows: Sequence[Row]) -> None:
        """Never blocks. A full queue drops its oldest rows."""
        self._held += rows
        self._held_scalars += sum([len(row.scalars) for row in rows])
        # A log or a goodput update can follow the step that released the last batch.
        due = rows[-1].step >= self._next_release or rows[-1].step % self._every == 0
        if due or self._held_scalars > MAX_QUEUED_SCALARS // 2:
            self._next_release = (rows[-1].step // self._every + 1) * self._every
            self.release()

    def release(self) -> None:
        """Sends the rows that `every` is holding back."""
        rows, scalars, self._held, self._held_scalars = self._held, self._held_scalars, [], 0
        dropped = rows and self._backlog.add(rows, scalars, len(rows))
        self._wake()
        since = self._busy_since
        if dropped or (rows and since is not None and time.monotonic() - since > STALL_SECONDS):
            self._report(f"is not keeping up{self._last_error}")

    def put_event(self, event: Event) -> None:
        """It goes ahead of the rows that wait."""
        if not hasattr(self._sink, "write_event"):
            return
        write = functools.partial(self._sink.write_event, event)
        if event["type"] != "media":
            self._tasks.append(functools.partial(self._attempt, write))
        elif self._media_bytes - self._media_bytes_done > MAX_QUEUED_MEDIA_BYTES:
            self._lost_media(event, "it is not keeping up")
        else:
            size = 4096 + len(event.get("png") or event.get("text", ""))
            self._media_bytes += size
            self._tasks.append(functools.partial(self._write_media, event, write, size))
        self._wake()

    def put_capture(self, capture: Event, files: Sequence[Path]) -> None:
        """Most processes make no capture, so one that feeds no sink opens it only now."""
        if hasattr(self._sink, "write_capture"):
            self._tasks.append(functools.partial(self._write_capture, capture, files))
            self.open_in_background()
            self._wake()

    def begin_closing(self, ending: Event | None) -> None:
        self.release()
        self._ending, self._closing = ending, True
        if self._ticker is not None:
            self._ticker.stop(0)

    def finish_closing(self, deadline: float) -> None:
        if self._ticker is None:
            return
        # A run that gave up waiting for the sink to open has said so, and waits no more.
        is_awaited = self._opened.done() or not self._must_open
        if not self._ticker.stop(max(0.0, deadline - time.monotonic()) if is_awaited else 0):
            _left_behind[id(self._sink)] = self._ticker
            self._abandoned.set()
            self._given_up += self._backlog.waiting
            if is_awaited:
                self._report(f"did not finish before the run's shutdown deadline{self._last_error}")
        if self.is_file and (lost := self._backlog.dropped + self._given_up):
            # The finding was shown before this number was known.
            logger.warning("%s has lost %d rows of metrics.", self._label, lost)

    def _start(self) -> None:
        self._earlier = _left_behind.pop(id(self._sink), None)
        self._ticker = Ticker(f"sink.{self._label}", threading.TIMEOUT_MAX, self._serve)
        self._wake()

    def _wake(self) -> None:
        if self._ticker is not None:
            self._ticker.wake()

    def _serve(self) -> None:
        sink, closing = self._sink, self._closing
        if not self._opened.done():
            self._open()
        while self._is_open and not self._abandoned.is_set():
            # Rows get their turn too, however many events come.
            for task in take_all(self._tasks):
                if not self._abandoned.is_set():
                    task()
            if not self._backlog.waiting or self._abandoned.is_set():
                break
            self._write_rows()
        if closing and self._is_open:
            self._is_open = False
            if self._ending and hasattr(sink, "write_event"):
                self._attempt(lambda: sink.write_event(self._ending))
            self._attempt(sink.close, 0, "failed to close", again=hasattr(sink, "may_retry"))

    def _open(self) -> None:
        if self._earlier is not None:
            # It has yet to close the sink, which would then end this run.
            self._earlier.stop(threading.TIMEOUT_MAX)
        try:
            self._sink.open(self._info)
        except BaseException as error:
            self._opened.set_exception(error)
        else:
            self._is_open = True
            self._opened.set_result(None)

    def _write_rows(self) -> None:
        if self._takes_rows:
            rows = [row for batch in self._backlog.take(math.inf) for row in batch]
            self._attempt(functools.partial(self._sink.write_rows, rows), len(rows))
            self._backlog.done()
            return
        if not self._unsent:
            self._unsent.extend(*self._backlog.take(1))
        step, _, scalars = self._unsent.popleft()
        self._attempt(lambda: self._sink.write_scalars(step, dict(scalars)), 1)
        self._backlog.done(1)

    def _write_media(self, media: Event, write: Callable[[], None], size: int) -> None:
        try:
            # As with a capture, more tries of an upload would hold up the metrics.
            if self.is_file:
                self._attempt(write)
            else:
                write()
        except Exception as error:
            self._lost_media(media, describe(error))
        self._media_bytes_done += size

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
                self._given_up += rows
                if not self._shares_full_disk(error):  # `finish_closing` says what that has lost.
                    self._report(f"{failed}: {describe(error)}")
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

    def _shares_full_disk(self, error: Exception) -> bool:
        """Whether the event log has the same trouble, and warns of it."""
        return self._in_job and isinstance(error, OSError) and error.errno in _DISK_FULL

    def _report(self, problem: str) -> None:
        advice = f"Training goes on, and every metric is kept in {self._info.directory}."
        if self._in_job:
            advice = "Training goes on. Check the disk, which also holds the event log."
        lost = self._backlog.dropped + self._given_up
        self._tell(f"{self._label} {problem}.", advice, self._label, dropped=lost)

    def _tell(self, message: str, advice: str, key: str, **details: Any) -> None:
        with contextlib.suppress(RuntimeError):  # The run has ended, and left this thread behind.
            self._report_finding("delivery_failed", message, advice=advice, key=key, **details)


def _takes_rows(sink: Sink) -> bool:
    """A subclass that overrides only `write_scalars` expects that to be called."""
    for owner in (sink, *type(sink).__mro__):
        if names := {"write_rows", "write_scalars"} & set(getattr(owner, "__dict__", ())):
            return "write_rows" in names
    return False
