"""Hears SIGTERM during a run: through JAX's preemption sync where that works, or by a handler."""

from collections.abc import Callable
from typing import ClassVar

import jax
from jax.experimental.multihost_utils import reached_preemption_sync_point

from flax_profiling._common.errors import logger
from flax_profiling._common.signals import pass_on_interrupt
from flax_profiling._common.worker import Ticker
from flax_profiling._jax import distributed
from flax_profiling._run.stop import sigterm

_WATCH_SECONDS = 1.0


class Preemption:
    """JAX's sync fires once in a process's life, at the id after the highest it has been given."""

    _last_id: ClassVar[int] = 0
    _spent: ClassVar[bool] = False

    def __init__(self) -> None:
        self.signalled = False
        self._handlers: list[sigterm.Handler] = []
        self._watcher: Ticker | None = None
        self._wakeup = sigterm.Wakeup() if sigterm.on_main_thread() else None
        enabled = getattr(jax.config, "jax_enable_preemption_service", True)
        self.synced = jax.distributed.is_initialized() and enabled and not Preemption._spent
        if not (self._wakeup or self.synced):
            logger.warning("This run is not on the main thread, so it cannot hear SIGTERM.")
        self._listen()

    def is_signalled(self) -> bool:
        """For another thread. True also if the handler has had no chance to run."""
        if self._wakeup and self._wakeup.heard() and self._handlers and self._handlers[-1].is_live:
            self.signalled = True
        return self.signalled

    def start(self, step: int) -> bool:
        """Whether JAX's sync began before `step`, this run's first, was known to this process.

        If it did on no process, it will fire after `step`.
        """
        self._listen()  # A callback may have set a handler of its own since.
        if not self.synced:
            return False
        missed = self.is_due()
        return self._reached(step) or missed or distributed.preemption_is_noticed()

    def watch(self, on_notice: Callable[[], None]) -> None:
        """Calls `on_notice` from another thread once JAX's sync has begun.

        Other code that polls the sync, such as Orbax's manager, can make it fall due at an id that
        this run has passed.
        """
        due = [on_notice]

        def look() -> None:
            if self._watcher and due and distributed.preemption_is_noticed():
                due.pop()()

        self._watcher = Ticker("preemption", _WATCH_SECONDS, look)

    def is_due(self) -> bool:
        """True on every process after one step, once any was told to leave. Only if `synced`."""
        # It falls due at one id, which a call of several updates must not jump.
        return self._reached(Preemption._last_id + 1)

    def spend(self) -> None:
        """JAX's notice has stopped a run. Later runs must hear the next signal without it."""
        Preemption._spent = True

    def close(self) -> None:
        watcher, self._watcher = self._watcher, None
        if watcher:
            watcher.stop(1.0)
        while self._handlers:
            self._handlers.pop().remove()
        if self._wakeup:
            self._wakeup.close()

    def _listen(self) -> None:
        if not self._wakeup or (self._handlers and self._handlers[-1].is_live):
            return
        if not (self.synced and sigterm.is_handled_in_c()):
            self._handlers.append(sigterm.Handler(self._hear))

    def _reached(self, step: int) -> bool:
        Preemption._last_id = step
        try:
            return reached_preemption_sync_point(step)
        except RuntimeError as error:
            pass_on_interrupt(error)
            self.synced = False
            return False

    def _hear(self) -> None:
        self.signalled = True
