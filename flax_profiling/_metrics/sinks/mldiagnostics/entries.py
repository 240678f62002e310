"""Metrics and config, as the log entries that the console reads."""

import datetime
import json
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from flax_profiling._job.log import layout
from flax_profiling._job.log.lines import Row
from flax_profiling._metrics.sinks.tracker import flat_config

Entry = dict[str, Any]

# Each tag's metric type in the SDK, and the factor to that type's unit.
_TYPES = {
    "learning/loss": ("loss", 1),
    "learning/grad_norm": ("gradient_norm", 1),
    "learning/current_learning_rate": ("learning_rate", 1),
    "learning/total_weights": ("total_weights", 1),
    "perf/step_time_seconds": ("step_time", 1),
    "perf/per_device_tokens_per_sec": ("throughput", 1),
    "perf/per_device_tflops_per_sec": ("tflops", 1),
    "perf/mfu": ("mfu", 100),
}
_TAG_OF_TYPE = {name: tag for tag, (name, _) in _TYPES.items()}
# Cloud Logging refuses an entry past 256 KB, as measured in its own encoding.
_CONFIG_BYTES = 200_000
_BYTES_PER_KEY = 16
_CONFIG = "mlrun_configs"
# A request ends once it has this many, about 1 MB. Cloud Logging takes up to 10 MB.
_ENTRIES_PER_REQUEST = 2000


def batches(rows: Sequence[Row]) -> Iterator[list[Row]]:
    """The rows of each request. A very wide row is split."""
    batch: list[Row] = []
    size = 0
    for row in rows:
        items = list(row.scalars.items())
        for start in range(0, len(items), _ENTRIES_PER_REQUEST):
            part = dict(items[start : start + _ENTRIES_PER_REQUEST])
            batch.append(row._replace(scalars=part))
            size += len(part)
            if size >= _ENTRIES_PER_REQUEST:
                yield batch
                batch, size = [], 0
    if batch:
        yield batch


def metric_entries(row: Row, units: Mapping[str, str]) -> Iterator[Entry]:
    timestamp = datetime.datetime.fromtimestamp(row.time, datetime.UTC)
    for tag, value in row.scalars.items():
        name, factor = _TYPES.get(tag, (tag, 1))
        if _TAG_OF_TYPE.get(tag) in row.scalars:
            name = f"metrics/{tag}"
        value = float(value) * factor
        yield {
            "metric_name": name,
            # JSON has no NaN, so one would cost the whole request. Text is sent as a message.
            "value": value if math.isfinite(value) else layout.json_number(value),
            "step": int(row.step),
            "labels": {"unit": units.get(name, "1")},
            "timestamp": timestamp,
        }


def payload(entry: Entry) -> dict[str, Any]:
    """An entry's body, as the console expects it for a table, a text or a number."""
    value = entry["value"]
    if not isinstance(value, dict):
        value = {"message": value} if isinstance(value, str) else {"values": [value]}
    step = {"step_index": entry["step"]} if "step" in entry else {}
    return {**value, **step, **entry["labels"]}


def user_config(config: Mapping[str, Any]) -> tuple[dict[str, str], bool]:
    """The config as flat text that fits one entry, and whether that is all of it."""
    whole: dict[str, str] = {}
    for key, value in flat_config(config):
        while key in whole:  # "a.b" may also stand inside "a".
            key += "'"
        whole[key] = str(value)
    kept = _fit(whole)
    return kept, kept == whole


def config_entry(config: dict[str, str]) -> Entry:
    labels = {"namespace": _CONFIG}
    return {"metric_name": _CONFIG, "value": {"userConfigs": config}, "labels": labels}


def _fit(config: dict[str, str]) -> dict[str, str]:
    """Cuts the longest values first. Only if that is not enough are keys left out."""
    for length in (None, 16_384, 4096, 1024, 256, 64):
        cut = {key: _cut(value, length) for key, value in config.items()}
        if sum(map(_size, cut.items())) <= _CONFIG_BYTES:
            return cut
    kept, room = {}, _CONFIG_BYTES
    # Top-level settings matter more than the rows of some large table.
    for key, value in sorted(cut.items(), key=lambda item: item[0].count(".")):
        if (size := _size((key, value))) <= room:
            kept[key] = value
            room -= size
    return {**kept, "(left out)": f"{len(cut) - len(kept)} more keys"}


def _cut(text: str, length: int | None) -> str:
    if length is None or len(text) <= length:
        return text
    return f"{text[:length]}... ({len(text)} characters)"


def _size(item: tuple[str, str]) -> int:
    return len(json.dumps(item)) + _BYTES_PER_KEY
