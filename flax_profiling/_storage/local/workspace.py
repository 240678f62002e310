"""A job folder on a file system, written in place."""

import tempfile
from pathlib import Path

from flax_profiling._storage.append import AppendFile
from flax_profiling._storage.atomic import write_new
from flax_profiling._storage.kept import KeptFile
from flax_profiling._storage.local.store import LocalStore
from flax_profiling._storage.workspace import Workspace


class LocalWorkspace(Workspace):
    def __init__(self, url: str, local: Path, run_name: str) -> None:
        super().__init__(url, local, run_name)
        self.store = LocalStore(local)
        self._kept: dict[str, KeptFile] = {}

    def check(self) -> None:
        folder = self.local / self.run_name
        try:
            folder.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryFile(dir=folder, buffering=0) as probe:
                probe.write(b"\n")
        except OSError as error:
            raise type(error)(
                f"Cannot write to {self.local}: {error.strerror}. "
                "Pass an output_dir that is a writable folder."
            ) from error

    def reserve(self, path: str, data: bytes) -> bool:
        if reserved := write_new(self.local / path, data):
            self._small[path] = data
        return reserved

    def open_growing(self, path: str) -> AppendFile:
        return AppendFile(self.local / path)

    def put_back(self) -> bool:
        # A manifest comes last, so that a reader who finds it finds the rest.
        missing = [file.put_back() for file in list(self._kept.values())]
        for path, data in self._small.items():
            missing.append(not (self.local / path).exists() and write_new(self.local / path, data))
        return any(missing)
