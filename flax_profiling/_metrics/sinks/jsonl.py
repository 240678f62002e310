"""One flat JSON object a line, as MaxText's `metrics_file` has it."""

import json
from collections.abc import Sequence

from flax_profiling._job.log import layout
from flax_profiling._job.log.lines import Row
from flax_profiling._metrics.sinks.base import FileSink, local_path
from flax_profiling._run.callback import RunInfo
from flax_profiling._storage.address import Location
from flax_profiling._storage.local import LocalStore
from flax_profiling._storage.workspace import AppendFile


class JsonlSink(FileSink):
    """Appends the scalars of each step as a line of JSON, with `step` and `run_name`.

    Args:
        path: A local file. By default `scalars-<attempt>.jsonl` in the run's folder. With
            `MetricsCallback(all_processes=True)` the process index is added to its name.
    """

    def __init__(self, path: Location | None = None) -> None:
        self._path = None if path is None else local_path("path", path)

    def open(self, info: RunInfo) -> None:
        self._run_name = info.run_name
        path = self._path
        if path is None:
            self._file = self._open_in_job(info, f"scalars-{info.attempt:04d}.jsonl")
            return
        if info.process_count > 1 and info.run_name != info.name:
            path = path.with_stem(f"{path.stem}-{info.process_index}")
        self._file = AppendFile(path)
        if self._file.size and LocalStore(path.parent).tail(path.name, 1) != b"\n":
            self._file.append(b"\n")  # A kill tore the last line.

    def write_rows(self, rows: Sequence[Row]) -> None:
        lines = []
        for row in rows:
            flat = layout.flat_row(row.step, row.scalars, "run_name")
            record = {key: layout.json_number(value) for key, value in flat.items()}
            lines.append(json.dumps({**record, "run_name": self._run_name}) + "\n")
        self._file.append("".join(lines).encode())

    def __repr__(self) -> str:
        return f"JsonlSink({str(self._path)!r})" if self._path else "JsonlSink()"
