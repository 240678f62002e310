"""The change in a step's mean time between two runs, with the range that noise could explain."""

import math
import statistics
from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

MIN_STEPS = 10
_STRETCHES = 10
# Ten values understate their own autocorrelation by about this much.
_CORRELATION_BIAS = 0.3
# What may differ between two runs of one program without showing inside either.
_HIDDEN_DRIFT = 0.015
_CLOCK_SECONDS = 1e-6

# A number of steps, and the seconds that they took together.
Sample = tuple[int, float]


class Change(NamedTuple):
    """Fractions of the base's mean; positive is slower."""

    estimate: float
    low: float
    high: float


def estimate_change(base: Sequence[Sample], new: Sequence[Sample]) -> Change:
    """Each needs `MIN_STEPS` samples, in the order that the steps ran."""
    shift = _log_mean(new) - _log_mean(base)
    before, after = _stretches(base), _stretches(new)
    margin = _margin(before, after)
    # A few stalls widen the range, but cannot explain away what most stretches agree on.
    typical = statistics.median(after) - statistics.median(before)
    typical_margin = _margin(_without_extremes(before), _without_extremes(after))
    low, high = shift - margin, shift + margin
    if typical > typical_margin:
        low = max(low, min(shift, typical) - typical_margin)
    elif typical < -typical_margin:
        high = min(high, max(shift, typical) + typical_margin)
    return Change(math.expm1(shift), math.expm1(low), math.expm1(high))


def _stretches(samples: Sequence[Sample]) -> list[float]:
    """Steps are not independent samples, so their number says little about how sure a mean is."""
    edges = [len(samples) * index // _STRETCHES for index in range(_STRETCHES + 1)]
    return [_log_mean(samples[a:b]) for a, b in pairwise(edges)]


def _without_extremes(means: list[float]) -> list[float]:
    _, low, *_, high, _ = sorted(means)
    return [min(max(mean, low), high) for mean in means]


def _margin(before: list[float], after: list[float]) -> float:
    return 2 * math.sqrt(_variance(before) + _variance(after) + _HIDDEN_DRIFT**2)


def _variance(means: list[float]) -> float:
    """Of the log of a run's mean, from how that moves between stretches of the run."""
    if not (variance := statistics.variance(means)):
        return 0.0
    # Stretches that drift together tell only as much as one or two independent ones would.
    jumps = statistics.fmean((b - a) ** 2 for a, b in pairwise(means))
    correlation = min(1.0, max(_CORRELATION_BIAS, 1 - jumps / (2 * variance) + _CORRELATION_BIAS))
    return variance / max(1.0, _STRETCHES * (1 - correlation) / (1 + correlation))


def _log_mean(samples: Sequence[Sample]) -> float:
    steps, seconds = map(sum, zip(*samples, strict=True))
    return math.log(max(_CLOCK_SECONDS, seconds / steps))
