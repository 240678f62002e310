"""The summary of a job, from its lowest process's timing and every process's notes."""

from typing import Any

from flax_profiling._job import goodput, notes
from flax_profiling._job.attempt import Attempt, Pace
from flax_profiling._job.checkpoint_interval import checkpoint_advice
from flax_profiling._job.history import current, read_attempts, status_of
from flax_profiling._job.log.checkpoints import stored_checkpoints
from flax_profiling._job.log.layout import Event
from flax_profiling._job.log.reader import RunLog


def summarize(log: RunLog, runs: list[str]) -> dict[str, Any]:
    manifest = log.manifest(log.attempts[-1])
    return summary_of(log, runs, manifest, read_attempts(log), notes.Notes(log.store).read())


def summary_of(
    log: RunLog,
    runs: list[str],
    manifest: dict[str, Any],
    attempts: list[Attempt],
    all_notes: list[Event],
) -> dict[str, Any]:
    history = list(map(_describe, attempts, [*attempts[1:], None]))
    status = "lost"
    if attempts:
        index = current(attempts)
        status = history[index]["status"] = status_of(attempts[index], log, manifest)
    ended = [a for a, told in zip(attempts, history, strict=True) if told["status"] != "running"]
    pace = Pace()
    for attempt in attempts:
        pace.merge(attempt.pace)
    started = [attempt for attempt in attempts if attempt.start_step is not None]
    name = manifest.get("name", log.run.rpartition("-")[0])
    seconds = goodput.total_seconds(attempts)
    return {
        "name": name,
        "group": manifest.get("group", name),
        "directory": log.store.url,
        "status": status,
        "step": started[-1].last_step if started else 0,
        "attempts": len(log.attempts),
        "processes": runs,
        "step_time_seconds": pace.step_times.median_and_p95(),
        "step_interval_seconds": _intervals(pace),
        "goodput": goodput.goodput(seconds, sum(attempt.lost_steps for attempt in attempts)),
        "history": history,
        "checkpoints": stored_checkpoints(log.store),
        "checkpoint_advice": checkpoint_advice(attempts, ended, seconds),
        "program": notes.program(all_notes),
        "captures": notes.captures(all_notes, log.store.url),
        "findings": notes.findings(all_notes),
    }


def _describe(attempt: Attempt, following: Attempt | None) -> dict[str, Any]:
    return {
        "attempt": attempt.number,
        "status": attempt.status or "lost",
        "stop_reason": attempt.ending.get("stop_reason"),
        "error": attempt.ending.get("error"),
        "start_time": attempt.start,
        "end_time": attempt.end,
        "start_step": attempt.start_step,
        "last_step": attempt.last_step,
        "lost_steps": attempt.lost_steps,
        "cost_seconds": goodput.cost_of_end(attempt, following),
    }


def _intervals(pace: Pace) -> dict[str, Any]:
    phases = pace.mean_phases()
    mean = sum(phases.values()) if phases else None
    return {"mean": mean, **pace.intervals.median_and_p95(), "phases": phases}
