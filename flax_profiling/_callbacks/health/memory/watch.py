"""Reports memory that grows steadily, and takes that back if it levels off."""

import math
import sys
import threading
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from flax_profiling._analysis.table import byte_size, duration
from flax_profiling._callbacks.health import source
from flax_profiling._callbacks.health.finding import Finding, at
from flax_profiling._callbacks.health.memory import holders
from flax_profiling._callbacks.health.memory.gauges import DeviceGauge, HostGauge
from flax_profiling._callbacks.health.memory.growth import Growth, Point, Trend
from flax_profiling._common.errors import logger
from flax_profiling._engine.callback import Builtin, Step
from flax_profiling._engine.run import Run
from flax_profiling._log.layout import Event
from flax_profiling._tracers.base import a_trace_takes_memory

_KIND = "memory_growth"
_WARM_UP_STEPS = 3
# Growth is reported as the run goes once it has lasted so long and taken so much, ...
_PATIENCE = ((12.0, 256e6), (600.0, 0.0))
# ... or when no more than so many times its age is left.
_URGENT = 30
_HARMLESS_SECONDS = 7 * 86400
_MAX_CENSUSES = 12
# Captures that follow each other without a break must not hide a leak for longer than this.
_MAX_UNREAD_SECONDS = 180.0


class _Census(NamedTuple):
    time: float
    arrays: holders.Arrays
    containers: dict[int, holders.Container]


class _Memory:
    def __init__(self, name: str, gauge: HostGauge | DeviceGauge) -> None:
        self.name = name
        self.gauge = gauge
        self.growth = Growth()
        # The latest trend of a finding that stands, and that finding's key.
        self.reported: Trend | None = None
        self.key = ""


