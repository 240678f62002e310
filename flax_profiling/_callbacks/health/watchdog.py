"""A thread that looks at the training thread when a step is overdue, and reports hangs."""

import threading
from collections.abc import Sequence

from flax_profiling._callbacks.health.hangs import STEP_PHASES, Timeouts
from flax_profiling._callbacks.health.holdups import Holdups
from flax_profiling._common.errors import BUG_ADVICE, describe
from flax_profiling._common.worker import spawn
from flax_profiling._engine import environment
from flax_profiling._engine.callback import Activity, Builtin
from flax_profiling._engine.run import Run
from flax_profiling._engine.stacks import all_stacks, place
from flax_profiling._log.layout import Event

_MIN_OVERDUE_SECONDS = 0.04
_MIN_WAIT_SECONDS = 0.02
_ON_TIME_WAIT_SECONDS = 0.1
_MAX_WAIT_SECONDS = 0.5
# If this thread oversleeps by so much, the whole process stood still, as under a debugger.
_SUSPENDED_SECONDS = 5.0
_ADVICE = {
    "data": "Check the input pipeline's workers and storage.",
    "step": "If every process hangs in a step, look for the one whose finding or stack differs.",
    "between_steps": "If this work is meant to be long, put it in run.span.",
}


class Watchdog(Builtin):
    def __init__(self, timeout: float | None, exits: bool, holdups: Holdups) -> None:
        self._exits = exits
        self._holdups = holdups
        self._timeouts = Timeouts(timeout)
        self._checkpoint: int | None = None
        self._progress = 0.0
        # The finding of the hang in progress, and until when its cost is counted.
        self._hang: tuple[str, int, float] | None = None
        # Held until the run ends. Waiting for a lock costs half as much as waiting for an event.
        self._running = threading.Lock()
        self._running.acquire()

    def on_run_begin(self, run: Run) -> None:
        self._run = run
        self._training_thread = threading.get_ident()
        self._since = run.now()
        self._thread = spawn("watchdog", self._watch)

    def observe(self, run: Run, events: Sequence[Event]) -> None:
        for event in events:
            self._timeouts.add(event)
            if event["type"] in ("checkpoint", "restored"):
                self._checkpoint = event["step"]

    def on_run_closed(self, run: Run) -> None:
        self._running.release()
        self._thread.join(environment.shutdown_seconds())

    def _watch(self) -> None:
        now = self._run.now
        try:
            before, wait = now(), _ON_TIME_WAIT_SECONDS
            while not self._running.acquire(timeout=wait):
                if (asleep := now() - before) > _SUSPENDED_SECONDS:
                    self._since += asleep
                activity = self._run.activity()
                self._check(activity)
                before = now()
                wait = self._look(activity, before)
            self._end_hang()
        except Exception as error:
            message = f"The hang watchdog failed, and training goes on: {describe(error)}."
            self._run.report_finding("internal_error", message, advice=BUG_ADVICE)

    def _look(self, activity: Activity, now: float) -> float:
        """Returns how long to sleep: while steps come on time, until the next could be overdue."""
        late = now - activity.since - max(1.5 * self._holdups.usual, _MIN_OVERDUE_SECONDS)
        if late >= 0 and activity.phase in STEP_PHASES:
            self._holdups.look()
        wait = max(-late, _ON_TIME_WAIT_SECONDS) if late < 0 else max(late / 4, _MIN_WAIT_SECONDS)
        return min(wait, _MAX_WAIT_SECONDS)

    def _check(self, activity: Activity) -> None:
        run = self._run
        if activity.since != self._progress:
            self._progress, self._since = activity.since, run.now()
            self._end_hang()
        elif self._hang is None:
            if activity.phase == "between_steps" and run.stop_reason is not None:
                activity = Activity("shutdown", run.completed_steps, activity.since)
            seconds = run.now() - self._since
            if seconds > self._timeouts.seconds(activity.phase):
                self._report(activity, seconds)

    def _report(self, activity: Activity, seconds: float) -> None:
        run, checkpoint, where = self._run, self._checkpoint, place(self._training_thread)
        problem = f"No progress for {seconds:.1f} s {activity}"
        saved = "There is no checkpoint yet"
        if checkpoint is not None:
            saved = f"The last good checkpoint is of step {checkpoint}"
        advice = _ADVICE.get(activity.phase, "The finding has every thread's stack.")
        key = f"{activity.phase} {activity.step}"
        self._hang = (key, activity.step, run.now())
        run.report_finding(
            "hang",
            f"{problem}; the training thread is in {where}. {saved}.",
            advice=f"The process ends now. {advice}" if self._exits else advice,
            key=key,
            step=activity.step,
            cost_seconds=seconds,
            phase=activity.phase,
            where=where,
            last_checkpoint=checkpoint,
            stacks=all_stacks(self._training_thread),
        )
        if self._exits:
            run.abort(problem)

    def _end_hang(self) -> None:
        if self._hang is not None:
            (key, step, counted), self._hang = self._hang, None
            cost = self._run.now() - counted
            self._run.report_finding(
                "hang", "It went on.", key=key, step=step, cost_seconds=cost, ongoing=True
            )
