"""Tells a job from an earlier one whose folder was deleted."""

import time

from flax_profiling._engine.callback import RunInfo
from flax_profiling._engine.session import Session
from flax_profiling._log import layout
from flax_profiling._log.reader import RunLog

_PATIENCE_SECONDS = 300.0


def first_start(session: Session | None, info: RunInfo) -> object:
    """When the process that owns the managed run first started.

    The others read it from the bucket. A collective would hang a job in which only some
    processes have the sink.
    """
    if session is None:
        return None
    owner = layout.run_name(info.name, 0) if info.run_name == info.name else info.run_name
    deadline = time.monotonic() + _PATIENCE_SECONDS
    pause = 0.1
    while True:
        try:
            log = RunLog(session.workspace.store, owner)
            # What earlier attempts left is uploaded before this attempt's manifest.
            if info.attempt in log.attempts:
                return log.manifest(log.attempts[0]).get("start_time")
        except OSError:
            if owner == session.info.run_name:
                raise
        if time.monotonic() > deadline:
            raise TimeoutError(f"the manifest of {owner} cannot be read in {info.directory}")
        time.sleep(pause)
        pause = min(2 * pause, 5.0)
