"""What a callback is, and what its hooks are given."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar

if TYPE_CHECKING:
    from flax_profiling._run.run import Run


@dataclass(frozen=True)
class RunInfo:
    """Says which run this is, and where it writes.

    Attributes:
        name: The job's name.
        run_name: The name of this process's part, `<name>-<process index>`.
        group: The label of related jobs.
        process_index: This process's number, from 0.
        process_count: How many processes the attempt has.
        attempt: Which start of the job this is, from 1.
        directory: The job folder.
        config: The config, with its secrets redacted.
    """

    name: str
    run_name: str
    group: str
    process_index: int
    process_count: int
    attempt: int
    directory: str
    config: Mapping[str, Any]


@dataclass(frozen=True)
class Activity:
    """What a loop is busy with.

    Attributes:
        phase: "startup", "data", "step", "between_steps", "shutdown" or the name of a span.
        step: The step that it is working towards.
        since: When it last made progress, on the clock of `Run.now`.
    """

    phase: str
    step: int
    since: float

    def __str__(self) -> str:
        return {
            "data": f"waiting for the data of step {self.step}",
            "step": f"in step {self.step}",
            "between_steps": f"before step {self.step}",
        }.get(self.phase, f"in {self.phase} at step {self.step}")


class Step:
    """One call of the step function. `Run.step` gives it to your loop, and hooks get it too.

    Attributes:
        number: The number of the call's last update, counted from 1 over all attempts.
        updates: How many updates the call does.
        metrics: What was reported. It may still be computing.
        state: The reported state. It is valid only inside a hook.
    """

    __slots__ = ("metrics", "number", "state", "updates")

    def __init__(self, number: int, state: Any = None) -> None:
        self.number = number
        self.updates = 1
        self.metrics: Any = None
        self.state = state

    def report(self, metrics: Any, *, state: Any = None) -> None:
        """Hands over the step's outputs without waiting for them.

        Args:
            metrics: A number, or a dict or other pytree of them. Dicts from several calls are
                merged.
            state: The state after the step, which checkpoints and evals need.
        """
        if self.metrics is None:
            self.metrics = metrics
        elif isinstance(self.metrics, Mapping) and isinstance(metrics, Mapping):
            self.metrics = {**self.metrics, **metrics}
        elif metrics is not None:
            self.metrics = metrics
        if state is not None:
            self.state = state

    def reaches(self, period: int) -> bool:
        """Whether one of this call's updates has a number that is a multiple of `period`."""
        return self.number % period < self.updates

    def __repr__(self) -> str:
        return f"Step(number={self.number})"


class Callback:
    """The base class of callbacks. Override the hooks that you need.

    Hooks named `on_...` run on the training thread, and an error in one ends the run. Begin hooks
    run in the order in which the callbacks were added, and end hooks in reverse.

    Examples:
        ```python
        class StopBelow(fp.Callback):
            def on_event(self, run, event):
                if event["type"] == "step" and event["metrics"]["loss"] < 0.1:
                    run.request_stop("converged")


        fp.Trainer(train_step, callbacks=[StopBelow()]).fit(weights, batches)
        ```
    """

    def on_run_begin(self, run: "Run") -> None:
        """Open resources here. It comes before the restore."""

    def on_step_begin(self, run: "Run", step: Step) -> None:
        """The batch is ready and the step is about to be dispatched."""

    def on_step_end(self, run: "Run", step: Step) -> None:
        """The step is dispatched. Reading a metric here makes the host wait for the device."""

    def on_event(self, run: "Run", event: Mapping[str, Any]) -> None:
        """Gets each record of the run a moment after it happens, between two steps."""

    def on_run_end(self, run: "Run", error: BaseException | None) -> None:
        """Comes to every callback that began, however the run ends."""

    def on_run_closed(self, run: "Run") -> None:
        """Comes last, when the attempt's end is recorded and every observer has seen it."""

    def observe(self, run: "Run", events: Sequence[Mapping[str, Any]]) -> None:
        """Gets the new events, if any, four times a second on a background thread.

        It is also called while the training thread is stuck. An error becomes a finding.
        """

    def derive_metrics(self, run: "Run", event: Mapping[str, Any]) -> Mapping[str, float] | None:
        """Returns more scalars for a finished step's event, before it is stored and sent.

        It runs in the background, but must not block. An error becomes a finding.
        """
        return None


class Builtin(Callback):
    """A callback of this library. Its settings are its attributes without an underscore.

    Its `observe` never blocks, so it needs no thread of its own.
    """

    # Whether an error in a hook ends the run. Otherwise it becomes a finding.
    _raises: ClassVar[bool] = False
    # Whether it brings back the state of an earlier attempt, which is asked before a run begins.
    _restores: ClassVar[bool] = False
    # Whether a second one in the same run could only get in the way.
    _single: ClassVar[bool] = True

    def _replaces(self, other: Callback, in_notebook: bool) -> bool:
        """Whether adding this after `other` is more likely a repeat than a wish for both."""
        if type(other) is not type(self):
            return False
        return self._single or in_notebook or _settings(self) == _settings(other)

    def __repr__(self) -> str:
        settings = ", ".join(f"{key}={value!r}" for key, value in _settings(self).items())
        return f"{type(self).__name__}({settings})"


def _settings(callback: Callback) -> dict[str, Any]:
    return {key: value for key, value in vars(callback).items() if not key.startswith("_")}
