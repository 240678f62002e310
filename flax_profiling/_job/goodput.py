"""Adds a job's attempts up into goodput, with lost work and downtime."""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any

from flax_profiling._job.attempt import Attempt

CATEGORIES = (
    "productive",
    "startup",
    "compile",
    "data_wait",
    "checkpoint_save",
    "checkpoint_restore",
    "profiler",
    "eval",
    "lost_work",
    "downtime",
    "other",
)
# After these the job is not waiting to run, so the time until the next start is not its own.
_DELIBERATE_ENDS = ("finished", "interrupted")


def downtime(status: str | None, end: float, next_start: float) -> float:
    """After an attempt that ended with `status`."""
    # The next attempt may run on a machine whose clock is behind.
    return 0.0 if status in _DELIBERATE_ENDS else max(0.0, next_start - end)


def total_seconds(attempts: list[Attempt]) -> dict[str, float]:
    seconds = add_up(attempt.seconds() for attempt in attempts)
    for attempt, following in itertools.pairwise(attempts):
        seconds["downtime"] += downtime(attempt.status, attempt.end, following.start)
    return seconds


def cost_of_end(attempt: Attempt, following: Attempt | None) -> float:
    """Its lost work, and the time that the job took to get back to training."""
    cost = attempt.seconds().get("lost_work", 0.0)
    if following is not None:
        seconds, compiling = following.seconds(), following.timeline.first_compile
        cost += downtime(attempt.status, attempt.end, following.start)
        cost += seconds.get("startup", 0.0) + seconds.get("checkpoint_restore", 0.0)
        cost += seconds.get("compile", 0.0) if compiling is None else compiling
    return cost


def add_up(parts: Iterable[Mapping[str, float]]) -> dict[str, float]:
    seconds = defaultdict(float, dict.fromkeys(CATEGORIES, 0.0))
    for part in parts:
        for category, value in part.items():
            seconds[category] += value
    return dict(seconds)


def goodput(seconds: dict[str, float], lost_steps: int) -> dict[str, Any]:
    wall = math.fsum(seconds.values())
    return {
        "fraction": seconds["productive"] / wall if wall else 0.0,
        "wall_seconds": wall,
        "lost_steps": lost_steps,
        "seconds": seconds,
    }
