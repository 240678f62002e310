"""What `watch` knows of a job at one moment, in the words that its two forms share."""

import statistics
import time
from typing import Any, NamedTuple

from flax_profiling._job import phrases
from flax_profiling._job.attempt import mean_phases
from flax_profiling._job.follow import Follower
from flax_profiling._job.log.layout import loss_key
from flax_profiling._job.table import duration, shares
from flax_profiling._job.timeline import TimedStep
from flax_profiling._report.processes import Process

# The pace is that of the steps of this last stretch, or of the last few if they are long.
_PACE_SECONDS = 5.0
_PACE_STEPS = 30
_SILENT_SECONDS = 30.0


class State(NamedTuple):
    summary: dict[str, Any]
    max_steps: int | None
    loss_key: str
    # Each as `(step, value)`, for the latest steps.
    losses: list[tuple[int, float]]
    intervals: list[tuple[int, float]]
    # The mean seconds of each phase of the latest steps.
    phases: dict[str, float]
    eta_seconds: float | None
    slowest: str
    silence: str
    trouble: str = ""

    @property
    def is_over(self) -> bool:
        """After any other end, a scheduler may start the job again."""
        return self.summary["status"] in ("finished", "interrupted")

    @property
    def title(self) -> str:
        attempts = self.summary["attempts"]
        attempt = f", attempt {attempts}" if attempts > 1 else ""
        return f"{self.summary['name']} ({self.summary['status']}{attempt})"

    @property
    def progress(self) -> str:
        total = f"/{self.max_steps:,}" if self.max_steps else ""
        eta = f"  ETA {duration(self.eta_seconds)}" if self.eta_seconds else ""
        return f"step {self.summary['step']:,}{total}{eta}"

    @property
    def loss_text(self) -> str:
        return f"{self.loss_key} {self.losses[-1][1]:.4g}" if self.losses else ""

    @property
    def pace(self) -> str:
        if not (seconds := sum(self.phases.values())):
            return ""
        return f"{duration(seconds)} a step ({phrases.phase_shares(self.phases)})"

    @property
    def time_shares(self) -> str:
        goodput = self.summary["goodput"]
        parts = [f"{part:.0%} {name}" for name, _, part in shares(goodput)[:5] if part > 0.005]
        return f"of {duration(goodput['wall_seconds'])}: {', '.join(parts)}" if parts else ""

    @property
    def findings(self) -> list[dict[str, Any]]:
        """The latest first."""
        times = {id(f): t for f in self.summary["findings"] if type(t := f.get("time")) is float}
        return sorted(self.summary["findings"], key=lambda finding: -times.get(id(finding), 0.0))

    @property
    def notice(self) -> str:
        waiting = not self.is_over and self.summary["status"] != "running"
        return self.trouble or ("Waiting for a restart. Ctrl-C leaves." if waiting else "")


def state_of(follower: Follower, summary: dict[str, Any], processes: list[Process]) -> State:
    key = loss_key(dict.fromkeys(key for _, scalars in follower.rows for key in scalars)) or ""
    steps, running = list(follower.steps), summary["status"] == "running"
    latest = [step for step in steps if step.time > steps[-1].time - _PACE_SECONDS]
    latest = max(latest, steps[-_PACE_STEPS:], key=len)
    phases = mean_phases(latest)
    max_steps = follower.manifest.get("max_steps")
    max_steps = max_steps if isinstance(max_steps, int) and max_steps > 0 else None
    left = max(0, max_steps - summary["step"]) if max_steps and running else 0
    return State(
        summary,
        max_steps,
        key,
        [(step, scalars[key]) for step, scalars in follower.rows if key in scalars],
        [(step.step, step.interval) for step in steps],
        phases,
        left * sum(phases.values()) or None,
        _slowest(processes),
        _silence(summary, latest) if running else "",
    )


def _silence(summary: dict[str, Any], latest: list[TimedStep]) -> str:
    """A hung job still writes heartbeats and counts as running, so only its steps can tell."""
    since = max([summary["history"][-1]["start_time"], *(step.time for step in latest[-1:])])
    longest = max((step.interval * step.updates for step in latest), default=0.0)
    quiet = time.time() - since
    return f"No step for {duration(quiet)}." if quiet > max(_SILENT_SECONDS, 3 * longest) else ""


def _slowest(processes: list[Process]) -> str:
    timed = [process for process in processes if process.loader_seconds is not None]
    if len(timed) < 2:
        return ""
    *others, last = sorted(timed, key=lambda process: process.own_seconds)
    usual = statistics.median(process.own_seconds for process in others)
    host = f" on {last.host}" if last.host else ""
    return (
        f"slowest is process {last.index}{host}: {duration(last.own_seconds)} a step on the host, "
        f"against {duration(usual)}"
    )


def finding_text(finding: dict[str, Any], summary: dict[str, Any]) -> str:
    place = phrases.finding_place(finding, len(summary["processes"]))
    words = f"{finding['message']} {finding.get('advice', '')}".rstrip()
    return f"{finding['kind']}{f' ({place})' if place else ''}: {words}"
