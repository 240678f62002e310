"""The findings and captures of all processes, merged."""

import math
from collections.abc import Iterable
from typing import Any

from flax_profiling._log.layout import Event

# Every process runs the same program, so each reports these. One entry stands for all.
_SEEN_BY_ALL = ("recompile", "nonfinite", "bad_metric", "many_metrics", "implausible_mfu")


def findings(notes: Iterable[Event]) -> list[dict[str, Any]]:
    """One entry for each finding, the costliest first. A later record updates an earlier one."""
    latest: dict[str, dict[str, Any]] = {}
    for note in notes:
        if note["type"] == "finding" and _has(note, kind=str, message=str, cost_seconds=float):
            identity = repr([note.get(key) for key in ("attempt", "process", "kind", "key")])
            latest[identity] = {k: v for k, v in note.items() if k not in ("type", "key")}
    merged: dict[str, dict[str, Any]] = {}
    for identity, finding in latest.items():
        if finding["kind"] in _SEEN_BY_ALL:
            identity = repr([finding.get(key) for key in ("attempt", "kind", "step", "message")])
        first = merged.setdefault(identity, finding)
        if first is not finding:
            first["process_count"] = first.get("process_count", 1) + 1
    return sorted(merged.values(), key=lambda finding: -finding["cost_seconds"])


def captures(notes: Iterable[Event], url: str) -> list[dict[str, Any]]:
    """One entry for each capture folder, with the files of every process."""
    merged: dict[str, dict[str, Any]] = {}
    for note in notes:
        if note["type"] == "capture" and _has(note, name=str, first_step=int, files=list):
            fields = {k: v for k, v in note.items() if k not in ("type", "process")}
            capture = merged.setdefault(note["name"], {**fields, "files": []})
            capture["files"] += [f"{url}/{path}" for path in note["files"]]
        elif note["type"] == "trace_summary" and _has(note, name=str) and note["name"] in merged:
            for key in ("summary", "summary_error"):
                if key in note:
                    merged[note["name"]].setdefault(key, note[key])
    return sorted(merged.values(), key=lambda capture: capture["name"])


def _has(note: Event, **types: type) -> bool:
    return all(
        isinstance(value := note.get(key), kind)
        and (not isinstance(value, float) or math.isfinite(value))
        for key, kind in types.items()
    )
