"""The running totals of one attempt. They can be stored after any event, and resumed from there."""

import bisect
import contextlib
import itertools
import math
import operator
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from flax_profiling._job.log.layout import Event
from flax_profiling._job.log.totals import Chapter
from flax_profiling._job.timeline import PHASES, Columns, Paint, TimedStep, Timeline, first_time

# Each bin is 1% wider than the one before, so its middle is within 0.5% of all that it holds.
_GROWTH = math.log(1.01)
_SHORTEST_SECONDS = 1e-9
_MAX_EXACT = 100_000
# The attributes of an attempt that its totals hold as they are.
_PLAIN = ("ending", "start_step", "last_step", "saves", "settings", "clock_offset")
_SETTINGS = {"diagnosis": ("samples_host",), "checkpoint": ("every", "every_seconds")}


@dataclass
class Distribution:
    """Exact until it is stored, or has seen very many values."""

    values: list[float] = field(default_factory=list)
    weights: list[int] = field(default_factory=list)
    bins: Counter[int] = field(default_factory=Counter)

    @classmethod
    def resume(cls, gaps: list[int], counts: list[int]) -> "Distribution":
        return cls(bins=Counter(dict(zip(itertools.accumulate(gaps), counts, strict=True))))

    def add(self, other: "Distribution") -> None:
        self.values += other.values
        self.weights += other.weights
        self.bins.update(other.bins)
        if len(self.values) > _MAX_EXACT:
            self.state()

    def median_and_p95(self) -> dict[str, float | None]:
        middles = ((math.exp(index * _GROWTH), count) for index, count in self.bins.items())
        pairs = sorted([*zip(self.values, self.weights, strict=True), *middles])
        if not pairs:
            return {"median": None, "p95": None}
        ends = list(itertools.accumulate(count for _, count in pairs))
        ranks = (ends[-1] - 1) // 2, ends[-1] // 2, ends[-1] * 95 // 100
        low, high, p95 = (pairs[bisect.bisect_right(ends, rank)][0] for rank in ranks)
        return {"median": (low + high) / 2, "p95": p95}

    def state(self) -> list[list[int]]:
        """Puts all values into bins. Returns the gaps between those in use, and their counts."""
        log, floor, scale = math.log, math.floor, 1 / _GROWTH
        places = [floor(log(v if v > 0 else _SHORTEST_SECONDS) * scale + 0.5) for v in self.values]
        if sum(self.weights) == len(places):
            self.bins.update(places)
        else:
            for place, weight in zip(places, self.weights, strict=True):
                self.bins[place] += weight
        self.values, self.weights, used = [], [], sorted(self.bins)
        gaps = [after - before for before, after in itertools.pairwise([0, *used])]
        return [gaps, [self.bins[index] for index in used]]


@dataclass
class Work:
    """A number of updates, the sum of their step times, and the sum of their intervals."""

    steps: int = 0
    seconds: float = 0.0
    intervals: float = 0.0

    def add(self, steps: Columns) -> None:
        self.steps += steps.count
        self.seconds += steps.total(steps.seconds)
        self.intervals += sum(steps.phase_sums)


@dataclass
class Pace:
    """How long steps took. An attempt's first call has a step time, but no interval."""

    step_times: Distribution = field(default_factory=Distribution)
    intervals: Distribution = field(default_factory=Distribution)
    interval_count: int = 0
    phases: list[float] = field(default_factory=lambda: [0.0] * len(PHASES))

    def add(self, other: "Pace") -> None:
        self.step_times.add(other.step_times)
        self.intervals.add(other.intervals)
        self.interval_count += other.interval_count
        self.phases = list(map(operator.add, self.phases, other.phases))

    def mean_phases(self) -> dict[str, float]:
        """The seconds that an update spent in each. Empty if there is no interval."""
        count = self.interval_count
        return {name: part / count for name, part in zip(PHASES, self.phases, strict=True) if count}


