"""Encoded records that wait in memory while a disk is full or stalled."""

import threading
from collections import deque
from collections.abc import Callable

MAX_BYTES = 64 << 20
_WRITE_BYTES = 1 << 20


class Backlog:
    """Past `MAX_BYTES` the oldest records are dropped and counted. One thread at a time drains."""

    def __init__(self) -> None:
        self.waiting = 0
        self.dropped = 0
        self._lock = threading.Lock()
        self._batches: deque[tuple[bytes, int]] = deque()
        self._bytes = 0
        self._writing: list[tuple[bytes, int]] = []

    def add(self, data: bytes, count: int) -> None:
        with self._lock:
            while self._bytes + len(data) > MAX_BYTES and self._batches:
                _, lost = self._pop()
                self.waiting -= lost
                self.dropped += lost
            self._batches.append((data, count))
            self._bytes += len(data)
            self.waiting += count

    def drain(self, write: Callable[[bytes], None]) -> None:
        """What `write` raises on stays, and `add` never waits for it."""
        while self._writing or self._batches:
            with self._lock:
                if not self._writing:
                    rest = max(0, self._bytes - _WRITE_BYTES)
                    while self._bytes > rest:
                        self._writing.append(self._pop())
            write(b"".join(data for data, _ in self._writing))
            self.end_writing()

    def begin_writing(self, record: bytes) -> None:
        """Holds one record that goes past an empty queue. `drain` writes it if the caller fails."""
        self._writing = [(record, 1)]
        self.waiting += 1

    def end_writing(self) -> None:
        with self._lock:
            for _, count in self._writing:
                self.waiting -= count
            self._writing = []

    def _pop(self) -> tuple[bytes, int]:
        batch = self._batches.popleft()
        self._bytes -= len(batch[0])
        return batch
