"""A growing file that can be put back after somebody has deleted it."""

import contextlib
import os
import threading
from collections.abc import Iterator
from pathlib import Path

from flax_profiling._storage.store import CHUNK_BYTES
from flax_profiling._storage.workspace import AppendFile, write_all

# A file's start says whose it is and where the attempt began, so it is also kept in memory.
HEAD_BYTES = 1 << 18


class KeptFile(AppendFile):
    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self._head = bytearray()
        self._lock = threading.RLock()

    def append(self, records: bytes) -> None:
        with self._lock:
            whole = len(self._head) == self.size
            super().append(records)
            if whole and self.size <= HEAD_BYTES:
                self._head += records

    def put_back(self) -> bool:
        """Writes the file again if it is gone, and says whether it was."""
        if self.path.exists():
            return False
        with self._lock:
            if self._file.closed or self.path.exists():
                return False
            write_all(self.path, self._contents())
            deleted, self._file = self._file, self.path.open("ab", buffering=0)
            self.size = self._file.seek(0, os.SEEK_END)
        with contextlib.suppress(OSError):
            deleted.close()
        return True

    def close(self, keep: bool = True) -> None:
        with self._lock:
            try:
                if keep:
                    self.put_back()
            finally:
                super().close()

    def _contents(self) -> Iterator[bytes]:
        """Linux keeps a deleted file while it is open. A network disk may not."""
        copied = 0
        with (
            contextlib.suppress(OSError),
            open(f"/proc/self/fd/{self._file.fileno()}", "rb") as old,
        ):
            while chunk := old.read(CHUNK_BYTES):
                copied += len(chunk)
                yield chunk
        yield bytes(self._head[copied:])
