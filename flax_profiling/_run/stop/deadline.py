"""Sees to it that a run ends after SIGTERM, wherever its loop is stuck."""

import threading
import time
from collections.abc import Callable

from flax_profiling._common.errors import logger
from flax_profiling._common.worker import spawn
from flax_profiling._run import environment
from flax_profiling._run.callback import Activity
from flax_profiling._run.data.data import Data
from flax_profiling._run.recording.recorder import Recorder
from flax_profiling._run.stacks import all_stacks, place
from flax_profiling._run.stop import sigterm
from flax_profiling._run.stop.forced_exit import SLOW_FACTOR, ForcedExit
from flax_profiling._run.stop.outcome import Preempted
from flax_profiling._run.stop.stopping import Stopping

_LOADER_SECONDS = 1.0
# Native code does not heed an interrupt.
_INTERRUPTING_SECONDS = 3.0


class StopDeadline:
    """Time counts from the loop's last progress, so a stop that is only slow is left alone."""

    LOOK_SECONDS = 0.5

    def __init__(
        self,
        activity: Callable[[], Activity],
        may_be_saving: Callable[[], bool],
        recorder: Recorder,
        stopping: Stopping,
        data: Data,
        forced: ForcedExit,
    ) -> None:
        self._activity = activity
        self._may_be_saving = may_be_saving
        self._recorder = recorder
        self._stopping = stopping
        self._data = data
        self._forced = forced
        self._thread = threading.get_ident()
        self._progress: object = None
        self._since = 0.0
        self._warned = False
        self._interrupter = sigterm.Interrupter(data.interrupt)
        self.close = self._interrupter.remove

    def look(self) -> None:
        """For the monitor thread, so whatever prints or reads a file is left to another."""
        if self._forced.has_begun or not self._stopping.is_heard():
            return
        activity = self._activity()
        progress = (activity.since, self._data.fetched)
        if progress != self._progress:
            self._progress, self._since, self._warned = progress, time.monotonic(), False
        seconds = time.monotonic() - self._since
        limit = self._limit(activity.phase)
        if activity.phase == "data" and limit < seconds < limit + _INTERRUPTING_SECONDS:
            self._interrupter.send()
        elif seconds > limit:
            self._forced.begin(Preempted(143), 143, lambda _: self._report(activity, seconds))
        elif seconds > environment.shutdown_seconds() and not self._warned:
            self._warned = True
            text = "SIGTERM came, but the run is still %s. It waits for up to %.0f s more."
            spawn("deadline", lambda: logger.warning(text, activity, limit - seconds))

    def _limit(self, phase: str) -> float:
        usual, alone = environment.shutdown_seconds(), self._stopping.is_alone
        if phase == "data":
            # The others may need this batch, and new workers take a while to start.
            return _LOADER_SECONDS if alone else usual * (1 + self._data.is_reopened) / 3
        if phase == "step":
            return max(usual if alone else 2 * usual, 3 * self._recorder.longest_step)
        is_idle = phase in ("startup", "between_steps") and not self._may_be_saving()
        return usual if is_idle else SLOW_FACTOR * usual

    def _report(self, activity: Activity, seconds: float) -> None:
        where = place(self._thread)
        self._recorder.findings.report(
            "stop_blocked",
            f"SIGTERM came, but the run has been stuck for {seconds:.0f} s {activity}; the "
            f"training thread is in {where}. The process ends now.",
            "If that work is only slow, raise FLAX_PROFILING_SHUTDOWN_SECONDS.",
            step=activity.step,
            phase=activity.phase,
            where=where,
            stacks=all_stacks(self._thread),
        )
