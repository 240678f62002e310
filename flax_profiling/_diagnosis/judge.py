"""Takes one attempt's facts through the rules and the arbiter, live or from a stored log."""

import heapq
import operator
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from flax_profiling._common.errors import BUG_ADVICE, describe
from flax_profiling._diagnosis.arbiter import Arbiter
from flax_profiling._diagnosis.finding import Finding, Json
from flax_profiling._diagnosis.rule import Context, Rule
from flax_profiling._diagnosis.steps import Steps, Timed
from flax_profiling._job.log.layout import Event
from flax_profiling._job.log.reader import RunLog, rows_of
from flax_profiling._job.timeline import Timeline

# Steps reach the rules in batches, since one call for each would cost more than the rules do.
_BATCH_SECONDS = 0.25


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


def replay(log: RunLog, attempt: int, rules: Iterable[type[Rule]]) -> list[Finding]:
    """What `rules` find in one process's stored attempt, before it is merged with other ones."""
    facts = list(_stored_facts(log, attempt))
    options = next((fact for fact in facts if fact["type"] == "diagnosis"), None)
    if options is None:
        raise ValueError(f"Attempt {attempt} stored no facts to judge. Add a HealthCallback.")
    judge = Judge(rules, options)
    judge.add(facts)
    return judge.arbiter.verdicts


def _stored_facts(log: RunLog, attempt: int) -> Iterator[Event]:
    """In the order and the form in which the live judge got them."""
    metrics = defaultdict[int, dict[str, float]](dict)
    for record in log.records("metrics", attempt):
        for number, scalars in rows_of(record):
            metrics[number] |= scalars
    events, probed = list[Event](), defaultdict[int | None, list[Event]](list)
    for event in log.records("events", attempt):
        (probed[event["after"]] if "after" in event else events).append(event)
    notes = log.records("notes", attempt)
    timeline = Timeline(events[0]["time"] if events else 0.0)
    yield from probed[None]
    for event in heapq.merge(events, notes, key=operator.itemgetter("time")):
        for step in timeline.take([event])[0]:
            for earlier in range(step.step - step.updates + 1, step.step):
                yield {"type": "log", "step": earlier, "time": 0, "metrics": metrics[earlier]}
            times = {"seconds": step.seconds, "interval_seconds": step.interval}
            event = {**event, **times, "data_wait_seconds": step.phases[0]}
            event |= {"phase_seconds": step.phases, "metrics": metrics[step.step]}
        yield event
        if event["type"] in ("start", "step"):
            yield from probed.pop(event["step"], ())
