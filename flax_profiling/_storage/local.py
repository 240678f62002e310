"""A folder on a file system."""

import functools
import os
from pathlib import Path

from flax_profiling._storage.address import inside
from flax_profiling._storage.store import Listing, Store
from flax_profiling._storage.workspace import write_whole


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
