"""Finds the runs of a job's latest attempt, whatever names the job has had."""

import itertools

from flax_profiling._job.log import layout
from flax_profiling._job.log.reader import RunLog, attempts_in, run_folders
from flax_profiling._storage.store import Store


def find_runs(store: Store) -> tuple[RunLog, list[str]] | None:
    """The log of the lowest process, and the names of all runs. None if this is no job."""
    folders = run_folders(store)
    for _, namesakes in itertools.groupby(folders, layout.process_index):
        runs = [run for run in namesakes if attempts_in(store, run)]
        logs = [log for run in runs if (log := RunLog(store, run, len(runs) > 1)).attempts]
        if logs:
            # These logs differ only where a former name has attempts with the same numbers.
            log = max(logs, key=_latest_start) if len(logs) > 1 else logs[0]
            log.run = log.folder_of(log.attempts[-1])
            name = log.run.rpartition("-")[0]
            return log, [run for run in folders if run.rpartition("-")[0] == name]
    return None


def _latest_start(log: RunLog) -> float:
    start = log.manifest(log.attempts[-1]).get("start_time")
    return start if isinstance(start, int | float) else 0.0
