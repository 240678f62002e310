"""Puts each second of one attempt into exactly one category, in a single pass over its events."""

import copy
from collections import defaultdict, deque
from collections.abc import Callable

from flax_profiling._log.layout import Event

# (time, the span's name, whether it opens)
_Edge = tuple[float, str, bool]


class Timeline:
    """Takes events in the order of the log, and keeps nothing per step.

    A step is logged when the device finishes it, which can be after spans that the host began
    later. So span edges wait in a queue until the steps before them are known.
    """

    def __init__(self, start: float, paint: Callable[[str, float, float], None] | None = None):
        self.start = start
        self.latest = start
        self.seconds: defaultdict[str, float] = defaultdict(float)
        self._cursor = start
        self._idle = "startup"
        self._edges: deque[_Edge] = deque()
        self._open: list[tuple[str, float]] = []
        self._paint = paint

    def add(self, event: Event) -> None:
        """Takes any event other than a step."""
        time = float(event["time"])
        if event["type"] in ("span_begin", "span_end"):
            self._edges.append((time, str(event["name"]), event["type"] == "span_begin"))
        self.latest = max(self.latest, time)

    def add_step(self, done: float, before_us: list[int]) -> tuple[float, float]:
        """Returns the step's own seconds, and the seconds that the device waited for its batch."""
        asked = done - before_us[0] * 1e-6
        fetched = done - before_us[1] * 1e-6
        began = done - before_us[2] * 1e-6
        if done > self.latest:
            self.latest = done
        cursor = self._cursor
        in_order = asked <= fetched <= began and cursor <= done
        if not in_order or self._edges or self._open or self._paint:
            return self._add_step_among_spans(
                asked, fetched, began, done - before_us[3] * 1e-6, done
            )
        # Nearly every step comes this way, which is the other one with no span to look for.
        seconds, waited = self.seconds, 0.0
        if began > cursor:
            if fetched > cursor:
                waited = fetched - (asked if asked > cursor else cursor)
                seconds["data_wait"] += waited
            seconds[self._idle] += began - cursor - waited
            cursor = began
        seconds["productive"] += done - cursor
        self._cursor, self._idle = done, "other"
        return done - cursor, waited

    def totals(self, end: float) -> dict[str, float]:
        """Seconds by category from the start to `end`. More events may follow."""
        rest = copy.copy(self)
        rest.seconds = self.seconds.copy()
        rest._edges = self._edges.copy()
        rest._open = self._open.copy()
        rest._advance(end, self._idle)
        return dict(rest.seconds)

    def _add_step_among_spans(
        self, asked: float, fetched: float, began: float, dispatched: float, done: float
    ) -> tuple[float, float]:
        advance = self._advance
        if fetched <= began:
            advance(asked, self._idle)
            waited = advance(fetched, "data_wait")
            advance(began, self._idle)
            own = 0.0
        else:
            advance(began, self._idle)
            own = advance(asked, "productive", began)
            waited = advance(fetched, "data_wait", began)
        own += advance(dispatched, "productive", began)
        # What the host does once the step is dispatched hides behind the device.
        own += advance(done, "productive", done)
        self._idle = "other"
        return own, waited

    def _advance(self, until: float, category: str, spans_since: float = 0.0) -> float:
        """Moves the cursor to `until`, and returns the part that no span took from `category`."""
        if until <= self._cursor:
            return 0.0
        edges = self._edges
        if not edges and not self._open:
            return self._charge(until, category)
        own = 0.0
        while True:
            edge = edges.popleft() if edges and edges[0][0] < until else None
            # Times are stored in microseconds, so a span can seem to begin just before its step.
            if self._open and self._open[-1][1] >= spans_since - 2e-6:
                self._charge(edge[0] if edge else until, self._open[-1][0])
            else:
                own += self._charge(edge[0] if edge else until, category)
            if edge is None:
                return own
            self._apply(edge)

    def _charge(self, until: float, category: str) -> float:
        seconds = until - self._cursor
        if seconds <= 0:
            return 0.0
        if self._paint:
            self._paint(category, self._cursor, until)
        self.seconds[category] += seconds
        self._cursor = until
        return seconds

    def _apply(self, edge: _Edge) -> None:
        time, name, opens = edge
        if opens:
            self._open.append((name, time))
            return
        for index in reversed(range(len(self._open))):
            if self._open[index][0] == name:
                del self._open[index]
                return
