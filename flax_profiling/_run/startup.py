"""Agrees on the job folder and the attempt, and checks that the job may start."""

import contextlib
import dataclasses
import json
import os
import time
from collections.abc import Callable
from typing import Any, NamedTuple

from flax_profiling._common.errors import describe
from flax_profiling._common.redact import redact_argv, redact_config
from flax_profiling._job.log import layout
from flax_profiling._job.log.reader import RunLog
from flax_profiling._run import environment
from flax_profiling._run.callback import RunInfo
from flax_profiling._run.cluster.cluster import Cluster
from flax_profiling._run.settings import Settings
from flax_profiling._storage.backends import forget_workspace, open_workspace
from flax_profiling._storage.lock import JobLock
from flax_profiling._storage.workspace import Workspace


class Attempt(NamedTuple):
    """What the processes have agreed on, with this one's clock and the time of its start."""

    settings: Settings
    cluster: Cluster
    info: RunInfo
    workspace: Workspace
    now: Callable[[], float]
    start_time: float


def prepare_attempt(
    settings: Settings,
    cluster: Cluster,
    now: Callable[[], float],
    facts: dict[str, Any],
    stack: contextlib.ExitStack,
    can_restore: bool = False,
) -> Attempt:
    """Stores a manifest with `facts`, unless the start is refused. `stack` gets the lock."""
    facts = {**facts, "max_steps": settings.max_steps}
    # If this process cannot open its run, the others must not wait for it.
    stack.push(lambda _type, error, _trace: cluster.close(error))
    name = settings.name or "run"
    stamped = f"run-{time.strftime('%Y%m%d-%H%M%S')}-{os.urandom(2).hex()}"
    folder = settings.name or cluster.gather(stamped)[0]
    url = f"{settings.output_dir.rstrip('/')}/{folder}"
    run_name = layout.run_name(name, cluster.index)
    try:
        config = redact_config(settings.config)
        if settings.name:
            lock = JobLock(url, run_name)
            lock.acquire()
            stack.callback(lock.release)
        workspace = open_workspace(url, run_name)
        stack.callback(forget_workspace, workspace)
        workspace.check()
        # Even a start that is refused sends what an earlier attempt left.
        stack.callback(workspace.close, environment.shutdown_seconds())
        seen = _look(workspace, can_restore)
    except Exception as error:
        cluster.gather({"error": f"Process {cluster.index} cannot start: {describe(error)}"})
        raise
    views = cluster.gather({**seen, "name": name})
    _refuse_if_wrong(views, settings, url)
    info = RunInfo(
        name=name,
        run_name=run_name,
        group=settings.group or name,
        process_index=cluster.index,
        process_count=cluster.count,
        # Disks may not be shared, so the process that has seen most decides.
        attempt=max(view["attempts"] for view in views) + 1,
        directory=url,
        config=config,
    )
    # Process 0's manifest reserves the number, which another machine may want at this moment.
    while cluster.index == 0 and not _store_manifest(workspace.reserve, info, facts):
        info = dataclasses.replace(info, attempt=info.attempt + 1)
    info = dataclasses.replace(info, attempt=cluster.gather(info.attempt)[0])
    if cluster.index != 0:
        _store_manifest(workspace.write, info, facts)
    settings = dataclasses.replace(settings, config=None)  # It is stored, and may hold arrays.
    return Attempt(settings, cluster, info, workspace, now, facts["start_time"])


def _store_manifest(
    store: Callable[[str, bytes], object], info: RunInfo, facts: dict[str, Any]
) -> object:
    identity = {key: value for key, value in vars(info).items() if key != "directory"}
    manifest = {"format": layout.FORMAT, **identity, **facts}
    manifest["argv"] = redact_argv(facts["argv"])  # The config has made more secrets known.
    path = layout.manifest_path(info.run_name, info.attempt)
    return store(path, json.dumps(manifest, indent=1).encode())


def _look(workspace: Workspace, can_restore: bool) -> dict[str, Any]:
    log = RunLog(workspace.store, workspace.run_name, any_name=True)
    if not log.attempts:
        return {"attempts": 0, "finished_at": 0, "checkpoint": False}
    log.manifest(log.attempts[-1])
    saved = can_restore and any(map(str.isdecimal, workspace.store.folders(layout.CHECKPOINTS)))
    return {"attempts": log.attempts[-1], "finished_at": _finished_at(log), "checkpoint": saved}


def _finished_at(log: RunLog) -> Any:
    """The step at which the job finished cleanly, or 0."""
    for attempt in reversed(log.attempts):
        ends = [e for e in log.last_records("events", attempt) if e["type"] == "attempt_end"]
        if not ends:
            return 0
        # An attempt that failed before its first step changed nothing.
        if ends[-1].get("step") is not None:
            return ends[-1]["step"] if ends[-1].get("status") == "finished" else 0
    return 0


def _refuse_if_wrong(views: list[dict[str, Any]], settings: Settings, url: str) -> None:
    for view in views:
        if "error" in view:
            raise RuntimeError(view["error"])
    if len(names := sorted({view["name"] for view in views})) > 1:
        raise ValueError(
            f"The processes were given different names ({', '.join(names[:4])}). "
            "Pass the same name to all; each run gets its process index added."
        )
    finished_at = max(views, key=lambda view: view["attempts"])["finished_at"]
    resumes = settings.start_step is None and any(view["checkpoint"] for view in views)
    if finished_at and not settings.start_step and not resumes:
        raise FileExistsError(
            f"The job {url} finished at step {finished_at}, and starting it from step 0 would "
            f"replace its results. Give another name, or pass start_step={finished_at} to go on "
            "from where it ended."
        )
