"""Follows a running job, and reads each byte of its logs once."""

import math
from collections import deque
from typing import Any

from flax_profiling._common.errors import NotAJobError
from flax_profiling._job.attempt import Attempt
from flax_profiling._job.history import LossWatch, read_attempts, read_on
from flax_profiling._job.log.reader import RunLog, rows_of
from flax_profiling._job.log.runs import find_runs
from flax_profiling._job.summary import Notes, summary_of
from flax_profiling._job.timeline import TimedStep, timed_steps
from flax_profiling._storage.store import Store, StoredFile

_RECENT = 1000
_TAIL_BYTES = 1 << 18


class Follower:
    """Its attributes hold what the latest `poll` found."""

    log: RunLog
    runs: list[str]
    manifest: dict[str, Any]

    def __init__(self, store: Store) -> None:
        # The latest that are still part of the job.
        self.steps: deque[TimedStep] = deque(maxlen=_RECENT)
        self.rows: deque[tuple[int, dict[str, float]]] = deque(maxlen=_RECENT)
        self._store = store
        self._notes = Notes(store)
        self._attempts: list[Attempt] = []
        self._known: object = None
        self._metrics_position = 0
        self._loss = LossWatch()

    def poll(self) -> dict[str, Any]:
        """Returns the job's summary."""
        if (found := find_runs(self._store)) is None:
            raise NotAJobError(f"{self._store.url} is not a job folder.")
        self.log, self.runs = found
        self.manifest = self.log.manifest(self.log.attempts[-1])
        # If a read fails half-way, the next poll starts afresh.
        known, self._known = self._known, None
        identity = (self.log.run, self.log.attempts, self.manifest.get("start_time"))
        if known != identity or not self._read_on():
            self._start_afresh()
        self._known = identity
        return summary_of(self.log, self.runs, self.manifest, self._attempts, self._notes.read())

    def _read_on(self) -> bool:
        """False after a start, an end or a NaN loss, which change what steps were worth."""
        log, attempts = self.log, self._attempts
        if not attempts or attempts[-1].number != log.attempts[-1]:
            return not log.files("events", log.attempts[-1])
        attempt = self._followed()
        number = attempt.number
        if (file := log.files("events", number).get(number)) is None:
            return False
        before = attempt.start_step, attempt.status, self._loss.lost_at
        for steps in read_on(log, file, attempt):
            self.steps.extend(steps)
        self._read_rows(log.files("metrics", number).get(number))
        return before == (attempt.start_step, attempt.status, self._loss.lost_at)

    def _followed(self) -> Attempt:
        """An attempt that was refused its start may have left the one before it running."""
        for attempt in reversed(self._attempts):
            if attempt.status is None or attempt.start_step is not None:
                return attempt
        return self._attempts[-1]

    def _start_afresh(self) -> None:
        log = self.log
        self._attempts = read_attempts(log)
        self.steps.clear()
        self.rows.clear()
        self._loss = LossWatch()
        if not self._attempts:
            return
        number = self._followed().number
        events, metrics = log.files("events"), log.files("metrics")
        limit = math.inf
        for attempt in reversed(self._attempts):
            if attempt.start_step is not None and attempt.start_step >= limit:
                continue
            if len(self.steps) < _RECENT:
                end = attempt.position
                batches = log.read(events[attempt.number], max(0, end - _TAIL_BYTES), end)
                steps = timed_steps([event for batch, _ in batches for event in batch])
                _prepend(self.steps, [step for step in steps if step.step <= limit])
            if attempt.number != number and len(self.rows) < _RECENT:
                records = log.last_records("metrics", attempt.number)
                _prepend(self.rows, [r for each in records for r in rows_of(each) if r[0] <= limit])
            if attempt.start_step is not None:
                limit = attempt.start_step
        file = metrics.get(number)
        self._metrics_position = max(0, file.size - _TAIL_BYTES) if file else 0
        self._read_rows(file)

    def _read_rows(self, file: StoredFile | None) -> None:
        if file is not None:
            for records, position in self.log.read(file, self._metrics_position):
                self._metrics_position = position
                rows = [row for record in records for row in rows_of(record)]
                self.rows.extend(rows)
                self._loss.add(rows)


def _prepend(recent: deque[Any], earlier: list[Any]) -> None:
    recent.extendleft(earlier[: -1 - (_RECENT - len(recent)) : -1])
