"""A job's summary in words: how it went, and what to fix first."""

from typing import Any, NamedTuple

from flax_profiling._analysis.table import counted, duration

# For each category of badput: what it is called in a sentence, and what to try.
_LOSSES = {
    "startup": ("starting up", "This is paid once an attempt, so it shrinks in a longer job."),
    "compile": ("compiling", "JAX's persistent compilation cache spares a restart most of it."),
    "data_wait": ("waiting for data", "Prefetch batches in the background, or add workers."),
    "checkpoint_save": ("saving checkpoints", "Save less often, or to faster storage."),
    "checkpoint_restore": ("restoring checkpoints", "Keep them on faster storage."),
    "profiler": ("starting and stopping the profiler", "Capture fewer or shorter windows."),
    "eval": ("evaluating", "Evaluate less often, or on less data."),
    "lost_work": ("steps that had to be done again", "Save checkpoints more often."),
    "downtime": ("downtime between attempts", "Have the job restarted sooner when it dies."),
    "other": ("host work between steps", "Wrap parts of the loop in run.span(name) to find it."),
}
_STATUS = {
    "running": "Running, at step {step}",
    "finished": "Finished at step {step}",
    "preempted": "Preempted at step {step}",
    "interrupted": "Interrupted at step {step}",
    "failed": "Failed after step {step}",
    "lost": "Went silent after step {step}",
}
_NOTABLE_SHARE = 0.05


class Verdict(NamedTuple):
    headline: str
    details: list[str]
    # `good`, `warn` or `bad`.
    tone: str


def verdict(summary: dict[str, Any]) -> Verdict:
    status, goodput = summary["status"], summary["goodput"]
    headline = _STATUS.get(status, "Ended at step {step}").format(step=f"{summary['step']:,}")
    if summary["attempts"] > 1:
        headline += f", in {counted(summary['attempts'], 'attempt')}"
    headline += "."
    if wall := goodput["wall_seconds"]:
        headline += f" {goodput['fraction']:.0%} of its {duration(wall)} went to training."
    details = [_ending(summary), _biggest_loss(goodput), _findings(summary["findings"])]
    if (advice := summary.get("checkpoint_advice") or {}).get("interval_seconds"):
        details.append(advice["message"])
    healthy = status in ("finished", "running") and not summary["findings"]
    tone = "good" if healthy and goodput["fraction"] >= 0.7 else "warn"
    return Verdict(
        headline, list(filter(None, details)), "bad" if status in ("failed", "lost") else tone
    )


def _ending(summary: dict[str, Any]) -> str:
    last = summary["history"][-1] if summary["history"] else {}
    if last.get("error"):
        return f"It raised {str(last['error']).rstrip('.')}."
    if summary["status"] == "lost":
        return "It left no end record: it was killed, or it can no longer write its log."
    if last.get("stop_reason") == "nonfinite":
        return "It was stopped because a metric was no longer finite."
    if last.get("stop_reason") not in (None, "max_steps", "data_exhausted", "preempted"):
        return f"It was asked to stop: {last['stop_reason']}."
    return ""


def _biggest_loss(goodput: dict[str, Any]) -> str:
    losses = {name: value for name, value in goodput["seconds"].items() if name != "productive"}
    name, wall = max(losses, key=losses.__getitem__), goodput["wall_seconds"]
    if not wall or losses[name] < _NOTABLE_SHARE * wall:
        return ""
    words, advice = _LOSSES.get(name, (f"the span {name!r}", ""))
    cost = f"{duration(losses[name])} ({losses[name] / wall:.0%})"
    return f"The biggest loss is {words}, {cost}. {advice}".rstrip()


def _findings(findings: list[dict[str, Any]]) -> str:
    if not findings:
        return ""
    if len(findings) == 1:
        return f"One finding: {findings[0]['message']}"
    return f"The costliest of {len(findings):,} findings: {findings[0]['message']}"


def finding_place(finding: dict[str, Any], processes: int) -> str:
    """Such as `steps 41-90, process 2, 3 times`."""
    first, last, count = finding.get("step"), finding.get("last_step"), finding.get("count", 1)
    parts = []
    if first is not None:
        parts.append(f"step {first}" if last in (None, first) else f"steps {first}-{last}")
    if processes > 1 and finding.get("process") is not None:
        parts.append(f"process {finding['process']}")
    if count != 1:
        parts.append(f"{count} times")
    return ", ".join(parts)


def attempt_steps(attempt: dict[str, Any]) -> str:
    start, last = attempt["start_step"], attempt["last_step"]
    return "none" if start is None or last <= start else f"{start + 1}-{last}"
