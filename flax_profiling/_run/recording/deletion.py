"""Notices that the job folder was deleted under a live run, and writes it again."""

import contextlib

from flax_profiling._common.errors import describe
from flax_profiling._common.worker import Ticker
from flax_profiling._run.recording.findings import Findings
from flax_profiling._storage.workspace import Workspace

_LAST_LOOK_SECONDS = 2.0


def watch_for_deletion(
    workspace: Workspace, findings: Findings, stack: contextlib.ExitStack
) -> None:
    """Looks until `stack` is closed, and once more then."""

    def look() -> None:
        try:
            deleted = workspace.put_back()
        except OSError as error:
            if not workspace.store.remote:  # The uploader reports a bucket that fails.
                message = (
                    f"Files of the running job are missing from {workspace.url}, and cannot be "
                    f"written again yet: {describe(error)}."
                )
                advice = "Training goes on. Make the folder writable before the run ends."
                findings.report("folder_deleted", message, advice, key="unwritable")
            return
        if deleted:
            findings.report(
                "folder_deleted",
                f"Files of the running job were deleted from {workspace.url}. What this process "
                "still had of its attempt is written again, and training goes on.",
                "Checkpoints, captures and earlier attempts that were deleted do not come back. "
                "To remove a job, stop it first.",
            )

    stack.callback(Ticker("deletion", workspace.check_seconds, look).stop, _LAST_LOOK_SECONDS)
