"""Finds the processes that keep the others waiting.

Collectives make every process's step equally long, so only the time for which a process left its
own device idle tells them apart.
"""

from collections.abc import Mapping, Sequence
from statistics import fmean, median_low
from typing import NamedTuple

from flax_profiling._analysis.health.samples import PHASES, Sample
from flax_profiling._analysis.health.signs import Sign

WINDOW_STEPS = 256
_MIN_STEPS = 6
_ENOUGH_STEPS = 10
_ENOUGH_SECONDS = 0.5
_SHARE = 0.15
_FLOOR_SECONDS = 0.005


class Window(NamedTuple):
    """One process's latest steps: their seconds each, and the part in each phase on the host."""

    first: int
    last: int
    seconds: float
    host: Sequence[float]


def window_of(samples: Sequence[Sample]) -> Window | None:
    if len(samples) < _MIN_STEPS:
        return None
    latest: list[Sample] = []
    seconds = 0.0
    for sample in reversed(samples):
        latest.append(sample)
        seconds += sample.total
        if len(latest) >= _ENOUGH_STEPS and seconds >= _ENOUGH_SECONDS:
            break
    # Without the two largest, a stall or two makes no straggler.
    columns = zip(*((sample.total, *sample.phases[:-1]) for sample in latest), strict=True)
    total, *host = (round(fmean(sorted(column)[:-2]), 6) for column in columns)
    return Window(latest[-1].step, latest[0].step, total, host)


class Stragglers:
    """Names a process that stands out in two comparisons in a row, or far in the last one."""

    def __init__(self) -> None:
        self.named: set[tuple[int, str]] = set()
        self._suspects: dict[tuple[int, str], Sign] = {}

    def compare(self, windows: Mapping[int, Window], final: bool = False) -> list[Sign]:
        before, self._suspects = self._suspects, _outliers(windows)
        self.named &= self._suspects.keys()
        signs = []
        for who, sign in self._suspects.items():
            earlier = before.get(who)
            share = (sign.seconds - sign.usual) / windows[sign.process].seconds
            if earlier is None and not (final and share > 2 * _SHARE):
                continue
            ongoing = who in self.named
            first = sign.step if earlier is None else earlier.step
            if earlier is not None and ongoing:
                first = earlier.last_step + 1
            cost = (sign.seconds - sign.usual) * (sign.last_step - first + 1)
            signs.append(sign._replace(step=first, cost=cost, ongoing=ongoing))
            self.named.add(who)
        return signs


def _outliers(windows: Mapping[int, Window]) -> dict[tuple[int, str], Sign]:
    """Those of the first phase that has any, since their peers wait for them in a later one."""
    if len(windows) < 2:
        return {}
    for index, phase in enumerate(PHASES[:-1]):
        usual = median_low(window.host[index] for window in windows.values())
        # A process that was early in the phases before may only be waiting in this one.
        usual_so_far = median_low(sum(window.host[: index + 1]) for window in windows.values())
        found = {}
        for process, (first, last, seconds, host) in windows.items():
            excess = min(host[index] - usual, sum(host[: index + 1]) - usual_so_far)
            if excess > max(_SHARE * seconds, _FLOOR_SECONDS):
                sign = Sign("straggler", phase, first, last, 0.0, host[index], usual)
                found[process, phase] = sign._replace(process=process)
        if found:
            return found
    return {}
