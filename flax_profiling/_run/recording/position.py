"""Where the training loop is. Only the training thread writes this; any thread may read it."""

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any, Unpack

from flax_profiling._job.log import events
from flax_profiling._run.callback import Step


class Position:
    def __init__(self, step: int, now: Callable[[], float]) -> None:
        self.thread = threading.get_ident()
        # None until the restore has settled it.
        self.start_step: int | None = None
        # The steps dispatched so far, and the one that is open.
        self.step = step
        self.current: Step | None = None
        # Of the latest call.
        self.updates = 1
        self.state: Any = None
        # The name and start of each open span, the innermost last.
        self.spans: tuple[tuple[str, float], ...] = ()
        # When any of these last changed.
        self.moved = now()

    def on_thread(self) -> bool:
        return threading.get_ident() == self.thread

    def step_under_way(self) -> int:
        current = self.current
        return self.step if current is None else current.number


class Spans:
    """Opens and closes the position's spans, and records their edges."""

    def __init__(
        self, position: Position, now: Callable[[], float], emit: Callable[[events.Timing], object]
    ) -> None:
        self._position = position
        self._now = now
        self._emit = emit

    @contextlib.contextmanager
    def around(self, name: str) -> Iterator[None]:
        depth = len(self._position.spans)
        self.begin(name)
        try:
            yield
        finally:
            self.end_from(depth)

    def end_from(self, depth: int) -> None:
        while len(self._position.spans) > depth:
            self.end()

    def begin(self, name: str, time: float | None = None) -> None:
        position = self._position
        position.moved = round(self._now(), 6)
        time = position.moved if time is None else time
        position.spans += ((name, time),)
        self._emit(events.SpanBegin(type="span_begin", time=time, name=name))

    def end(self, **details: Unpack[events.CompileDetails]) -> float:
        position = self._position
        (name, start), position.spans = position.spans[-1], position.spans[:-1]
        time = position.moved = round(self._now(), 6)
        step = position.step_under_way()
        event = events.SpanEnd(type="span_end", time=time, name=name, start=start, step=step)
        if position.current is not None:
            event["in_step"] = True
            if position.current.updates != 1:
                event["updates"] = position.current.updates
        if position.spans:
            event["inside"] = position.spans[-1][0]
        self._emit({**event, **details})
        return time
