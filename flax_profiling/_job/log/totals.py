"""The running totals of a stream, as stored: one line for each chapter, a range of its bytes.

They are only a cache. A line that is torn, altered, of another version, or that does not fit the
stream is passed over, and the reader then takes those bytes from the stream itself.
"""

import json
import zlib
from collections.abc import Iterator
from typing import Any

from flax_profiling._storage.store import StoredFile

# Raise this whenever the same records would give other totals.
VERSION = 1
# A chapter holds a checksum of this many of its last bytes.
ANCHOR_BYTES = 64
_PREFIX = b'{"type":"totals","checksum":"%08x",'
_PREFIX_BYTES = len(_PREFIX % 0)
_FIRST_WINDOW_BYTES = 32 << 10
_MAX_WINDOW_BYTES = 4 << 20

Chapter = dict[str, Any]


def stream_of(stream: str) -> str:
    """The name of the stream that holds the totals of `stream`."""
    return f"totals-{stream}"


def encode_chapter(start: int, end: int, last_bytes: bytes, fields: dict[str, Any]) -> bytes:
    anchor = zlib.crc32(last_bytes[-ANCHOR_BYTES:])
    return encode({"start": start, "end": end, "anchor": anchor, **fields})


def encode(fields: dict[str, Any]) -> bytes:
    record = {"version": VERSION, **fields}
    body = json.dumps(record, separators=(",", ":"), allow_nan=False).encode()[1:]
    return _PREFIX % zlib.crc32(body) + body + b"\n"


class Chapters:
    """The usable totals of one attempt's stream."""

    def __init__(self, stream: StoredFile, totals: StoredFile | None) -> None:
        self._totals = totals
        self._backwards = self._read_backwards()
        # In a bucket the totals can arrive before the records that they cover.
        self.last = next((one for one in self._backwards if one["end"] <= stream.size), None)
        if self.last is not None:
            end = self.last["end"]
            if zlib.crc32(stream.read(max(0, end - ANCHOR_BYTES), end)) != self.last["anchor"]:
                self.last = None

    def backwards(self) -> Iterator[Chapter]:
        """From the last one. Reads no more than is asked for, and can be used once."""
        if self.last is not None:
            yield self.last
            yield from self._backwards

    def __iter__(self) -> Iterator[Chapter]:
        """In order and without overlap, though maybe with gaps."""
        if self.last is None or self._totals is None:
            return
        rest, position = b"", 0
        for chunk in self._totals.chunks():
            *lines, rest = (rest + chunk).split(b"\n")
            for chapter in filter(None, map(decode, lines)):
                if position <= chapter["start"] and chapter["end"] <= self.last["end"]:
                    position = chapter["end"]
                    yield chapter

    def _read_backwards(self) -> Iterator[Chapter]:
        if self._totals is None:
            return
        end, window, rest = self._totals.size, _FIRST_WINDOW_BYTES, b""
        while end:
            start = max(0, end - window)
            lines = (self._totals.read(start, end) + rest).split(b"\n")
            rest = lines.pop(0) if start else b""
            yield from filter(None, map(decode, reversed(lines)))
            end, window = start, min(2 * window, _MAX_WINDOW_BYTES)


def decode(line: bytes) -> Chapter | None:
    if line[:_PREFIX_BYTES] != _PREFIX % zlib.crc32(line[_PREFIX_BYTES:]):
        return None
    chapter: Chapter = json.loads(line)
    return chapter if chapter.get("version") == VERSION else None
