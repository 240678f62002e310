"""Whether one job's steps are slower than another's, and what else differs between them."""

import itertools
import json
import statistics
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from flax_profiling._analysis import goodput
from flax_profiling._analysis.metrics import median_value, recent_rows
from flax_profiling._analysis.noise import MIN_STEPS, estimate_change
from flax_profiling._analysis.summary import summarize
from flax_profiling._log.reader import RunLog

_WARM_UP_STEPS = 2
_MAX_CHANGED = 10
# A job does not pass as unchanged while noise could hide this much beyond the threshold.
_TOO_WIDE = 0.1
_SETTINGS = ("config", "versions", "flags", "devices")
_TOKENS = "perf/per_device_tokens_per_sec"


@dataclass(frozen=True)
class Side:
    """What is compared of one job."""

    summary: dict[str, Any]
    manifest: dict[str, Any]
    step_seconds: list[float]
    figures: dict[str, float | None]


def measure(log: RunLog, runs: list[str]) -> Side:
    summary, attempts = summarize(log, runs), goodput.replay_all(log)
    count = sum(len(attempt.steps) for attempt in attempts)
    if not count:
        raise ValueError(f"{log.store.url} has no finished step, so there is nothing to compare.")
    traced = {n for c in summary["captures"] for n in range(c["first_step"], c["last_step"] + 1)}
    steady = [
        seconds
        for attempt in attempts
        for step, seconds in zip(attempt.steps, attempt.step_seconds, strict=True)
        if step >= attempt.steps[0] + _WARM_UP_STEPS and step not in traced
    ]
    seconds = summary["goodput"]["seconds"]
    done = count + summary["goodput"]["lost_steps"]
    busy = seconds["productive"] + seconds["lost_work"] + seconds["data_wait"]
    figures = {
        "step_time_seconds": (
            statistics.median(steady) if steady else summary["step_time_seconds"]["median"]
        ),
        "p95_step_time_seconds": summary["step_time_seconds"]["p95"],
        "data_wait_per_step_seconds": seconds["data_wait"] / done,
        "steps_per_second": done / busy if busy else None,
        "per_device_tokens_per_second": median_value(recent_rows(log), _TOKENS),
        "compile_seconds": seconds["compile"],
        "goodput": summary["goodput"]["fraction"],
    }
    return Side(summary, log.manifest(log.attempts[-1]), steady, figures)


def compare(base: Side, new: Side, threshold: float) -> dict[str, Any]:
    """docs/cli.md describes the result. `threshold` is a fraction."""
    verdict, message, change = _judge(base.step_seconds, new.step_seconds, threshold)
    return {
        "verdict": verdict,
        "regression": verdict == "slower",
        "message": message,
        "threshold": threshold,
        "step_time_change": change,
        "base": _describe(base),
        "new": _describe(new),
        "ops": _changed(base, new, "ops", "name"),
        "modules": _changed(base, new, "modules", "path"),
        "differences": {
            part: _differences(base.manifest.get(part), new.manifest.get(part), part)
            for part in _SETTINGS
        },
    }


def _judge(
    base: Sequence[float], new: Sequence[float], threshold: float
) -> tuple[str, str, dict[str, float] | None]:
    if min(len(base), len(new)) < MIN_STEPS:
        message = (
            f"Too few steps to judge: {len(base)} and {len(new)} outside warm-up and captures, "
            f"and each job needs {MIN_STEPS}. Train for longer."
        )
        return "too_few_steps", message, None
    change = estimate_change(base, new)
    found = f"Step time changed by {change.estimate:+.1%} ({change.low:+.1%} to {change.high:+.1%})"
    limit = f"the {100 * threshold:g}% threshold"
    if change.estimate > threshold and change.low > 0:
        verdict, message = "slower", f"Regression. {found}, which is above {limit}."
    elif change.estimate < -threshold and change.high < 0:
        verdict, message = "faster", f"Faster. {found}."
    elif abs(change.estimate) > threshold or change.high > threshold + _TOO_WIDE:
        verdict = "noisy"
        message = f"Too noisy to tell. {found}. Train for longer, or on a quieter machine."
    else:
        verdict, message = "same", f"No regression. {found}, which is within {limit}."
    return verdict, message, change._asdict()


def _describe(side: Side) -> dict[str, Any]:
    identity = {key: side.summary[key] for key in ("name", "directory", "status", "step")}
    return {**identity, "steps_compared": len(side.step_seconds), **side.figures}


def _changed(base: Side, new: Side, table: str, label: str) -> list[dict[str, Any]]:
    """The rows of a trace summary's table whose time changed most. None is a row not listed."""
    before, after = (_per_step(side, table, label) for side in (base, new))
    if not before or not after:
        return []
    changes = {name: after.get(name, 0.0) - before.get(name, 0.0) for name in before | after}
    names = sorted(changes, key=lambda name: -abs(changes[name]))[:_MAX_CHANGED]
    return [
        {label: name, "base_us": before.get(name), "new_us": after.get(name)}
        for name in names
        if changes[name]
    ]


def _per_step(side: Side, table: str, label: str) -> dict[str, float]:
    """Microseconds for each step and device, since the two captures may differ in both."""
    capture = typical_capture(side.summary["captures"])
    if capture is None:
        return {}
    trace = capture["summary"]
    parts = (capture["last_step"] - capture["first_step"] + 1) * trace.get("devices", 1)
    times: dict[str, float] = {}
    for row in trace.get(table, ()):
        times[row[label]] = times.get(row[label], 0.0) + row["total_us"] / max(1, parts)
    return times


def typical_capture(captures: list[dict[str, Any]]) -> dict[str, Any] | None:
    """The latest capture with a trace summary, passing over those of anomalies if it can."""
    usable = [c for c in captures if isinstance(c.get("summary"), dict) and c["summary"].get("ops")]
    return max(reversed(usable), key=lambda c: c.get("trigger") != "anomaly", default=None)


def _differences(base: Any, new: Any, name: str) -> list[dict[str, Any]]:
    """A side that lacks the key is left out of its entry, since null is a value."""
    sides = {"base": dict(flatten(base, name)), "new": dict(flatten(new, name))}
    if name == "flags":
        sides = {side: dict(_each_flag(values)) for side, values in sides.items()}
    entries = []
    for key in sorted(set(itertools.chain(*sides.values()))):
        values = {side: known[key] for side, known in sides.items() if key in known}
        if len(values) == 1 or json.dumps(values["base"]) != json.dumps(values["new"]):
            entries.append({"key": key, **values})
    return entries


def _each_flag(variables: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    for variable, text in variables.items():
        for flag in str(text).split():
            name, has_value, value = flag.partition("=")
            yield f"{variable} {name}", value if has_value else "true"


def flatten(tree: Any, name: str, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Nested mappings as dotted keys. A value that is no mapping goes under `name`."""
    if isinstance(tree, dict) and (tree or not prefix):
        for key, value in tree.items():
            yield from flatten(value, name, f"{prefix}{key}.")
    elif prefix or tree is not None:
        yield prefix[:-1] or name, tree
