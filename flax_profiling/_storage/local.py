"""A folder on a file system, which is written in place."""

import functools
import os
import tempfile
from pathlib import Path

from flax_profiling._storage.address import inside
from flax_profiling._storage.kept import KeptFile
from flax_profiling._storage.store import Listing, Store
from flax_profiling._storage.workspace import AppendFile, Workspace, write_new, write_whole


class LocalStore(Store):
    def __init__(self, root: Path) -> None:
        self.root = root
        self.url = str(root)

    def write(self, path: str, data: bytes) -> None:
        write_whole(self.root / inside(path), data)

    def scan(self, folder: str, prefix: str, listing: Listing) -> None:
        try:
            with os.scandir(self.root / folder) as found:
                entries = [entry for entry in found if entry.name.startswith(prefix)]
        except (FileNotFoundError, NotADirectoryError):
            return
        for entry in entries:
            try:
                if entry.is_dir():
                    listing.folders.add(entry.name)
                elif entry.is_file() and self._shows(entry.name, size := entry.stat().st_size):
                    read = functools.partial(_read_range, entry.path)
                    listing.add(entry.name, size, read, self.remote)
            except FileNotFoundError:
                continue

    def _shows(self, name: str, size: int) -> bool:
        return True


def _read_range(path: str, start: int, end: int) -> bytes:
    with open(path, "rb") as file:
        file.seek(start)
        return file.read(end - start)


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
        self._kept[path] = KeptFile(self.local / path)
        return self._kept[path]

    def put_back(self) -> bool:
        # A manifest comes last, so that a reader who finds it finds the rest.
        missing = [file.put_back() for file in list(self._kept.values())]
        for path, data in self._small.items():
            missing.append(not (self.local / path).exists() and write_new(self.local / path, data))
        return any(missing)
