"""Decides when the host is worth a burst of looks, and when a burst has seen enough."""

import bisect
import math
from collections.abc import Callable, Sequence

import jax

from flax_profiling._analysis.losses import SHORT_STEP_SECONDS
from flax_profiling._callbacks.health.beats import Beat
from flax_profiling._callbacks.health.collector import Collector
from flax_profiling._callbacks.health.host.burst import Burst, Target
from flax_profiling._callbacks.health.host.causes import READ_GAIN, WORK_GAIN, Cause, causes_in
from flax_profiling._callbacks.health.host.doings import Doing
from flax_profiling._callbacks.health.host.gc_pauses import GcPauses
from flax_profiling._callbacks.health.host.profile import Profile, Slice, profile_of, seconds_of
from flax_profiling._callbacks.health.host.screen import Screen
from flax_profiling._callbacks.health.host.wastes import Wastes
from flax_profiling._callbacks.health.symptoms import Symptom
from flax_profiling._engine.run import Run
from flax_profiling._tracers.base import OWNER

# A burst is judged once it has reached the steps and the seconds of any of these.
_ENOUGH = ((8, 1.0), (4, 3.0))
_ENOUGH_AT_END = ((2, 0.6),)
# It ends sooner if the device is plainly busy, and goes on while an idle device has no cause yet.
_ENOUGH_IF_BUSY = ((4, 0.3),)
_BUSY_SHARE = 0.97
_LONGEST = ((12, 8.0), (0, 60.0))
# A gain is only as exact as the device's share of the looks, so with few of those it goes on.
_BUSY_LOOKS = 100
_ROUGH_SECONDS = 3.0
_FIRST_REST_SECONDS = 15.0
_MAX_REST_SECONDS = 600.0

Limits = Sequence[tuple[int, float]]


class _Stretch:
    """Some steps, and the part of their time in which the host was not ahead of the device."""

    def __init__(self) -> None:
        self.steps, self.seconds, self.behind = 0, 0.0, 0.0

    def add(self, beats: Sequence[Beat]) -> None:
        self.steps += len(beats)
        self.seconds += sum(beat.seconds for beat in beats)
        self.behind += sum(beat.seconds for beat in beats if not beat.is_ahead)


