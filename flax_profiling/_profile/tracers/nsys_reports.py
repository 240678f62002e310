"""Finds the report that nsys wrote for a window, among older ones and those of other processes."""

import glob
import os
import socket
import time
from pathlib import Path

from flax_profiling._common.retry import wait_until
from flax_profiling._profile.tracers.nsys_command import SUFFIX

_END = b"[END]"
_SESSION_FIELD = b"R"  # The tag of protobuf field 10.
_HEAD_BYTES = 1 << 12
_TAIL_BYTES = 1 << 22

# Each report's size and time of change.
Listing = dict[Path, tuple[int, int]]


class Reports:
    def __init__(self, output: Path, session_id: str) -> None:
        """`output` is the reports' path without the suffix, with `%` for what varies."""
        self.pattern = "*".join(map(glob.escape, f"{output}%".split("%"))).replace("**", "*")
        self.pattern += SUFFIX
        # As a whole field: a report also lists the host's processes, whose paths have other ids.
        self._session_id = _SESSION_FIELD + _sized(session_id)
        self._taken: Listing = {}

    def listing(self) -> Listing:
        found = {}
        for path in map(Path, glob.glob(self.pattern)):
            try:
                status = path.stat()
            except OSError:
                continue
            found[path] = (status.st_size, status.st_mtime_ns)
        return found

    def take(self, before: Listing, deadline: float) -> Path | None:
        """Waits for this session's first finished report that is not in `before`, nor taken."""
        return wait_until(lambda: self._take_new(before), deadline - time.monotonic(), 0.1)

    def _take_new(self, before: Listing) -> Path | None:
        for path, state in sorted(self.listing().items(), key=lambda item: item[1][1]):
            new = state not in (before.get(path), self._taken.get(path))
            if new and self.is_finished_and_ours(path):
                # It may have been finished since the listing, and would then seem new again.
                self._taken[path] = self.listing().get(path, state)
                return path
        return None

    def is_finished_and_ours(self, path: Path) -> bool:
        """A report begins with its host's name, and ends with its session's id and a mark."""
        try:
            with path.open("rb") as file:
                head = file.read(_HEAD_BYTES)
                file.seek(max(0, file.seek(0, os.SEEK_END) - _TAIL_BYTES))
                tail = file.read()
        except OSError:
            return False
        # Ids come from process ids, which repeat across the hosts that share a folder.
        host = socket.gethostname()
        this_host = _sized(host) in head or _sized(host.partition(".")[0]) in head
        return tail.endswith(_END) and self._session_id in tail and this_host


def _sized(text: str) -> bytes:
    """A short string as protobuf stores it."""
    return bytes([len(data := text.encode())]) + data
