"""Ends a run and its process from another thread, when the training thread is stuck."""

import contextlib
import os
import sys
import threading
import time
from collections.abc import Callable
from concurrent import futures

from flax_profiling._common.errors import describe, logger
from flax_profiling._common.worker import in_background, spawn
from flax_profiling._run import environment
from flax_profiling._run.recording.loop_state import LoopState

# How many times the shutdown limit a save, a span or the end of a run may take.
SLOW_FACTOR = 20
Stage = Callable[[BaseException], object]


class ForcedExit:
    """`close` ends the run as its own thread would. If that fails, `record_end` does the least."""

    def __init__(self, loop: LoopState, close: Stage, record_end: Stage) -> None:
        self.has_begun = False
        self._loop = loop
        self._close = close
        self._record_end = record_end
        self._closing = threading.Lock()
        self._pid = os.getpid()

    def begin(self, error: BaseException, code: int, *first: Stage) -> None:
        """Returns at once, since the caller's thread may be one that the end waits for."""
        if not self.has_begun:
            self.has_begun = True
            spawn("exit", lambda: self._exit(error, code, *first))

    def hold(self) -> None:
        """For the training thread, if it wakes up too late: it must not touch the state now."""
        if os.getpid() == self._pid:
            threading.Event().wait()

    def take_turn(self) -> None:
        """For the training thread, before it closes the run."""
        if not self._closing.acquire(blocking=False):
            self.hold()

    def _exit(self, error: BaseException, code: int, *first: Stage) -> None:
        try:
            closes = [self._close] if self._closing.acquire(blocking=False) else []
            for stage in (*first, *closes, self._record_end, _flush_streams):
                self._bounded(stage, error)
        finally:
            os._exit(code)

    def _bounded(self, stage: Stage, error: BaseException) -> None:
        began, limit, spans = time.monotonic(), environment.shutdown_seconds(), self._loop.spans
        deadline, closing = began + limit, in_background("closing", lambda: stage(error))
        while not futures.wait([closing], 0.1).done:
            # A save that has begun since is worth waiting for.
            if any(span[0] == "checkpoint_save" and span not in spans for span in self._loop.spans):
                deadline = min(time.monotonic() + limit, began + SLOW_FACTOR * limit)
            if time.monotonic() > deadline:
                return
        if problem := closing.exception():
            # A terminal that takes no output must not keep the process alive.
            text = f"The run could not be closed: {describe(problem)}"
            spawn("closing", lambda: logger.warning("%s", text)).join(limit)


def _flush_streams(_: BaseException) -> None:
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(Exception):
            stream.flush()
