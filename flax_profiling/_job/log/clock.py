"""Tells readers when the system's time has moved away from the attempt's steady clock."""

import time

_STEP_SECONDS = 1.0
# A reader looks only at the end of the log.
_REPEAT_BYTES = 1 << 16


class ClockWatch:
    """Make it together with the attempt's clock. A suspended machine shows as a step forwards."""

    def __init__(self) -> None:
        self._origin = time.time() - time.perf_counter()
        self._bytes = 0
        self.offset = 0.0

    def has_stepped(self) -> bool:
        offset = round(time.time() - time.perf_counter() - self._origin, 3)
        stepped = abs(offset - self.offset) > _STEP_SECONDS
        if stepped:
            self.offset = offset
        return stepped

    def is_buried(self, written: int) -> bool:
        """Whether the offset should be written again, after `written` more bytes."""
        self._bytes += written
        if abs(self.offset) < _STEP_SECONDS or self._bytes < _REPEAT_BYTES:
            return False
        self._bytes = 0
        return True
