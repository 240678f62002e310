"""One run's reads and writes of checkpoints, through Orbax.

Orbax's `CheckpointManager` opens what is written here, but does not write it: the manager skips
some saves silently, and gives JAX's preemption sync step numbers of its own.
"""

import threading
from typing import Any

import orbax.checkpoint as ocp

from flax_profiling._callbacks.checkpoint import contents
from flax_profiling._callbacks.checkpoint.folder import Folder
from flax_profiling._engine.session import Session
from flax_profiling._errors import describe
from flax_profiling._worker import spawn


class Archive:
    def __init__(self, session: Session, keep: int | None) -> None:
        self._session = session
        self._keep = keep
        self._folder = Folder(session.workspace)
        self.url = self._folder.url
        cluster = session.cluster
        self._folder.check_shared(cluster)
        # Process 0 looks for all, so that they cannot disagree.
        found = self._folder.steps() if cluster.index == 0 else None
        self.steps: list[int] = cluster.gather(found)[0]
        # With Orbax's own barrier, all would wait for many minutes after one had failed.
        meet = cluster.background_barrier()
        self._checkpointer = ocp.AsyncCheckpointer(
            contents.handler(),
            async_options=ocp.AsyncOptions(barrier_sync_fn=meet and (lambda **_: meet())),
        )
        self._committed = threading.Event()
        self._committed.set()
        self._failure: BaseException | None = None
        self._given_up: str | None = None

    @property
    def is_saving(self) -> bool:
        return not self._committed.is_set()

    def restore(self, step: int, state: Any) -> Any:
        path = self._folder.path(step)
        try:
            return contents.read(self._checkpointer, path, state)
        except contents.Unreadable as error:
            cause = error.__cause__ or error
            older = f"step {self.steps[-2]}" if len(self.steps) > 1 else "step 0"
            raise OSError(
                f"Cannot read the checkpoint {path}: {describe(cause)}. Nothing was deleted. If it "
                f"is damaged, move it out of that folder, and the job goes on from {older}."
            ) from cause

    def save(self, step: int, state: Any) -> None:
        """Returns once the state is copied, so that the next step may take its buffers."""
        items, notes = contents.to_write(state, self._session.cluster)
        try:
            # Only a half-written checkpoint can be in the way: no run starts below a whole one.
            self._checkpointer.save(
                self._folder.path(step), args=items, force=True, custom_metadata=notes
            )
        except Exception as error:
            raise self._not_saved(step, error) from error
        self._committed.clear()
        spawn("checkpoint", lambda: self._commit(step))

    def wait(self) -> None:
        self._join()
        self.raise_failure()

    def raise_failure(self) -> None:
        if self._failure is not None:
            failure, self._failure = self._failure, None
            raise failure

    def close(self) -> None:
        self._join()
        self._checkpointer.close()
        self.raise_failure()

    def _join(self) -> None:
        while not self._committed.wait(1.0):
            # Orbax would wait for minutes for files that the failed process was to write.
            self._given_up = self._session.cluster.peer_failure()
            if self._given_up and hasattr(self._checkpointer, "cancel"):
                self._checkpointer.cancel()

    def _commit(self, step: int) -> None:
        try:
            self._checkpointer.wait_until_finished()
            if self._given_up:
                raise RuntimeError(self._given_up)
        except BaseException as error:
            self._failure = self._not_saved(step, error)
            self._failure.__cause__ = error
        else:
            self._session.emit("checkpoint", step=step)
            if self._session.info.process_index == 0:
                self._tidy()
        finally:
            self._committed.set()

    def _tidy(self) -> None:
        try:
            self._folder.tidy(self._keep)
        except Exception as error:
            self._session.findings.report(
                "cleanup_failed",
                f"Old checkpoints in {self.url} could not be removed: {describe(error)}.",
                "Training goes on, and the next save tries again.",
            )

    def _not_saved(self, step: int, error: BaseException) -> OSError:
        return OSError(
            f"The checkpoint of step {step} could not be saved in {self.url}: {describe(error)}. "
            "Earlier checkpoints are kept, and a restart resumes from the newest."
        )
