"""Chooses, from a job's summary, the few things that are most worth doing."""

import math
from collections import defaultdict
from typing import Any

from flax_profiling._diagnosis.answer import losses
from flax_profiling._diagnosis.answer.losses import Action
from flax_profiling._diagnosis.rule import DRIFT_SECONDS
from flax_profiling._diagnosis.rules import kind_of
from flax_profiling._diagnosis.rules.host_causes import WORK_GAIN
from flax_profiling._diagnosis.steps import HOST_CAUSES
from flax_profiling._job.phrases import byte_size, duration

# A finding whose cost is below this share of the steps' time is listed, and not recommended.
_NOTABLE_FINDING = 0.02
_MOST_OF_IT = 0.75
_BOUNDS = {"estimate": "", "at_least": "At least "}
# Where goodput books the time that a slow step lost in each phase.
_CATEGORIES = {"data": "data_wait", "between_steps": "other"}
# Until its attempt ends, a finding's last step is stored up to this late.
_LAG_SECONDS = 20.0
# The order of actions, before their gains are compared.
_FATAL, _HARMFUL, _FASTER, _SMALLER, _OTHER = range(5)

Finding = dict[str, Any]


def all_advice(summary: dict[str, Any]) -> list[Action]:
    """What ends or harms the job, then what gains the most speed, then the most memory."""
    ranked, explained = [], set[str]()
    told: defaultdict[str, float] = defaultdict(float)
    for group in _by_cause(summary):
        if entry := _from_findings(group, summary):
            ranked.append(entry)
            explained.update(kind_of(group[0]["kind"]).explains)
            if name := _CATEGORIES.get(str(group[0].get("phase"))):
                told[name] += _cost(group)
    seconds = summary["goodput"]["seconds"]
    explained.update(name for name in told if told[name] >= _MOST_OF_IT * seconds[name])
    unexplained = (loss for loss in losses.notable(summary) if loss.kind not in explained)
    ranked += [((_FASTER, -loss.speedup), loss) for loss in unexplained]
    # Deleting a read is quick and sure, and hides the host's work as well as a thread would.
    if any(each.kind == "host_sync" and each.speedup > WORK_GAIN for _, each in ranked):
        ranked = [((_FASTER, -WORK_GAIN) if a.kind == "host_bound" else at, a) for at, a in ranked]
    ranked.sort(key=lambda entry: entry[0])
    return [action for _, action in ranked]


def line_of(finding: Finding) -> str:
    return "" if (where := finding.get("where") or "") in HOST_CAUSES else str(where)


def _by_cause(summary: dict[str, Any]) -> list[list[Finding]]:
    """Processes, attempts and repeats each store a finding of their own for one cause."""
    groups: defaultdict[tuple[str, ...], list[Finding]] = defaultdict(list)
    for finding in summary["findings"]:
        is_over = finding.get("recovered_at") and not finding.get("after_restart")
        if not (is_over or _is_mended(finding, summary["history"])):
            what = str(finding.get("function") or finding.get("phase") or "")
            cause = finding["kind"], line_of(finding) or what
            if finding["kind"] in ("crash", "step_failed"):  # The second leads to the first.
                cause = "failure", ""
            groups[cause].append(finding)
    return list(groups.values())


def _is_mended(finding: Finding, history: list[dict[str, Any]]) -> bool:
    """Whether a later attempt trained for long enough to have found it again, had it been there."""
    own = next((a for a in reversed(history) if a["attempt"] == finding.get("attempt")), None)
    promises = number_in(finding, "expected_speedup") or number_in(finding, "expected_bytes")
    is_a_cost = finding["cost_seconds"] and not (promises or kind_of(finding["kind"]).is_waste)
    if own is None or own is history[-1] or is_a_cost:
        return False
    if finding["kind"] == "data_not_resumed":
        return False  # What the job has trained on stays in its weights.
    steps_to_find = max(0.0, number_in(finding, "step") - (own["start_step"] or 0))
    seconds_to_find = number_in(finding, "time") - own["start_time"]
    return any(
        later["attempt"] > own["attempt"]
        and later["last_step"] - (later["start_step"] or 0) > 2 * steps_to_find
        and later["end_time"] - later["start_time"] > 2 * seconds_to_find
        for later in reversed(history)
    )


