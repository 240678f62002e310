"""Which checkpoints are worth keeping."""

import difflib
import itertools
import math
import threading
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence

from flax_profiling._job.log.checkpoints import best_step
from flax_profiling._job.log.layout import Event

# A value that comes before its step's save waits among so many others.
_MAX_EARLY = 256
_MAX_NAMES = 1000
# An eval may be rarer than the saves, so a metric gets so many of them to come.
_PATIENCE_SAVES = 10


class Scores:
    """The value of one metric at each step that has a checkpoint. For any thread."""

    def __init__(self, name: str | None, mode: str, report: Callable[..., None]) -> None:
        self.name = name
        self.mode = mode
        # Whether a value has come after its step's save began.
        self.came_late = False
        self._report = report
        self._saves = 0
        self._has_warned = False
        self._lock = threading.Lock()
        # NaN stands for a checkpoint without a value.
        self._saved: dict[int, float] = {}
        self._early: dict[int, float] = {}
        self._other_names: set[str] = set()

    @property
    def values(self) -> dict[int, float]:
        with self._lock:
            return {step: value for step, value in self._saved.items() if math.isfinite(value)}

    def load(self, steps: Iterable[int], values: Mapping[int, float]) -> None:
        with self._lock:
            self._saved = {step: values.get(step, math.nan) for step in steps}

    def expect(self, step: int) -> None:
        """Comes with the save of `step`. Its value may have come already, or come later."""
        if self.name is None:
            return
        with self._lock:
            self._saved[step] = self._early.get(step, math.nan)
        self._saves += 1
        if self._saves > _PATIENCE_SAVES:
            self.warn_if_empty()

    def forget(self, step: int) -> None:
        with self._lock:
            self._saved.pop(step, None)

    def observe(self, events: Sequence[Event]) -> bool:
        """Whether a checkpoint got its value."""
        changed = False
        with self._lock:
            for event in events if self.name else ():
                metrics = event.get("metrics", ())
                if self.name in metrics:
                    step = event["step"]
                    self._early[step] = metrics[self.name]
                    if step in self._saved:
                        self._saved[step], changed = metrics[self.name], True
                elif not self._early and len(self._other_names) < _MAX_NAMES:
                    self._other_names.update(metrics)
            if len(self._early) > 2 * _MAX_EARLY:
                self._early = dict(sorted(self._early.items())[-_MAX_EARLY:])
        self.came_late |= changed
        return changed

    def warn_if_empty(self) -> None:
        """Once, if steps were saved and no checkpoint has a value."""
        if self.name is None or not self._saves or self._has_warned or self.values:
            return
        self._has_warned = True
        with self._lock:
            came, names = dict(self._early), sorted(self._other_names)
        if came:
            why = (
                "that metric has had no finite value at a step that was saved. It last came at "
                f"step {max(came)}, as {came[max(came)]:g}"
            )
            advice = "Log it at the steps that are saved: give the eval and the saves one period."
        else:
            why = "no metric of that name has come"
            near = ", ".join(map(repr, difflib.get_close_matches(self.name, names, 5, 0.0)))
            advice = f"Report or log it, or choose another. The nearest are: {near or 'none'}."
        message = f"best={self.name!r} has kept no checkpoint so far, because {why}."
        self._report("no_best_checkpoint", message, advice=advice)


class Retention:
    """Every `steps` is of the whole checkpoints in the folder, oldest first."""

    def __init__(self, keep: int | None, keep_every: int | None, scores: Scores) -> None:
        self.scores = scores
        self._keep = keep
        self._keep_every = keep_every

    def lasting(self, steps: Sequence[int]) -> frozenset[int]:
        """Those that stay for good: the first at or after each multiple of `keep_every`."""
        if self._keep is None:
            return frozenset(steps)
        if (period := self._keep_every) is None:
            return frozenset()
        pairs = itertools.pairwise([0, *steps])
        return frozenset(step for before, step in pairs if step // period > before // period)

    def surplus(
        self, steps: Sequence[int], own: Collection[int], kept: Collection[int] = ()
    ) -> list[int]:
        """Those of the job's `own` that may go. What is `kept` was promised by any attempt."""
        best = best_step(steps, self.scores.values, self.scores.mode)
        stay = {*kept, *self.lasting(steps), best}
        old = [step for step in steps if step in own][: -self._keep] if self._keep else []
        return [step for step in old if step not in stay]
