"""Reads the frames of threads that are running.

If such a read is interrupted, a thread that starts or ends hangs the process, and a return from
the frame being read crashes it.
"""

import inspect
import sys
from collections.abc import Iterator
from types import FrameType
from typing import Any

from flax_profiling._common.uninterrupted import uninterrupted


def top_frames() -> dict[int, FrameType]:
    """The innermost frame of each thread."""
    return uninterrupted(sys._current_frames)


def outwards(frame: FrameType | None) -> Iterator[FrameType]:
    """A frame and its callers."""
    while frame is not None:
        yield frame
        frame = uninterrupted(getattr, frame, "f_back")


def locals_of(frame: FrameType) -> dict[str, Any]:
    variables = uninterrupted(getattr, frame, "f_locals")
    copy = dict(variables)
    # Before Python 3.13 the frame keeps this snapshot, and with it the state of that moment.
    is_snapshot = frame.f_code.co_flags & inspect.CO_OPTIMIZED and type(variables) is dict
    if is_snapshot and frame.f_trace is None:
        variables.clear()
    return copy
