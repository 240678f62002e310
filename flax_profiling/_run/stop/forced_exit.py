"""Ends a run and its process from another thread, when the training thread is stuck."""

import contextlib
import os
import sys
import threading
import time
from collections.abc import Callable

from flax_profiling._common.errors import describe, logger
from flax_profiling._common.worker import spawn
from flax_profiling._run import environment, lifecycle
from flax_profiling._run.session import Session

# How many times the shutdown limit a save, a span or the end of a run may take.
SLOW_FACTOR = 20


class Aborted(BaseException):
    """Why a run was ended from outside its loop."""


class ForcedExit:
    """`close` gets the error, and whether the loop is between steps, so that it can be saved."""

    def __init__(self, session: Session, close: Callable[[BaseException, bool], object]) -> None:
        self.has_begun = False
        self._session = session
        self._close = close
        self._closing = threading.Lock()

    @property
    def is_ending(self) -> bool:
        return self._closing.locked()

    def begin(self, error: BaseException, code: int) -> None:
        """Returns at once, since the caller's thread may be one that the end waits for."""
        if not self.has_begun:
            self.has_begun = True
            spawn("exit", lambda: self._exit(error, code))

    def hold(self) -> None:
        """For the training thread, if it wakes up too late: it must not touch the state now."""
        threading.Event().wait()

    def take_turn(self) -> None:
        """For the training thread, before it closes the run."""
        if not self._closing.acquire(blocking=False):
            self.hold()

    def _exit(self, error: BaseException, code: int) -> None:
        session = self._session
        try:
            session.recorder.log.hurry()
            if self._closing.acquire(blocking=False):
                busy = session.position.current or session.position.spans or session.steps.pending
                self._bounded(lambda: self._close(error, not busy))
            self._bounded(lambda: self._record_end(error))
        finally:
            os._exit(code)

    def _record_end(self, error: BaseException) -> None:
        session = self._session
        if not session.recorder.has_ended:
            end = lifecycle.attempt_end(session, session.stop.reason, error, True)
            session.recorder.emit(end)
            session.recorder.log.flush(environment.shutdown_seconds() / 4)
            session.workspace.close(environment.shutdown_seconds() / 2)
        for stream in (sys.stdout, sys.stderr):
            with contextlib.suppress(Exception):
                stream.flush()

    def _bounded(self, action: Callable[[], object]) -> None:
        def guarded() -> None:
            try:
                action()
            except BaseException as error:
                logger.warning("The run could not be closed: %s", describe(error))

        session, began = self._session, time.monotonic()
        spans = session.position.spans
        thread = spawn("closing", guarded)
        deadline = began + environment.shutdown_seconds()
        while thread.is_alive() and time.monotonic() < deadline:
            thread.join(0.1)
            # A save that has begun since is worth waiting for.
            if any(
                span[0] == "checkpoint_save" and span not in spans
                for span in session.position.spans
            ):
                latest = began + SLOW_FACTOR * environment.shutdown_seconds()
                deadline = min(time.monotonic() + environment.shutdown_seconds(), latest)
