"""A store whose files appear whole, and cannot be appended to."""

from collections.abc import Iterator, Sequence
from typing import BinaryIO

from flax_profiling._storage.store import CHUNK_BYTES, Store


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