class HostWatch:
    """Create it on the training thread, and use it on one thread at a time."""

    def __init__(self, run: Run, collector: Collector, report: Callable[[Symptom], None]) -> None:
        self._run = run
        self._target = Target(run, collector)
        self._pauses = GcPauses(collector)
        self._wastes = Wastes(report)
        self._screen = Screen(run.now, self._pauses, report)
        # Through Pathways' proxy, asking whether an array is ready takes a request.
        self._may_look = "proxy" not in (jax.config.values.get("jax_platforms") or "")
        self._whole, self._lately = _Stretch(), _Stretch()
        self._rest, self._rest_until = _FIRST_REST_SECONDS, 0.0
        # The burst under way, its steps, and how long it had lasted when last judged in vain.
        self._burst: Burst | None = None
        self._beats: list[Beat] = []
        self._tried = 0.0
        # What the latest one found.
        self._profile: Profile | None = None
        self._causes: list[Cause] = []

    @property
    def held_from(self) -> int | None:
        return self._screen.held_from

    def on_step(self) -> None:
        """For the training thread, at any time."""
        if burst := self._burst:
            burst.on_step()

    def screen(self, symptom: Symptom) -> None:
        """The timing detectors report through this."""
        if symptom.kind == "input_bound" and not (symptom.ongoing or self._screen.is_fresh):
            self._begin()
        self._screen.add(symptom, self._burst is not None)

    def add(self, beats: Sequence[Beat], undecided_from: int | None) -> None:
        """`undecided_from` is the first of the steps that may yet turn out to be a slowdown."""
        steady = [beat for beat in beats if not beat.spans]
        if steady:
            for part in (self._whole, self._lately, self._wastes, self._pauses):
                part.add(steady)
        try:
            if self._burst:
                self._beats += beats
                self._follow(self._burst, undecided_from)
            elif steady:
                self._begin_if_due()
            if steady and not self._burst:
                self._check_pauses(_ENOUGH)
        except Exception:
            self._may_look = False
            self._end()
            raise
        self._screen.release(if_overdue=True)

    def finish(self) -> None:
        self._may_look = False
        try:
            if self._burst:
                self._judge(self._burst, final=True)
            self._check_pauses(_ENOUGH_AT_END)
        finally:
            self._end()
        self._wastes.end()

    def close(self) -> None:
        self._may_look = False
        if self._burst:
            self._burst.stop()

    def _begin_if_due(self) -> None:
        lately = self._lately
        if self._run.now() >= self._rest_until:
            if lately.seconds >= READ_GAIN * (lately.seconds - lately.behind):
                if lately.seconds > SHORT_STEP_SECONDS * lately.steps:
                    self._begin()
            elif self._causes:
                self._conclude(None, [])
        if lately.seconds > _FIRST_REST_SECONDS:
            self._lately = _Stretch()

    def _begin(self) -> None:
        if self._burst is None and self._may_look and not OWNER.locked():
            self._burst, self._beats, self._tried = Burst(self._target), [], 0.0

    def _follow(self, burst: Burst, undecided_from: int | None) -> None:
        if burst.outcome.done():
            burst.outcome.result()
            self._end()
        elif OWNER.locked():  # A capture slows the host.
            self._end(rests=False)
        elif self._run.now() > burst.began + _LONGEST[-1][1]:
            self._judge(burst, final=True)
            self._end()
        elif self._beats and self._beats[len(self._beats) // 2].step < (undecided_from or math.inf):
            self._judge(burst)

    def _end(self, rests: bool = True) -> None:
        if self._burst:
            self._burst.stop()
            self._burst, self._beats, self._lately = None, [], _Stretch()
            if rests:
                self._rest_until = self._run.now() + self._rest
                self._rest = min(4 * self._rest, _MAX_REST_SECONDS)
        self._screen.release()

    def _judge(self, burst: Burst, final: bool = False) -> None:
        looks, beats, is_awaited = burst.looks[:], self._beats, self.held_from is not None
        steps, seconds = len({look.step for look in looks}) - 2, self._run.now() - burst.began

        def has(limits: Limits) -> bool:
            return bool(beats) and any(steps >= count and seconds >= at for count, at in limits)

        if not has(_ENOUGH_AT_END if final else _ENOUGH):
            is_busy = sum(look.busy for look in looks) > _BUSY_SHARE * len(looks)
            if is_busy and has(_ENOUGH_IF_BUSY) and not is_awaited:
                self._conclude(None, [])
            return
        if sum("compile" in beat.spans for beat in beats) > len(beats) / 4:
            self._conclude(None, [])  # That is a `recompile`.
            return
        if seconds < 1.5 * self._tried and not (final or is_awaited):
            return
        self._tried = seconds
        updates = max(1, (beats[-1].step - beats[0].step) // max(1, len(beats) - 1))
        profile = profile_of(burst, updates)
        if not (profile.steps and self._whole.steps):
            return
        causes = [cause for cause in causes_in(profile) if self._is_lasting(cause, profile)]
        is_rough = seconds < _ROUGH_SECONDS and 0 < sum(look.busy for look in looks) < _BUSY_LOOKS
        if causes and is_rough and not (final or is_awaited):
            return
        is_plain = profile.device * READ_GAIN > profile.seconds or self._pauses.is_suspect
        if causes or final or is_plain or is_awaited or has(_LONGEST):
            self._conclude(profile, causes)

    def _is_lasting(self, cause: Cause, profile: Profile) -> bool:
        """What began lately is a `slowdown`, and one bad second is no waste of the whole job."""
        if cause.kind == "host_bound" and _is_a_stand_in(profile, self._beats):
            return False
        mended = cause.left * profile.seconds / profile.steps
        was_there = self._screen.slowed_from > WORK_GAIN * mended
        return was_there and self._whole.behind > (1 - cause.left) / 2 * self._whole.seconds

    def _conclude(self, profile: Profile | None, causes: list[Cause]) -> None:
        if causes or self._causes:
            idle, waiting = _step_shares(profile, self._beats) if profile and causes else (0, 0)
            self._run.record("step_shares", step=self._wastes.last, idle=idle, waiting=waiting)
        self._profile, self._causes = profile, causes
        self._screen.learn(profile, causes)
        lasting = {"gc_pauses", *(cause.kind for cause in causes)}
        self._wastes.end(lambda kind: kind not in lasting)
        for cause in causes:
            self._wastes.tell(cause, profile is not None and profile.is_certain)
        self._end()

    def _check_pauses(self, enough: Limits) -> None:
        is_due = self._whole.seconds >= enough[0][1]
        found = self._pauses.cause(self._profile) if is_due else None
        if found and all(found[0].line != cause.line for cause in self._causes):
            self._wastes.tell(*found)
        else:
            self._wastes.end(lambda kind: kind == "gc_pauses")


def _is_a_stand_in(profile: Profile, beats: Sequence[Beat]) -> bool:
    """Whether the step gives JAX next to nothing, and only waits for something else."""
    waits = (each for each in _in_steps(profile, beats) if each.place.is_blocked)
    return profile.idle_share > 0.9 and seconds_of(waits) > profile.seconds / 2


def _step_shares(profile: Profile, beats: Sequence[Beat]) -> tuple[float, float]:
    """The shares in which the device was idle, and in which the thread waited for a result."""
    inside = _in_steps(profile, beats)
    seconds = seconds_of(inside) or math.inf
    idle = sum(each.seconds - each.device for each in inside)
    waiting = sum(each.device for each in inside if each.doing is Doing.READ)
    return round(idle / seconds, 3), round(waiting / seconds, 3)


def _in_steps(profile: Profile, beats: Sequence[Beat]) -> list[Slice]:
    """The slices inside a step's call, with no earlier step pending and no batch awaited."""
    ends = [beat.dispatched for beat in beats]

    def is_inside(each: Slice) -> bool:
        index = bisect.bisect_left(ends, each.time)
        if index == len(beats) or each.place.loading == "batches":
            return False
        return each.time > max(beats[index].began, beats[index].last_done)

    return profile.select(is_inside)
