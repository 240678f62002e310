"""What a profiler backend does, and the lock that makes one window its only user."""

import contextlib
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from pathlib import Path
from typing import NamedTuple, Protocol

# Held while a window is open. A process can record only one trace at a time.
OWNER = threading.Lock()
_handlers: set[int] = set()


@contextlib.contextmanager
def handling_a_trace() -> Iterator[None]:
    """Around the export or the summary of a trace, each of which can take a gigabyte."""
    _handlers.add(thread := threading.get_ident())
    try:
        yield
    finally:
        _handlers.discard(thread)


def a_trace_takes_memory() -> bool:
    return OWNER.locked() or bool(_handlers)


class Saved(NamedTuple):
    files: list[Path]
    # Something wrong with files that are still worth keeping, and what to try.
    problem: tuple[str, str] | None = None


# Writes a stopped trace into a local folder, under the given run name. It runs off the training
# thread, and may be called again with another folder if it raises OSError.
Save = Callable[[Path, str], Saved]


class Tracer(Protocol):
    """All three methods run on the training thread; the first and last with the device idle."""

    def start(self, capture: str) -> None:
        """Begins recording for the capture folder of this name."""

    def annotate(self, step: int) -> AbstractContextManager[object]:
        """Marks one step in the trace."""

    def stop(self) -> Save:
        """Returns as soon as nothing more is being recorded."""
