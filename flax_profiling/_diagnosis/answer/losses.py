"""What a job's goodput, restarts and captures show of lost time, with no detector's help."""

import contextlib
from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

from flax_profiling._diagnosis.rules import kind_of
from flax_profiling._diagnosis.rules.host_wastes import SHORT_STEP_SECONDS
from flax_profiling._job.compare import typical_capture
from flax_profiling._job.phrases import counted, duration

# For each category of badput: what it is called in a sentence, and what to try.
WORDS = {
    "startup": ("starting up", "This is paid once an attempt, so it shrinks in a longer job."),
    "compile": ("compiling", "JAX's persistent compilation cache spares a restart most of it."),
    "data_wait": ("waiting for data", "Make each batch cheaper, or add loader workers."),
    "checkpoint_save": ("saving checkpoints", "Save less often, or to faster storage."),
    "checkpoint_restore": ("restoring checkpoints", "Keep them on faster storage."),
    "profiler": ("starting and stopping the profiler", "Capture fewer or shorter windows."),
    "eval": ("evaluating", "Evaluate less often, or on less data."),
    "lost_work": ("steps that had to be done again", "Save checkpoints more often."),
    "downtime": ("downtime between attempts", "Have the job restarted sooner when it dies."),
    "other_programs": ("other programs and the work after them", "Do those less often."),
    "after_training": ("what the script does after its last step", "This is paid once."),
    "other": ("host work between steps", "Wrap parts of the loop in run.span(name) to find it."),
}
# What an attempt pays once, and what restarts add. None of it is the pace of the steps.
_STARTING = ("startup", "compile", "checkpoint_restore")
ONCE = (*_STARTING, "downtime", "after_training", "memory_examination")
SHORT_STEP_FIX = (
    "Steps under 1 ms are too short to search for a line, and calling them is much of their cost. "
    "Do several updates in one call with lax.scan, or use a larger batch."
)
ENOUGH_STEPS = 10
_NOTABLE_SHARE = 0.1
NOTABLE_SECONDS = 1.0
_NOTABLE_COLLECTIVES = 0.3


class Action(NamedTuple):
    # The kind of a finding, a category of goodput, or `restarts`.
    kind: str
    # Such as `1.7 times faster`. May be empty.
    gain: str
    cause: str
    fix: str
    # `file.py:LINE`, if there is a line to change.
    where: str = ""
    speedup: float = 1.0

    @property
    def text(self) -> str:
        return " ".join(filter(None, (self.gain and f"{self.gain}:", self.cause, self.fix)))

    @property
    def is_about_speed(self) -> bool:
        return self.speedup > 1 or kind_of(self.kind).is_waste


def faster(speedup: float) -> str:
    if speedup < 1.095:
        return f"{speedup - 1:.0%} faster"
    return f"{speedup:.{1 if speedup < 9.95 else 0}f} times faster"


def _loss(kind: str, cause: str, fix: str, speedup: float) -> Action:
    return Action(kind, f"Up to {faster(speedup)}", cause, fix, speedup=speedup)


def notable(summary: dict[str, Any]) -> Iterator[Action]:
    if hang_of(summary):  # It is no habit of the steps.
        return
    steady = steady_seconds(summary)
    for name, seconds in summary["goodput"]["seconds"].items():
        if _recurs(name, summary) and seconds >= max(NOTABLE_SECONDS, _NOTABLE_SHARE * steady):
            words, fix = WORDS.get(name, (f"the span {name!r}", "Run it less often, or faster."))
            if name == "other" and has_short_steps(summary):
                fix = SHORT_STEP_FIX
            cause = f"{seconds / steady:.0%} of the time after start-up went to {words}."
            # Its cause is not known, and may cost time in other categories too.
            gain, speedup = f"{duration(seconds)} lost", speedup_without(seconds, summary)
            yield Action(name, gain, cause, fix, speedup=speedup)

    cost, wall = restart_seconds(summary), summary["goodput"]["wall_seconds"]
    if cost >= max(NOTABLE_SECONDS, _NOTABLE_SHARE * wall):
        speedup = _speedup(cost, wall)
        yield _loss("restarts", restart_sentence(summary), _restart_fix(summary), speedup)

    steps, shares = capture_shares(summary)
    # CPU devices also wait for each other's cores, and `collective_bound` has told that apart.
    capture = typical_capture(summary["captures"])
    is_judged = capture and capture["summary"].get("platform") == "cpu" and summary["program"]
    if (share := shares.get("collectives", 0.0)) >= _NOTABLE_COLLECTIVES and not is_judged:
        cause = f"In the capture of {steps}, devices spent {share:.0%} of the time in collectives."
        fix = "Shard so that less crosses devices, or give each device a larger batch."
        yield _loss("collectives", cause, fix, _speedup(share, 1.0))


def has_short_steps(summary: dict[str, Any]) -> bool:
    return bool(0 < (summary["step_interval_seconds"]["mean"] or 0) < SHORT_STEP_SECONDS)


def _recurs(name: str, summary: dict[str, Any]) -> bool:
    if name == "profiler":
        return bool(len(summary["captures"]) > summary["attempts"])
    if name == "checkpoint_save" and summary["checkpoint_advice"]["saves"] <= summary["attempts"]:
        return False
    # With no step there is no pace to gain, and the wait of a job that died early is no habit.
    least = ENOUGH_STEPS if summary["status"] == "failed" else 2
    return name not in ("productive", "lost_work", *ONCE) and summary["step"] >= least