def _from_findings(
    group: list[Finding], summary: dict[str, Any]
) -> tuple[tuple[int, float], Action] | None:
    """The action for one cause, and its place in the order."""
    finding = max(
        group,
        # Of two about a lack of memory, the one that says what would fit says more.
        key=lambda f: (
            number_in(f, "attempt"),
            _cost([f]),
            number_in(f, "expected_speedup"),
            ("fitting_batch" in f, f["kind"] == "crash"),
        ),
    )
    kind, where, cause = finding["kind"], line_of(finding), finding["message"]
    if where not in cause:
        cause = f"{cause.rstrip('.')} ({where})."
    if kind == "slow_step" and (count := number_in(finding, "count")) > 1:
        cause += f" That happened {count:,.0f} times."
    action = Action(kind, "", cause, str(finding.get("advice") or ""), where)
    speedup, spared = number_in(finding, "expected_speedup"), number_in(finding, "expected_bytes")
    if kind_of(kind).ends_the_job(finding, summary):
        job = "a longer job" if summary["status"] == "finished" else "the job"
        return (_FATAL, -_cost(group)), action._replace(gain=f"To keep {job} alive")
    saved = max((kept["step"] for kept in summary["checkpoints"]), default=0)
    has_saved_since = kind == "checkpoint_failed" and saved > number_in(finding, "last_step")
    if kind_of(kind).is_harm and not has_saved_since:
        return (_HARMFUL, 0.0), action._replace(gain="To protect its result")
    if speedup >= 1.005 and not _has_passed(group, summary):
        bound = _BOUNDS.get(str(finding.get("speedup_is")), "Up to ")
        whole = losses.of_the_job(speedup, summary, unless=kind_of(kind).explains)
        gain = bound + losses.faster(speedup if bound == "Up to " else whole)
        gain += f", and {byte_size(spared)} less memory" if spared > 0 else ""
        return (_FASTER, -whole), action._replace(gain=gain, speedup=whole)
    if spared > 0:
        return (_SMALLER, -spared), action._replace(gain=f"{byte_size(spared)} less memory")
    cost = _cost(group)
    if cost > 0:
        is_once = kind in ("slow_compile", "recompile") and number_in(finding, "count") < 2
        speedup = losses.speedup_without(cost, summary, of_the_whole=is_once)
        is_noise = kind in ("slow_step", "slowdown") and cost < losses.NOTABLE_SECONDS
        if 1 - 1 / speedup >= _NOTABLE_FINDING and not is_noise:
            # The ratio only ranks it. What the steps would take after the fix was not measured.
            rank = 1 if kind == "slowdown" and cost < DRIFT_SECONDS else speedup
            return (_FASTER, -rank), action._replace(gain=f"{duration(cost)} lost", speedup=speedup)
    if kind_of(kind).is_waste and not _has_passed(group, summary):
        return (_FASTER, -WORK_GAIN), action  # A known cause comes before a little lost time.
    return None if cost > 0 or speedup else ((_OTHER, 0.0), action)


def _has_passed(group: list[Finding], summary: dict[str, Any]) -> bool:
    """Whether it was absent from most of the steps since it began."""
    first = min(number_in(finding, "step") for finding in group)
    last = max(number_in(finding, "last_step") or summary["step"] for finding in group)
    if summary["status"] in ("running", "lost"):
        last += _LAG_SECONDS / (summary["step_interval_seconds"]["mean"] or math.inf)
    return kind_of(group[0]["kind"]).may_end and last - first < (summary["step"] - first) / 2


def _cost(group: list[Finding]) -> float:
    """Processes lose their time side by side, so it does not add up over them."""
    by_process: defaultdict[str, float] = defaultdict(float)
    for finding in group:
        by_process[str(finding.get("process"))] += finding["cost_seconds"]
    return max(by_process.values(), default=0.0)


def number_in(finding: Finding, key: str) -> float:
    """0 for what is missing or damaged."""
    value = finding.get(key)
    return float(value) if isinstance(value, int | float) and math.fabs(value) < 1e30 else 0.0
