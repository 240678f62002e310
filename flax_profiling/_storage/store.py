"""A folder as readers see it, whatever it is stored on."""

import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Protocol

Location = str | os.PathLike[str]
CHUNK_BYTES = 1 << 20


class Store(Protocol):
    """Paths are relative to `url`, with forward slashes. Safe to use from several threads."""

    url: str

    def folders(self, folder: str = "") -> list[str]:
        """The names of the folders right inside `folder`; none if it does not exist."""

    def files(self, folder: str, pattern: str) -> list[str]:
        """The sorted paths in `folder` that match `pattern`, whose `*` stops at a slash."""

    def chunks(self, path: str) -> Iterator[bytes]:
        """The file's bytes, in order. Raises FileNotFoundError."""

    def tail(self, path: str, size: int) -> bytes:
        """The end of the file: at most `size` bytes, maybe starting inside a line."""

    def write(self, path: str, data: bytes) -> None:
        """Stores a small file, which readers see whole or not at all."""


class LocalStore:
    def __init__(self, root: Path) -> None:
        self.root = root
        self.url = str(root)

    def folders(self, folder: str = "") -> list[str]:
        try:
            with os.scandir(self.root / folder) as entries:
                return sorted(entry.name for entry in entries if entry.is_dir())
        except (FileNotFoundError, NotADirectoryError):
            return []

    def files(self, folder: str, pattern: str) -> list[str]:
        found = (self.root / folder).glob(pattern)
        return sorted(path.relative_to(self.root).as_posix() for path in found if path.is_file())

    def chunks(self, path: str) -> Iterator[bytes]:
        with (self.root / path).open("rb") as file:
            while chunk := file.read(CHUNK_BYTES):
                yield chunk

    def tail(self, path: str, size: int) -> bytes:
        with (self.root / path).open("rb") as file:
            file.seek(max(0, file.seek(0, os.SEEK_END) - size))
            return file.read(size)

    def write(self, path: str, data: bytes) -> None:
        write_whole(self.root / path, data)


def write_whole(path: Path, *parts: bytes | memoryview) -> None:
    """Writes under a hidden name and renames, so that nobody reads half a file."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{os.urandom(6).hex()}.partial")
    try:
        with partial.open("wb") as file:
            file.writelines(parts)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def resolve(location: Location) -> str:
    """An absolute local path."""
    if not isinstance(location, str | os.PathLike):
        raise TypeError(f"A folder must be a string or a Path, but got {location!r}.")
    text = os.fspath(location)
    if scheme := re.match(r"([A-Za-z][A-Za-z0-9+.-]+):/", text):
        raise ValueError(f"Cannot use {text!r}: {scheme[1]}:// is not supported. Use a local path.")
    return os.path.abspath(os.path.expanduser(text))


def open_store(location: Location) -> Store:
    return LocalStore(Path(resolve(location)))
