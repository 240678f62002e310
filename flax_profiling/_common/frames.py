"""Reads the frames of threads that are running.

Python 3.11 may collect garbage in the middle of such a read, and JAX's callback for collections
lets other threads run. The process then hangs if one of them starts or ends, and crashes if the
thread being read returns. Later versions collect only between two instructions.
"""

import functools
import gc
import inspect
import operator
import sys
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any, TypeVar

T = TypeVar("T")

_COLLECTS_INSIDE_CALLS = sys.version_info < (3, 12)


def top_frames() -> dict[int, FrameType]:
    """The innermost frame of each thread."""
    return _uncollected(sys._current_frames)


def outwards(frame: FrameType | None) -> Iterator[FrameType]:
    """A frame and its callers."""
    while frame is not None:
        yield frame
        frame = _uncollected(getattr, frame, "f_back")


def locals_of(frame: FrameType) -> dict[str, Any]:
    variables = _uncollected(getattr, frame, "f_locals")
    copy = dict(variables)
    # Before Python 3.13 the frame keeps this snapshot, and with it the state of that moment.
    is_snapshot = frame.f_code.co_flags & inspect.CO_OPTIMIZED and type(variables) is dict
    if is_snapshot and frame.f_trace is None:
        variables.clear()
    return copy


def _uncollected(builtin: Callable[..., T], *arguments: Any) -> T:
    if not (_COLLECTS_INSIDE_CALLS and gc.isenabled()):
        return builtin(*arguments)
    calls: Any = gc.isenabled, gc.disable, functools.partial(builtin, *arguments), gc.enable
    try:
        # All in C, so that no other thread, and no fork, ever finds the collector off.
        was_enabled, _, result, _ = map(operator.call, calls)
    except Exception:
        gc.enable()
        raise
    if not was_enabled:  # Another thread switched it off since the first check.
        gc.disable()
    return result  # type: ignore[no-any-return]
