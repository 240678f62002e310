"""What a callback is, and what its hooks are given."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar

if TYPE_CHECKING:
    from flax_profiling._engine.run import Run


@dataclass(frozen=True)
class RunInfo:
    """Who a run is. `directory` is the job folder, and `config` has its secrets redacted."""

    name: str
    run_name: str
    group: str
    process_index: int
    process_count: int
    attempt: int
    directory: str
    config: Mapping[str, Any]


class Step:
    """One update. `metrics` may still be computing; `state` is valid only inside a hook."""

    __slots__ = ("metrics", "number", "state")

    def __init__(self, number: int, state: Any = None) -> None:
        self.number = number
        self.metrics: Any = None
        self.state = state

    def report(self, metrics: Any, *, state: Any = None) -> None:
        """Hands over the step's outputs without waiting for them. Dicts of metrics add up."""
        if self.metrics is None:
            self.metrics = metrics
        elif isinstance(self.metrics, Mapping) and isinstance(metrics, Mapping):
            self.metrics = {**self.metrics, **metrics}
        elif metrics is not None:
            self.metrics = metrics
        if state is not None:
            self.state = state

    def __repr__(self) -> str:
        return f"Step(number={self.number})"


class Callback:
    """Override the hooks you need. They all run on the training thread.

    Begin hooks run in the order the callbacks were added, and end hooks in reverse.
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


class Builtin(Callback):
    """A callback of this library. Its settings are its attributes without an underscore."""

    # A failure in an observer's hook becomes a finding, and never reaches the training loop.
    _observer: ClassVar[bool] = True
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
