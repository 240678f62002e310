"""Decides where a run's loop ends, at the same step on every process."""

import time
from collections.abc import Callable, Mapping
from typing import Any

from flax_profiling._common.errors import logger
from flax_profiling._jax import distributed
from flax_profiling._run import lifecycle
from flax_profiling._run.session import Session
from flax_profiling._run.stop.preemption import Preemption
from flax_profiling._run.stop.stop import PREEMPTED

# The points between two steps at which decisions take effect.
AFTER_STEP, BEFORE_BATCH, AFTER_BATCH = _POINTS = range(3)
# A signal to a whole group can end a worker before this process hears it. JAX looks once a second.
_SIGNAL_LAG_SECONDS = 0.5
_NOTICE_LAG_SECONDS = 2.5


class Stopping:
    """For the training thread."""

    def __init__(
        self, session: Session, on_decision: Mapping[str, Callable[[Any], object]]
    ) -> None:
        self._session = session
        self._on_decision = on_decision
        self.preemption = Preemption(deaf=session.settings.passive)
        self._proposed = False
        # Agreed by all processes, which a signal is not.
        self._preempted = False
        self._warned = False
        self._sync_id = 0
        self._unexplained: int | None = None

    def start(self, step: int) -> bool:
        """Whether the run was preempted while it was starting. A collective."""
        if self._session.settings.passive:
            return False
        self.preemption.listen()
        self._sync_id = step
        views = self._session.cluster.gather([step, self.preemption.noticed_before(step)])
        if len(steps := sorted({at for at, _ in views})) > 1:
            raise ValueError(
                f"The processes start from different steps, {steps[0]} to {steps[-1]}. "
                "Pass the same start_step to all."
            )
        cluster = self._session.cluster
        if self.preemption.synced and cluster.index == 0:
            self.preemption.watch(lambda: cluster.propose("notice"))
        return any(noticed for _, noticed in views)

    def after_step(self, step: int) -> None:
        session = self._session
        if session.settings.max_steps is not None and step >= session.settings.max_steps:
            session.stop.set("max_steps")
        # JAX's sync falls due at one id, which a call of several updates must not jump.
        self._sync_id += 1
        if self.preemption.synced and self.preemption.reached(self._sync_id):
            self.on_notice()
        self.poll(AFTER_STEP)

    def on_notice(self) -> None:
        """JAX's sync has fired. If the run was ending anyway, the next run stops for it."""
        self._preempted = True
        if self._session.stop.reason is None:
            self._session.stop.set(PREEMPTED)
            self.preemption.spend()

    def poll(self, point: int) -> None:
        session = self._session
        if self.preemption.signalled and not self._proposed:
            self._proposed = True
            session.cluster.propose("stop", PREEMPTED, urgent=True)
        for topic, value in session.cluster.poll(len(_POINTS) * session.position.step + point):
            if topic == "stop":
                session.stop.set(value)
                self._preempted = self._preempted or value == PREEMPTED
            elif topic == "notice":
                self.on_notice()
            elif topic == "overtaken":
                session.ownership.give_up(value)
            elif topic in self._on_decision:
                self._on_decision[topic](value)

    def is_heard(self) -> bool:
        """Whether this process knows of a SIGTERM to any of them. Any thread may ask."""
        if self._preempted or self.preemption.is_signalled():
            return True
        upcoming = self._session.cluster.upcoming()
        return ("notice", None) in upcoming or ("stop", PREEMPTED) in upcoming

    def explains(self, error: BaseException) -> bool:
        """Whether `error` came with a SIGTERM, which also ends loaders' workers. If so, stops."""
        synced = self.preemption.synced
        lag = _NOTICE_LAG_SECONDS if synced else _SIGNAL_LAG_SECONDS
        deadline = time.monotonic() + (0 if id(error) == self._unexplained else lag)
        while not (self.is_heard() or (synced and distributed.preemption_is_noticed())):
            if time.monotonic() >= deadline:
                self._unexplained = id(error)
                return False
            time.sleep(0.05)
        if synced and not self.preemption.signalled:
            self._session.cluster.propose("notice", urgent=True)
        return True

    def overrun(self, has_batch: bool) -> None:
        """The loop begins a step although the run should stop."""
        session = self._session
        if has_batch:
            return  # The request came after this step's batch was fetched.
        if self._preempted or session.stop.reason == PREEMPTED:
            session.stop.overrule(PREEMPTED)
            raise lifecycle.Preempted(143)
        if not self._warned:
            self._warned = True
            logger.warning(
                "The loop goes on although the run should stop (%s). Take batches from "
                "run.batches, or break when run.stop_reason is set.",
                session.stop.reason,
            )

    def close(self, failed: bool) -> None:
        self.preemption.close()
        heard = self.preemption.signalled or self._preempted
        if heard and not failed and self._session.stop.reason != PREEMPTED:
            logger.warning("SIGTERM came while the run was ending. This process should exit soon.")
