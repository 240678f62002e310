"""Takes one attempt's facts through the rules, and decides which of their findings are told."""

from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from flax_profiling._common.errors import BUG_ADVICE, describe
from flax_profiling._diagnosis.finding import Finding, Json
from flax_profiling._diagnosis.rule import DRIFT_SECONDS, HOLD_SECONDS, Context, Rule
from flax_profiling._diagnosis.steps import CORE_QUEUE, GARBAGE_COLLECTOR, Steps, Timed
from flax_profiling._job.log.layout import Event

# Steps reach the rules in batches, since one call for each would cost more than the rules do.
_BATCH_SECONDS = 0.25
# A repeat this much worse than the first of its kind is told anew, not folded.
_WORSE = 3
_BRIEF_COLLECTION_SECONDS = 1.0
# A wait for a core is told once it has cost `DRIFT_SECONDS` in so long.
_CONTENTION_PERIOD_SECONDS = 300.0
# Slow steps are worth a capture when so many fall within so many steps.
_REPEATS = 3
_REPEAT_STEPS = 200
# How often the growing cost of a lasting problem is passed on, which may be to another process.
_UPDATE_SECONDS = 10.0


class Judge:
    """For one thread at a time. It has no clock but the facts' times."""

    def __init__(self, rules: Iterable[type[Rule]], options: Json) -> None:
        self.context = Context(options)
        self.steps = Steps(options["saves_are_announced"])
        self.rules = [rule() for rule in rules]
        for rule in self.rules:
            rule.context = self.context
        self.arbiter = Arbiter(self.context, self.rules)
        self._batch: list[Timed] = []
        self._handlers = defaultdict[str, list[Callable[[Any], Any]]](list)
        for reader in (self.steps, self.context.holdups, *self.rules):
            for name in dir(reader):
                if name.startswith("on_"):
                    self._handlers[name.removeprefix("on_")].append(getattr(reader, name))

    def add(self, facts: Iterable[Event]) -> list[Timed]:
        """Returns the steps among the facts. What was found is in the arbiter's `verdicts`."""
        context, steps = self.context, []
        for fact in facts:
            if (kind := fact["type"]) == "step":
                context.now, context.step = fact["time"], fact["step"]
                if step := self.steps.timed(fact):
                    steps.append(step)
                    self._batch.append(step)
                    if step.done - self._batch[0].last_done >= _BATCH_SECONDS:
                        self._pass_on_steps()
            elif kind in ("checkpoint", "restored", "start", "end") or kind in self._handlers:
                self._pass_on_steps()
                context.now = max(context.now, fact["time"])
                if kind == "start":
                    context.start_step = context.step = fact["step"]
                elif kind in ("checkpoint", "restored"):
                    context.checkpoint = fact["step"]
            self._ask(kind, fact)
        return steps

    def _pass_on_steps(self) -> None:
        if self._batch:
            batch, self._batch = self._batch, []
            self._ask("steps", batch)

    def _ask(self, kind: str, fact: Any) -> None:
        for handler in self._handlers.get(kind, ()):
            try:
                for finding in handler(fact) or ():
                    self.arbiter.add(finding, handler.__self__)  # type: ignore[attr-defined]
            except Exception as error:
                where = handler.__qualname__
                message = f"{where} failed, and training goes on: {describe(error)}."
                self.arbiter.add(Finding("internal_error", message, BUG_ADVICE, key=where), None)
        self.arbiter.release(is_last=kind == "end")


