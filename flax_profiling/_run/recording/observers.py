"""Brings a run's events to the callbacks that want them, so that none can hold up another."""

import threading
import time
from collections import deque
from collections.abc import Callable, Mapping, Sequence

from flax_profiling._common.worker import Ticker, take_all
from flax_profiling._job.log.layout import Event
from flax_profiling._job.log.writer import TICK_SECONDS
from flax_profiling._run.recording.findings import Findings

_MAX_WAITING = 500_000
_MAX_EARLY = 10_000


class Inbox:
    """The events that one reader has yet to take."""

    def __init__(self, reader: str, findings: Findings) -> None:
        self.reader = reader
        self.waiting: deque[Event] = deque(maxlen=_MAX_WAITING)
        self._findings = findings

    def put(self, events: Sequence[Event]) -> None:
        if len(self.waiting) + len(events) > _MAX_WAITING:
            self.missed("is not keeping up")
        self.waiting.extend(events)

    def take(self) -> tuple[Event, ...]:
        return tuple(take_all(self.waiting))

    def missed(self, why: str) -> None:
        message = f"{self.reader} {why}, so it misses events."
        self._findings.report("callback_failed", message, "Make it faster.", key=self.reader)


class Observers:
    """The training thread adds them, and the recorder's thread serves them."""

    def __init__(self, findings: Findings) -> None:
        self._findings = findings
        self._lock = threading.Lock()
        # What happened before the first step, for readers that are added meanwhile.
        self._early: list[Event] = []
        self._is_early = True
        self._inboxes: list[Inbox] = []
        self._quick: list[Callable[[], object]] = []
        self._threads: list[tuple[Inbox, Ticker]] = []
        self.derivers: list[Callable[[Event], Mapping[str, float] | None]] = []

    def inbox(self, reader: str) -> Inbox:
        inbox = Inbox(reader, self._findings)
        with self._lock:
            inbox.put(self._early)
            self._inboxes.append(inbox)
        return inbox

    def add(self, name: str, observe: Callable[[Sequence[Event]], object], may_block: bool) -> None:
        inbox = self.inbox(name)

        def serve() -> None:
            observe(inbox.take())

        if may_block:
            self._threads.append((inbox, Ticker(f"observer.{name}", TICK_SECONDS, serve)))
        else:
            self._quick.append(serve)

    def deliver(self, events: Sequence[Event]) -> None:
        with self._lock:
            if self._is_early:
                self._early += events
                has_step = any(event["type"] == "step" for event in events)
                if has_step or len(self._early) > _MAX_EARLY:
                    self._early, self._is_early = [], False
            inboxes = list(self._inboxes)
        for inbox in inboxes:
            inbox.put(events)
        for serve in self._quick:
            serve()

    def close(self, timeout: float) -> None:
        """Gives each observer that has a thread its last events."""
        deadline = time.monotonic() + timeout
        for inbox, ticker in self._threads:
            if not ticker.stop(max(TICK_SECONDS, deadline - time.monotonic())):
                inbox.missed("did not return before the run's shutdown deadline")

    def release(self) -> None:
        self._quick, self._threads, self.derivers = [], [], []
