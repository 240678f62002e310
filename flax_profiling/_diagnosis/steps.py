"""What all rules know of the steps: where their time went, and what held the host up."""

import bisect
import math
from collections import Counter, deque
from typing import NamedTuple

from flax_profiling._job.log.layout import Event

# Causes before effects: a wait in an early phase on one process shows in a later one on its peers.
PHASES = ("data", "between_steps", "dispatch", "device")
DOING = {
    "data": "waiting for data",
    "between_steps": "on the host between steps",
    "dispatch": "in the step function on the host",
    "device": "on the device",
}

_WARM_UP_STEPS = 2
# A capture is written, and a checkpoint's predecessor deleted, in the background after it ends.
_AFTERMATH_SECONDS = 0.5
_MAX_EXCUSED_RANGES = 16
# A completion is noticed up to 5 ms late while the training thread holds the GIL.
_LEAD_SECONDS = 0.006
# Our own reading of a large program takes the GIL and sets off collections, so it is like a span.
READING = "reading_programs"
GARBAGE_COLLECTOR = "Python's garbage collector"
CORE_QUEUE = "the queue for a CPU core"
# These delay every phase, and every process through its collectives.
HOST_CAUSES = (GARBAGE_COLLECTOR, CORE_QUEUE)
_MAX_PAUSES = 8192


class Timed(NamedTuple):
    """One call of the step, beside the call before it."""

    step: int
    # From completion to completion, without spans: in all, and for each of `PHASES`.
    total: float
    phases: tuple[float, float, float, float]
    # It has a known cause of delay. Or a checkpoint was being written, which may slow it somewhat.
    is_excused: bool
    saving: bool
    last_dispatched: float
    last_done: float
    began: float
    dispatched: float
    done: float
    # The names of the spans between the two dispatches, their seconds, and when the last ended.
    spans: frozenset[str]
    spanned: float
    spanned_until: float

    @property
    def data(self) -> float:
        return self.phases[0]

    @property
    def host_seconds(self) -> float:
        return self.dispatched - self.last_dispatched

    @property
    def is_ahead(self) -> bool:
        """Whether the device surely still had work when it got this step."""
        return self.last_done - self.dispatched > _LEAD_SECONDS


