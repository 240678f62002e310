"""Reports how this attempt differs from the one before: its settings, first batch and pace."""

import statistics
import threading
from collections import Counter
from collections.abc import Sequence

from flax_profiling._callbacks.health import source
from flax_profiling._callbacks.health.finding import Finding, at
from flax_profiling._callbacks.health.messages import duration
from flax_profiling._callbacks.health.restarts.changes import Change, changes
from flax_profiling._callbacks.health.restarts.earlier import (
    Earlier,
    FirstWait,
    block_means,
    read_earlier,
)
from flax_profiling._common.errors import describe, logger
from flax_profiling._common.frames import top_frames
from flax_profiling._common.worker import spawn
from flax_profiling._engine.callback import Builtin, Step
from flax_profiling._engine.environment import describe_process
from flax_profiling._engine.run import Run
from flax_profiling._log.layout import Event
from flax_profiling._log.reader import RunLog
from flax_profiling._storage.backends import open_store

# Steps must take so many times as long and so many seconds more. Short ones wander further.
_SLOWER = ((1.2, 0.003), (1.5, 0.001))
_LEAST_TIMED_SECONDS = 1.0
_TIMED_SECONDS = 30.0
_SLOW_RESUME_SECONDS = 1.0
_SLOW_RESUME_STEPS = 5
_MAX_NAMED = 5
_FINISH_SECONDS = 2.0


class RestartWatch(Builtin):
    """Make one on the training thread of process 0, in an attempt after the first."""

    def __init__(self, run: Run) -> None:
        self._run = run
        self._thread = threading.get_ident()
        self._lock = threading.Lock()
        self._earlier: Earlier | None = None
        self._changes: list[Change] = []
        self._wait = FirstWait()
        self._waiting_at: Counter[source.Line] = Counter()
        self._has_stepped = False
        self._timed: list[float] = []
        self._timed_seconds = 0.0
        self._judged_start = self._judged_pace = False
        # The log may be in a bucket.
        self._reader = spawn("restarts", self._read)

    def on_step_begin(self, run: Run, step: Step) -> None:
        self._has_stepped = True

    def observe(self, run: Run, events: Sequence[Event]) -> None:
        if self._judged_pace:
            return
        with self._lock:
            for event in events:
                if event["type"] == "step" and self._wait.is_over and not self._has_timed_enough():
                    self._timed.append(event["interval_seconds"])
                    self._timed_seconds += event["interval_seconds"] * event.get("updates", 1)
                self._wait.add(event)
            if self._wait.start_step and not self._has_stepped:
                self._waiting_at.update(source.users_lines(top_frames().get(self._thread))[:1])
            self._judge(self._has_timed_enough())

    def on_run_end(self, run: Run, error: BaseException | None) -> None:
        self._reader.join(_FINISH_SECONDS)
        with self._lock:
            self._judge(self._timed_seconds >= _LEAST_TIMED_SECONDS)
            self._judged_start = self._judged_pace = True

    def _has_timed_enough(self) -> bool:
        return self._timed_seconds >= _TIMED_SECONDS and len(self._timed) >= 15

    def _read(self) -> None:
        info = self._run.info
        try:
            earlier = read_earlier(RunLog(open_store(info.directory), info.run_name), info.attempt)
            if earlier and earlier.manifest:
                now = {
                    **describe_process(),
                    "config": info.config,
                    "max_steps": self._run.max_steps,
                }
                self._changes = changes(earlier.manifest, now)
            self._earlier = earlier
        except Exception as error:
            logger.warning("This attempt is not compared with the last: %s", describe(error))

    def _judge(self, pace_is_known: bool) -> None:
        earlier, found = self._earlier, []
        if earlier and self._wait.is_over and not self._judged_start:
            self._judged_start = True
            line = max(self._waiting_at, key=self._waiting_at.__getitem__, default=None)
            found += [
                config_changed(earlier, self._changes),
                slow_resume(earlier, self._wait, line),
            ]
        if earlier and pace_is_known and not self._judged_pace:
            self._judged_pace = True
            found.append(slower_after_restart(earlier, self._timed, self._changes))
        for finding in filter(None, found):
            first_step = (self._wait.start_step or 0) + 1
            finding._replace(details={**finding.details, "step": first_step}).report(self._run)


def config_changed(earlier: Earlier, changed: list[Change]) -> Finding | None:
    if not changed:
        return None
    return Finding(
        "config_changed",
        f"Since attempt {earlier.attempt}, this changed: {_listed(changed)}.",
        "If that was not meant, put it back. A value that lives in the restored state, such as an "
        "injected learning rate, stays as it was saved.",
        None,
        {"changes": [change._asdict() for change in changed[:100]]},
    )


def slow_resume(earlier: Earlier, wait: FirstWait, line: source.Line | None) -> Finding | None:
    extra = wait.seconds - earlier.first_wait
    least = max(
        _SLOW_RESUME_SECONDS, earlier.first_wait, _SLOW_RESUME_STEPS * (earlier.interval or 0)
    )
    if not wait.start_step or extra < least:
        return None
    return Finding(
        "slow_resume",
        f"The first batch after the resume at step {wait.start_step} took "
        f"{duration(wait.seconds)}{at(line)}, against {duration(earlier.first_wait)} when the job "
        "began. Skipping the used batches takes longer with every restart.",
        "Make the loader seek to its position without reading what it skips, or pass one that "
        "has get_state and set_state.",
        line,
        {"cost_seconds": extra, "seconds": wait.seconds},
    )


def slower_after_restart(
    earlier: Earlier, intervals: list[float], changed: list[Change]
) -> Finding | None:
    means, before = block_means(intervals), earlier.interval
    if not means or not before:
        return None
    if all(min(means) < max(times * before, before + more) for times, more in _SLOWER):
        return None
    now = statistics.median(means)
    return Finding(
        "slower_after_restart",
        f"Since the restart a step takes {duration(now)}, against {duration(before)} in attempt "
        f"{earlier.attempt}.",
        f"See whether this change is the cause: {_listed(changed)}."
        if changed
        else "No recorded setting changed. Look for a change in the code, a slower host or "
        "device, or a restored state with other shardings or types.",
        None,
        {"seconds": now, "usual_seconds": before, "expected_speedup": round(now / before, 2)},
    )


def _listed(changed: list[Change]) -> str:
    more = f"; and {len(changed) - _MAX_NAMED} more" if len(changed) > _MAX_NAMED else ""
    return "; ".join(map(str, changed[:_MAX_NAMED])) + more
