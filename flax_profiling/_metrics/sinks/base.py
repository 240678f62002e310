"""What a sink is."""

import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Protocol, runtime_checkable

from flax_profiling._common.errors import logger
from flax_profiling._job.log import layout
from flax_profiling._job.log.lines import Row
from flax_profiling._run.callback import RunInfo
from flax_profiling._storage.address import Location, is_mounted_bucket, resolve
from flax_profiling._storage.backends import live_workspace
from flax_profiling._storage.workspace import AppendFile


@runtime_checkable
class Sink(Protocol):
    """Somewhere to send scalars. One background thread makes all the calls to a sink.

    A sink may also have any of these:

    - `write_rows(rows)` takes the place of `write_scalars`. Each row has `step`, `time`, `scalars`.
    - `write_event(event)` gets `start`, `media`, each `finding` once, and last `attempt_end`.
    - `write_capture(capture, files)` gets each `capture` event, with its local files.
    - `may_retry(error, seconds)` says whether to repeat a call, after failing for that long.
    - `join_run(run, info)` comes before `open`, on the training thread of every process.
    - `writes_to`, if "disk" or "job_folder", makes it get each step at once and wait for room.
    """

    def open(self, info: RunInfo) -> None:
        """Comes before step 1. An error here stops the run from starting."""

    def write_scalars(self, step: int, scalars: Mapping[str, float]) -> None:
        """Comes once for each step, and again for each `Run.log`."""

    def close(self) -> None:
        """Sends what is left."""


class BatchSink:
    def write_scalars(self, step: int, scalars: Mapping[str, float]) -> None:
        self.write_rows([Row(step, time.time(), dict(scalars))])

    def write_rows(self, rows: Sequence[Row]) -> None:
        """After an error it is called again with the same rows."""
        raise NotImplementedError


class FileSink(BatchSink):
    """Appends to one file: in the run's folder, or at a local path that the user chose."""

    writes_to = "disk"
    _file: AppendFile

    def close(self) -> None:
        self._file.close()

    def _open_in_job(self, info: RunInfo, filename: str) -> AppendFile:
        self.writes_to = "job_folder"
        path = f"{layout.run_name(info.name, info.process_index)}/{filename}"
        if workspace := live_workspace(info.directory, info.process_index):
            return workspace.open_growing(path)
        return AppendFile(local_path("directory", info.directory) / path)

    def __eq__(self, other: object) -> bool:
        return repr(other) == repr(self)

    def __hash__(self) -> int:
        return hash(repr(self))


def is_guest(info: RunInfo) -> bool:
    """Whether process 0 feeds the sink, so that this one has only its captures to add."""
    return info.process_index != 0 and info.run_name == info.name


def local_path(option: str, location: Location) -> Path:
    path = resolve(location)
    if "://" in path:
        raise ValueError(
            f"{option}={path!r} must be a local path. Leave it out to write into the job folder, "
            "which can be in a bucket."
        )
    if is_mounted_bucket(path):
        logger.warning(
            "%s=%r is on a mounted bucket, which gets the file only when the run ends. Leave it "
            "out to write into the job folder, which is sent as the job runs.",
            option,
            path,
        )
    return Path(path)