def steady_seconds(summary: dict[str, Any]) -> float:
    """The job's time without what each attempt pays once."""
    seconds = summary["goodput"]["seconds"]
    again = sum(f["cost_seconds"] for f in summary["findings"] if f["kind"] == "recompile")
    once = sum(seconds.get(name, 0.0) for name in ONCE) - min(max(again, 0.0), seconds["compile"])
    return max(0.0, float(summary["goodput"]["wall_seconds"] - once))


def of_the_job(speedup: float, summary: dict[str, Any], unless: Collection[str]) -> float:
    """What a gain of the steps is to a job that also saves, evaluates and has spans of its own."""
    seconds, steady = summary["goodput"]["seconds"], steady_seconds(summary)
    beside = set(seconds) - {"data_wait", "other", "profiler", *unless}
    kept = sum(seconds[name] for name in beside if _recurs(name, summary))
    return _speedup((steady - kept) * (1 - 1 / speedup), steady)


def stepping_share(summary: dict[str, Any]) -> float:
    """The share of the time after start-up that steps took, kept or lost."""
    seconds, steady = summary["goodput"]["seconds"], steady_seconds(summary)
    return min(1.0, float(seconds["productive"] + seconds["lost_work"]) / steady) if steady else 0.0


def speedup_without(seconds: float, summary: dict[str, Any], of_the_whole: bool = False) -> float:
    steady, wall = steady_seconds(summary), summary["goodput"]["wall_seconds"]
    return _speedup(seconds, wall if of_the_whole or seconds >= steady else steady)


def _speedup(part: float, whole: float) -> float:
    return 1 / max(0.01, 1 - part / whole) if whole else 1.0


def restart_seconds(summary: dict[str, Any]) -> float:
    return float(sum(attempt["cost_seconds"] for attempt in _restarted(summary)))


def _restarted(summary: dict[str, Any]) -> list[dict[str, Any]]:
    """The costly ends of attempts. What a NaN has cost is told with the NaN."""
    costly = (attempt for attempt in summary["history"] if attempt.get("cost_seconds"))
    return [attempt for attempt in costly if not ended_on_nan(attempt)]


def ended_on_nan(attempt: dict[str, Any]) -> bool:
    return attempt.get("stop_reason") == "nonfinite" or attempt.get("nonfinite_step") is not None


def hang_of(summary: dict[str, Any]) -> dict[str, Any] | None:
    """The hang that the job is in, or that it has ended in."""
    hangs = (finding for finding in summary["findings"] if finding["kind"] == "hang")
    return next((each for each in hangs if kind_of("hang").ends_the_job(each, summary)), None)


def restart_sentence(summary: dict[str, Any]) -> str:
    """Such as `2 kills cost 19.00 s of the job's 29.00 s: ...`, or nothing."""
    if not (costly := _restarted(summary)):
        return ""
    nouns = {"lost": "kill", "failed": "failure", "preempted": "preemption"}
    kinds = {nouns.get(attempt["status"], "restart") for attempt in costly}
    what = counted(len(costly), kinds.pop() if len(kinds) == 1 else "restart")
    parts, wall = _restart_parts(summary), summary["goodput"]["wall_seconds"]
    cost = sum(parts.values())
    named = (f"{duration(part)} {words}" for words, part in parts.items() if part >= 0.005 * cost)
    return f"{what} cost {duration(cost)} of the job's {duration(wall)}: {', '.join(named)}."


def _restart_parts(summary: dict[str, Any]) -> dict[str, float]:
    seconds, cost = summary["goodput"]["seconds"], restart_seconds(summary)
    down = min(seconds["downtime"], cost)
    lost = min(seconds["lost_work"], cost - down)  # Any more came after a NaN.
    return {"of lost steps": lost, "of downtime": down, "to start again": cost - lost - down}


def _restart_fix(summary: dict[str, Any]) -> str:
    lost, down, starting = _restart_parts(summary).values()
    if lost >= max(down, starting):
        advice = summary["checkpoint_advice"]
        return str(advice["message"] if advice["interval_seconds"] else WORDS["lost_work"][1])
    if down >= starting:
        return WORDS["downtime"][1]
    seconds = summary["goodput"]["seconds"]
    # The cache is no cure for a step that compiles again and again.
    recompiles = any(finding["kind"] == "recompile" for finding in summary["findings"])
    fixes = {
        "startup": "Shorten what the script does before its first step.",
        "compile": "" if recompiles else "Turn on JAX's persistent compilation cache.",
        "checkpoint_restore": "Keep the checkpoints on faster storage.",
    }
    return fixes[max(filter(fixes.get, fixes), key=seconds.get)]


def capture_shares(
    summary: dict[str, Any], at_usual_pace: bool = False
) -> tuple[str, dict[str, float]]:
    """The steps of the most telling capture, in words, and the shares of its devices' time.

    `at_usual_pace` leaves out idling that other steps lack, such as a compile in the capture.
    """
    capture = typical_capture(summary["captures"])
    split = capture["summary"].get("split_us") if capture else None
    if not capture or not isinstance(split, dict):
        return "", {}
    times = {k: v for k, v in split.items() if isinstance(v, int | float) and v > 0}
    if at_usual_pace and "idle" in times:
        busy = sum(times.values()) - times["idle"]
        with contextlib.suppress(KeyError, TypeError):  # The capture or the pace is incomplete.
            pace, devices = summary["step_interval_seconds"]["mean"], capture["summary"]["devices"]
            usual = (capture["last_step"] - capture["first_step"] + 1) * devices * pace * 1e6
            times["idle"] = min(times["idle"], max(1e-9, usual - busy))
    steps = f"steps {capture['first_step']}-{capture.get('last_step')}"
    return steps, {name: time / sum(times.values()) for name, time in times.items()}
