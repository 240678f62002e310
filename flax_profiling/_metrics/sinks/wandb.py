"""Weights & Biases, in a run of its own: `wandb.run` is left to the user."""

import dataclasses
import html
import io
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from flax_profiling._common import checks
from flax_profiling._common.checks import require
from flax_profiling._job.log import layout
from flax_profiling._job.log.layout import Event
from flax_profiling._job.log.lines import Row
from flax_profiling._metrics.sinks.base import is_guest, png_of
from flax_profiling._metrics.sinks.tracker import TrackerSink, identity
from flax_profiling._run.callback import RunInfo
from flax_profiling._run.environment import shutdown_seconds

_MODES = ("online", "offline", "disabled")
_EXIT_CODES = {"finished": 0, "interrupted": 255}
_STATUS = "flax_profiling/status"
_RESERVED = ("_step", "_timestamp", "_runtime", "_wandb")
# W&B would send the command line, the console and the git remote with their secrets.
_SETTINGS = {
    "x_disable_meta": True,
    "console": "off",
    "disable_git": True,
    "save_code": False,
}


class WandbSink(TrackerSink):
    """Keeps one W&B run for the job, with its config, metrics, captures and final status.

    It needs the `wandb` extra. `project`, `entity` and `mode` default to W&B's own settings, such
    as `WANDB_PROJECT`.

    Args:
        project: The project that gets the run.
        entity: The user or team that owns the project.
        name: It is shown in place of the job's name.
        mode: "online", "offline" or "disabled".
    """

    def __init__(
        self,
        *,
        project: str | None = None,
        entity: str | None = None,
        name: str | None = None,
        mode: str | None = None,
    ) -> None:
        if mode is not None and mode not in _MODES:
            raise ValueError(f"mode={mode!r} is not known. Use 'online', 'offline' or 'disabled'.")
        given = {"project": project, "entity": entity, "name": name, "mode": mode}
        self._options = {k: checks.text(k, v) for k, v in given.items() if v is not None}
        _wandb()

    def open(self, info: RunInfo) -> None:
        super().open(info)
        wandb = _wandb()
        # A sweep allows no second run, and needs the metrics in the one that the user opened.
        self._borrowed = wandb.run is not None and bool(wandb.run.sweep_id)
        if self._borrowed:
            self._run = wandb.run
            return
        if is_guest(info):
            # Two processes cannot write to one run, so its captures go to another in the group.
            own_name = layout.run_name(info.name, info.process_index)
            info = dataclasses.replace(info, run_name=own_name)
        suffix = info.run_name.removeprefix(info.name)
        chosen_id = os.environ.get("WANDB_RUN_ID") if wandb.run is None else None
        # Without a limit, a service that is down would keep the process from exiting.
        limit = {"finish_timeout": shutdown_seconds(), "finish_timeout_raises": True}
        self._run = wandb.init(
            **{**self._options, "name": self._options.get("name", info.name) + suffix},
            id=chosen_id + suffix if chosen_id else identity(info),
            resume="allow",
            reinit="create_new",
            group=info.group,
            config=dict(info.config),
            allow_val_change=True,
            settings=wandb.Settings(**_SETTINGS, **limit),
        )
        # W&B drops a row whose own step is not past the last, as after a rollback.
        self._run.define_metric("step", hidden=True)
        self._run.define_metric("*", step_metric="step")
        self._run.summary[_STATUS] = "running"

    def close(self) -> None:
        if self._borrowed:
            return
        status = self._status
        try:
            self._run.summary[_STATUS] = status
            if status == "preempted":
                self._run.mark_preempting()
        finally:
            self._run.finish(exit_code=_EXIT_CODES.get(status, 1))

    def _send(self, message: Row) -> None:
        row = layout.flat_row(message.step, message.scalars, *_RESERVED)
        self._run.log({**row, "_timestamp": message.time})

    def _show(self, media: Event) -> None:
        wandb = _wandb()
        if media["kind"] == "text":
            text = html.escape(media["text"])
            value = wandb.Html(f'<pre style="white-space:pre-wrap">{text}</pre>')
        elif media["kind"] == "image":
            pillow = require("PIL.Image", "wandb", "WandbSink, for an Image,")
            value = wandb.Image(pillow.open(io.BytesIO(png_of(media))))
        elif media["counts"]:
            value = wandb.Histogram(np_histogram=(list(media["counts"]), list(media["edges"])))
        else:
            return
        # W&B makes a file's name of the key.
        key = "/".join(part.strip(".") or "_" for part in media["key"].split("/"))
        self._send(Row(media["step"], media["time"], {key: value}))

    def write_capture(self, capture: Event, files: Sequence[Path]) -> None:
        name = re.sub(r"[^-\w.]", "_", f"profile-{self._run.id}", flags=re.ASCII)
        facts = {key: capture[key] for key in ("first_step", "last_step", "trigger")}
        artifact = _wandb().Artifact(name, type="profile", metadata=facts)
        for file in files:
            artifact.add_file(str(file), name=f"{layout.CAPTURES}/{capture['name']}/{file.name}")
        self._run.log_artifact(artifact, aliases=["latest", capture["name"]])

    def __repr__(self) -> str:
        return f"WandbSink({', '.join(f'{k}={v!r}' for k, v in self._options.items())})"


def _wandb() -> Any:
    # By default the client also reports its errors and its use to W&B's makers.
    os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
    return require("wandb", "wandb", "WandbSink")
