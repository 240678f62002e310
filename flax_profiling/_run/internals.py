"""What checkpoints and the profiler need beyond the public `Run`. Nothing else may use it."""

import math
from collections.abc import Callable
from typing import Any

from flax_profiling._run import environment
from flax_profiling._run.data.cursor import Cursor
from flax_profiling._run.session import Session
from flax_profiling._run.template import Restorer


class Internals:
    """Restoring, agreement between processes, and the records of saves and captures."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self.settings = session.settings
        self.workspace = session.workspace
        self.cluster = session.cluster
        self.check_ownership = session.ownership.check
        self.spoil = session.stop.spoil
        self.emit = session.recorder.emit
        self.store = session.recorder.store
        self.note = session.recorder.note
        self.cursor = Cursor(session)
        self.restorer: Restorer | None = None
        # Called once the first step's number is known. They may still refuse the start.
        self.on_start: list[Callable[[], object]] = []
        # Called with a proposal of their topic, at the same point of the loop on every process.
        self.on_decision: dict[str, Callable[[Any], object]] = {}
        # Called after the processes have parted. The attempt ends only when these have returned.
        self.on_ending: list[Callable[[], object]] = []

    @property
    def state(self) -> Any:
        """The one that was reported last, or else restored."""
        return self._session.position.state

    @property
    def has_started(self) -> bool:
        return self._session.position.start_step is not None

    @property
    def pending_steps(self) -> int:
        return self._session.steps.pending

    def settle(self, timeout: float = math.inf) -> bool:
        """Waits until the built-ins have seen every dispatched step, and hurries its delivery.

        False if one of them has found a value that makes the state not worth saving.
        """
        session = self._session
        session.steps.drain(timeout)
        session.recorder.flush(environment.shutdown_seconds())
        session.recorder.log.hurry()
        return not session.stop.spoils_state
