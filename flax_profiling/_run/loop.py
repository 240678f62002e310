"""The training thread's way through a run: its start, each step, and its end."""

import contextlib
import math
import os
import threading
import weakref
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from flax_profiling._common.errors import describe, logger
from flax_profiling._common.signals import is_users_interrupt, keeping_dropped
from flax_profiling._job.log import events
from flax_profiling._run import environment, lifecycle
from flax_profiling._run.answer import print_answer
from flax_profiling._run.callback import Activity, Step
from flax_profiling._run.data.data import Data, LoaderInterrupted
from flax_profiling._run.hooks import CleanUp, Hooks
from flax_profiling._run.internals import Internals
from flax_profiling._run.recording.own_checkpoints import OwnCheckpoints
from flax_profiling._run.recording.steps import PATIENCE_AFTER_ERROR_SECONDS
from flax_profiling._run.session import Session
from flax_profiling._run.stop.deadline import StopDeadline
from flax_profiling._run.stop.forced_exit import ForcedExit
from flax_profiling._run.stop.stop import NONFINITE, PREEMPTED
from flax_profiling._run.stop.stopping import Stopping
from flax_profiling._run.template import Template


class Loop:
    """Closing `stack` closes the session. `run` is what the hooks are given."""

    def __init__(self, run: Any, session: Session, stack: contextlib.ExitStack) -> None:
        self.session = session
        self.hooks = Hooks(run, session.findings, session.recorder.observers)
        self.internals = Internals(session)
        self._stopping = Stopping(session, self.internals.on_decision)
        self.data = Data(session, self._stopping, self.internals.cursor)
        self.own_checkpoints = OwnCheckpoints(session)
        self.updates = 1
        self._beat: tuple[object, float] = None, 0.0
        self.forced_exit = ForcedExit(session, self._close_stuck)
        self._deadline = StopDeadline(
            session,
            self.activity,
            self._stopping.is_heard,
            self._may_be_saving,
            self.data,
            self.forced_exit,
        )
        self.is_closed = False
        self._interrupts: list[BaseException] = []
        if not session.settings.passive:
            stack.enter_context(keeping_dropped(self._interrupts))
        self._stack = stack.pop_all()
        self._template = Template()
        self._began = 0.0
        self._state_is_whole = True
        self._leaves_before: list[Any] | None = None
        self._is_forked = False
        _loops.add(self)

    @property
    def stop_reason(self) -> str | None:
        return self.session.stop.reason or ("data_exhausted" if self.data.has_run_out else None)

    def activity(self) -> Activity:
        position, steps = self.session.position, self.session.steps
        spans, step = position.spans, position.step + 1
        if spans:
            phase, step = spans[-1][0], position.step_under_way()
        elif steps.pending:
            # The host may have run ahead, but the device is at the oldest step.
            phase, step = "step", min((steps.done or position.start_step or 0) + 1, position.step)
        elif position.current is not None:
            phase = "step"
        elif self.data.is_fetching:
            phase = "data"
        elif self.forced_exit.is_ending:
            phase, step = "shutdown", position.step
        else:
            phase = "startup" if position.start_step is None else "between_steps"
        # This process may be waiting for another's trace, and is not stuck while that goes on.
        if phase != "profiler" and (beat := self.session.cluster.heartbeat()) != self._beat[0]:
            self._beat = beat, self.session.now()
        since = max(position.moved, steps.done_at, self._beat[1], self.data.skipped)
        return Activity(phase, step, since)

    def restore(self, state: Any) -> Any:
        position, given = self.session.position, self.session.settings.start_step
        if position.start_step is not None:
            raise RuntimeError("Call run.restore once, before run.batches and run.step.")
        restorer = self.internals.restorer if given is None else None
        state, step = self._template.fill(state, restorer)
        position.state, position.step = state, given or step
        self.start()
        return state

    def start(self) -> None:
        """Only the first call counts."""
        session, position = self.session, self.session.position
        if position.start_step is not None:
            return
        # These may refuse, and the attempt has then rolled nothing back.
        for check in self.internals.on_start:
            check()
        step, last = position.step, session.settings.max_steps
        preempted = self._stopping.start(step)
        self.internals.cursor.keeps_place = self.internals.restorer is not None
        position.start_step, position.moved = step, session.now()
        session.recorder.emit(events.Start(type="start", step=step))
        if last is not None and step >= last:
            if step:
                logger.warning("The job is at step %d already. Raise max_steps to go on.", step)
            session.stop.set("max_steps")
        if preempted:
            self._stopping.on_notice()

    @contextlib.contextmanager
    def span(self, name: str) -> Iterator[None]:
        current = self.session.position.current
        # The run's end has already waited for the device, as far as that is safe.
        if not self.forced_exit.is_ending and not self.session.steps.drain():
            raise RuntimeError(self.session.cluster.peer_failure())
        if current is not None and current.metrics is not None:
            jax.block_until_ready(current.metrics)
        with self.session.spans.around(name):
            yield
        self.own_checkpoints.after_span(name, self.session.position.updates)

    def __enter__(self) -> Step:
        """Begins a step."""
        session, position = self.session, self.session.position
        if position.start_step is None:
            self.start()
        if position.current is not None:
            raise RuntimeError("run.step() is already open. Use one for each update, not nested.")
        if session.stop.reason is not None:
            self._stopping.overrun(self.data.has_new_batch)
        if position.spans:
            self.own_checkpoints.end_span()
        step = Step(position.step + self.updates, position.state)
        step.updates = self.updates
        if self.data.follows_cursor:
            self.internals.cursor.before_step()
        self.hooks.call(self.hooks.step_begin, step)
        step.state = None
        if self.data.is_read_in_steps:
            self._leaves_before = jax.tree.leaves(position.state)
        self._began = session.now()
        # No call follows, so a signal's exception cannot leave the step open.
        position.current = step
        if self.forced_exit.has_begun:
            self.forced_exit.hold()
        return step

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        """Ends the step."""
        session, position = self.session, self.session.position
        step = position.current
        if self.forced_exit.has_begun:
            self.forced_exit.hold()
        before, position.current, self._leaves_before = self._leaves_before, None, None
        self._state_is_whole = error_type is None or _is_untouched(position.state, before)
        if error_type is not None or step is None:
            return
        del before
        position.step, position.state, position.updates = step.number, step.state, step.updates
        position.moved = dispatched = session.now()
        if self._is_forked:
            return
        if self.data.follows_cursor:
            self.internals.cursor.after_step(step.updates)
        session.steps.submit(step, self.data.take_times(self._began, dispatched))
        if self._template.is_held:
            self._template.after_step()
        self.hooks.call(self.hooks.step_end, step)
        step.state = None
        self.hooks.deliver_events()
        self._stopping.after_step(step.number)
        if self._interrupts:
            raise self._interrupts.pop()

    def end(self, error: BaseException | None) -> bool:
        """Closes the run, and says whether `error` was only the preemption's doing."""
        if self._is_forked:
            return False
        self.forced_exit.take_turn()
        was_preempted = self._is_from_sigterm(error)
        if error is not None and was_preempted:
            was_preempted, error = not is_users_interrupt(error), None
        self.data.finish()
        if error is None and self.stop_reason is None and self._stopping.preemption.signalled:
            self.session.stop.set(PREEMPTED)
        raised = self._close(error, not lifecycle.is_failure(error))
        self.data.close()
        raised = raised or (self._interrupts.pop() if self._interrupts else None)
        try:
            if raised is not None and raised is not error:
                raise raised
        finally:
            del raised  # Its traceback has this frame, and that cycle would keep the loop's arrays.
        return was_preempted

    def leave_to_parent(self) -> None:
        """For a forked child, which has none of the run's threads and no part in its job."""
        self._is_forked = True
        self.forced_exit.has_begun = False
        self.hooks.release()

    def _may_be_saving(self) -> bool:
        """Whether the loop may be writing a checkpoint of its own, which must not be cut off."""
        has_stopped = self.session.stop.reason is not None and self.internals.restorer is None
        return has_stopped or self.own_checkpoints.is_saving

    def _is_from_sigterm(self, error: BaseException | None) -> bool:
        """Whether SIGTERM cut the loop short through a dying loader, and left its state whole."""
        if not isinstance(error, Exception | LoaderInterrupted) or not self.internals.has_started:
            return False
        # With nothing to save, it is not worth waiting for a signal that may yet come.
        if self.internals.restorer is None and not self._stopping.is_heard():
            return False
        if not self._state_is_whole or self.session.cluster.peer_failure():
            return False
        if not self._stopping.explains(error):
            return False
        self.session.stop.overrule(PREEMPTED)
        logger.warning("The run is preempted. After SIGTERM its loop raised %s", describe(error))
        return True

    def _close_stuck(self, error: BaseException, between_steps: bool) -> None:
        """The training thread is held by now, so this one takes its place."""
        if isinstance(error, lifecycle.Preempted):
            self.session.stop.overrule(PREEMPTED)
            error = error if between_steps else SystemExit(error.code)
        self.session.position.thread = threading.get_ident()
        if (raised := self._close(error, between_steps)) not in (None, error):
            raise raised

    def _close(self, error: BaseException | None, state_is_whole: bool) -> BaseException | None:
        """Ends the run in the order that loses nothing. Returns the error that it ends with."""
        session, recorder = self.session, self.session.recorder
        timeout = environment.shutdown_seconds()
        session.position.current = None
        self.own_checkpoints.close()
        clean_up = CleanUp(None if state_is_whole else error)
        patience = math.inf if state_is_whole else min(PATIENCE_AFTER_ERROR_SECONDS, timeout / 3)
        try:
            self.internals.settle(patience)
        except BaseException as interrupt:
            # One Ctrl-C in this wait must not cost the last save.
            error = clean_up.error or interrupt
        if session.steps.pending and (failure := session.cluster.peer_failure()):
            clean_up.error = clean_up.error or RuntimeError(failure)
        elif state_is_whole:
            recorder.failure.check_state(session.position.step, session.position.state)
        if recorder.failure.error:
            clean_up.run(recorder.flush, timeout)  # The end hooks must have seen its finding.
        if session.stop.spoils_state:
            session.stop.overrule(NONFINITE)
        clean_up.run(self.hooks.deliver_events)
        self.hooks.end(clean_up)
        if state_is_whole:
            clean_up.run(session.steps.drain, timeout)  # For what those hooks logged.
        if clean_up.error is None and lifecycle.is_failure(error):
            clean_up.error = error
        if clean_up.error is not None:
            # Once the others know, a peer's exit may take this process with it.
            recorder.log.hurry()
            clean_up.run(recorder.log.flush, timeout / 3)
        clean_up.run(session.cluster.close, clean_up.error)
        for action in self.internals.on_ending:
            clean_up.run(action)
        signalled = self._stopping.is_heard()
        end = lifecycle.attempt_end(session, self.stop_reason, clean_up.error, signalled)
        recorder.emit(end)
        recorder.log.hurry()
        clean_up.run(recorder.flush, timeout)
        clean_up.run(recorder.observers.close, timeout)
        # For what the observers logged in answer.
        clean_up.run(recorder.flush, timeout)
        self.hooks.close(clean_up)
        clean_up.run(self._stack.close)
        advises = self.hooks.advises and session.info.process_index == 0
        # Whoever cut the run short is waiting for the process to end.
        if advises and end["status"] in ("finished", "failed") and end["step"]:
            clean_up.run(print_answer, session.workspace.store, timeout)
        clean_up.run(self._deadline.close)
        clean_up.run(self._stopping.close, clean_up.error is not None)
        # The run's parts refer to each other, and nothing of the user's may wait for a collection.
        session.position.state = None
        self.hooks.release()
        self._template.release()
        self.is_closed = True
        return vars(clean_up).pop("error")  # The frames in its traceback have `clean_up`.


_loops = weakref.WeakSet[Loop]()


def _in_child() -> None:
    for loop in _loops:
        loop.leave_to_parent()


os.register_at_fork(after_in_child=_in_child)


def _is_untouched(state: Any, before: list[Any] | None) -> bool:
    """Whether a step that raised is known to have left the state as it found it."""
    if before is None:
        return False
    now = jax.tree.leaves(state)
    return list(map(id, before)) == list(map(id, now)) and not any(
        isinstance(leaf, np.ndarray) or (isinstance(leaf, jax.Array) and leaf.is_deleted())
        for leaf in now
    )
