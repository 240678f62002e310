"""Hears SIGTERM during a run, without breaking JAX's handler or the user's."""

import ctypes
import os
import signal
import threading
from types import FrameType
from typing import ClassVar

import jax

from flax_profiling._errors import logger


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


def _is_foreign(saved: _Saved) -> bool:
    """Whether the live handler was installed by C code."""
    # SIGURG is ignored by default, so borrowing it to learn Python's own address harms nothing.
    borrowed = _Saved(signal.SIGURG)
    signal.signal(signal.SIGURG, lambda *_: None)
    pythons = _Saved(signal.SIGURG).address
    borrowed.restore()
    return saved.address not in (signal.SIG_DFL, signal.SIG_IGN, pythons)


class Preemption:
    # JAX's sync fires once, at the id after the highest that any process has given it.
    _last_id: ClassVar[int] = -1

    def __init__(self) -> None:
        self.signalled = False
        self._pid = os.getpid()
        self._saved: _Saved | None = None
        self._synced = jax.distributed.is_initialized() and bool(
            getattr(jax.config, "jax_enable_preemption_service", True)
        )
        if threading.current_thread() is not threading.main_thread():
            if not self._synced:
                logger.warning("This run is not on the main thread, so it cannot hear SIGTERM.")
            return
        saved = _Saved(signal.SIGTERM)
        if not (self._synced and _is_foreign(saved)):
            self._saved = saved
            signal.signal(signal.SIGTERM, self._handle)

    def noticed_before(self, step: int) -> bool:
        """Whether JAX's sync fell due before `step`, the first of this run, was known."""
        last = Preemption._last_id
        skipped = [] if step in (last, last + 1) else [last + 1]
        return any(map(self.reached, [*skipped, step] if step != last else []))

    def reached(self, step: int) -> bool:
        """True on every process at one step, after any of them was told to leave."""
        if not self._synced:
            return False
        from jax.experimental.multihost_utils import reached_preemption_sync_point

        Preemption._last_id = step
        try:
            return reached_preemption_sync_point(step)
        except RuntimeError:
            self._synced = False
            return False

    def close(self) -> None:
        if self._saved and signal.getsignal(signal.SIGTERM) == self._handle:
            self._saved.restore()

    def _handle(self, number: int, frame: FrameType | None) -> None:
        assert self._saved is not None
        if os.getpid() != self._pid:
            # A forked loader worker must still die when it is told to.
            self._saved.restore()
            signal.raise_signal(number)
            return
        self.signalled = True
        if callable(self._saved.python):
            self._saved.python(number, frame)
