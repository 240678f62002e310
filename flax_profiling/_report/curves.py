"""Thins series of any length to a few thousand points, keeping every spike."""

import math
from collections import defaultdict
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from flax_profiling._job.log.layout import loss_key
from flax_profiling._job.log.reader import RunLog
from flax_profiling._job.metrics import read_series
from flax_profiling._job.timeline import PHASES

MAX_METRICS = 60
_BUCKETS = 2048
_PHASE_BUCKETS = 1024
_BATCH_VALUES = 200_000


class Curve:
    """Keeps the lowest, the highest and one non-finite value of each bucket of steps.

    Buckets only ever double, so what was dropped could not have been an extreme of a later one.
    """

    def __init__(self) -> None:
        self._steps = np.empty(0, np.int64)
        self._values = np.empty(0, np.float64)
        self._width = 1
        self._thinned = 1

    def add(self, steps: ArrayLike, values: ArrayLike, width: int = 1) -> None:
        """`width` is the number of steps that each value was picked from."""
        self._thinned = max(self._thinned, width)
        x = np.concatenate([self._steps, np.asarray(steps, np.int64)])
        y = np.concatenate([self._values, np.asarray(values, np.float64)])
        if len(x) > 2 * _BUCKETS:
            while int(x.max()) - int(x.min()) >= self._width * _BUCKETS:
                self._width *= 2
            groups = 2 * (x // self._width) + ~np.isfinite(y)
            order = np.lexsort((y, groups))
            edges = np.diff(groups[order]) != 0
            keep = order[np.r_[True, edges] | (np.r_[edges, True] & np.isfinite(y[order]))]
            x, y = x[keep], y[keep]
        self._steps, self._values = x, y

    def points(self) -> dict[str, Any]:
        order = np.argsort(self._steps, kind="stable")
        values = self._values[order].tolist()
        return {
            "x": self._steps[order].tolist(),
            "y": [float(f"{value:.6g}") if math.isfinite(value) else None for value in values],
            "bucket": max(self._width, self._thinned),
        }


class PhaseCurve:
    """The mean seconds that an update spent in each phase, over buckets of steps."""

    def __init__(self) -> None:
        # The last step and its time, the number of updates, and their seconds in each phase.
        self._buckets: list[list[float]] = []
        self._width = 1
        self._in_last = 1

    def add(self, last_step: int, time: float, steps: int, phases: Sequence[float]) -> None:
        buckets, new = self._buckets, [last_step, time, steps, *phases]
        if self._in_last == self._width and len(buckets) == _PHASE_BUCKETS:
            buckets[:] = map(_joined, buckets[::2], buckets[1::2])
            self._in_last = self._width = 2 * self._width
        if self._in_last == self._width:
            buckets.append(new)
            self._in_last = 1
        else:
            buckets[-1] = _joined(buckets[-1], new)
            self._in_last += 1

    def points(self) -> dict[str, Any]:
        return {
            "x": [bucket[0] for bucket in self._buckets],
            "time": [round(bucket[1], 5) for bucket in self._buckets],
            "y": {
                name: [float(f"{bucket[at] / bucket[2]:.4g}") for bucket in self._buckets]
                for at, name in enumerate(PHASES, 3)
            },
        }


def _joined(first: list[float], second: list[float]) -> list[float]:
    return second[:2] + [a + b for a, b in zip(first[2:], second[2:], strict=True)]


def metric_curves(log: RunLog, keys: Collection[str] | None = None) -> tuple[dict[str, Curve], int]:
    """The curves of the first metrics and of the loss, and how many metrics were left out."""
    curves: dict[str, Curve] = {}
    left_out: set[str] = set()
    batch: defaultdict[str, tuple[list[int], list[float]]] = defaultdict(lambda: ([], []))
    size, (width, batches) = 0, read_series(log)

    def flush() -> None:
        for key, (steps, values) in batch.items():
            if key in curves or len(curves) < MAX_METRICS or loss_key([*curves, key]) == key:
                curves.setdefault(key, Curve()).add(steps, values, width)
            else:
                left_out.add(key)
        batch.clear()

    for series in batches:
        for key, (steps, values) in series.items():
            if keys is None or key in keys:
                batch[key][0].extend(steps)
                batch[key][1].extend(map(float, values))
                size += len(steps)
        if size > _BATCH_VALUES:
            flush()
            size = 0
    flush()
    return curves, len(left_out)
