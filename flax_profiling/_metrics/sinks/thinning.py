"""Thins the rows that remote sinks are sent."""

import math
from collections.abc import Iterable, Iterator

from flax_profiling._job.log.lines import Row


class Thinning:
    """Lets each metric through once in `period` steps, so that a rare one is never missed."""

    def __init__(self, period: int) -> None:
        self._period = period
        self._sent: dict[str, tuple[int, bool]] = {}
        self._held: dict[str, Row] = {}

    def thin(self, rows: Iterable[Row]) -> Iterator[Row]:
        for row in rows:
            due, stretch = {}, row.step // self._period
            for key, value in row.scalars.items():
                # A value that turns NaN, or comes back, is worth seeing.
                state = stretch, math.isfinite(value)
                if self._sent.get(key) == state:
                    self._held[key] = row
                else:
                    self._sent[key], due[key] = state, value
                    self._held.pop(key, None)
            if due:
                yield row._replace(scalars=due)

    def last_values(self) -> list[Row]:
        """Of each metric whose latest value was held back."""
        rows: dict[tuple[int, float], Row] = {}
        for key, (step, time, scalars) in self._held.items():
            rows.setdefault((step, time), Row(step, time, {})).scalars[key] = scalars[key]
        return [rows[when] for when in sorted(rows)]