class Steps:
    """Takes facts as a rule does. `saves_are_announced` if a `checkpoint` follows each save."""

    def __init__(self, saves_are_announced: bool) -> None:
        self.capturing = False
        # [first, last] of the latest stretches of excused steps.
        self.excused: deque[list[int]] = deque(maxlen=_MAX_EXCUSED_RANGES)
        self._saves_are_announced = saves_are_announced
        self._dispatched = self._done = 0.0
        self._skip = _WARM_UP_STEPS
        # The step whose checkpoint is being written, and the latest that is whole.
        self._saving: int | None = None
        self._committed = -1
        self._is_saving_itself = False
        self._saved_until = self._quiet_until = self._read_until = 0.0
        self._compiled: deque[int] = deque(maxlen=1000)
        # The start and end of the latest stages of a compile that followed each other.
        self._traced = 0.0, 0.0
        # Spans since the last completion, and those that no dispatch has followed yet.
        self._span_seconds = 0.0
        self._spans: set[str] = set()
        self._spans_before: set[str] = set()
        self._waiting: deque[tuple[float, float, str]] = deque(maxlen=10_000)

    def on_checkpoint(self, event: Event) -> None:
        self._committed = event["step"]
        if self._saving is not None and self._committed >= self._saving:
            self._saving = None
        self._saved_until = event["time"] + _AFTERMATH_SECONDS

    def on_own_checkpoint(self, event: Event) -> None:
        self._is_saving_itself = event["stage"] == "copied"
        self._saved_until = event["time"] + _AFTERMATH_SECONDS

    def on_capture(self, event: Event) -> None:
        self._quiet_until = event["time"] + _AFTERMATH_SECONDS

    def on_trace_stopped(self, event: Event) -> None:
        self.capturing = False

    def on_reading_programs(self, event: Event) -> None:
        self._read_until = math.inf

    def on_programs_read(self, event: Event) -> None:
        self._read_until = event["time"]

    def on_stuck(self, event: Event) -> None:
        self._skip = max(self._skip, 1)

    def on_span_end(self, event: Event) -> None:
        name, step, start = event["name"], event["step"], event["start"]
        if stage := event.get("stage"):
            start = self._traced[0] if start <= self._traced[1] + 2e-6 else start
            self._traced = start, event["time"]
        # Tracing that leads to no compile, as for `eval_shape`, is work of the host like any other.
        if "inside" not in event and stage in (None, "compile"):
            self._span_seconds += event["time"] - start
            self._waiting.append((event["time"], start, name))
        if name == "compile":
            if stage == "compile" and "inside" not in event:
                self._compiled.append(step + (not event.get("in_step")))
            return
        self._spans.add(name)
        if name == "profiler":
            self.capturing = True
            self.on_capture(event)
        elif name == "checkpoint_save" and self._saves_are_announced and self._committed < step:
            self._saving = step

    def timed(self, event: Event) -> Timed | None:
        """None for the attempt's first step."""
        step, done, updates = event["step"], event["time"], event.get("updates", 1)
        before, last_dispatched, last_done = event["before_us"], self._dispatched, self._done
        began, dispatched = done - before[2] * 1e-6, done - before[3] * 1e-6
        self._dispatched, self._done = dispatched, done
        if is_excused := self._is_excused(step, last_done):
            if self.excused and self.excused[-1][1] == step - updates:
                self.excused[-1][1] = step
            else:
                self.excused.append([step - updates + 1, step])
        seconds, data = event["seconds"] * updates, event["data_wait_seconds"] * updates
        device = min(seconds, done - dispatched)
        between = max(0.0, done - last_done - seconds - data - self._span_seconds)
        spans = frozenset([READING] if last_done < self._read_until else ())
        spanned = until = self._span_seconds = 0.0
        while self._waiting and self._waiting[0][0] <= dispatched + 2e-6:
            until, start, name = self._waiting.popleft()
            spans, spanned = spans | {name}, spanned + until - start
        if not last_done:
            return None
        saving = self._saving is not None or self._is_saving_itself or last_done < self._saved_until
        parts = seconds + data + between, (data, between, seconds - device, device)
        times = last_dispatched, last_done, began, dispatched, done
        return Timed(step, *parts, is_excused, saving, *times, spans, spanned, until)

    def _is_excused(self, step: int, began: float) -> bool:
        excused = self.capturing or began < self._quiet_until
        if self._skip:
            self._skip -= 1
            excused = True
        while self._compiled and self._compiled[0] <= step:
            self._compiled.popleft()
            excused = True
        if self._spans or self._spans_before:
            # A span may leave work on the device. One that comes with every step is part of it.
            excused = excused or not self._spans <= self._spans_before
            self._spans_before, self._spans = self._spans, set()
        return excused


class Holdups:
    """Takes facts as a rule does."""

    def __init__(self) -> None:
        # Of each collection: its end, its seconds, and those of all up to its end.
        self._pauses: list[tuple[float, float, float]] = [(0.0, 0.0, 0.0)]
        self._places: deque[tuple[float, str]] = deque(maxlen=512)
        self._core_waits: deque[tuple[float, float, float]] = deque(maxlen=1024)

    def on_holdups(self, fact: Event) -> None:
        for end, seconds in fact.get("pauses", ()):
            self._pauses.append((end, seconds, self._pauses[-1][2] + seconds))
        if len(self._pauses) > 2 * _MAX_PAUSES:
            del self._pauses[:_MAX_PAUSES]
        self._places += fact.get("places", ())
        self._core_waits += fact.get("core_waits", ())

    def collecting(self, start: float, end: float) -> float:
        """The seconds of garbage collection in that time."""
        return 0.0 if self._pauses[-1][0] <= start else self._until(end) - self._until(start)

    def during(self, start: float, end: float, lost: float) -> str:
        """What explains most of the `lost` seconds, or else where the thread mostly was."""
        if self.collecting(start, end) > lost / 2:
            return GARBAGE_COLLECTOR
        queued = (wait for since, until, wait in self._core_waits if since < end and until > start)
        return CORE_QUEUE if sum(queued) > lost / 2 else self.place(start, end)

    def place(self, start: float, end: float) -> str:
        places = Counter(where for time, where in self._places if start <= time <= end)
        return places.most_common(1)[0][0] if places else ""

    def _until(self, time: float) -> float:
        index = min(bisect.bisect_left(self._pauses, (time,)), len(self._pauses) - 1)
        end, seconds, total = self._pauses[index]
        return total - min(seconds, max(0.0, end - time))
