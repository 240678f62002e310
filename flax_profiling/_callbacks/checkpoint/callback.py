"""`CheckpointCallback`: when to save, and what a run may start from."""

import importlib
import math
import time
from typing import TYPE_CHECKING, Any

from flax_profiling import _checks
from flax_profiling._callbacks.checkpoint import leaves
from flax_profiling._engine.callback import Builtin, Step
from flax_profiling._engine.run import Run
from flax_profiling._errors import logger
from flax_profiling._log.layout import Event

if TYPE_CHECKING:
    from flax_profiling._callbacks.checkpoint.archive import Archive

_TOPIC = "checkpoint"
# JAX queues up to 32 steps, and a preempted job must finish them all before it can save.
_QUEUED_SECONDS = 2.0
_MIN_QUEUED_STEPS = 2


class CheckpointCallback(Builtin):
    """Saves the state in the background, and resumes a named job from its newest checkpoint.

    A run that ends without an error saves once more, also when it is preempted.

    Args:
        every: Saves after each step whose number is a multiple of this.
        every_seconds: Saves when this long has passed since the last save, by process 0's clock.
        keep: How many of the newest checkpoints stay. None keeps all.
    """

    _observer = False
    _restores = True

    def __init__(
        self, *, every: int | None = None, every_seconds: float | None = None, keep: int | None = 3
    ) -> None:
        self.every = _checks.optional_whole("every", every, 1)
        self.every_seconds = _checks.optional_positive("every_seconds", every_seconds)
        self.keep = _checks.optional_whole("keep", keep, 1)

    def on_run_begin(self, run: Run) -> None:
        # Importing Orbax takes seconds.
        archive = importlib.import_module(f"{__package__}.archive")
        session = self._session = run._session
        self._archive: Archive = archive.Archive(session, self.keep)
        self._given_start = run._settings.start_step
        self._due = False
        self._deadline: float | None = None
        self._max_queued = math.inf
        session.recorder.enrichers.append(self._learn_pace)
        session.restorer = self._restore
        session.on_start.append(self._check_start)
        session.on_decision.setdefault(_TOPIC, []).append(self._decided)
        if run._settings.name is None and session.info.process_index == 0:
            logger.warning("This job has no name, so a restart will not resume it. Pass name=.")

    def on_step_end(self, run: Run, step: Step) -> None:
        if step.state is None:
            raise ValueError(
                "CheckpointCallback needs the state. Call step.report(metrics, state=state) in "
                "every step."
            )
        session = self._session
        if step.number == self._first_step:
            leaves.saved_form(step.state)
        while session.completions.pending > self._max_queued and not session.cluster.peer_failure():
            time.sleep(0.01)
        self._archive.raise_failure()
        if self._deadline is not None and session.now() >= self._deadline:
            self._deadline = None
            if session.cluster.count == 1:
                self._due = True
            else:
                session.cluster.propose(_TOPIC, self._saved_step)
        if self._due or (self.every and step.number % self.every == 0):
            with session.span("checkpoint_save"):
                self._save()

    def on_run_end(self, run: Run, error: BaseException | None) -> None:
        session = self._session
        unsaved = error is None and session.start_step is not None
        unsaved = unsaved and session.step != self._saved_step
        if not (unsaved or self._archive.is_saving):
            self._archive.close()
            return
        # The run has already waited for the device, as far as that is safe.
        session.begin_span("checkpoint_save")
        try:
            try:
                if unsaved:
                    self._save()
            finally:
                self._archive.close()
        finally:
            session.end_span()

    def _learn_pace(self, step: Event) -> None:
        self._max_queued = max(_MIN_QUEUED_STEPS, _QUEUED_SECONDS / max(step["seconds"], 1e-6))

    def _restore(self, state: Any) -> tuple[Any, int]:
        if not self._archive.steps:
            if state is not None:
                leaves.saved_form(state)  # A state that cannot be saved fails now, not hours in.
            return state, 0
        step = self._archive.steps[-1]
        with self._session.span("checkpoint_restore"):
            state = self._archive.restore(step, state)
        self._session.emit("restored", step=step)
        return state, step

    def _check_start(self) -> None:
        step, steps, url = self._session.step, self._archive.steps, self._archive.url
        if steps and steps[-1] > step:
            if self._given_start is None:
                raise RuntimeError(
                    f"{url} holds a checkpoint of step {steps[-1]}, but the loop starts from step "
                    "0. Call state = run.restore(state) before it, or give the job another name."
                )
            raise FileExistsError(
                f"start_step={step} is below the checkpoint of step {steps[-1]}, from which the "
                "next restart would resume. Leave start_step out, give the job another name, or "
                f"move the checkpoints after step {step} out of {url}."
            )
        self._first_step = step + 1
        self._count_from(step)

    def _decided(self, after_step: int) -> None:
        # The save waits for a step's end, when the state is sure to be whole.
        self._due = self._due or after_step == self._saved_step

    def _count_from(self, step: int) -> None:
        self._saved_step = step
        self._due = False
        self._deadline = None
        if self.every_seconds and self._session.info.process_index == 0:
            self._deadline = self._session.now() + self.every_seconds

    def _save(self) -> None:
        session = self._session
        step = session.step
        self._archive.wait()
        session.settle()
        views = session.cluster.gather([step, session.first_bad_step])
        if len(steps := sorted({at for at, _ in views})) > 1:
            raise RuntimeError(
                f"The processes are at different steps, {steps[0]} to {steps[-1]}, so they cannot "
                "save one checkpoint. Give each as many batches, and leave the loop through "
                "run.request_stop, not break."
            )
        if all(bad is None or bad > step for _, bad in views):
            self._archive.save(step, session.state)
        self._count_from(step)
