"""A run that is Recording alone, for a loop which does not know of it."""

import contextlib
import dataclasses
import itertools
import threading
from collections.abc import Callable, Iterable
from concurrent import futures
from typing import Any

from flax_profiling._common.worker import in_background
from flax_profiling._job.log import events
from flax_profiling._run import environment, startup
from flax_profiling._run.callback import Callback, Step
from flax_profiling._run.cluster.cluster import connect_watchers
from flax_profiling._run.internals import RecordingInternals
from flax_profiling._run.recorded import RecordedRun
from flax_profiling._run.recording.ending import Ending
from flax_profiling._run.recording.recording import AFTER_STEP, Recording
from flax_profiling._run.settings import Settings
from flax_profiling._storage.backends import open_store


class WatchedRun(RecordedRun):
    """Makes a new job, under the name in `settings` or else `name-2`, `name-3` and so on.

    The processes need not create theirs at the same point of their work, so they agree on the job
    in the background.
    """

    def __init__(
        self, settings: Settings, callbacks: Iterable[Callback], now: Callable[[], float]
    ) -> None:
        super().__init__(settings, callbacks)
        start_time = round(now() - environment.process_age(), 6)
        self._cluster = connect_watchers()
        self._stack = contextlib.ExitStack()
        facts = {"start_time": start_time, **environment.describe_process()}
        self._agreed = in_background("opening", lambda: self._agree(now, facts))

    @property
    def is_open(self) -> bool:
        return self._recording is not None and not self._recording.is_closed

    def open(self, seconds: float) -> None:
        """For the loop's thread. It stays shut if the other processes take over `seconds`."""
        if not futures.wait([self._agreed], seconds if self._cluster.count > 1 else None).done:
            return
        attempt = self._agreed.result()
        with self._stack as stack:
            recording = self._recording = Recording(self, attempt, stack)
        self._internals, self.loop = RecordingInternals(recording), recording.loop
        try:
            for callback in self.callbacks:
                recording.hooks.begin(callback)
            recording.own_checkpoints.listen()
        except BaseException as error:
            self.end(error)
            raise

    def start(self, finished: Iterable[tuple[Any, float, float, float]]) -> None:
        """Begins the loop after steps that are over: metrics, and when each began, left, ended."""
        self._live.start()
        for metrics, began, dispatched, done in finished:
            self.loop.step += 1
            step = Step(self.loop.step)
            step.report(metrics)
            self._live.steps.add_finished(step, (began, began, began, dispatched), done)

    def begin_step(self) -> Step:
        return self._live.begin_step()

    def end_step(self, step: Step) -> None:
        recording = self._live
        began, dispatched = recording.step_began, recording.count_step(step)
        recording.steps.submit(step, (began, began, began, dispatched))
        recording.after_step(step)
        # Nothing will save it, and the loop's arrays must be freed when it drops them.
        self.loop.state = None
        if self._cluster.needs_poll:
            recording.decide(AFTER_STEP)

    def add_span(self, name: str, start: float, end: float | None) -> None:
        """For time since the last step that only now has a name. With no `end` it stays open."""
        emit, step = self._live.recorder.emit, self.loop.step
        emit(events.SpanBegin(type="span_begin", time=start, name=name, late=True))
        if end is not None:
            edge = events.SpanEnd(type="span_end", time=end, name=name, start=start, step=step)
            emit({**edge, "late": True})

    def end(self, error: BaseException | None) -> None:
        """For any thread, once the loop's own no longer uses this run. It never raises `error`."""
        if not self.is_open:
            self._cluster.close(None)
            self._agreed.add_done_callback(lambda _: self._stack.close())
            return
        loop, steps = self.loop, self._live.steps
        loop.thread = threading.get_ident()
        programs_began = dict(loop.spans).get("other_programs")
        loop.end_spans()
        if loop.step and error is None:
            steps.drain()
            self.add_span("after_training", steps.done_at, None)
            if programs_began:
                # No step followed them, so they are paid once. The inner span gets the time.
                self.add_span("after_training", programs_began + 1e-6, None)
        ending = Ending(self._live, error, saves=error is None)
        ending.wait_for_steps()
        ending.call_end_hooks()
        ending.record()
        ending.deliver()
        if (raised := ending.release()) not in (None, error):
            raise raised

    def _agree(self, now: Callable[[], float], facts: dict[str, Any]) -> startup.Attempt:
        name = self._settings.name
        with contextlib.ExitStack() as stack:
            stack.push(lambda _type, error, _trace: self._cluster.close(error))
            if self._cluster.index == 0:
                taken = set(open_store(self._settings.output_dir).folders())
                names = itertools.chain([name], (f"{name}-{n}" for n in itertools.count(2)))
                name = next(each for each in names if each not in taken)
            settings = dataclasses.replace(self._settings, name=self._cluster.gather(name)[0])
            attempt = startup.prepare_attempt(settings, self._cluster, now, facts, stack)
            self._stack.push(stack.pop_all())
        return attempt
