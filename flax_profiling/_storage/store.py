"""A folder as readers see it, whatever it is stored on."""

import fnmatch
import functools
import posixpath
import re
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import BinaryIO, TypeVar

from flax_profiling._common.errors import logger
from flax_profiling._common.worker import in_background
from flax_profiling._storage import pieces
from flax_profiling._storage.address import inside
from flax_profiling._storage.pieces import Part, Span

WIDTH = 16

Item = TypeVar("Item")
Result = TypeVar("Result")

CHUNK_BYTES = 1 << 20
_REQUEST_BYTES = 4 << 20
_MAX_LISTINGS = 5


def map_files(
    function: Callable[[Item], Result], items: Iterable[Item], remote: bool
) -> Iterator[Result]:
    """Like `map`. Threads help only where there is a request to wait for."""
    return _map_ahead(function, items) if remote else map(function, items)


def _map_ahead(function: Callable[[Item], Result], items: Iterable[Item]) -> Iterator[Result]:
    """Up to `WIDTH` calls are under way once a second result is asked for."""
    running: deque[Future[Result]] = deque()
    for index, item in enumerate(items):
        running.append(in_background("read", functools.partial(function, item)))
        if index == 0 or len(running) == WIDTH:
            yield running.popleft().result()
    while running:
        yield running.popleft().result()


@dataclass
class Listing:
    folders: set[str] = field(default_factory=set)
    files: dict[str, list[Part]] = field(default_factory=dict)

    def add(self, name: str, size: int, read: Callable[[int, int], bytes], remote: bool) -> None:
        file, start = pieces.split_name(name)
        self.files.setdefault(file, []).append(Part(start, start + size, read, remote))


class Store:
    """Paths are relative to `url`, with forward slashes. Safe to use from several threads.

    A file that is stored in pieces shows under its own name. Nothing is cached, and every
    failure is an OSError.
    """

    url: str
    # Whether a look takes a request, and a file shows only once it is closed.
    remote = False

    def folders(self, folder: str = "") -> list[str]:
        """The names of the folders right inside `folder`; none if it does not exist."""
        return sorted(self._list(folder, "").folders)

    def files(self, folder: str, pattern: str) -> list[str]:
        """The sorted paths in `folder` that match `pattern`, whose `*` stops at a slash."""
        return sorted(self._find(folder, pattern))

    def contents(self, folder: str, pattern: str) -> Iterator[bytes]:
        """The bytes of each of `files(folder, pattern)`, in far fewer requests than one by one."""
        found = sorted(self._find(folder, pattern).items())
        remote = {path: parts for path, parts in found if any(part.remote for part in parts)}
        fetched = map_files(lambda file: b"".join(self._join(*file)), remote.items(), True)
        for path, parts in found:
            yield next(fetched) if path in remote else b"".join(self._join(path, parts))

    def chunks(self, path: str) -> Iterator[bytes]:
        """The file's bytes, in order. Raises FileNotFoundError."""
        yield from self._join(path, self._parts(path))

    def tail(self, path: str, size: int) -> bytes:
        """The end of the file: at most `size` bytes, maybe starting inside a line."""
        parts = self._parts(path)
        start = max(0, max(part.end for part in parts) - size)
        return b"".join(self._join(path, parts, start))[-size:] if size else b""

    def write(self, path: str, data: bytes) -> None:
        """Stores a small file, which readers see whole or not at all."""
        raise NotImplementedError

    def scan(self, folder: str, prefix: str, listing: Listing) -> None:
        """Adds what is right inside `folder` and has a name that starts with `prefix`."""
        raise NotImplementedError

    def _list(self, folder: str, prefix: str) -> Listing:
        listing = Listing()
        self.scan(inside(folder.rstrip("/")), prefix, listing)
        return listing

    def _find(self, folder: str, pattern: str) -> dict[str, list[Part]]:
        first, _, rest = pattern.partition("/")
        listing = self._list(folder, re.split(r"[*?\[]", first)[0])
        names = fnmatch.filter(listing.folders if rest else listing.files, first)
        paths = [posixpath.join(folder, name) for name in names]
        if not rest:
            return {path: listing.files[name] for path, name in zip(paths, names, strict=True)}
        found = map_files(lambda path: self._find(path, rest), paths, self.remote)
        return {path: parts for files in found for path, parts in files.items()}

    def _parts(self, path: str) -> list[Part]:
        folder, _, name = inside(path).rpartition("/")
        if parts := self._list(folder, name).files.get(name):
            return parts
        raise FileNotFoundError(f"{self.url}/{path} does not exist.")

    def _join(self, path: str, parts: list[Part], position: int = 0) -> Iterator[bytes]:
        """A live writer replaces pieces by larger ones, so a missing one calls for a new look."""
        if pieces.missing_bytes(pieces.cover(parts, position, _REQUEST_BYTES), position):
            parts = self._parts(path)
        for listings_left in reversed(range(_MAX_LISTINGS)):
            remote = any(part.remote and part.end > part.start for part in parts)
            spans = pieces.cover(parts, position, _REQUEST_BYTES if remote else CHUNK_BYTES)
            read = map_files(Span.read, spans, remote and len(spans) > 1)
            try:
                for span, data in zip(spans, read, strict=True):
                    if span.start > position:
                        _warn_of_gap(f"{self.url}/{path}", position, span.start)
                    position = span.end
                    yield data
                return
            except FileNotFoundError as error:
                if not listings_left:
                    raise OSError(f"{self.url}/{path} keeps changing. Try again.") from error
                parts = self._parts(path)