class MemoryWatch(Builtin):
    def __init__(self, run: Run, now: Callable[[], float] = time.monotonic) -> None:
        self._run = run
        self._now = now
        self._memories = [_Memory("host", HostGauge()), _Memory("device", DeviceGauge())]
        self._lock = threading.Lock()
        self._steps = self._first_step = self._new_model_at = 0
        self._compiling = 0.0
        self._began: float | None = None
        self._last = (-math.inf, 0)
        self._ended = False
        self._tracing_since = math.inf
        # Only the training thread can look at its variables. It does so when a trend shows.
        self._wants_census = False
        self._censuses: list[_Census] = []
        self._census_count = 0

    def on_step_end(self, run: Run, step: Step) -> None:
        if self._wants_census:
            self._wants_census = False
            self._take_census()

    def observe(self, run: Run, events: Sequence[Event]) -> None:
        for event in events:
            self._steps += event["type"] == "step"
            if event["type"] == "start":
                self._first_step = event["step"]
            elif event["type"] == "span_end" and event["name"] == "compile":
                self._compiling += event["time"] - event["start"]
                if event.get("new_model"):
                    self._new_model_at = event["step"]
        with self._lock:
            if not self._ended and self._steps >= _WARM_UP_STEPS:
                self._read()

    def on_run_end(self, run: Run, error: BaseException | None) -> None:
        """Growth that lasted to the end of a run is reported, however short the run was."""
        with self._lock:
            self._ended = True
            for memory in self._memories:
                trend = memory.growth.trend
                if trend and memory.reported:
                    self._tell_size(memory, trend)
                elif trend and trend.seconds > (trend.last.time - (self._began or 0)) / 4:
                    if len(self._censuses) == 1:
                        self._take_census()
                    self._report(memory, trend)

    def _read(self) -> None:
        now, step = self._now(), self._run.completed_steps
        self._tracing_since = min(self._tracing_since, now) if a_trace_takes_memory() else math.inf
        if 0 <= now - self._tracing_since < _MAX_UNREAD_SECONDS:
            return
        self._began = self._began or now
        then, step_then = self._last
        if step == step_then or now - then < (0.2 if now - self._began < 10 else 0.9):
            return
        self._last = (now, step)
        compiling, self._compiling = self._compiling, 0.0
        if compiling > (now - then) / 4:
            return  # Programs take memory too, and have a finding of their own.
        for memory in self._memories:
            if (used := memory.gauge.used(now)) is not None:
                point = Point(used, now, step)
                memory.growth.add(point)
                self._judge(memory, point)
        if not any(memory.growth.trend or memory.reported for memory in self._memories):
            self._censuses = []
        elif len(self._censuses) < 2 and self._census_count < _MAX_CENSUSES:
            self._wants_census = True

    def _judge(self, memory: _Memory, point: Point) -> None:
        trend, reported = memory.growth.trend, memory.reported
        if trend and reported:
            memory.reported = trend
            self._tell_size(memory, trend)
        elif trend:
            lasting = any(trend.seconds >= s and trend.bytes >= b for s, b in _PATIENCE)
            left = _seconds_left(memory, trend)
            explained = len(self._censuses) == 2 or self._census_count == _MAX_CENSUSES
            if left < 10 or (explained and (lasting or left < _URGENT * trend.seconds)):
                self._report(memory, trend)
        elif reported:
            quiet = point.time - reported.last.time
            flat = point.bytes - reported.last.bytes < 0.2 * reported.bytes_per_second * quiet
            if flat and quiet > max(2.0, reported.seconds / 4):
                memory.reported = None
                news = f"{memory.name.capitalize()} memory has levelled off, so that was no leak."
                logger.warning("%s", news)
                self._run.report_finding(_KIND, news, key=memory.key, withdrawn=True)

    def _tell_size(self, memory: _Memory, trend: Trend) -> None:
        self._run.report_finding(
            _KIND, "It goes on.", key=memory.key, ongoing=True, expected_bytes=self._leaked(trend)
        )

    def _leaked(self, trend: Trend) -> int:
        """Also since the last reading, and before the first if the growth was there by then."""
        first, last = trend.first, trend.last
        since = self._first_step if first.time == self._began else first.step
        return round(trend.bytes * (self._run.completed_steps - since) / (last.step - first.step))

    def _take_census(self) -> None:
        self._census_count += 1
        found = _Census(self._now(), holders.live_arrays(), holders.containers(sys._getframe()))
        self._censuses = [*self._censuses[:1], found]

    def _report(self, memory: _Memory, trend: Trend) -> None:
        left = _seconds_left(memory, trend)
        if _HARMLESS_SECONDS < left < math.inf:
            return
        rate = trend.bytes_per_second
        arrays, container = self._explain(rate)
        is_a_sweep = self._new_model_at > (trend.first.step + trend.last.step) / 2
        if is_a_sweep and not container and left >= _URGENT * trend.seconds:
            return  # Each larger model needs more.
        memory.reported, memory.key = trend, f"{memory.name} {trend.last.step}"
        per_step = rate * trend.seconds / (trend.last.step - trend.first.step)
        message = (
            f"{memory.name.capitalize()} memory grows by {byte_size(rate)} a second, "
            f"{byte_size(per_step)} a step"
        )
        message += f", and will run out in about {duration(left)}." if left < math.inf else "."
        line = container and source.growing_line(container.name, container.file)
        if arrays:
            message += f" Arrays of {' and '.join(each['type'] for each in arrays)} pile up."
        if container:
            message += f" `{container.name}` keeps growing{at(line)}."
        details = {
            "key": memory.key,
            "step": trend.last.step,
            "memory": memory.name,
            "bytes_per_second": rate,
            "seconds_left": left if left < math.inf else None,
            "arrays": arrays,
            "expected_bytes": self._leaked(trend),
        }
        advice = (
            "Keep only what you need of each step, such as a scalar, and "
            "bound any list or cache that the loop or the loader adds to."
        )
        Finding(_KIND, message, advice, line, details).report(self._run)

    def _explain(self, rate: float) -> tuple[list[dict[str, Any]], holders.Container | None]:
        """The arrays and the container that account for a fair part of the growth."""
        if len(self._censuses) < 2:
            return [], None
        old, new = self._censuses
        least = rate * (new.time - old.time) / 10
        arrays = new.arrays.since(old.arrays).largest(3)
        container, gained = holders.fastest_growing(old.containers, new.containers)
        return [
            each for each in arrays if each["bytes"] > least
        ], container if gained > least else None


def _seconds_left(memory: _Memory, trend: Trend) -> float:
    free = memory.gauge.free()
    return math.inf if free is None else max(0.0, free / trend.bytes_per_second)
