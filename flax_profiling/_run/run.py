"""`Run`: the callbacks around a training loop that the user owns."""

import contextlib
import json
import math
import numbers
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from types import TracebackType
from typing import Any, Self, TypeVar

from flax_profiling._common import checks
from flax_profiling._job.log import events
from flax_profiling._run import hooks, lifecycle
from flax_profiling._run.callback import Activity, Callback, RunInfo, Step
from flax_profiling._run.internals import Internals
from flax_profiling._run.loop import Loop
from flax_profiling._run.session import Session
from flax_profiling._run.settings import checked_settings
from flax_profiling._run.stop.forced_exit import Aborted
from flax_profiling._storage.address import Location

State = TypeVar("State")
Batch = TypeVar("Batch")
Batches = Iterable[Batch] | Callable[[int], Iterable[Batch]]

_RESERVED_SPANS = ("productive", "startup", "lost_work", "downtime", "other")
# EX_TEMPFAIL, which tells a scheduler that another try may work.
_ABORT_CODE = 75
CHECKPOINT_REQUEST = "checkpoint request"


class Run:
    """Observes a training loop of your own, as a context manager.

    A job is one experiment through all its restarts, and an attempt is one start of it. A run is
    one process's part in an attempt.

    Args:
        name: The job's name. The same name is the same job, which resumes. None makes a new job in
            a folder that is named after the time.
        output_dir: A local folder or `gs://` address, which gets one folder for each job.
        group: A label for related jobs. By default the name.
        config: Settings to store with the job: a dict, a dataclass, a `ConfigDict`, a `Namespace`
            or a pydantic model. Secrets are redacted in the stored copy.
        callbacks: Their begin hooks run in this order, and their end hooks in reverse.
        max_steps: The step after which `batches` ends, counted over all attempts.
        start_step: The number of steps already done. Pass it when you restore the state yourself;
            `restore` then restores nothing.

    Examples:
        ```python
        with fp.Run(callbacks=[fp.MetricsCallback()], max_steps=10) as run:
            weights = run.restore(weights)
            for batch in run.batches(batches):
                with run.step() as step:
                    weights, metrics = train_step(weights, batch)
                    step.report(metrics, state=weights)
        ```
    """

    def __init__(
        self,
        *,
        name: str | None = None,
        output_dir: Location = "runs",
        group: str | None = None,
        config: Any = None,
        callbacks: Iterable[Callback] = (),
        max_steps: int | None = None,
        start_step: int | None = None,
    ) -> None:
        self._settings = checked_settings(name, output_dir, group, config, max_steps, start_step)
        self._callbacks = hooks.checked(callbacks)
        self._former_callbacks = weakref.WeakValueDictionary[int, Callback]()
        self._opened: Loop | None = None

    @property
    def info(self) -> RunInfo:
        """Who this run is, and where it writes."""
        return self._any_loop().session.info

    @property
    def completed_steps(self) -> int:
        """The number of steps dispatched so far, over all attempts."""
        return self._any_loop().session.position.step

    @property
    def max_steps(self) -> int | None:
        """The step after which the run stops, or None."""
        return self._settings.max_steps

    @property
    def stop_reason(self) -> str | None:
        """Why the loop should end, or None. A loop that does not use `batches` checks this."""
        return self._any_loop().stop_reason

    @property
    def callbacks(self) -> tuple[Callback, ...]:
        """Those that the run was given, and those added since."""
        return (*self._callbacks, *self._former_callbacks.values())

    def __enter__(self) -> Self:
        if self._opened is not None:
            raise RuntimeError("This Run was already used. Make a new one; its callbacks can stay.")
        can_restore = any(getattr(callback, "_restores", False) for callback in self._callbacks)
        with contextlib.ExitStack() as stack:
            session = self._open_session(can_restore, stack)
            loop = self._opened = Loop(self, session, stack)
        try:
            for callback in self.callbacks:
                loop.hooks.begin(callback)
            if loop.internals.restorer is None:
                loop.own_checkpoints.listen()
        except BaseException as error:
            loop.end(error)
            raise
        return self

    def __exit__(
        self,
        error_type: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> bool:
        try:
            return self._loop.end(error)
        finally:
            # Some refer back to the run, and what the user's hold must not wait for a collection.
            self._former_callbacks.update(enumerate(self._callbacks))
            self._callbacks, self._settings = [], self._any_loop().session.settings

    def restore(self, state: State | Callable[[], State]) -> State:
        """Returns the newest checkpoint, or `state` if there is none. Call it before the loop.

        Args:
            state: Gives the tree, the shapes and the shardings. If it is a function of no arguments
                that makes the state, a resumed job never holds two states.
        """
        return self._loop.restore(state)

    def batches(self, batches: Batches[Batch]) -> Iterator[Batch]:
        """Yields batches until the run should stop, and times the wait for each.

        Args:
            batches: An iterable, or a function from the number of completed steps to one. After a
                restart, data that starts over is read forward to its place. That is not needed for
                such a function, or a loader that has `get_state` and `set_state`, or `state_dict`
                and `load_state_dict`.
        """
        if not (
            callable(batches) or hasattr(batches, "__iter__") or hasattr(batches, "__getitem__")
        ):
            raise TypeError(
                "batches must be an iterable, or a function from the number of completed steps "
                f"to one, but got {batches!r}."
            )
        self._loop.start()
        return self._loop.data.batches(batches)

    def epochs(self, count: int) -> Iterator[int]:
        """Yields the numbers of `count` epochs, from the one to resume, until the run should stop.

        Inside it, `batches` resumes within the epoch: a function gets the number of batches done
        in this epoch, and an iterable is moved forward to there.
        """
        count = checks.whole("epochs", count, 0)
        self._loop.start()
        return self._loop.data.epochs(count)

    def step(self, updates: int = 1) -> contextlib.AbstractContextManager[Step]:
        """Wraps one call of the step function. Call `report` on the `Step` that it gives.

        Args:
            updates: How many updates the call does, as with `lax.scan`. The step count advances by
                this many, and step times are of one update.
        """
        loop = self._loop
        if updates != loop.updates:
            loop.updates = checks.whole("updates", updates, 1)
        return loop

    def span(self, name: str) -> contextlib.AbstractContextManager[None]:
        """Counts the time inside under `name` in the goodput. Pending steps finish first."""
        if checks.text("A span's name", name) in _RESERVED_SPANS:
            raise ValueError(f"{name!r} is a goodput category that no span can join. Rename it.")
        if not self._loop.session.position.on_thread():
            raise RuntimeError("A span measures the training thread. Open it there.")
        return self._loop.span(name)

    def log(self, scalars: Mapping[str, Any], *, step: int | None = None) -> None:
        """Records more `scalars` at `step`, by default the current one. It waits for nothing."""
        session = self._loop.session
        at = session.position.step_under_way() if step is None else checks.whole("step", step, 0)
        session.steps.log(at, scalars, in_order=session.position.on_thread())

    def request_stop(self, reason: str = "requested") -> None:
        """Ends the loop of every process at one step. Any thread may call this.

        The `reason` becomes the `stop_reason`. "nonfinite" also fails the attempt, and no further
        checkpoint is saved.
        """
        self._loop.session.stop.request(checks.text("reason", reason))

    def request_checkpoint(self) -> None:
        """Has all processes save at the end of one coming step. Any thread may call this.

        It needs a `CheckpointCallback`.
        """
        internals = self._loop.internals
        if CHECKPOINT_REQUEST not in internals.on_decision:
            raise RuntimeError("Nothing can save this run's state. Add a CheckpointCallback.")
        internals.cluster.propose(CHECKPOINT_REQUEST)

    def report_finding(
        self,
        kind: str,
        message: str,
        *,
        advice: str = "",
        key: str | None = None,
        step: int | None = None,
        cost_seconds: float = 0.0,
        ongoing: bool = False,
        anomaly: bool = False,
        **details: Any,
    ) -> None:
        """Logs a warning, and stores it for the job's summary. Any thread may call this.

        Args:
            kind: A short name for the problem, such as "stuck".
            message: What happened, in a sentence.
            advice: What to do about it.
            key: A repeat of `kind` and `key` only adds to the first one's count and cost. By
                default the key is the message.
            step: By default the current one.
            cost_seconds: The time that it lost. The costliest findings come first.
            ongoing: It is no repeat, but the same problem has lasted until `step`.
            anomaly: It is worth a capture by `ProfileCallback(on_anomaly=True)`.
            **details: Further JSON values to store with it.
        """
        session = self._any_loop().session
        kind, message = checks.text("kind", kind), checks.text("message", message)
        key = message if key is None else str(key)
        step = session.position.step_under_way() if step is None else checks.whole("step", step, 0)
        if taken := sorted(details.keys() & {"attempt", *events.Finding.__annotations__}):
            raise ValueError(f"A finding sets {taken[0]!r} itself. Give that detail another name.")
        if not (isinstance(cost_seconds, numbers.Real) and math.isfinite(cost_seconds)):
            raise TypeError(f"cost_seconds must be a finite number, but got {cost_seconds!r}.")
        if ongoing:
            session.findings.add_cost(kind, key, step, cost_seconds, **details)
            return
        session.findings.report(
            kind, message, str(advice), key=key, step=step, cost_seconds=cost_seconds, **details
        )
        if anomaly:
            process = details.get("process", session.info.process_index)
            session.recorder.emit(
                events.Anomaly(type="anomaly", kind=kind, step=step, process=process)
            )

    def record(self, type: str, /, **fields: Any) -> None:
        """Stores a note of this `type` with the job, for observers too. `fields` are JSON values.

        Any thread may call this.
        """
        if checks.text("type", type) in events.ENGINE_TYPES:
            raise ValueError(f"The run records {type!r} itself. Give the note another type.")
        if taken := sorted(fields.keys() & {"type", "time", "attempt", "process"}):
            raise ValueError(f"A note sets {taken[0]!r} itself. Give that field another name.")
        try:
            note = json.loads(json.dumps({"type": type, **fields}, allow_nan=False))
        except (TypeError, ValueError) as error:
            raise TypeError(f"A note takes only JSON values and finite numbers: {error}.") from None
        self._loop.session.recorder.note(note)

    def add_callback(self, callback: Callback) -> None:
        """Begins `callback` now, for this run alone. That lets one callback be made of several."""
        if not self._loop.session.position.on_thread():
            raise RuntimeError("A callback begins on the training thread. Add it there.")
        self._loop.hooks.begin(hooks.checked([callback])[0])
        self._callbacks.append(callback)

    def now(self) -> float:
        """The time on the clock of the run's events: seconds since the epoch that never jump."""
        return self._any_loop().session.now()

    def activity(self) -> Activity:
        """What the loop is busy with at this moment. Any thread may call this."""
        return self._any_loop().activity()

    def share(self, topic: str, value: Any = None) -> dict[int, Any]:
        """Leaves a JSON `value` under `topic` for process 0, which gets the others' latest.

        It is no collective, but it takes a request, so call it in the background. It raises
        ConnectionError if the processes cannot reach each other.
        """
        return self._loop.session.cluster.share(checks.text("topic", topic), value)

    def abort(self, reason: str) -> None:
        """Ends a run whose loop is stuck, and then its process, with code 75. For any thread.

        It records the `reason` and returns at once. A loop that is between two steps has its last
        one saved first.
        """
        self._loop.forced_exit.begin(Aborted(checks.text("reason", reason)), _ABORT_CODE)

    def _open_session(self, can_restore: bool, stack: contextlib.ExitStack) -> Session:
        return lifecycle.open_session(self._settings, can_restore, stack)

    def _any_loop(self) -> Loop:
        if self._opened is None:
            raise RuntimeError("This Run has not begun. Use it as `with Run(...) as run:`.")
        return self._opened

    @property
    def _loop(self) -> Loop:
        loop = self._opened or self._any_loop()
        if loop.is_closed:
            raise RuntimeError("This Run has ended. Keep this call inside its `with` block.")
        return loop


def internals_of(run: Run) -> Internals:
    return run._loop.internals
