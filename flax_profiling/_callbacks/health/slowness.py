"""Feeds a run's events to the detectors of recompiles and slow steps."""

import threading
from collections.abc import Sequence

from flax_profiling._callbacks.health import recompiles
from flax_profiling._callbacks.health.beats import Beats
from flax_profiling._callbacks.health.finding_writer import FindingWriter
from flax_profiling._callbacks.health.holdups import Holdups
from flax_profiling._callbacks.health.host.watch import HostWatch
from flax_profiling._callbacks.health.peers import Peers
from flax_profiling._callbacks.health.recompile_costs import RecompileCosts
from flax_profiling._callbacks.health.timing import Timing
from flax_profiling._engine.callback import Builtin, Step
from flax_profiling._engine.run import Run
from flax_profiling._log.layout import Event
from flax_profiling._tracers.base import OWNER


class Slowness(Builtin):
    """A run has one, whether `HealthCallback` or the profiler asked for it."""

    def __init__(self, run: Run, advises: bool = False) -> None:
        self._last_step = 0
        self._saves_are_ours = any(getattr(each, "_restores", False) for each in run.callbacks)
        self._lock = threading.Lock()
        self._recompiles = recompiles.Recompiles()
        self._recompile_costs = RecompileCosts(run)
        self._beats = Beats()
        self.holdups = Holdups(run.now)
        report = FindingWriter(run).report
        self._peers = Peers(run, report) if run.info.process_count > 1 else None
        report = self._peers.add if self._peers else report
        self._host = HostWatch(run, self.holdups.collector, report) if advises else None
        self._timing = Timing(self._host.screen if self._host else report, self.holdups.during)

    def on_step_begin(self, run: Run, step: Step) -> None:
        if self._host:
            self._host.on_step()

    def on_run_end(self, run: Run, error: BaseException | None) -> None:
        with self._lock:
            self._timing.finish()
            if self._host:
                self._host.finish()
            if self._peers:
                self._peers.update(self._timing, final=True)
        if self._peers:
            self._peers.flush()

    def on_run_closed(self, run: Run) -> None:
        self.holdups.collector.close()
        with self._lock:
            self.holdups.contention.close()
        if self._host:
            self._host.close()
        if self._peers:
            self._peers.close()

    def observe(self, run: Run, events: Sequence[Event]) -> None:
        if not events:
            with self._lock:
                if self._host:
                    self._host.add((), None)
            return
        for event in events:
            if event["type"] in ("step", "start"):
                self._last_step = event["step"]
            if event["type"] != "step" and (found := self._recompiles.add(event)):
                self._recompile_costs.report(found, event["time"])
        beats = self._beats.take(events)
        self._recompile_costs.add(beats)
        with self._lock:
            self.holdups.contention.read(self._last_step)
            timing = self._timing
            if not timing.latest:  # The start's work says nothing about a step's.
                self.holdups.contention.forget()
            timing.add(events)
            timing.sampler.capturing = timing.sampler.capturing and OWNER.locked()
            if not self._saves_are_ours:
                # The span is the user's own, and no commit will be announced.
                timing.sampler.saving = None
            self.holdups.usual = timing.usual_seconds
            if self._host:
                self._host.add(beats, timing.undecided_from)
            if self._peers:
                self._peers.update(timing, self._host.held_from if self._host else None)
