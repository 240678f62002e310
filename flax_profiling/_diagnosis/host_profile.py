"""A burst's time by what the host did, and the pace that the steps would have without a part."""

import dataclasses
import enum
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, Self

from flax_profiling._diagnosis.finding import Json, Line, SpeedupIs

# The share of a cause that a deeper line must hold to be named in place of its caller.
_MOST = 0.6
# The least that a jitted call and the loop around it take, and so the least gain that is told.
FLOOR_SECONDS = 0.0004
# Of a step that would be left with less, too much is our own watching to give a ceiling.
_LEAST_LEFT_SECONDS = 0.002


class Doing(enum.StrEnum):
    READ = enum.auto()
    # NumPy makes an array. On the CPU backend, a read there leaves no other trace.
    NUMPY = enum.auto()
    # Inside a jitted call, where the device may be at work on results that do not exist yet.
    DISPATCH = enum.auto()
    EAGER = enum.auto()
    TRANSFER = enum.auto()
    TREES = enum.auto()
    TRACING = enum.auto()
    WORK = enum.auto()
    COLLECTING = enum.auto()
    OURS = enum.auto()


class Place(NamedTuple):
    doing: Doing
    # The user's lines, from the outside in.
    lines: tuple[Line, ...]
    # "batches" inside `run.batches`, "iterator" inside another one or a queue, or "".
    loading: str
    # For a jitted call, the arrays that it returns.
    results: int
    # Whether it waits in a native call that the user's own line made, such as a sleep.
    is_blocked: bool
    # The installed trainer that it is in, or a library that adds a wait, as `eqx.filter_jit` does.
    library: str = ""
    # The function of a library that the last of the lines has called, such as "optax's update".
    inside: str = ""
    # For a read: "decides" if a condition takes its value, "feeds" if its own next value needs it.
    use: str = ""


class Slice(NamedTuple):
    """All of a burst's time at one place, either inside the step's call or not."""

    place: Place
    # With no earlier step pending and no batch awaited.
    is_inside: bool
    steps: Sequence[int]
    seconds: float
    # How much of that the device worked, how much of this is only a guess, and how much of
    # `seconds` fell into the burst's second half.
    device: float
    guessed: float
    late: float

    @property
    def doing(self) -> Doing:
        return self.place.doing


@dataclasses.dataclass
class Profile:
    slices: Sequence[Slice]
    # The whole calls that it covers, and how many lines of each place lie outside the loop.
    steps: int = 0
    outer_lines: int = 0
    # The share of the time that one look stands for, and the share of the cores in use.
    error: float = 0.0
    load: float = 0.0

    def __post_init__(self) -> None:
        self.seconds = seconds_of(self.slices)
        self.device = sum(each.device for each in self.slices)
        self.idle_share = 1 - self.device / self.seconds if self.slices else 0.0
        self.guessed = sum(each.guessed for each in self.slices) / (self.seconds or 1.0)
        # On a CPU, work hides behind the device only while a core is free.
        self.on_cores = self.seconds * self.load / 0.75
        self.reads = self.select(lambda each: each.doing is Doing.READ)
        self.collections = self.select(lambda each: each.doing is Doing.COLLECTING)

    @classmethod
    def from_json(cls, stored: Json) -> Self:
        slices = [
            Slice(Place(Doing(doing), tuple(Line(*line) for line in lines), *more), *times)
            for (doing, lines, *more), *times in stored["slices"]
        ]
        return cls(**{**stored, "slices": slices})

    def select(self, wanted: Callable[[Slice], object]) -> list[Slice]:
        return [each for each in self.slices if wanted(each)]

    def seconds_without(self, part: Sequence[Slice], reads_too: bool = False) -> float:
        """The time that the same steps would take."""
        removed = seconds_of(part)
        if reads_too:
            removed += seconds_of(self.reads)
        elif sum(each.device for each in self.reads) > self.seconds / 50:
            # Work that overlaps the device only shortens the wait that follows it.
            removed -= sum(each.device for each in part)
        # Host and device would run side by side. No look shows the device's last 1%.
        return max(self.device, self.seconds - removed, self.seconds / 100)

    def gain(self, left: float, wanted: SpeedupIs) -> dict[str, Any]:
        """A finding's fields, if the share `left` of the time would stay. A bound may be none."""
        doubt = 2 * math.sqrt(left * max(0.0, 1 - left) * self.error) + self.error + self.guessed
        is_crowded = self.on_cores > left * self.seconds
        if wanted == "estimate" and (doubt > left / 5 or is_crowded):
            wanted = "up_to"
        is_known = doubt < 1 - left
        if wanted == "at_least":
            left += doubt + FLOOR_SECONDS * self.steps / self.seconds
        elif wanted == "up_to":
            # Watching slows the host, and a fix may spare calls, so only the device sets a ceiling.
            rest = left - share(self.slices, Doing.OURS) - doubt
            sure = self.select(lambda each: each.doing is not Doing.DISPATCH)
            if is_crowded:  # The host's work slows the device too, and so does a loader's read.
                reads = [each for each in self.reads if not each.place.loading]
                sure = [each for each in sure if each.place.is_blocked or each in reads]
            left = sum(each.device for each in sure) / self.seconds - doubt
            is_long = left * self.seconds >= _LEAST_LEFT_SECONDS * self.steps
            is_known &= is_long and rest <= 1.25 * left
        return {"speedup": 1 / left if is_known and 0.01 < left < 1 else 0.0, "speedup_is": wanted}

    def blame(self, part: Sequence[Slice]) -> Line | None:
        """The deepest line that holds most of a cause's time."""
        named, depth = None, 0
        while groups := by_line(part, depth):
            line, group = groups[0]
            if depth > self.outer_lines and seconds_of(group) < _MOST * seconds_of(part):
                break
            named, part, depth = line, group, depth + 1
        return named


def seconds_of(slices: Iterable[Slice]) -> float:
    return sum(each.seconds for each in slices)


def share(slices: Sequence[Slice], doing: Doing) -> float:
    return seconds_of(each for each in slices if each.doing is doing) / (seconds_of(slices) or 1.0)


def inside_of(slices: Sequence[Slice]) -> str:
    """Words for the library's function that holds most of their time, if one does."""
    for name in {each.place.inside for each in slices} - {""}:
        if 2 * seconds_of(e for e in slices if e.place.inside == name) > seconds_of(slices):
            return f", inside {name}"
    return ""


def steps_of(slices: Iterable[Slice]) -> int:
    return len({step for each in slices for step in each.steps})


def by_line(slices: Iterable[Slice], depth: int) -> list[tuple[Line, list[Slice]]]:
    """The costliest first. Depth -1 is the innermost line."""
    groups: defaultdict[Line, list[Slice]] = defaultdict(list)
    for each in slices:
        if len(each.place.lines) > max(0, depth):
            groups[each.place.lines[depth]].append(each)
    return sorted(groups.items(), key=lambda group: -seconds_of(group[1]))
