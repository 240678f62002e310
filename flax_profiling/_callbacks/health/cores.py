"""Tells steps that waited for a CPU core from steps that had more to do."""

import os
from collections.abc import Sequence
from itertools import pairwise
from statistics import median
from typing import NamedTuple

_USUAL_READINGS = 40
# Shares of the time lost.
_MIN_WAIT = 0.6
_MAX_WORK = 0.15


class Reading(NamedTuple):
    """The seconds that the threads behind the steps have spent on a core, and waiting for one."""

    time: float
    step: int
    ran: float
    waited: float


def core_count() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def waited_for_cores(readings: Sequence[Reading], start: float, end: float, lost: float) -> bool:
    """Whether that explains the `lost` seconds between `start` and `end`."""
    before = [reading for reading in readings if reading.time <= start][-_USUAL_READINGS:]
    if not before:
        return False
    first = before[-1]
    last = next((reading for reading in readings if reading.time >= end), readings[-1])
    pairs = [(a, b) for a, b in pairwise(before) if b.step > a.step]
    if not pairs:
        return last.waited - first.waited > _MIN_WAIT * lost
    usual_ran = median((b.ran - a.ran) / (b.step - a.step) for a, b in pairs)
    usual_waited = median((b.waited - a.waited) / (b.step - a.step) for a, b in pairs)
    steps = last.step - first.step
    more_waiting = last.waited - first.waited - usual_waited * steps
    # Readings fall inside steps, so up to one more may have been worked on.
    more_work = last.ran - first.ran - usual_ran * (steps + 1)
    return more_waiting > _MIN_WAIT * lost and more_work < _MAX_WORK * lost
