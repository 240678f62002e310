"""A SIGTERM handler that keeps the one before it working, and puts it back."""

import ctypes
import os
import signal
import threading
from collections.abc import Callable
from types import FrameType


class _Saved:
    """A signal's disposition, as Python knows it and as the C library does.

    Python cannot see a handler that C code installed, and would restore the default in its place.
    """

    def __init__(self, number: int) -> None:
        self._number = number
        self.python = signal.getsignal(number)
        self._action = ctypes.create_string_buffer(512)
        ctypes.CDLL(None).sigaction(number, None, self._action)
        self.address = ctypes.c_void_p.from_buffer(self._action).value or 0

    def restore(self) -> None:
        signal.signal(self._number, signal.SIG_DFL if self.python is None else self.python)
        ctypes.CDLL(None).sigaction(self._number, self._action, None)


def is_handled_in_c() -> bool:
    """Whether the live handler was installed by C code, as JAX's is."""
    # SIGURG is ignored by default, so borrowing it to learn Python's own address harms nothing.
    borrowed = _Saved(signal.SIGURG)
    signal.signal(signal.SIGURG, lambda *_: None)
    pythons = _Saved(signal.SIGURG).address
    borrowed.restore()
    return _Saved(signal.SIGTERM).address not in (signal.SIG_DFL, signal.SIG_IGN, pythons)


class Handler:
    """Installed when made, which only the main thread can do."""

    def __init__(self, on_signal: Callable[[], None]) -> None:
        self._on_signal: Callable[[], None] | None = on_signal
        self._pid = os.getpid()
        self._saved = _Saved(signal.SIGTERM)
        signal.signal(signal.SIGTERM, self)

    @property
    def is_live(self) -> bool:
        return signal.getsignal(signal.SIGTERM) is self

    def remove(self) -> None:
        self._on_signal = None
        # A handler that came later stays, and may go on calling this one.
        if self.is_live and threading.current_thread() is threading.main_thread():
            self._saved.restore()

    def __call__(self, number: int, frame: FrameType | None) -> None:
        on_signal = self._on_signal if os.getpid() == self._pid else None
        if on_signal:
            on_signal()
        if callable(self._saved.python):
            self._saved.python(number, frame)
        elif not on_signal:
            self._saved.restore()
            signal.raise_signal(number)


# A forked loader worker must still die when it is told to. Python drops a signal that a child gets
# while it is starting, so the signal is held back until the child has the old handler again.
_forking = threading.local()


def _before_fork() -> None:
    ours = isinstance(signal.getsignal(signal.SIGTERM), Handler)
    _forking.mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM]) if ours else None


def _after_fork() -> None:
    if (mask := getattr(_forking, "mask", None)) is not None:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def _in_child() -> None:
    while isinstance(handler := signal.getsignal(signal.SIGTERM), Handler):
        handler._saved.restore()
    _after_fork()


os.register_at_fork(before=_before_fork, after_in_parent=_after_fork, after_in_child=_in_child)