class Arbiter:
    """One cause gives one finding: one with a phase is held, weighed against the rules, folded."""

    def __init__(self, context: Context, rules: Sequence[Rule]) -> None:
        self.verdicts: list[Finding] = []
        # With several processes, the merger comes in between.
        self.pass_on: Callable[[Finding], None] = self.fold
        self._context = context
        self._rules = rules
        self._words = {kind.name: kind.words for rule in rules for kind in rule.kinds}
        self._told: set[tuple[str, str | None]] = set()
        self._updates: dict[tuple[str, str], Finding] = {}
        self._updated = 0.0
        self._held: list[tuple[float, Finding, object]] = []
        # For each kind, phase and process: the open finding's key, and its loss a step.
        self._open: dict[tuple[str, str, int], tuple[str, float]] = {}
        self._steps = defaultdict[str, deque[int]](lambda: deque(maxlen=20))
        self._spikes: deque[int] = deque(maxlen=_REPEATS)
        self._contended = self._contended_since = 0.0

    @property
    def held_from(self) -> int | None:
        return min((finding.step for _, finding, _ in self._held), default=None)

    def add(self, finding: Finding, rule: object) -> None:
        """While the host is sampled, slow steps that it may explain wait for the result."""
        on_host = finding.phase != "device" or finding.where == GARBAGE_COLLECTOR
        waits = finding.kind in ("slow_step", "slowdown") and (on_host or self._held)
        if waits and self._context.is_sampling:
            self._held.append((self._context.now, finding, rule))
        else:
            self._weigh(finding, rule)

    def release(self, is_last: bool) -> None:
        context = self._context
        is_due = self._held and context.now >= self._held[0][0] + HOLD_SECONDS
        if is_due or not context.is_sampling:
            held, self._held = self._held, []
            for _, finding, rule in held:
                self._weigh(finding, rule)
        if self._updates and (is_last or context.now > self._updated + _UPDATE_SECONDS):
            self._pass_on_updates()

    def _weigh(self, finding: Finding, rule: object) -> None:
        others = (other for other in self._rules if other is not rule)
        if finding.phase and any(other.explains(finding) for other in others):
            return
        if finding.once and not finding.ongoing:
            if (finding.kind, finding.key) in self._told:
                return
            self._told.add((finding.kind, finding.key))
        finding = finding._replace(process=self._context.options["process"])
        if not finding.phase:
            self.verdicts.append(finding)
        elif finding.ongoing:
            earlier = self._updates.get(who := (finding.kind, finding.phase))
            cost = finding.cost + (earlier.cost if earlier else 0.0)
            self._updates[who] = finding._replace(cost=cost)
        else:
            self._pass_on_updates()  # They belong to the findings before this one.
            self.pass_on(finding)

    def _pass_on_updates(self) -> None:
        updates, self._updates, self._updated = self._updates, {}, self._context.now
        for update in updates.values():
            if update.cost > 0:
                self.pass_on(update)

    def fold(self, finding: Finding) -> None:
        """Gives it the key of the one that it repeats, unless it is only the usual noise."""
        is_queue = finding.where == CORE_QUEUE
        who = finding.kind, CORE_QUEUE if is_queue else finding.phase, finding.process
        if is_queue and who not in self._open:
            if self._context.now - self._contended_since > _CONTENTION_PERIOD_SECONDS:
                self._contended, self._contended_since = 0.0, self._context.now
            self._contended += finding.cost
            if self._contended < DRIFT_SECONDS:
                return
            finding, self._contended = finding._replace(cost=self._contended, ongoing=False), 0.0
        on_process = f" on process {finding.process}" * (self._context.options["processes"] > 1)
        message, advice = self._words[finding.kind](finding, on_process)
        finding = finding._replace(message=message, advice=advice)
        key, first_loss = self._open.get(who, ("", 0.0))
        if finding.ongoing:
            self.verdicts.append(finding._replace(key=key))
            return
        step, anomaly = finding.step, finding.anomaly
        if finding.kind == "slow_step":  # A lone one is over before a capture could begin.
            self._spikes.append(step)
            anomaly = len(self._spikes) == _REPEATS and step - self._spikes[0] <= _REPEAT_STEPS
        is_brief = finding.where == GARBAGE_COLLECTOR and finding.cost < _BRIEF_COLLECTION_SECONDS
        if is_brief and not anomaly:
            return  # Every Python program has one now and then.
        loss = finding.seconds - finding.usual
        if not key or loss > _WORSE * first_loss:
            key = f"{finding.kind} {finding.phase} {finding.process} {step}"
            self._open[who] = key, loss
        self._steps[key].append(step)
        details = {
            "process": finding.process,
            "phase": finding.phase,
            "where": finding.where or None,
            "seconds": finding.seconds,
            "usual_seconds": finding.usual,
            "steps": list(self._steps[key]),
        }
        self.verdicts.append(finding._replace(key=key, anomaly=anomaly, details=details))
