"""Which checkpoints this job began to write, and their values. No others may be removed."""

import threading
from collections.abc import Mapping

from flax_profiling._checkpoint.retention import Scores
from flax_profiling._job import metrics
from flax_profiling._job.log import layout
from flax_profiling._job.log.checkpoints import LEDGER, Record, best_step, read_record
from flax_profiling._job.log.reader import RunLog, run_folders
from flax_profiling._storage.store import Store


class Ledger:
    """Process 0's. A step is stored before its save begins, so no kill leaves a folder unlisted."""

    def __init__(self, store: Store, attempt: int, scores: Scores) -> None:
        self._store = store
        self._attempt = attempt
        self._scores = scores
        self._lock = threading.Lock()
        self._stored = Record()
        self.steps: frozenset[int] = frozenset()
        self.lasting: frozenset[int] = frozenset()

    def load(self, present: set[int]) -> None:
        """Learns which of the steps that have a folder are this job's."""
        if not present:
            return
        stored = self._stored = read_record(self._store)
        steps = stored.steps
        if not present <= steps:
            steps |= self._logged(stored.attempt)
        self.steps = steps & present
        self.lasting = stored.lasting & present
        # Only a better value of the same metric may replace the best.
        if (stored.best, stored.mode) != (self._scores.name, self._scores.mode):
            best = best_step(self.steps, stored.values, stored.mode)
            self.lasting |= {best} if best is not None else set()
        if self._scores.name and self.steps:
            self._scores.load(self.steps, self._values(self._scores.name))

    def add(self, step: int) -> None:
        self.steps |= {step}
        self.write()

    def forget(self, step: int) -> None:
        self.steps -= {step}
        self.lasting -= {step}
        self._scores.forget(step)

    def write(self) -> None:
        with self._lock:
            scores = self._scores
            record = Record(
                self._attempt, self.steps, self.lasting, scores.name, scores.mode, scores.values
            )
            self._store.write(LEDGER, record.encode())
            self._stored = record

    def write_values(self) -> None:
        """Writes only if the file would rank the checkpoints in another way."""
        stored, scores = self._stored, self._scores
        same = (stored.best, stored.mode) == (scores.name, scores.mode)
        if self.steps and not (same and scores.values.items() <= stored.values.items()):
            self.write()

    def _values(self, name: str) -> Mapping[int, float]:
        """The log has what the file lacks: a new metric, or a value from just before a kill."""
        is_new = self._stored.best != name
        stored = {} if is_new else self._stored.values
        if max(self.steps) in stored:
            return stored
        logged = {
            step: scalars[name]
            for log in self._logs(any_name=True)[:1]
            for step, scalars in (metrics.surviving_rows if is_new else metrics.recent_rows)(log)
            if step in self.steps and name in scalars
        }
        return {**logged, **stored}

    def _logged(self, after_attempt: int) -> set[int]:
        """Format 1.0 has no ledger, but its event log tells of each save."""
        return {
            event["step"]
            for log in self._logs(any_name=False)
            for attempt in log.attempts
            if attempt > after_attempt
            for event in log.records("events", attempt)
            if event["type"] == "checkpoint" or event.get("name") == "checkpoint_save"
            if isinstance(event.get("step"), int)
        }

    def _logs(self, any_name: bool) -> list[RunLog]:
        runs = [run for run in run_folders(self._store) if layout.process_index(run) == 0]
        return [RunLog(self._store, run, any_name=any_name) for run in runs]
