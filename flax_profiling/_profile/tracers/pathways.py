"""Pathways, where this process only directs the workers that hold the TPUs.

pathwaysutils reaches them by replacing `jax.profiler.start_trace`, and they write to a bucket.
"""

import functools
import inspect
import posixpath
from pathlib import Path
from typing import Any

import jax

from flax_profiling._common.errors import ProfilerError
from flax_profiling._profile.tracers.base import Save, Saved
from flax_profiling._profile.tracers.xplane import XplaneTracer
from flax_profiling._storage.address import in_bucket
from flax_profiling._storage.atomic import write_whole
from flax_profiling._storage.backends import open_store

# In the job folder. Each capture gets a folder in it, whose insides Pathways names.
FOLDER = "pathways"
_NEEDS_BUCKET = (
    "has no TPU events, since Pathways' workers write their traces only to a bucket",
    "Give the job a gs:// output folder.",
)


def is_used() -> bool:
    module = getattr(jax.profiler.start_trace, "__module__", None) or ""
    return module.partition(".")[0] == "pathwaysutils"


class PathwaysTracer(XplaneTracer):
    """In a local job folder it records this process alone, and says so."""

    _no_events = "Check that Pathways' workers may write to the job's bucket."

    def __init__(self, job: str, options: Any) -> None:
        super().__init__(options)
        self._job = job

    def start(self, capture: str) -> None:
        if not in_bucket(self._job):
            return super().start(capture)
        self._remote = f"{self._job}/{FOLDER}/{capture}"
        start = jax.profiler.start_trace
        # Older releases of pathwaysutils take no options.
        if "profiler_options" in inspect.signature(start).parameters:
            start = functools.partial(start, profiler_options=self._options)
        start(self._remote)
        return None

    def stop(self) -> Save:
        if not in_bucket(self._job):
            save = super().stop()
            return lambda folder, run_name: save(folder, run_name)._replace(problem=_NEEDS_BUCKET)
        jax.profiler.stop_trace()
        return functools.partial(self._fetch, self._remote)

    def _fetch(self, remote: str, folder: Path, run_name: str) -> Saved:
        """Copies every host's trace to where captures are, so that it is treated as any other."""
        store, files = open_store(remote), []
        for path in store.files("plugins/profile", "*/*.xplane.pb"):
            files.append(folder / f"{run_name}-{posixpath.basename(path)}")
            write_whole(files[-1], *store.chunks(path))
        if not files:
            raise ProfilerError(f"Pathways left no trace in {remote}")
        return Saved(files, self._problem(file.read_bytes() for file in files))
