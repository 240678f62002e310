"""Where a run stands, from the end of its log: as cheap for a long job as for a short one."""

from typing import Any, NamedTuple

from flax_profiling._job.attempt import Attempt
from flax_profiling._job.history import current, read_attempt, sources, status_of
from flax_profiling._job.log.reader import RunLog

# Enough to hold a `clock` event, if the log has any.
_RECENT_EVENTS = 1500


class LatestStatus(NamedTuple):
    manifest: dict[str, Any]
    status: str
    step: int
    # Of the latest steps: the median step time, and the mean seconds of an update in each phase.
    step_seconds: float | None
    phases: dict[str, float]
    updated: float | None

    @property
    def interval_seconds(self) -> float | None:
        return sum(self.phases.values()) if self.phases else None


def latest_status(log: RunLog) -> LatestStatus:
    manifest = log.manifest(log.attempts[-1])
    tails: list[Attempt] = []
    for number in reversed(log.attempts):
        if (tail := _tail(log, number)).has_events:
            tails.insert(0, tail)
        if tail.done.steps:
            break
    if not tails:
        return LatestStatus(manifest, "lost", 0, None, {}, None)
    shown, pace = tails[current(tails)], tails[0].pace
    steps = [tail.last_step for tail in tails if tail.done.steps or tail.start_step is not None]
    return LatestStatus(
        manifest,
        status_of(shown, log, manifest),
        steps[-1] if steps else 0,
        pace.step_times.median_and_p95()["median"],
        pace.mean_phases(),
        shown.updated,
    )


def _tail(log: RunLog, number: int) -> Attempt:
    tail = Attempt(number)
    if len(tail.add(log.last_records("events", number)[-_RECENT_EVENTS:])) < 2:
        # Hours of heartbeats in a hang can fill the end of a log.
        for source in sources(log, log.files("events", number)):
            return read_attempt(log, source)
    return tail
