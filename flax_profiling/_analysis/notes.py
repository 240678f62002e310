"""The findings and captures of all processes, merged."""

import math
from collections.abc import Iterable
from typing import Any

from flax_profiling._log.layout import Event


def findings(notes: Iterable[Event]) -> list[dict[str, Any]]:
    """One entry for each finding, the costliest first. A later record updates an earlier one."""
    latest: dict[str, dict[str, Any]] = {}
    for note in notes:
        if note["type"] == "finding" and _has(note, kind=str, message=str, cost_seconds=float):
            identity = repr([note.get(key) for key in ("attempt", "process", "kind", "key")])
            latest[identity] = {k: v for k, v in note.items() if k not in ("type", "key")}
    return sorted(latest.values(), key=lambda finding: -finding["cost_seconds"])


def captures(notes: Iterable[Event], url: str) -> list[dict[str, Any]]:
    """One entry for each capture folder, with the files of every process."""
    merged: dict[str, dict[str, Any]] = {}
    for note in notes:
        if note["type"] == "capture" and _has(note, name=str, first_step=int, files=list):
            fields = {k: v for k, v in note.items() if k not in ("type", "process")}
            capture = merged.setdefault(note["name"], {**fields, "files": []})
            capture["files"] += [f"{url}/{path}" for path in note["files"]]
        elif note["type"] == "trace_summary" and _has(note, name=str) and note["name"] in merged:
            merged[note["name"]].setdefault("summary", note.get("summary"))
    return sorted(merged.values(), key=lambda capture: capture["name"])


def _has(note: Event, **types: type) -> bool:
    return all(
        isinstance(value := note.get(key), kind)
        and (not isinstance(value, float) or math.isfinite(value))
        for key, kind in types.items()
    )
