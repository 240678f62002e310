"""Orbax's `AsyncCheckpointer`, with our own way to prepare the destination."""

import asyncio
from collections.abc import Callable
from typing import Any

import orbax.checkpoint as ocp

# Older releases look at the destination on the training thread.
PREPARES_IN_BACKGROUND = hasattr(ocp.options.FileOptions, "skip_sync_file_validations") and hasattr(
    ocp.AsyncCheckpointer, "_prepare_destination_async"
)
CAN_CANCEL = hasattr(ocp.AsyncCheckpointer, "cancel")
# Commits with a file, and renames no folder.
IN_PLACE = ocp.path.atomicity.CommitFileTemporaryPath


class Checkpointer(ocp.AsyncCheckpointer):  # type: ignore[misc]
    """Unless it `PREPARES_IN_BACKGROUND`, the caller must call `prepare` before a save."""

    def __init__(self, handler: Any, prepare: Callable[[], object], **options: Any) -> None:
        files = {"skip_sync_file_validations": True} if PREPARES_IN_BACKGROUND else {}
        super().__init__(handler, file_options=ocp.options.FileOptions(**files), **options)
        self.prepare = prepare

    async def _prepare_destination_async(self, directory: Any, *, force: bool) -> None:
        # Orbax calls this on process 0 only. Its own version can only refuse or delete.
        if PREPARES_IN_BACKGROUND:
            await asyncio.to_thread(self.prepare)
