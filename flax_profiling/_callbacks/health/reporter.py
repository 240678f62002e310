"""Turns signs into findings, and into the events that start a capture."""

from collections import defaultdict, deque

from flax_profiling._analysis.health import wording
from flax_profiling._analysis.health.signs import CORE_QUEUE, GARBAGE_COLLECTOR, Anomalies, Sign
from flax_profiling._engine.session import Session

# A repeat this much worse than the first of its kind is told anew, not folded.
_WORSE = 3
_BRIEF_COLLECTION_SECONDS = 1.0
# Other programs take a core now and then. That is told once it costs so much in so long.
_CONTENTION_SECONDS = 30.0
_CONTENTION_PERIOD_SECONDS = 300.0


class Reporter:
    def __init__(self, session: Session) -> None:
        self._session = session
        # For each kind, phase and process: the open finding's key, and its loss a step.
        self._open: dict[tuple[str, str, int], tuple[str, float]] = {}
        self._steps: defaultdict[str, deque[int]] = defaultdict(lambda: deque(maxlen=20))
        self._anomalies = Anomalies()
        self._contended = 0.0
        self._contended_since = session.now()

    def report(self, sign: Sign) -> None:
        session = self._session
        if session.cluster.index:  # With no way to reach process 0.
            sign = sign._replace(process=session.cluster.index)
        who = (sign.kind, CORE_QUEUE if sign.where == CORE_QUEUE else sign.phase, sign.process)
        if sign.where == CORE_QUEUE and who not in self._open:
            if session.now() - self._contended_since > _CONTENTION_PERIOD_SECONDS:
                self._contended, self._contended_since = 0.0, session.now()
            self._contended += sign.cost
            if self._contended < _CONTENTION_SECONDS:
                return
            sign = sign._replace(cost=self._contended, ongoing=False)
            self._contended = 0.0
        key, first_loss = self._open.get(who, ("", 0.0))
        if sign.ongoing:
            session.findings.add_cost(sign.kind, key, sign.last_step, sign.cost)
            return
        anomaly = self._anomalies.counts(sign)
        brief_collection = sign.where == GARBAGE_COLLECTOR and sign.cost < _BRIEF_COLLECTION_SECONDS
        if brief_collection and not anomaly:
            return  # Every Python program has one now and then.
        loss = sign.seconds - sign.usual
        if not key or loss > _WORSE * first_loss:
            key = f"{sign.kind} {sign.phase} {sign.process} {sign.step}"
            self._open[who] = (key, loss)
        self._steps[key].append(sign.step)
        session.findings.report(
            sign.kind,
            wording.message(sign, session.cluster.count > 1),
            wording.advice(sign),
            key=key,
            step=sign.step,
            cost_seconds=sign.cost,
            process=sign.process,
            phase=sign.phase,
            where=sign.where or None,
            seconds=sign.seconds,
            usual_seconds=sign.usual,
            steps=list(self._steps[key]),
        )
        if anomaly:
            session.emit("anomaly", kind=sign.kind, step=sign.step, process=sign.process)
