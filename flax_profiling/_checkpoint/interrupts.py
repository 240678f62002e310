"""What Ctrl-C does while Orbax is at work."""

import contextlib
import os
import signal
import threading
from collections.abc import Callable, Iterator
from typing import Any

_NOTICE = b"\nFinishing the checkpoint first. Press Ctrl-C again to give it up.\n"


@contextlib.contextmanager
def one_held_back(on_second: Callable[[], object], *, had_one: bool = False) -> Iterator[None]:
    """Raises the first KeyboardInterrupt when the block ends, and a second at once."""
    heard: list[KeyboardInterrupt] = []
    try:
        with _listening(heard, holds_first=not had_one) as listens:
            if listens and had_one:
                _tell()
            yield
    finally:
        if len(heard) + had_one > 1:
            on_second()
        elif heard:
            # An error of the save stays visible, as this one's context.
            raise heard[0]


@contextlib.contextmanager
def never_disguised() -> Iterator[None]:
    """Orbax can turn a KeyboardInterrupt into an error that looks like a damaged checkpoint."""
    heard: list[KeyboardInterrupt] = []
    try:
        with _listening(heard, holds_first=False):
            yield
    finally:
        if heard:
            raise heard[0] from None


@contextlib.contextmanager
def _listening(heard: list[KeyboardInterrupt], holds_first: bool) -> Iterator[bool]:
    """Adds what the handler of SIGINT raises to `heard`. Only the main thread can listen."""
    previous = signal.getsignal(signal.SIGINT)
    if threading.current_thread() is not threading.main_thread() or not callable(previous):
        yield False
        return

    def handle(number: int, frame: Any) -> None:
        try:
            previous(number, frame)
        except KeyboardInterrupt as interrupt:
            heard.append(interrupt)
            if len(heard) > 1 or not holds_first:
                raise
            _tell()

    signal.signal(signal.SIGINT, handle)
    try:
        yield True
    finally:
        signal.signal(signal.SIGINT, previous)


def _tell() -> None:
    # A signal handler must not take the locks of logging or of a stream.
    with contextlib.suppress(OSError):
        os.write(2, _NOTICE)
