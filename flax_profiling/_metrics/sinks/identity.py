"""Tells a job from an earlier one whose folder was deleted."""

from flax_profiling._common.retry import retry
from flax_profiling._job.log import layout
from flax_profiling._job.log.reader import RunLog
from flax_profiling._run.callback import RunInfo
from flax_profiling._storage.backends import live_workspace

_PATIENCE_SECONDS = 300.0


def first_start(info: RunInfo) -> object:
    """When the process that owns `info.run_name` first started. None outside a run.

    The others read it from the job folder. A collective would hang a job in which only some
    processes have the sink.
    """
    workspace = live_workspace(info.directory, info.process_index)
    if workspace is None:
        return None
    owner = layout.run_name(info.name, 0) if info.run_name == info.name else info.run_name

    def read() -> object:
        log = RunLog(workspace.store, owner)
        # What earlier attempts left is uploaded before this attempt's manifest.
        if info.attempt not in log.attempts:
            raise TimeoutError(f"the manifest of {owner} cannot be read in {info.directory}")
        return log.manifest(log.attempts[0]).get("start_time")

    def may_pass(error: Exception) -> bool:
        return isinstance(error, TimeoutError if owner == workspace.run_name else OSError)

    return retry(
        read, first_pause=0.1, longest_pause=5.0, seconds=_PATIENCE_SECONDS, may_pass=may_pass
    )
