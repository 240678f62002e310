"""Takes batches from the user's loader, times the waits, and outlives a loader that is killed."""

import itertools
import math
import time
from collections.abc import Iterator
from typing import Any

import jax

from flax_profiling._common.errors import logger
from flax_profiling._common.signals import is_users_interrupt
from flax_profiling._common.worker import spawn
from flax_profiling._run.data.cursor import Cursor
from flax_profiling._run.data.passes import Pass
from flax_profiling._run.data.source import Place, Source
from flax_profiling._run.session import Session
from flax_profiling._run.stop.stop import PREEMPTED
from flax_profiling._run.stop.stopping import AFTER_BATCH, BEFORE_BATCH, Stopping

_NO_BATCH = object()
_CLOSE_SECONDS = 2.0
_HOLD_SECONDS = 0.02
_STARVED_SECONDS = 2.0


class LoaderInterrupted(BaseException):
    """Raised inside a loader that blocks after SIGTERM. No `except Exception` there retries it."""


class Data:
    """A prefetcher may read the batches on a thread of its own, where no decision belongs."""

    def __init__(self, session: Session, stopping: Stopping, cursor: Cursor) -> None:
        self._cursor = cursor
        self._session = session
        self._stopping = stopping
        # Written by the thread that reads the batches.
        self.is_fetching = False
        self.fetched = self.skipped = 0.0
        self._waited = 0.0
        self._handed_ahead = 0
        self._batches_a_step = 1
        self._ran_out_ahead = False
        # Written by the training thread.
        self.has_new_batch = False
        self.follows_cursor = False
        self.is_read_in_steps = False
        self.is_reopened = False
        self._counted = 0.0
        self._waited_in_step = 0.0
        self._ran_out_at: int | None = None
        self._interruptible = False
        # Closing a loader whose workers are dead can hang, so that waits until after the save.
        self._abandoned: list[object] = []

    @property
    def has_run_out(self) -> bool:
        """Unlike a stop, this passes: with the next step, or the next epoch's batches."""
        return self._ran_out_at == self._session.position.step_under_way()

    def batches(self, batches: Any) -> Iterator[Any]:
        if self._session.position.on_thread():
            self._ran_out_at = None
        source, place = self._cursor.new_source(batches)
        return self._read(source, place)

    def epochs(self, count: int) -> Iterator[int]:
        cursor, stop = self._cursor, self._session.stop
        self.follows_cursor = True
        try:
            for epoch in range(cursor.first_epoch(), count):
                self._stopping.poll(BEFORE_BATCH)
                if stop.reason is not None:
                    return
                cursor.begin_epoch(epoch)
                self._ran_out_at = None
                yield epoch
                if stop.reason is None or self.has_run_out:
                    cursor.note_epoch(epoch + 1, self._session.position.step)
            self._ran_out_at = self._session.position.step
        finally:
            cursor.begin_epoch(None)

    def take_times(self, began: float, dispatched: float) -> tuple[float, ...]:
        """The moments of `before_us`, for the step that the loop has just run."""
        total = self._waited
        waited, self._counted, self.has_new_batch = total - self._counted, total, False
        if not waited:
            return began, began, began, dispatched
        times = self.fetched - waited, self.fetched, began, dispatched
        inside, self._waited_in_step = self._waited_in_step, 0.0
        return (*times, began - max(0.0, waited - inside)) if inside else times

    def finish(self) -> None:
        """The loop has ended, so it has used whatever a prefetcher had read ahead."""
        if self._ran_out_ahead:
            self._ran_out_at = self._session.position.step
        self._cursor.passes.finish(self.has_run_out and self._session.stop.reason is None)

    def _read(self, source: Source, place: Place | None) -> Iterator[Any]:
        session, stopping = self._session, self._stopping
        position, stop, alone = session.position, session.stop, session.cluster.count == 1
        iterator, batch, trail = None, _NO_BATCH, None
        while True:
            on_thread = position.on_thread()
            decides = on_thread and position.current is None
            if decides:
                stopping.poll(BEFORE_BATCH)
            elif on_thread:
                self.is_read_in_steps = True
            else:
                self._hold_back()
            if stop.reason is not None and (decides or not on_thread):
                break
            asked = session.now()
            try:
                try:
                    self.is_fetching, self._interruptible = True, on_thread
                    if iterator is None:
                        iterator, trail = self._open(source, place, trail)
                        self.follows_cursor |= source.has_state
                    source.asked_since_step += 1
                    batch = next(iterator)
                finally:
                    self.is_fetching = self._interruptible = False
                    self.fetched = session.now()
                    self._waited += self.fetched - asked
                    if on_thread and not decides:
                        self._waited_in_step += self.fetched - asked
            except StopIteration:
                source.has_ended = True
                if trail:
                    trail.end()
                if source.in_epoch and source.is_iterator and not (source.handed or place):
                    logger.warning(
                        "Epoch %s has no batch, as its iterator is used up. Pass a list, a loader "
                        "or a function.",
                        self._cursor.epoch,
                    )
                # Some loaders end quietly when their workers die.
                if decides and alone:
                    stopping.poll(AFTER_BATCH)
                if on_thread:
                    self._ran_out_at = position.step_under_way()
                self._ran_out_ahead = not on_thread
                return
            except (Exception, LoaderInterrupted) as error:
                self.is_fetching = self._interruptible = False
                if is_users_interrupt(error) or not (decides and stopping.explains(error)):
                    raise
                self._abandoned += [iterator, error]
                stopping.poll(AFTER_BATCH)
                if stop.reason is None:
                    iterator, place = self._replacement(source, batch, error), source.place()
                continue
            if decides and not alone:
                stopping.poll(AFTER_BATCH)
                if stop.reason is not None:
                    break
            source.handed += 1
            if on_thread:
                self.has_new_batch = True
            else:
                if not self._handed_ahead and self.follows_cursor and self._cursor.keeps_place:
                    self._cursor.report(
                        "A thread reads the batches ahead, so a restart skips some."
                    )
                self._handed_ahead += 1
            if trail:
                trail.hand(batch, on_thread)
            try:
                yield batch
            except GeneratorExit:
                if trail:
                    trail.end()
                raise
        if stop.reason == PREEMPTED:
            self._abandoned.append(iterator)

    def _hold_back(self) -> None:
        """Keeps a prefetcher from queueing more batches than the steps to `max_steps` will use."""
        session, position = self._session, self._session.position
        if session.settings.max_steps is None:
            return
        steps = session.settings.max_steps - (position.start_step or 0)
        began = session.now()
        while session.stop.reason is None:
            if self._handed_ahead < math.ceil(steps / position.updates) * self._batches_a_step:
                return
            time.sleep(_HOLD_SECONDS)
            idle = session.now() - max(began, position.moved, session.steps.done_at)
            busy = position.spans or session.steps.pending
            if not busy and idle > max(_STARVED_SECONDS, 3 * session.recorder.longest_step):
                self._batches_a_step += 1  # The loop is starving, so it takes several a step.

    def interrupt(self) -> None:
        """For a signal handler on the training thread."""
        if self._interruptible:
            raise LoaderInterrupted("SIGTERM came while the loader was blocked.")

    def close(self) -> None:
        self._cursor.close()
        if self._abandoned:
            spawn("loader", self._abandoned.clear).join(_CLOSE_SECONDS)

    def _open(
        self, source: Source, place: Place | None, trail: Pass | None
    ) -> tuple[Iterator[Any], Pass | None]:
        passes, mark = self._cursor.passes, None

        def move(source: Source, iterator: Iterator[Any]) -> Iterator[Any]:
            nonlocal mark
            iterator, mark = passes.move(source, iterator, self._skip)
            return iterator

        iterator = source.open(self._session.position.step, place, self._skip, move)
        source.is_resuming = False
        is_followed = source.call and (self._cursor.keeps_place or self._session.settings.name)
        return iterator, trail or (passes.begin(source, mark) if is_followed else None)

    def _skip(self, iterator: Iterator[Any], count: int) -> int:
        """A long skip is no hang. After SIGTERM it shows no progress, and so is interrupted."""
        done = 0
        for _ in itertools.islice(iterator, count):
            done, now = done + 1, self._session.now()
            if now > self.skipped + _HOLD_SECONDS and not self._stopping.is_heard():
                self.skipped = now
        return done

    def _replacement(self, source: Source, last: Any, error: BaseException) -> Iterator[Any] | None:
        """Other processes have begun steps that need this one, and only then can all save.

        None opens the data again, as a restart would.
        """
        if source.can_reopen and not self.is_reopened:
            self.is_reopened = True
            return None
        arrays = [leaf for leaf in jax.tree.leaves(last) if isinstance(leaf, jax.Array)]
        if last is _NO_BATCH or any(array.is_deleted() for array in arrays):
            raise error
        self._session.findings.report(
            "batch_repeated",
            f"SIGTERM ended this process's loader, so it used its last batch again from step "
            f"{self._session.position.step + 1}, to finish the steps that the others had begun.",
            "To keep the data exact, pass a function, batches(completed_steps), that starts "
            "workers of its own.",
        )
        return itertools.repeat(last)
