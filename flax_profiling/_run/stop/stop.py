"""Whether a run should stop, and why."""

from flax_profiling._run.cluster.cluster import Cluster

NONFINITE = "nonfinite"
PREEMPTED = "preempted"


class Stop:
    """The first reason stays. Any thread may use this, and so may a signal handler."""

    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        self._first: dict[str, str] = {}
        # Known to this process at once, unlike the reason, on which all must first agree.
        self.spoils_state = False
        # Why the attempt has failed, if no exception will say so.
        self.error: str | None = None

    @property
    def reason(self) -> str | None:
        return self._first.get("reason")

    def request(self, reason: str) -> None:
        """Stops every process at one step."""
        self.spoils_state |= reason == NONFINITE
        if self._cluster.count > 1:
            self._cluster.propose("stop", reason, urgent=True)
        else:
            self.set(reason)

    def set(self, reason: str) -> None:
        """For a reason that every process learns at the same point of its loop."""
        self._first.setdefault("reason", reason)

    def spoil(self, error: str) -> None:
        """For a state that every process finds not finite at the same point of its loop."""
        self.spoils_state, self.error = True, error
        self.overrule(NONFINITE)

    def overrule(self, reason: str) -> None:
        """For how the run did end, if that is graver than why it was to."""
        self._first["reason"] = reason
