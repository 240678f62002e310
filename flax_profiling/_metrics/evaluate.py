"""Runs an evaluation every so many steps."""

from collections.abc import Callable, Mapping
from typing import Any

import jax

from flax_profiling._common import checks
from flax_profiling._run.callback import Builtin, Callback, Step
from flax_profiling._run.run import Run


class EvalCallback(Builtin):
    """Logs what `eval_fn(state)` returns under `eval/`, and counts its time as `eval`.

    Args:
        eval_fn: Takes the state, and returns metrics in any form that a step may. It runs on every
            process.
        every: It runs after each step whose number is a multiple of this.

    Examples:
        ```python
        held_out = jnp.ones((32, 8))
        evaluate = fp.EvalCallback(lambda state: train_step(state, held_out)[1], every=10)
        result = fp.Trainer(train_step, callbacks=[evaluate]).fit(weights, batches)
        print(fp.load_job(result.directory).metrics()[-1]["eval/loss"])
        ```
    """

    _raises = True

    def __init__(self, eval_fn: Callable[[Any], Any], *, every: int) -> None:
        checks.function("eval_fn", eval_fn, "eval_fn(state) -> metrics")
        self.eval_fn = eval_fn
        self.every = checks.whole("every", every, 1)

    def on_step_end(self, run: Run, step: Step) -> None:
        if step.state is None:
            raise ValueError(
                "EvalCallback needs the state. Call step.report(metrics, state=state) in the loop."
            )
        if not step.reaches(self.every):
            return
        with run.span("eval"):
            metrics = jax.block_until_ready(self.eval_fn(step.state))
        if isinstance(metrics, Mapping):
            run.log({"eval": {str(k).removeprefix("eval/"): v for k, v in metrics.items()}})
        elif metrics is not None:
            bare = isinstance(metrics, int | float) or getattr(metrics, "shape", None) is not None
            run.log({"eval/loss" if bare else "eval": metrics})

    def _replaces(self, other: Callback, in_notebook: bool) -> bool:
        if not isinstance(other, EvalCallback):
            return False
        if other.eval_fn is self.eval_fn:
            return in_notebook or other.every == self.every
        # A cell that is run again defines its function anew, under the same name.
        old, new = (getattr(each.eval_fn, "__qualname__", "<>") for each in (other, self))
        return in_notebook and old == new and "<" not in new
