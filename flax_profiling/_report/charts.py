"""The data that the page's script draws."""

import math
from collections import Counter
from typing import Any

from flax_profiling._analysis import goodput
from flax_profiling._analysis.table import printable, shorten
from flax_profiling._log.layout import loss_key
from flax_profiling._log.reader import RunLog
from flax_profiling._report.curves import metric_curves
from flax_profiling._report.lanes import Lane, draw_lane, slots_of
from flax_profiling._report.processes import Process

_MAX_MARKS = 500
_STEP_TIME = "perf/step_time_seconds"


def chart_data(log: RunLog, summary: dict[str, Any], shown: list[Process]) -> dict[str, Any]:
    slots = slots_of(summary["history"])
    lanes = [draw_lane(process.log, slots, len(shown)) for process in shown]
    first, categories = lanes[0], _categories(lanes)
    curves, left_out = metric_curves(log)
    curves.pop(_STEP_TIME, None)
    loss = loss_key(curves)
    keys = sorted(curves, key=lambda key: (key != loss, not key.startswith("eval/")))
    return {
        "categories": [{"name": printable(name), "style": style_of(name)} for name in categories],
        "attempts": [
            {"number": s.attempt, "status": printable(s.status), "start": s.start, "end": s.end}
            for s in slots
        ],
        "lanes": [
            {
                "name": printable(process.log.run),
                "index": process.index,
                "cells": lane.packed(categories),
            }
            for process, lane in zip(shown, lanes, strict=True)
        ],
        "stepTime": first.step_time.points(),
        "metrics": [{"key": printable(key), **curves[key].points()} for key in keys],
        "metricsLeftOut": left_out,
        "marks": _marks(summary, first.checkpoints),
    }


def style_of(category: str) -> str:
    """The CSS name of a category's colour. A span's name is the user's, so it never becomes one."""
    return category if category in goodput.CATEGORIES else f"span{sum(map(ord, category)) % 3}"


def _categories(lanes: list[Lane]) -> list[str]:
    seconds: Counter[str] = Counter()
    for lane in lanes:
        for _, _, cell in lane.cells:
            seconds.update(cell)
    spans = sorted(set(seconds) - set(goodput.CATEGORIES))
    return [name for name in goodput.CATEGORIES if name in seconds] + spans


def _marks(summary: dict[str, Any], checkpoints: list[int]) -> list[dict[str, Any]]:
    marks = []

    def add(kind: str, first: object, last: object, text: str) -> None:
        if isinstance(first, int):
            last = last if isinstance(last, int) else first
            marks.append({"kind": kind, "x": first, "to": last, "text": printable(text)})

    for step in _spread(checkpoints):
        add("checkpoint", step, step, f"Checkpoint {step}")
    for capture in _spread(summary["captures"]):
        first, last = capture["first_step"], capture.get("last_step")
        add("capture", first, last, f"Capture of steps {first}-{last} ({capture.get('trigger')})")
    for attempt in _spread(summary["history"][1:]):
        step = attempt["start_step"]
        add("restart", step, step, f"Attempt {attempt['attempt']} starts from step {step}")
    for finding in summary["findings"][:_MAX_MARKS]:
        text = shorten(f"{finding['kind']}: {finding['message']}", 200)
        add("finding", finding.get("step"), None, text)
    return marks


def _spread(items: list[Any]) -> list[Any]:
    """At most `_MAX_MARKS`, evenly spaced and with the last."""
    return items[:: -max(1, math.ceil(len(items) / _MAX_MARKS))]