class Attempt:
    """Steps after `limit` are lost: they count in `done`, but not in `kept` and `pace`."""

    def __init__(self, number: int, limit: float = math.inf, paint: Paint | None = None) -> None:
        self.number = number
        self.limit = limit
        self.has_events = False
        self.timeline = Timeline(0.0)
        self.ending: Event = {}
        self.start_step: int | None = None
        self.last_step = 0
        self.saves, self._saved_at = 0, None
        # The latest of `_SETTINGS` that its events gave.
        self.settings: dict[str, float] = {}
        self.nonfinite_step: int | None = None
        # How far the system's time has been set, or the machine has slept, since `start`.
        self.clock_offset = 0.0
        self.done = Work()
        self.kept = Work()
        self.pace = Pace()
        # What the latest `add` put into `kept`.
        self.latest_kept = Columns()
        # How many bytes of its log have been taken.
        self.position = 0
        self._paint = paint

    @property
    def start(self) -> float:
        return self.timeline.start

    @property
    def end(self) -> float:
        return self.timeline.latest

    @property
    def status(self) -> str | None:
        """None while there is no end record."""
        return str(self.ending["status"]) if "status" in self.ending else None

    @property
    def lost_steps(self) -> int:
        return self.done.steps - self.kept.steps

    def seconds(self) -> dict[str, float]:
        """By category."""
        seconds, kept = self.timeline.totals(self.end), self.kept.seconds
        return with_lost(seconds, kept, self.done.seconds) if self.lost_steps else seconds

    def add(self, events: Sequence[Event]) -> list[TimedStep]:
        """Takes the next events, and returns the steps among them, lost or not."""
        if not self.has_events:
            if (start := first_time(events)) is None:
                return []
            self.has_events, self.timeline = True, Timeline(start, self._paint)
        steps, others = self.timeline.take(events)
        for event in others:
            self._note(event)
        kept = surviving(steps, self.limit)
        self.latest_kept = columns = Columns(kept)
        if steps:
            self.last_step = steps[-1].step
            later = columns if self.done.steps else Columns(kept[1:])
            times = Distribution(list(columns.seconds), list(columns.updates))
            intervals = Distribution(list(later.intervals), list(later.updates))
            self.pace.add(Pace(times, intervals, later.count, later.phase_sums))
            self.kept.add(columns)
            self.done.add(columns if kept is steps else Columns(steps))
        return steps

    def state(self) -> dict[str, Any]:
        """As JSON values. Only an attempt with no limit has one."""
        pace = self.pace
        return {
            "timeline": self.timeline.state(),
            **{name: getattr(self, name) for name in _PLAIN},
            "done": list(vars(self.done).values()),
            "step_times": pace.step_times.state(),
            "intervals": pace.intervals.state(),
            "phases": [pace.interval_count, pace.phases],
        }

    def skip_to(self, chapter: Chapter) -> None:
        """Jumps to its end. No step that is skipped may be kept, unless all up to there are."""
        state, self.position = chapter["state"], chapter["end"]
        self.has_events, self.timeline = True, Timeline.resume(state["timeline"], self._paint)
        vars(self).update({name: state[name] for name in _PLAIN if name in state})
        self.done = Work(*state["done"])
        if self.last_step <= self.limit:
            self.kept = Work(*state["done"])
            times, intervals = (Distribution.resume(*state[k]) for k in ("step_times", "intervals"))
            self.pace = Pace(times, intervals, *state["phases"])

    def _note(self, event: Event) -> None:
        for key in _SETTINGS.get(event["type"], ()):
            if isinstance(value := event.get(key), int | float) and 0 <= value < 2**53:
                self.settings[key] = value
        if event["type"] == "start":
            with contextlib.suppress(KeyError, TypeError, ValueError, OverflowError):
                self.start_step = self.last_step = int(event["step"])
        elif event["type"] == "attempt_end":
            self.ending = {k: event[k] for k in ("status", "stop_reason", "error") if k in event}
        elif is_save(event) or (event.get("late") and event.get("name") == "checkpoint_save"):
            # A script's own function shows only as a span, which may have Orbax's save inside.
            self._saved_at, before = event.get("step", self._saved_at), self._saved_at
            self.saves += self._saved_at != before
        elif event["type"] == "clock" and isinstance(offset := event.get("offset"), float):
            self.clock_offset = offset if abs(offset) < self.end else 0.0


def is_save(event: Event) -> bool:
    """The loop's own save in the background has two events, and counts at the first."""
    return event["type"] in ("checkpoint", "own_checkpoint") and event.get("stage") != "committed"


def with_lost(seconds: dict[str, float], kept: float, done: float) -> dict[str, float]:
    """A copy in which only `kept` of the `done` seconds of steps count as productive."""
    work, share = seconds.get("productive", 0.0), min(1.0, kept / done) if done > 0 else 1.0
    return seconds | {"productive": share * work, "lost_work": (1 - share) * work}


def surviving(steps: list[TimedStep], limit: float) -> list[TimedStep]:
    """The steps up to `limit`. Of a call that reaches past it, the updates that do not."""
    if not steps or steps[-1].step <= limit:
        return steps
    kept = [step for step in steps if step.step - step.updates < limit]
    if kept and (beyond := kept[-1].step - limit) > 0:
        kept[-1] = kept[-1]._replace(step=int(limit), updates=kept[-1].updates - int(beyond))
    return kept


def mean_phases(steps: Sequence[TimedStep]) -> dict[str, float]:
    """The seconds that an update spent in each."""
    columns = Columns(steps)
    return {k: v / (columns.count or 1) for k, v in zip(PHASES, columns.phase_sums, strict=True)}
