"""Thins series of any length to a few thousand points, keeping every spike."""

import math
from collections import defaultdict
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from flax_profiling._analysis.metrics import surviving_rows
from flax_profiling._log.layout import loss_key
from flax_profiling._log.reader import RunLog

MAX_METRICS = 60
_BUCKETS = 2048
_BATCH_VALUES = 200_000


class Curve:
    """Keeps the lowest, the highest and one non-finite value of each bucket of steps.

    Buckets only ever double, so what was dropped could not have been an extreme of a later one.
    """

    def __init__(self) -> None:
        self._steps = np.empty(0, np.int64)
        self._values = np.empty(0, np.float64)
        self._width = 1

    def add(self, steps: ArrayLike, values: ArrayLike) -> None:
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
            "bucket": self._width,
        }


def metric_curves(log: RunLog) -> tuple[dict[str, Curve], int]:
    """The curves of the first metrics and of the loss, and how many metrics were left out."""
    curves: dict[str, Curve] = {}
    left_out: set[str] = set()
    batch: defaultdict[str, tuple[list[int], list[float]]] = defaultdict(lambda: ([], []))
    size = 0

    def flush() -> None:
        for key, (steps, values) in batch.items():
            if key in curves or len(curves) < MAX_METRICS or loss_key([*curves, key]) == key:
                curves.setdefault(key, Curve()).add(steps, values)
            else:
                left_out.add(key)
        batch.clear()

    for step, scalars in surviving_rows(log):
        if not 0 <= step < 2**53:
            continue
        for key, value in scalars.items():
            steps, values = batch[key]
            steps.append(step)
            values.append(value)
        size += len(scalars)
        if size > _BATCH_VALUES:
            flush()
            size = 0
    flush()
    return curves, len(left_out)
