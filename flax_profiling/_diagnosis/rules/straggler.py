"""Finds the processes that keep the others waiting.

Collectives make every process's step equally long, so only the time for which a process left its
own device idle tells them apart.
"""

from collections.abc import Mapping, Sequence
from statistics import fmean, median_low
from typing import NamedTuple

from flax_profiling._diagnosis.finding import Finding, Kind, step_time
from flax_profiling._diagnosis.rule import Rule
from flax_profiling._diagnosis.steps import DOING, PHASES, Timed

_MIN_STEPS = 6
_ENOUGH_STEPS = 10
_ENOUGH_SECONDS = 0.5
_SHARE = 0.15
_FLOOR_SECONDS = 0.005


class RecentSteps(NamedTuple):
    """One process's latest steps: their seconds each, and the part in each phase on the host."""

    first: int
    last: int
    seconds: float
    host: Sequence[float]


def _words(found: Finding, _: str) -> tuple[str, str]:
    at = f", at {found.where}" if found.where else ""
    cause = "data shard, disk and network" if found.phase == "data" else "load and extra duties"
    message = (
        f"Process {found.process} holds the others back from step {found.step} on: it spends "
        f"{step_time(found.seconds)} a step {DOING[found.phase]}{at}, where they spend "
        f"{step_time(found.usual)}."
    )
    return message, f"Compare that host's {cause} with the others', or replace the host."


class Straggler(Rule):
    """No one process's facts show it. The merger on process 0 has `Stragglers` compare them."""

    kinds = (
        Kind(
            "straggler",
            f"""[One process](health.md#several-processes) leaves its device idle longer than the
            others do, by {_SHARE:.0%} of a step and {_FLOOR_SECONDS * 1000:g} ms. It has the keys
            of `slow_step`.""",
            explains=("data_wait", "other", "collectives"),
            words=_words,
        ),
    )


def recent_steps(samples: Sequence[Timed]) -> RecentSteps | None:
    if len(samples) < _MIN_STEPS:
        return None
    latest: list[Timed] = []
    seconds = 0.0
    for sample in reversed(samples):
        latest.append(sample)
        seconds += sample.total
        if len(latest) >= _ENOUGH_STEPS and seconds >= _ENOUGH_SECONDS:
            break
    # Without the two largest, a stall or two makes no straggler.
    columns = zip(*((sample.total, *sample.phases[:-1]) for sample in latest), strict=True)
    total, *host = (round(fmean(sorted(column)[:-2]), 6) for column in columns)
    return RecentSteps(latest[-1].step, latest[0].step, total, host)


class Stragglers:
    """Names a process that stands out in two comparisons in a row, or far in the last one."""

    def __init__(self) -> None:
        self.named: set[tuple[int, str]] = set()
        self._suspects: dict[tuple[int, str], Finding] = {}

    def compare(self, recents: Mapping[int, RecentSteps], final: bool = False) -> list[Finding]:
        before, self._suspects = self._suspects, _outliers(recents)
        self.named &= self._suspects.keys()
        findings = []
        for who, finding in self._suspects.items():
            earlier = before.get(who)
            share = (finding.seconds - finding.usual) / recents[finding.process].seconds
            if earlier is None and not (final and share > 2 * _SHARE):
                continue
            ongoing = who in self.named
            first = finding.step if earlier is None else earlier.step
            if earlier is not None and ongoing:
                first = earlier.last_step + 1
            cost = (finding.seconds - finding.usual) * (finding.last_step - first + 1)
            findings.append(finding._replace(step=first, cost=cost, ongoing=ongoing))
            self.named.add(who)
        return findings


def _outliers(recents: Mapping[int, RecentSteps]) -> dict[tuple[int, str], Finding]:
    """Those of the first phase that has any, since their peers wait for them in a later one."""
    if len(recents) < 2:
        return {}
    for index, phase in enumerate(PHASES[:-1]):
        usual = median_low(recent.host[index] for recent in recents.values())
        # A process that was early in the phases before may only be waiting in this one.
        usual_so_far = median_low(sum(recent.host[: index + 1]) for recent in recents.values())
        found = {}
        for process, (first, last, seconds, host) in recents.items():
            excess = min(host[index] - usual, sum(host[: index + 1]) - usual_so_far)
            if excess > max(_SHARE * seconds, _FLOOR_SECONDS):
                found[process, phase] = Finding(
                    "straggler",
                    anomaly=True,
                    step=first,
                    last_step=last,
                    phase=phase,
                    seconds=host[index],
                    usual=usual,
                    process=process,
                )
        if found:
            return found
    return {}
