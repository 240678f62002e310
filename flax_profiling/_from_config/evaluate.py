"""MaxText's eval, which may start late and may end the job."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from flax_profiling._metrics.evaluate import EvalCallback
from flax_profiling._run.callback import Step
from flax_profiling._run.run import Run

_LOSSES = ("loss", "eval/loss", "avg_loss", "eval/avg_loss")


class ConfiguredEval(EvalCallback):
    def __init__(
        self, eval_fn: Callable[[Any], Any], *, every: int, after_step: int, target: float | None
    ) -> None:
        super().__init__(self._evaluate if target else eval_fn, every=every)
        self._given = eval_fn
        self.after_step = after_step
        self.target = target

    def on_step_end(self, run: Run, step: Step) -> None:
        self._run = run
        if step.number > self.after_step:
            super().on_step_end(run, step)

    def _evaluate(self, state: Any) -> Any:
        metrics = loss = self._given(state)
        if isinstance(metrics, Mapping):
            loss = next((metrics[name] for name in _LOSSES if name in metrics), None)
        if not (isinstance(loss, int | float) or hasattr(loss, "shape")):
            self._run.report_finding(
                "bad_metric",
                "target_eval_loss cannot stop the job, because eval_fn returned no loss.",
                advice="Return the loss, or a dict that has 'loss' or 'avg_loss'.",
            )
        elif self.target and np.mean(np.asarray(loss)) <= self.target:
            self._run.request_stop("target_eval_loss")
        return metrics

    def __repr__(self) -> str:
        return f"EvalCallback(eval_fn={self._given!r}, every={self.every})"
