"""`flax-profiling compare`."""

import argparse
import json
import math
from collections.abc import Callable
from posixpath import basename
from typing import Any

from flax_profiling._cli.output import print_json, say, section
from flax_profiling._job.compare import PHASE_WORDS, compare, measure
from flax_profiling._job.job import load_job
from flax_profiling._job.table import duration, microseconds, shorten

_FIGURES: dict[str, tuple[str, Callable[[float], str]]] = {
    "step_interval_seconds": ("step interval, mean", duration),
    "step_time_seconds": ("step time, median", duration),
    "p95_step_time_seconds": ("step time, p95", duration),
    "steps_per_second": ("steps/s", "{:,.2f}".format),
    "per_device_tokens_per_second": ("tokens/s a device", "{:,.0f}".format),
    "compile_seconds": ("compile time", duration),
    "goodput": ("goodput", "{:.1%}".format),
}
_MAX_METRICS = 20
_SETTINGS = {"config": "Config", "versions": "Versions", "flags": "XLA flags", "devices": "Devices"}


def run(options: argparse.Namespace) -> int:
    jobs = load_job(options.base), load_job(options.new)
    base, new = (measure(*job._open()) for job in jobs)
    result = compare(base, new, options.threshold)
    if options.json:
        print_json(result)
    else:
        _print(result)
    # A gate that cannot judge must not pass.
    return 2 if result["verdict"] == "too_few_steps" else int(result["regression"])


def _print(result: dict[str, Any]) -> None:
    base, new = result["base"], result["new"]
    say(result["message"])
    # Jobs with no name are all called `run`, but their folders differ.
    rows = [("job", basename(base["directory"]), basename(new["directory"]), "")]
    rows += [(key, base[key], new[key], "") for key in ("status", "step")]
    for key, (label, show) in _FIGURES.items():
        if base[key] is not None or new[key] is not None:
            rows.append((label, *_pair(base[key], new[key], show)))
    section("Jobs", ("", "base", "new", "change"), rows, "<>>>")

    phases = [
        (words, *_pair(base["phases"].get(name), new["phases"].get(name), duration, False))
        for name, words in PHASE_WORDS.items()
        if base["phases"].get(name) or new["phases"].get(name)
    ]
    section("The interval, by phase", ("", "base", "new", "change"), phases, "<>>>")

    metrics = [
        (shorten(row["tag"], 60), *_pair(row["base"], row["new"], "{:.6g}".format))
        for row in result["metrics"]
    ]
    section("Final metrics", ("", "base", "new", "change"), metrics[:_MAX_METRICS], "<>>>")
    if len(metrics) > _MAX_METRICS:
        say(f"--json has {len(metrics) - _MAX_METRICS} more.")

    for table, label in (("ops", "name"), ("modules", "path")):
        changed = [
            (shorten(row[label], 60), *_pair(row["base_us"], row["new_us"], microseconds))
            for row in result[table]
        ]
        title = f"{table.capitalize()} that changed most, for each step and device"
        section(title, ("", "base", "new", "change"), changed, "<>>>")

    for part, title in _SETTINGS.items():
        entries = [
            (entry["key"], _setting(entry, "base"), _setting(entry, "new"))
            for entry in result["differences"][part]
        ]
        section(title, ("", "base", "new"), entries, "<<<")
    if not any(result["differences"].values()):
        print("\nConfig, versions, XLA flags and devices are the same.")


def _pair(
    base: Any, new: Any, show: Callable[[float], str], in_percent: bool = True
) -> tuple[str, str, str]:
    # The result has a value that is not finite as a string.
    base, new = (None if value is None else float(value) for value in (base, new))
    change = ""
    if base is not None and new is not None and math.isfinite(new - base):
        if not in_percent:
            change = ("+" if new >= base else "-") + show(abs(new - base))
        elif base:
            change = f"{(new - base) / abs(base):+.1%}"
    return "-" if base is None else show(base), "-" if new is None else show(new), change


def _setting(entry: dict[str, Any], side: str) -> str:
    return shorten(json.dumps(entry[side], ensure_ascii=False), 60) if side in entry else "(unset)"