@functools.lru_cache(maxsize=1024)
def _warn_of_gap(url: str, start: int, end: int) -> None:
    logger.warning("Bytes %d to %d of %s are missing; the rest is read.", start, end, url)


class StoredFile:
    """What was appended after the listing is not part of it."""

    def __init__(self, store: Store, path: str, parts: list[Part]) -> None:
        self.path = path
        self.size = max((part.end for part in parts), default=0)
        self._store = store
        self._parts = parts

    @property
    def remote(self) -> bool:
        """Whether reading it takes a request."""
        return any(part.remote for part in self._parts)

    def chunks(self, start: int = 0, end: int | None = None) -> Iterator[bytes]:
        end = self.size if end is None else min(end, self.size)
        parts = [part._replace(end=min(part.end, end)) for part in self._parts if part.start < end]
        left = end - start
        if left <= 0:
            return
        try:
            for chunk in self._store._join(self.path, parts, start):
                # After a merge of pieces the store lists again, and then runs past `end`.
                yield chunk[:left]
                if (left := left - len(chunk)) <= 0:
                    return
        except FileNotFoundError:
            return

    def read(self, start: int, end: int) -> bytes:
        return b"".join(self.chunks(start, end))

    def hold(self, size: int) -> bytes:
        """Returns the first `size` bytes, and keeps them for the next read."""
        data = self.read(0, size)
        if len(data) == min(size, self.size):
            self._parts = [Part(0, len(data), lambda start, end: data[start:end])] + [
                part for part in self._parts if part.end > len(data)
            ]
        return data


def find_files(store: Store, folder: str, pattern: str) -> list[StoredFile]:
    """Like `store.files`."""
    return [StoredFile(store, *found) for found in sorted(store._find(folder, pattern).items())]


class ObjectStore(Store):
    """What the uploader needs of a bucket. An outage is a ConnectionError."""

    remote = True

    def check_writable(self, folder: str) -> None:
        """Raises unless an object can be stored in `folder`."""
        raise NotImplementedError

    def create(self, path: str, file: BinaryIO, inline: bool = False) -> bool:
        """Never overwrites. False if the name is taken by other content.

        `inline` asks that a listing return the content too, if the store can do that.
        """
        raise NotImplementedError

    def has(self, path: str) -> bool:
        raise NotImplementedError

    def objects(self, prefix: str) -> list[tuple[str, int, int]]:
        """The path, size and generation of each object under `prefix` that `compose` can add to."""
        return []

    def compose(self, path: str, sources: Sequence[str], generation: int = 0) -> int:
        """Joins objects, and returns the size of the result.

        It replaces no object at `path` but the one of `generation`, so a retry does no harm.
        """
        raise NotImplementedError

    def delete(self, path: str) -> None:
        """Does nothing if the object is gone."""
        raise NotImplementedError


def chunks_of(file: BinaryIO) -> Iterator[bytes]:
    file.seek(0)
    return iter(lambda: file.read(CHUNK_BYTES), b"")
