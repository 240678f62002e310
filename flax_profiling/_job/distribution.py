"""The quantiles of any number of durations, in bounded memory."""

import bisect
import itertools
import math
from collections import Counter
from collections.abc import Sequence

# Each bin is 1% wider than the one before, so its middle is within 0.5% of all that it holds.
_GROWTH = math.log(1.01)
_SHORTEST_SECONDS = 1e-9
_MAX_EXACT = 100_000


class Distribution:
    """Exact until it is stored, or has seen very many values."""

    def __init__(self, state: Sequence[Sequence[int]] = ((), ())) -> None:
        self._values: list[float] = []
        self._weights: list[int] = []
        self._bins = Counter(dict(zip(itertools.accumulate(state[0]), state[1], strict=True)))

    def add(self, values: Sequence[float], weights: Sequence[int]) -> None:
        self._values += values
        self._weights += weights
        if len(self._values) > _MAX_EXACT:
            self._put_in_bins()

    def merge(self, other: "Distribution") -> None:
        self._bins.update(other._bins)
        self.add(other._values, other._weights)

    def median_and_p95(self) -> dict[str, float | None]:
        middles = ((math.exp(index * _GROWTH), count) for index, count in self._bins.items())
        pairs = sorted([*zip(self._values, self._weights, strict=True), *middles])
        if not pairs:
            return {"median": None, "p95": None}
        ends = list(itertools.accumulate(count for _, count in pairs))
        ranks = (ends[-1] - 1) // 2, ends[-1] // 2, ends[-1] * 95 // 100
        low, high, p95 = (pairs[bisect.bisect_right(ends, rank)][0] for rank in ranks)
        return {"median": (low + high) / 2, "p95": p95}

    def state(self) -> list[list[int]]:
        """The gaps between the bins that are in use, and their counts."""
        self._put_in_bins()
        used = sorted(self._bins)
        gaps = [after - before for before, after in itertools.pairwise([0, *used])]
        return [gaps, [self._bins[index] for index in used]]

    def _put_in_bins(self) -> None:
        log, floor, scale = math.log, math.floor, 1 / _GROWTH
        places = [floor(log(v if v > 0 else _SHORTEST_SECONDS) * scale + 0.5) for v in self._values]
        if sum(self._weights) == len(places):
            self._bins.update(places)
        else:
            for place, weight in zip(places, self._weights, strict=True):
                self._bins[place] += weight
        self._values, self._weights = [], []
