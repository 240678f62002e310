"""Wakes every process at once, where polling would take seconds in a large job."""

import contextlib
from collections.abc import Callable
from typing import Any

# Each wait that times out stays in the service's memory, so a listener waits long.
_LISTEN_MS = 86_400_000
_OFF = "off"


class Bell:
    """Each ring is a key of the coordination service, for which all processes are waiting."""

    def __init__(self, client: Any, folder: str) -> None:
        self._client = client
        self._folder = folder
        self._hung_up = False
        # What each ring so far said. All processes hear the same.
        self.heard: list[str] = []
        self.error: Exception | None = None

    def ring(self, number: int, word: str) -> None:
        """Makes `word` the ring of that number, from 0, unless another process was first."""
        try:
            self._client.key_value_set(f"{self._folder}/{number}", word)
        except Exception as error:
            if "ALREADY_EXISTS" not in str(error):
                raise

    def listen(self, wake: Callable[[], object]) -> None:
        """Calls `wake` after each ring, and when a process hangs up or the service is lost."""
        while not self._hung_up and (word := self._next()) != _OFF:
            self.heard.append(word)
            wake()
        wake()

    def hang_up(self) -> None:
        """Ends `listen`, in the other processes too."""
        self._hung_up = True
        with contextlib.suppress(Exception):
            self.ring(len(self.heard), _OFF)

    def _next(self) -> str:
        key = f"{self._folder}/{len(self.heard)}"
        while True:
            try:
                return str(self._client.blocking_key_value_get(key, _LISTEN_MS))
            except Exception as error:
                if "DEADLINE_EXCEEDED" not in str(error):
                    self.error = error
                    return _OFF
