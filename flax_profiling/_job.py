"""A stored job, opened for reading."""

import posixpath
from typing import Any

from flax_profiling._analysis.metrics import surviving_rows
from flax_profiling._analysis.summary import summarize
from flax_profiling._errors import NotAJobError
from flax_profiling._log import layout
from flax_profiling._log.reader import RunLog, run_folders
from flax_profiling._storage.store import Location, Store, open_store


class Job:
    """A job folder, finished or still running. Each call reads it anew. See `load_job`."""

    def __init__(self, directory: Location) -> None:
        self._store = open_store(directory)
        self.directory = self._store.url
        log, _ = self._open()
        log.manifest(log.attempts[-1])

    def summary(self) -> dict[str, Any]:
        """Status, step time, goodput, attempts, captures and findings, as plain JSON values."""
        return summarize(*self._open())

    def metrics(self) -> list[dict[str, float]]:
        """One row for each step, with its number under `step`. Fits `pandas.DataFrame(...)`."""
        rows: dict[int, dict[str, float]] = {}
        for step, scalars in surviving_rows(self._open()[0]):
            rows.setdefault(step, {}).update(layout.flat_row(step, scalars))
        return [rows[step] for step in sorted(rows)]

    def __repr__(self) -> str:
        return f"Job({self.directory!r})"

    def _open(self) -> tuple[RunLog, list[str]]:
        """The log of the lowest process, and the names of all runs."""
        found = find_runs(self._store)
        if found is None:
            raise NotAJobError(f"{self.directory} is not a job folder. {_pointer(self._store)}")
        return found


def load_job(directory: Location) -> Job:
    """Opens `<output_dir>/<name>` for reading. Imports no JAX."""
    return Job(directory)


def find_runs(store: Store) -> tuple[RunLog, list[str]] | None:
    folders = run_folders(store)
    for folder in folders:
        log = RunLog(store, folder)
        if log.attempts:
            name = folder.rpartition("-")[0]
            return log, [run for run in folders if run.rpartition("-")[0] == name]
    return None


def _pointer(store: Store) -> str:
    if store.files("", "manifest-*.json"):
        return f"It is one process's folder; use {posixpath.dirname(store.url)}."
    folders = store.folders()
    jobs = [name for name in folders[:50] if find_runs(open_store(f"{store.url}/{name}"))]
    if jobs:
        return f"It holds jobs; use one of them, such as {store.url}/{jobs[-1]}."
    return "Give the path <output_dir>/<name> of a job that has started."
