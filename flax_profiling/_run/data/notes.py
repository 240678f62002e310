"""What a job's notes keep of its data, for a restart that has no checkpoint of ours to ask."""

from collections.abc import Iterator
from typing import Any

from flax_profiling._job.log.reader import RunLog
from flax_profiling._run.callback import RunInfo
from flax_profiling._run.recording.recorder import Recorder
from flax_profiling._run.settings import Settings
from flax_profiling._storage.store import Store, map_files

_ADVICE = (
    "Some data may be used twice or left out. To resume exactly, pass run.batches the same loader "
    "in the same order, with no prefetcher around the call, or a function of the batches done."
)


class Notes:
    def __init__(self, settings: Settings, info: RunInfo, store: Store, recorder: Recorder) -> None:
        self._store = store
        self._findings = recorder.findings
        self.info = info
        self.add = recorder.note
        # Only a job with a name starts again. A new one may still begin after step 0.
        self.are_read_again = settings.name is not None
        self.are_expected = settings.start_step is None or info.attempt > 1

    def newest_first(self, type: str) -> Iterator[Any]:
        log = RunLog(self._store, self.info.run_name)

        def read(attempt: int) -> list[Any]:
            return [note for note in log.records("notes", attempt) if note["type"] == type]

        for notes in map_files(read, reversed(log.attempts), self._store.remote):
            yield from reversed(notes)

    def report(self, problem: str) -> None:
        """`problem` is why the data may not go on where it stopped."""
        self._findings.report("data_not_resumed", problem, _ADVICE, key=problem)
