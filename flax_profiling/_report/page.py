"""What every page is made with: colours, scripts, and templates that keep users' text as text."""

import base64
import functools
import hashlib
import time
from datetime import UTC, datetime
from importlib import resources
from typing import Any

import jinja2
from markupsafe import Markup

from flax_profiling._common.text import printable
from flax_profiling._diagnosis.answer.ranking import line_of
from flax_profiling._job import phrases
from flax_profiling._job.table import counted, duration, shorten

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
_SHARED_SCRIPTS = ("uplot/uPlot.iife.min.js", "common.js", "chart.js", "steps.js")


def fill_page(name: str, scripts: tuple[str, ...], /, **context: Any) -> str:
    licence = f"/*! uPlot\n{_static('uplot/LICENSE')}*/\n"
    script = licence + "\n".join(map(_static, _SHARED_SCRIPTS + scripts))
    return template(name).render(
        {"colours": COLOURS, **context},
        made=time.time(),
        style=Markup(_static("uplot/uPlot.min.css") + _static("report.css")),
        script=Markup(script),
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )


def _static(name: str) -> str:
    return resources.files(__package__).joinpath("static", name).read_text("utf-8")


@functools.cache
def template(name: str) -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__),
        autoescape=True,
        finalize=_as_text,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":"), "allow_nan": False}
    environment.filters.update(
        attempt_steps=phrases.attempt_steps,
        checkpoint=phrases.checkpoint,
        counted=counted,
        duration=lambda seconds: "-" if seconds is None else duration(seconds),
        line=line_of,
        origin=phrases.op_origin,
        percent="{:.1%}".format,
        place=phrases.finding_place,
        setting=phrases.setting,
        shorten=shorten,
        utc=lambda time: f"{datetime.fromtimestamp(time, UTC):%Y-%m-%d %H:%M:%S}",
    )
    return environment.get_template(name)


def _as_text(value: object) -> object:
    """Writes out what escaping leaves: characters that reorder text or cannot be encoded."""
    return value if isinstance(value, Markup) else printable(value)
