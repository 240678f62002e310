"""The change in step time between two runs, with the range that noise could explain."""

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


class Change(NamedTuple):
    """Fractions of the base's step time; positive is slower."""

    estimate: float
    low: float
    high: float


def estimate_change(base: Sequence[float], new: Sequence[float]) -> Change:
    """Each needs `MIN_STEPS` step times, in the order that the steps ran."""
    shift = _log_median(new) - _log_median(base)
    variance = _variance(base) + _variance(new) + _HIDDEN_DRIFT**2
    margin = 2 * math.sqrt(variance)
    return Change(math.expm1(shift), math.expm1(shift - margin), math.expm1(shift + margin))


def _variance(seconds: Sequence[float]) -> float:
    """Of the log of a run's median, from how the median moves between stretches of the run.

    Steps are not independent samples, so their number says little about how sure the median is.
    """
    edges = [len(seconds) * index // _STRETCHES for index in range(_STRETCHES + 1)]
    medians = [_log_median(seconds[a:b]) for a, b in pairwise(edges)]
    # One disturbed stretch does not move the run's median, so it does not count here either.
    _, low, *_, high, _ = sorted(medians)
    medians = [min(max(median, low), high) for median in medians]
    if not (variance := statistics.variance(medians)):
        return 0.0
    # Stretches that drift together tell only as much as one or two independent ones would.
    jumps = statistics.fmean((b - a) ** 2 for a, b in pairwise(medians))
    correlation = min(1.0, max(_CORRELATION_BIAS, 1 - jumps / (2 * variance) + _CORRELATION_BIAS))
    return variance / max(1.0, _STRETCHES * (1 - correlation) / (1 + correlation))


def _log_median(seconds: Sequence[float]) -> float:
    return math.log(max(_CLOCK_SECONDS, statistics.median(seconds)))
