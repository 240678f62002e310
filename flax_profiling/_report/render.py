"""The report of one job, and its compact form."""

import statistics
from typing import Any

from flax_profiling._diagnosis.answer.losses import restart_seconds
from flax_profiling._diagnosis.answer.verdict import verdict
from flax_profiling._job import phrases
from flax_profiling._job.compare import flatten, typical_capture
from flax_profiling._job.log.checkpoints import read_record
from flax_profiling._job.log.reader import RunLog
from flax_profiling._job.metrics import last_loss, mean_rate, recent_rows
from flax_profiling._job.summary import summarize
from flax_profiling._job.table import duration, shares
from flax_profiling._job.timeline import timed_steps
from flax_profiling._report.charts import chart_data, style_of
from flax_profiling._report.media import read_media
from flax_profiling._report.page import COLOURS, fill_page, template
from flax_profiling._report.processes import read_processes, worth_a_lane

_LATEST_STEPS = 100
_TONES = {"good": COLOURS["productive"], "warn": COLOURS["data_wait"], "bad": COLOURS["lost_work"]}


def render_page(log: RunLog, runs: list[str]) -> str:
    context = _overview(log, runs)
    summary = context["summary"]
    manifest = log.manifest(log.attempts[-1])
    processes = read_processes(log.store, runs, summary)
    data, logged_once = chart_data(log, summary, worth_a_lane(processes, summary))
    media, media_left_out = read_media(log)
    return fill_page(
        "page.html",
        ("timeline.js", "curves.js", "media.js"),
        **context,
        colours={**COLOURS, "tone": context["tone"]},
        directory=summary["directory"],
        remote=log.store.remote,
        best_metric=summary["checkpoints"] and read_record(log.store).best,
        processes=processes,
        data=data,
        logged_once=logged_once,
        media=media,
        media_left_out=media_left_out,
        program=phrases.program_facts(summary.get("program")),
        capture=typical_capture(summary["captures"]),
        config=list(flatten(manifest.get("config"), "config")),
        environment=[
            pair
            for part in ("devices", "versions", "flags", "argv")
            for pair in flatten({part: manifest[part]} if manifest.get(part) else None, part)
        ],
    )


def render_compact(log: RunLog, runs: list[str]) -> str:
    """Has no script and no style sheet, so that it shows in an untrusted notebook too."""
    return template("compact.html").render(_overview(log, runs))


def _overview(log: RunLog, runs: list[str]) -> dict[str, Any]:
    summary = summarize(log, runs)
    words = verdict(summary)
    return {
        "summary": summary,
        "verdict": words,
        "tone": _TONES[words.tone],
        "tiles": _tiles(log, summary),
        "breakdown": [(*row, COLOURS[style_of(row[0])]) for row in shares(summary["goodput"])],
    }


def _tiles(log: RunLog, summary: dict[str, Any]) -> list[tuple[str, str]]:
    rows, times = recent_rows(log), summary["step_interval_seconds"]
    latest = timed_steps(log.last_records("events", log.attempts[-1]))[-_LATEST_STEPS:]
    # The mean of a whole job would hide that it has become slow.
    now = statistics.fmean(step.interval for step in latest) if latest else None
    mean = times["mean"]
    changed = now and mean and not 1 / 1.2 < now / mean < 1.2
    tokens = mean_rate(rows, "perf/per_device_tokens_per_sec", mean)
    figures = [
        ("Goodput", summary["goodput"]["fraction"], "{:.1%}".format),
        ("Step interval, mean", mean, duration),
        ("Interval, latest steps", now if changed else None, duration),
        ("Interval, p95", times["p95"], duration),
        ("Last loss", last_loss(rows), "{:.4g}".format),
        ("Tokens/s a device", tokens, "{:,.0f}".format),
        ("MFU", mean_rate(rows, "perf/mfu", mean), "{:.1%}".format),
        ("Share of peak FLOP/s", mean_rate(rows, "perf/hfu"), "{:.1%}".format),
        ("Steps done again", summary["goodput"]["lost_steps"] or None, "{:,}".format),
        ("Restarts cost", restart_seconds(summary) or None, duration),
    ]
    return [(label, show(value)) for label, value, show in figures if value is not None]
