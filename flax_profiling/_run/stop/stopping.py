"""Knows whether a run should stop, and brings that about at the same step on every process."""

import enum
import time
from collections.abc import Callable

from flax_profiling._common.errors import logger
from flax_profiling._jax import distributed
from flax_profiling._run.cluster.cluster import Cluster
from flax_profiling._run.recording.ending import NONFINITE, PREEMPTED
from flax_profiling._run.recording.recording import AFTER_STEP
from flax_profiling._run.stop.outcome import Preempted
from flax_profiling._run.stop.preemption import Preemption

# A signal to a whole group can end a worker before this process hears it. JAX looks once a second.
_SIGNAL_LAG_SECONDS = 0.5
_NOTICE_LAG_SECONDS = 2.5


class _Sigterm(enum.Enum):
    """How far a signal has got. One process hears it, and all must agree before any acts."""

    UNTOLD = enum.auto()
    PROPOSED = enum.auto()
    AGREED = enum.auto()


class Stopping:
    """The first reason stays while the loop runs. When it has ended, `outcome` has the last word.

    It is for the training thread, apart from `request` and `is_heard`.
    """

    def __init__(
        self, cluster: Cluster, max_steps: int | None, decide: Callable[[int], None]
    ) -> None:
        self._cluster = cluster
        self._decide = decide
        self.max_steps = max_steps
        self.is_alone = cluster.count == 1
        self.reason: str | None = None
        # Known to this process at once, unlike the reason, on which all must first agree.
        self.spoils_state = False
        # Why the attempt has failed, if no exception will say so.
        self.flaw: str | None = None
        self.preemption = Preemption()
        self._sigterm = _Sigterm.UNTOLD
        self._warned = False
        self._unexplained: int | None = None

    def request(self, reason: str) -> None:
        """Stops every process at one step. A signal handler may call this too."""
        self.spoils_state |= reason == NONFINITE
        if self.is_alone:
            self.reason = self.reason or reason
        else:
            self._cluster.propose("stop", reason, urgent=True)

    def on_stop(self, reason: str) -> None:
        """For a reason that every process learns at the same point of its loop."""
        self.reason = self.reason or reason
        if reason == PREEMPTED:
            self._sigterm = _Sigterm.AGREED

    def on_notice(self, _: object = None) -> None:
        """JAX's sync has fired. If the run was ending anyway, the next run stops for it."""
        if self.reason is None:
            self.preemption.spend()
        self.on_stop(PREEMPTED)

    def spoil(self, flaw: str) -> None:
        """For a state that every process finds not finite at the same point of its loop."""
        self.reason, self.spoils_state, self.flaw = NONFINITE, True, flaw

    def start(self, step: int) -> None:
        """A collective, which also tells whether the run was preempted while it was starting."""
        cluster = self._cluster
        views = cluster.gather([step, self.preemption.start(step)])
        if len(steps := sorted({at for at, _ in views})) > 1:
            raise ValueError(
                f"The processes start from different steps, {steps[0]} to {steps[-1]}. "
                "Pass the same start_step to all."
            )
        if self.preemption.synced and cluster.index == 0:
            self.preemption.watch(lambda: cluster.propose("notice"))
        if self.max_steps is not None and step >= self.max_steps:
            if step:
                logger.warning("The job is at step %d already. Raise max_steps to go on.", step)
            self.on_stop("max_steps")
        if any(noticed for _, noticed in views):
            self.on_notice()

    def after_step(self, step: int) -> None:
        if self.max_steps is not None and step >= self.max_steps:
            self.on_stop("max_steps")
        if self.preemption.synced and self.preemption.is_due():
            self.on_notice()
        self.poll(AFTER_STEP)

    def poll(self, point: int) -> None:
        if self.preemption.signalled and self._sigterm is _Sigterm.UNTOLD:
            self._sigterm = _Sigterm.PROPOSED
            self._cluster.propose("stop", PREEMPTED, urgent=True)
        if self._cluster.needs_poll:
            self._decide(point)

    def is_heard(self) -> bool:
        """Whether this process knows of a SIGTERM to any of them."""
        if self._sigterm is _Sigterm.AGREED or self.preemption.is_signalled():
            return True
        upcoming = self._cluster.upcoming()
        return ("notice", None) in upcoming or ("stop", PREEMPTED) in upcoming

    def explains(self, error: BaseException | None) -> bool:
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
            self._cluster.propose("notice", urgent=True)
        return True

    def overrun(self) -> None:
        """The loop begins a step although the run should stop."""
        if self._sigterm is _Sigterm.AGREED or self.reason == PREEMPTED:
            raise Preempted(143)
        if not self._warned:
            self._warned = True
            logger.warning(
                "The loop goes on although the run should stop (%s). Take batches from "
                "run.batches, or break when run.stop_reason is set.",
                self.reason,
            )

    def close(self, failed: bool) -> None:
        self.preemption.close()
        heard = self.preemption.signalled or self._sigterm is _Sigterm.AGREED
        if heard and not failed and self.reason != PREEMPTED:
            logger.warning("SIGTERM came while the run was ending. This process should exit soon.")
