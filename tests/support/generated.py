"""Writes job folders too large, or too exact, to come from real training."""

import json
import math
from pathlib import Path

from flax_profiling._job.log import layout
from flax_profiling._job.totals import EventTotals, MetricTotals

START = 1_700_000_000.0


def write_attempt(
    job, seconds, *, process=0, attempt=1, start=START, start_step=0, status="finished", **options
):
    """One step for each of `seconds`. Returns the time at which the attempt ends.

    Options: the seconds `wait` (before each batch), `between` (steps) and `dispatch` (a part of
    the step), `metrics` (`f(step) -> dict`), `notes`, `manifest`.
    """
    job = Path(job)
    run = layout.run_name(job.name, process)
    (job / run).mkdir(parents=True, exist_ok=True)
    manifest = {"format": layout.FORMAT, "name": job.name, **options.get("manifest", {})}
    (job / layout.manifest_path(run, attempt)).write_text(json.dumps(manifest))
    paths = {s: job / layout.stream_path(run, s, attempt) for s in ("events", "metrics", "notes")}
    origin = {"attempt": attempt, "process": process, "time": start}
    paths["notes"].write_text("".join(_line(**origin | n) for n in options.get("notes", ())))

    wait, metrics = options.get("wait", 0.0), options.get("metrics")
    between, dispatch = options.get("between", 0.0), options.get("dispatch")
    time, step, rows = start + 1, start_step, []
    with paths["events"].open("w") as events, paths["metrics"].open("w") as scalars:
        events.write(_line(type="attempt_begin", time=start, format=layout.FORMAT))
        events.write(_line(type="start", time=time, step=start_step))
        for step, own in enumerate(seconds, start_step + 1):
            time += between + wait + own
            asked, began = round((wait + own) * 1e6), round(own * 1e6)
            dispatched = 0 if dispatch is None else round((own - dispatch) * 1e6)
            events.write(
                f'{{"type":"step","step":{step},"time":{time:.6f},'
                f'"before_us":[{asked},{began},{began},{dispatched}]}}\n'
            )
            if metrics:
                rows.append((step, metrics(step)))
            if len(rows) == 250:
                scalars.write(_metrics_line(rows))
                rows.clear()
        if rows:
            scalars.write(_metrics_line(rows))
        if status:
            events.write(_line(type="attempt_end", time=time, status=status, step=step))
    return time


def write_totals(job):
    """Gives each stream the running totals that its run would have stored."""
    for stream in ("events", "metrics"):
        for file in Path(job).glob(f"*/{stream}-*.jsonl"):
            attempt = layout.attempt_of(file.name)
            totals = EventTotals(attempt) if stream == "events" else MetricTotals()
            batch_bytes = 1 + min(20_000, file.stat().st_size // 1000)
            with file.open("rb") as lines, file.with_name(f"totals-{file.name}").open("wb") as out:
                while batch := lines.readlines(batch_bytes):
                    if whole := b"".join(line for line in batch if line.endswith(b"\n")):
                        out.write(totals.add(whole))


def finding(kind, cost, message="Something happened.", **fields):
    facts = {"step": 3, "count": 1, "advice": "Try something.", **fields}
    return {
        "type": "finding",
        "kind": kind,
        "cost_seconds": float(cost),
        "message": message,
        **facts,
    }


def capture(first, last, ops, module="Dense_0"):
    """The notes of a capture whose trace has `ops`, a dict of microseconds by name."""
    name = f"attempt-0001_step-{first:08d}"
    total = sum(ops.values())
    summary = {
        "ops": [{"name": k, "program": "step", "total_us": v, "count": 1} for k, v in ops.items()],
        "modules": [{"path": module, "forward_us": total, "backward_us": 0, "total_us": total}],
        "split_us": {"compute": total, "idle": 0},
        "devices": 1,
    }
    steps = {"first_step": first, "last_step": last, "trigger": "schedule"}
    return [
        {"type": "capture", "name": name, "files": [f"{layout.CAPTURES}/{name}/a.pb"], **steps},
        {"type": "trace_summary", "name": name, "summary": summary},
    ]


def write_long_job(job, steps, metric_count=1):
    """Has one slow step, one spike and one NaN in the loss, at the steps that it returns."""
    slow, spike, nan = steps // 3, steps // 2 + 1, steps - 7
    keys = [f"metric_{index}" for index in range(1, metric_count)]

    def metrics(step):
        loss = {spike: 99.0, nan: math.nan}.get(step, 2 + math.sin(step) / 10)
        return {"loss": loss, **dict.fromkeys(keys, math.cos(step))}

    seconds = (5.0 if step == slow else 0.1 + step % 7 / 1000 for step in range(1, steps + 1))
    write_attempt(job, seconds, wait=0.01, metrics=metrics)
    write_totals(job)
    return slow, spike, nan


def _line(**record):
    return json.dumps(record) + "\n"


def _metrics_line(rows):
    values = [list(map(layout.json_number, scalars.values())) for _, scalars in rows]
    return _line(type="metrics", keys=list(rows[0][1]), steps=[n for n, _ in rows], values=values)
