"""Fills the templates."""

import base64
import functools
import hashlib
import json
from datetime import UTC, datetime
from importlib import resources
from typing import Any

import jinja2
from markupsafe import Markup

from flax_profiling._analysis.compare import flatten, typical_capture
from flax_profiling._analysis.metrics import last_loss, median_value, recent_rows
from flax_profiling._analysis.summary import summarize
from flax_profiling._analysis.table import counted, duration, printable, shorten
from flax_profiling._analysis.verdict import attempt_steps, finding_place, verdict
from flax_profiling._log.reader import RunLog
from flax_profiling._report.charts import chart_data, style_of
from flax_profiling._report.processes import read_processes, worth_a_lane

# Each reads on a light and on a dark background.
COLOURS = {
    "productive": "#2fa37c",
    "startup": "#8fa3bf",
    "compile": "#8b6fd6",
    "data_wait": "#f0a030",
    "checkpoint_save": "#3f86e0",
    "checkpoint_restore": "#72c3ee",
    "profiler": "#df7cc4",
    "eval": "#c2c23a",
    "lost_work": "#e2504c",
    "downtime": "#5b6372",
    "other": "#c3b9a8",
    "span0": "#a9713c",
    "span1": "#1f7f92",
    "span2": "#a8447a",
}
_TONES = {"good": COLOURS["productive"], "warn": COLOURS["data_wait"], "bad": COLOURS["lost_work"]}
_SCRIPTS = ("uplot/uPlot.iife.min.js", "common.js", "timeline.js", "curves.js")


def render_page(log: RunLog, runs: list[str]) -> str:
    context = _overview(log, runs)
    summary = context["summary"]
    manifest = log.manifest(log.attempts[-1])
    processes = read_processes(log.store, runs, summary)
    licence = f"/*! uPlot\n{_static('uplot/LICENSE')}*/\n"
    script = licence + "\n".join(map(_static, _SCRIPTS))
    return _template("page.html").render(
        context,
        processes=processes,
        data=chart_data(log, summary, worth_a_lane(processes, summary)),
        capture=typical_capture(summary["captures"]),
        config=list(flatten(manifest.get("config"), "config")),
        environment=[
            pair
            for part in ("devices", "versions", "flags", "argv")
            for pair in flatten({part: manifest[part]} if manifest.get(part) else None, part)
        ],
        made=datetime.now(UTC).timestamp(),
        style=Markup(_static("uplot/uPlot.min.css") + _static("report.css")),
        script=Markup(script),
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )


def render_compact(log: RunLog, runs: list[str]) -> str:
    """Has no script and no style sheet, so that it shows in an untrusted notebook too."""
    return _template("compact.html").render(_overview(log, runs))


def _overview(log: RunLog, runs: list[str]) -> dict[str, Any]:
    summary = summarize(log, runs)
    seconds, words = summary["goodput"]["seconds"], verdict(summary)
    names = sorted(filter(seconds.get, seconds), key=lambda k: (k != "productive", -seconds[k]))
    wall = summary["goodput"]["wall_seconds"]
    return {
        "summary": summary,
        "verdict": words,
        "tone": _TONES[words.tone],
        "tiles": _tiles(log, summary),
        "breakdown": [(k, seconds[k], seconds[k] / wall, COLOURS[style_of(k)]) for k in names],
        "colours": COLOURS,
    }


def _tiles(log: RunLog, summary: dict[str, Any]) -> list[tuple[str, str]]:
    rows, times = recent_rows(log), summary["step_time_seconds"]
    tokens = median_value(rows, "perf/per_device_tokens_per_sec")
    figures = [
        ("Goodput", summary["goodput"]["fraction"], "{:.1%}".format),
        ("Step time, median", times["median"], duration),
        ("Step time, p95", times["p95"], duration),
        ("Last loss", last_loss(rows), "{:.4g}".format),
        ("Tokens/s a device", tokens, "{:,.0f}".format),
        ("MFU", median_value(rows, "perf/mfu"), "{:.1%}".format),
        ("Steps done again", summary["goodput"]["lost_steps"] or None, "{:,}".format),
    ]
    return [(label, show(value)) for label, value, show in figures if value is not None]


def _static(name: str) -> str:
    return resources.files(__package__).joinpath("static", name).read_text("utf-8")


@functools.cache
def _template(name: str) -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__),
        autoescape=True,
        finalize=_as_text,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":"), "allow_nan": False}
    environment.filters.update(
        attempt_steps=attempt_steps,
        counted=counted,
        duration=lambda seconds: "-" if seconds is None else duration(seconds),
        percent="{:.1%}".format,
        place=finding_place,
        setting=lambda v: v if isinstance(v, str) and v else json.dumps(v, ensure_ascii=False),
        shorten=shorten,
        utc=lambda time: f"{datetime.fromtimestamp(time, UTC):%Y-%m-%d %H:%M:%S}",
    )
    return environment.get_template(name)


def _as_text(value: object) -> object:
    """Writes out what escaping leaves: characters that reorder text or cannot be encoded."""
    return value if isinstance(value, Markup) else printable(value)
