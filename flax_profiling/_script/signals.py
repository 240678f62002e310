"""Carries the exceptions of the script's signal handlers past our code.

A handler runs wherever the main thread happens to be. Inside our code its exception would be taken
for a fault of ours, or be lost in a callback of the garbage collector, and leave a step half
recorded. So it is raised when the thread is back outside, as it is after a call into C.
"""

import contextlib
import functools
import itertools
import signal
import sys
from collections.abc import Iterator
from types import FrameType
from typing import Any

from flax_profiling._common.frames import outwards
from flax_profiling._jax.names import CALLER_OF_LISTENERS
from flax_profiling._script.proxy import hide_frame

# These are on the stack while the script's own code runs, and catch nothing.
_PASSING = ("._cli.main", "._cli.run", "._script.launch", "._script.patches")
_TIMERS = [getattr(signal, name) for name in dir(signal) if name.startswith("ITIMER_")]
_is_on = False
_held: list[BaseException] = []


def install() -> None:
    global _is_on
    _is_on = True
    set_handler, get_handler = signal.signal, signal.getsignal

    @functools.wraps(set_handler)
    def set_wrapped(signalnum: int, handler: Any) -> Any:
        try:
            return _own(set_handler(signalnum, _Handler(handler) if callable(handler) else handler))
        except BaseException as error:
            hide_frame(error)
            raise

    signal.signal = set_wrapped
    signal.getsignal = functools.wraps(get_handler)(lambda signalnum: _own(get_handler(signalnum)))
    if callable(on_interrupt := get_handler(signal.SIGINT)):
        signal.signal(signal.SIGINT, on_interrupt)


def switch_off() -> None:
    global _is_on
    _is_on = False


@contextlib.contextmanager
def timers_paused() -> Iterator[None]:
    """An alarm that the script has beaten must not go off while we finish the job."""
    left = {timer: signal.setitimer(timer, 0) for timer in _TIMERS}
    try:
        yield
    finally:
        for timer, times in left.items():
            signal.setitimer(timer, *times)


def _own(handler: Any) -> Any:
    return handler.own if isinstance(handler, _Handler) else handler


class _Handler:
    def __init__(self, own: Any) -> None:
        self.own = own

    def __call__(self, number: int, frame: FrameType | None) -> None:
        try:
            self.own(number, frame)
        except BaseException as error:
            hide_frame(error)
            # A second one gets the thread out of a long wait. A debugger keeps its trace function.
            may_hold = _is_on and not _held and sys.gettrace() is None
            if not (may_hold and (outside := _first_outside(frame))):
                raise
            _held.append(error)
            # A line of our wrapper is left whole, so that it knows what it has begun.
            outside.f_trace, outside.f_trace_opcodes = _raise_held, not _is_ours(outside)
            sys.settrace(lambda *_: None)


def _raise_held(frame: FrameType, *_: object) -> None:
    """Python stops tracing when a trace function raises."""
    frame.f_trace_opcodes = False
    raise _held.pop()


def _first_outside(frame: FrameType | None) -> FrameType | None:
    """The frame that called our code, or None if the thread is not in it."""
    # What another handler has interrupted is that one's concern.
    frames = list(itertools.takewhile(lambda each: _module(each) != __name__, outwards(frame)))
    ours = [each for each in frames if _is_ours(each) and not _module(each).endswith(_PASSING)]
    outside = frames[frames.index(ours[-1]) + 1 :] if ours else []
    if outside and _module(outside[0]) == CALLER_OF_LISTENERS:
        # A listener that has heard a compile begin must hear it end.
        outside = [each for each in outside if not _module(each).startswith("jax.")]
    return next(iter(outside), None)


def _is_ours(frame: FrameType) -> bool:
    return _module(frame).startswith("flax_profiling.")


def _module(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))
