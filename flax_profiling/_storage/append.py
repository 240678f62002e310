"""A file that grows by whole records and stays readable when the disk fills."""

import contextlib
import os
from pathlib import Path


class AppendFile:
    def __init__(self, path: Path) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        self.path = path
        self._file = path.open("ab", buffering=0)
        # Always the end of a record, so the bytes below it can be copied at any time.
        self.size = self._file.seek(0, os.SEEK_END)

    def append(self, records: bytes) -> None:
        """Writes all of `records`, or raises OSError and leaves the file as it was."""
        rest = memoryview(records)
        try:
            while rest:
                rest = rest[self._file.write(rest) :]
        except OSError:
            with contextlib.suppress(OSError):
                self._file.truncate(self.size)
            raise
        self.size += len(records)

    def close(self) -> None:
        self._file.close()
