"""Adds up the garbage collections that leave the device idle, however short each is."""

import dataclasses
from collections.abc import Iterable

from flax_profiling._callbacks.health.beats import Beat
from flax_profiling._callbacks.health.collector import Collector
from flax_profiling._callbacks.health.host.bytecode import instruction_at
from flax_profiling._callbacks.health.host.causes import FLOOR_SECONDS, Cause
from flax_profiling._callbacks.health.host.doings import installed_as
from flax_profiling._callbacks.health.host.profile import Profile

_GAIN = 1.08
# Every program has a long collection now and then, so so many steps must have had one.
_PAUSED_STEPS = 4
# A step counts as paused if collections took this share of it.
_PAUSED_SHARE = 0.05
# Up to this share, they cost nothing while the host is ahead. Longer ones only make it seem so.
_HIDDEN_SHARE = 0.5
_CLEAN_STEPS = 5
# Older steps count for half, so that pauses which grow with the heap are found too.
_MEMORY_SECONDS = 300.0


@dataclasses.dataclass
class _Sums:
    steps: float = 0
    seconds: float = 0
    paused_steps: float = 0
    # Of the pauses that no queue of steps covered.
    exposed: float = 0
    clean_steps: float = 0
    clean_seconds: float = 0


class GcPauses:
    def __init__(self, collector: Collector) -> None:
        self._collector = collector
        self._sums = _Sums()

    @property
    def is_suspect(self) -> bool:
        sums = self._sums
        return sums.seconds > _GAIN * (sums.seconds - sums.exposed)

    def add(self, beats: Iterable[Beat]) -> None:
        if not self._sums.steps:  # Those of the start say nothing about the steps.
            self._collector.triggers.clear()
        sums, between = self._sums, self._collector.pauses().between
        for beat in beats:
            sums.steps += 1
            sums.seconds += beat.seconds
            interval = beat.done - beat.last_done
            # A pause also delays the notice of each step that ends during it.
            near = between(beat.last_dispatched, beat.done)
            is_hidden = beat.is_ahead and near <= _HIDDEN_SHARE * interval
            if is_hidden or near <= _PAUSED_SHARE * interval:
                sums.clean_steps += 1
                sums.clean_seconds += interval if is_hidden else interval - near
            if near and not beat.is_ahead:
                paused = between(beat.last_dispatched, beat.dispatched)
                sums.exposed += paused
                sums.paused_steps += paused > _PAUSED_SHARE * beat.seconds
        if sums.seconds > _MEMORY_SECONDS:
            self._sums = _Sums(*(value / 2 for value in dataclasses.astuple(sums)))

    def cause(self, profile: Profile | None) -> tuple[Cause, bool] | None:
        """Also says whether its gain is certain enough to tell."""
        sums = self._sums
        if sums.paused_steps < _PAUSED_STEPS or not self.is_suspect:
            return None
        share, is_certain = sums.exposed / sums.seconds, True
        if sums.clean_steps >= max(_CLEAN_STEPS, sums.steps / 10):
            left = sums.clean_seconds / sums.clean_steps * sums.steps / sums.seconds
        elif profile:
            left = profile.seconds_without(profile.collections) / profile.seconds
            is_certain = profile.is_certain
        else:
            return None
        left = max(left, 1 - share, 0.01)
        # In the very shortest steps, it is our own records that set the collections off.
        if left * _GAIN > 1 or (1 - left) * sums.seconds < FLOOR_SECONDS * sums.steps:
            return None
        message = f"Python's garbage collector stops the loop for {share:.0%} of the time"
        advice = (
            "Call gc.freeze() after the first step, so that collections scan less, and raise the "
            "first number of gc.set_threshold()."
        )
        line = None
        triggers = self._collector.triggers.copy()
        if triggers:
            site, seconds = max(triggers.items(), key=lambda trigger: trigger[1])
            instruction = instruction_at(*site)
            if instruction.callee[-1:] == ("collect",):
                line, advice = instruction.line, "Delete that call, or make it far less often."
                message += f", called by {line}"
            elif seconds > sum(triggers.values()) / 2 and not installed_as(instruction.line.file):
                line = instruction.line
                message += f", mostly set off by the objects that {line} makes"
        return Cause("gc_pauses", line, left, f"{message}.", advice), is_certain
