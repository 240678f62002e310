"""Files as one listing found them, so that reading many, or one in ranges, lists nothing again."""

from collections.abc import Iterator

from flax_profiling._storage.parallel import map_files as map_files
from flax_profiling._storage.pieces import Part
from flax_profiling._storage.store import Store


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
