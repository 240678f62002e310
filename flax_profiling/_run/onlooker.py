"""A run that only observes a loop which does not know of it."""

import contextlib
import dataclasses
import itertools
import threading
from collections.abc import Callable, Iterable
from concurrent import futures
from typing import Any

from flax_profiling._common.worker import in_background
from flax_profiling._job.log import events
from flax_profiling._run import environment, lifecycle, startup
from flax_profiling._run.callback import Callback, RunInfo, Step
from flax_profiling._run.cluster.cluster import connect
from flax_profiling._run.run import Run
from flax_profiling._run.session import Session
from flax_profiling._storage.backends import open_store
from flax_profiling._storage.workspace import Workspace


def before_next_run(action: Callable[[], object]) -> None:
    """Calls `action` when this process opens an ordinary run, or now if it has had one."""
    if environment.has_had_a_run():
        action()
    else:
        lifecycle.before_next_run.append(action)


class Onlooker(Run):
    """Takes no signal, and makes a new job, under `name` or else `name-2`, `name-3` and so on.

    The processes need not create theirs at the same point of their work, so they agree on the job
    in the background. Enter it once `is_agreed`.
    """

    def __init__(
        self,
        name: str,
        output_dir: str,
        group: str,
        callbacks: Iterable[Callback],
        now: Callable[[], float],
    ) -> None:
        super().__init__(name=name, output_dir=output_dir, group=group, callbacks=callbacks)
        self._settings = dataclasses.replace(self._settings, passive=True)
        self._now = now
        self._start_time = round(now() - environment.process_age(), 6)
        self._cluster = connect(passive=True)
        self._held = contextlib.ExitStack()
        facts = {"start_time": self._start_time, "max_steps": None}
        facts |= environment.describe_process()
        self._agreed = in_background("onlooker", lambda: self._agree(name, facts))

    def is_agreed(self, seconds: float) -> bool:
        """Waits so long for the other processes at most."""
        return bool(futures.wait([self._agreed], seconds if self._cluster.count > 1 else None).done)

    def withdraw(self) -> None:
        """In place of entering."""
        self._cluster.close(None)
        self._agreed.add_done_callback(lambda _: self._held.close())

    def start(self, finished: Iterable[tuple[Any, float, float, float]]) -> None:
        """Begins the loop after steps that are over: metrics, and when each began, left, ended."""
        loop = self._loop
        position = loop.session.position
        loop.start()
        for metrics, began, dispatched, done in finished:
            step = Step(position.step + 1)
            step.report(metrics)
            position.step = step.number
            loop.session.steps.add_finished(step, (began, began, began, dispatched), done)

    def forget_state(self) -> None:
        """Nothing will save it, and the loop's arrays must be freed when it drops them."""
        self._any_loop().session.position.state = None

    def is_tracing(self) -> bool:
        """Whether JAX is tracing on the loop's thread, so that a call runs nothing."""
        spans = self._any_loop().session.position.spans
        return bool(spans) and spans[-1][0] == "compile"

    def add_span(self, name: str, start: float, end: float | None) -> None:
        """For time since the last step that only now has a name. With no `end` it stays open."""
        emit = self._loop.session.recorder.emit
        emit(events.SpanBegin(type="span_begin", time=start, name=name, late=True))
        if end is not None:
            step = self.completed_steps
            emit(
                events.SpanEnd(
                    type="span_end", time=end, name=name, start=start, step=step, late=True
                )
            )

    def begin_span(self, name: str) -> None:
        """Unlike `span`, it does not wait for the device."""
        self._loop.session.spans.begin(name)

    def end_spans(self) -> None:
        self._loop.session.spans.end_from(0)

    def end(self, error: BaseException | None) -> None:
        """For any thread, once the loop's own no longer uses this run."""
        position, steps = self._loop.session.position, self._loop.session.steps
        position.thread = threading.get_ident()
        programs_began = dict(position.spans).get("other_programs")
        self.end_spans()
        if position.step and error is None:
            steps.drain()
            self.add_span("after_training", steps.done_at, None)
            if programs_began:
                # No step followed them, so they are paid once. The inner span gets the time.
                self.add_span("after_training", programs_began + 1e-6, None)
        self._loop.end(error)

    def _agree(self, name: str, facts: dict[str, Any]) -> tuple[RunInfo, Workspace]:
        with contextlib.ExitStack() as stack:
            stack.push(lambda _type, error, _trace: self._cluster.close(error))
            if self._cluster.index == 0:
                store = open_store(self._settings.output_dir)
                taken = set(store.folders())
                names = itertools.chain([name], (f"{name}-{n}" for n in itertools.count(2)))
                name = next(each for each in names if each not in taken)
            settings = dataclasses.replace(self._settings, name=self._cluster.gather(name)[0])
            agreed = startup.prepare_attempt(settings, self._cluster, False, facts, stack)
            self._held.push(stack.pop_all())
        return agreed

    def _open_session(self, can_restore: bool, stack: contextlib.ExitStack) -> Session:
        info, workspace = self._agreed.result()
        stack.push(self._held)
        return lifecycle.begin_session(
            self._settings, self._cluster, info, workspace, self._now, self._start_time, stack
        )
