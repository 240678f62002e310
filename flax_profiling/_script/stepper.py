"""Opens and closes a run's steps around the calls of the chosen functions."""

import re
import threading
from typing import Any

import jax
import jax.numpy as jnp

from flax_profiling._run.callback import Step
from flax_profiling._run.watched import WatchedRun
from flax_profiling._script import words
from flax_profiling._script.functions import Function
from flax_profiling._script.search import Choice

# A program that runs more often than once in so many steps is a part of training.
_OCCASIONAL_STEPS = 3
_EVAL = re.compile(r"eval|valid|test|accuracy|(\b|_)val(\b|_)", re.IGNORECASE)


class Stepper:
    """For the thread that made it. Calls on any other are left alone."""

    def __init__(self, run: WatchedRun, choice: Choice, wanted: str | None) -> None:
        self._run = run
        self._loop = run.loop
        self._choice = choice
        self._wanted = wanted
        self._thread = threading.get_ident()
        self._is_split = choice.first is not choice.last
        self._needs_gradient = wanted is None and choice.first.differentiates
        self._is_first = True
        self._in_span = False
        self._missed = 0
        self._flags = {flags[1:] for flags in choice.first.variants}
        choice.first.opens = choice.last.closes = True

    def before(self, function: Function, flags: tuple[Any, ...]) -> bool:
        """Whether the call is part of a step."""
        if threading.get_ident() != self._thread:
            self._missed += function.closes
            return False
        if self._loop.spans and self._loop.spans[-1][0] == "compile":
            return False  # JAX is tracing, so the call runs nothing.
        if not function.calls and self._is_another_copy(function):
            function.opens = function.closes = True
        if self._loop.current is not None:
            function.calls += not (function.opens or function.closes)
            return function.opens or function.closes
        if function.opens and (function.is_gradient or not self._needs_gradient):
            self._begin()
        elif function.opens and flags[1:] not in self._flags:
            # Its compile will show whether it trains, and is no recompile of the step.
            self._begin_span("eval")
        elif function.opens and function.trains(flags):
            self._begin()
        else:
            self._between_steps(function)
            return False
        return True

    def after(self, function: Function, flags: tuple[Any, ...], result: Any) -> None:
        step = self._loop.current
        function.calls += 1
        if step is None:
            self._flags.add(flags[1:])
            if not (function.opens and function.trains(flags)):
                return
            step = self._begin()
        metrics = function.returns.metrics(result)
        state = None
        if self._is_first:
            state = result
        elif function.closes and (self._is_split or not metrics):
            # Something must show when the device has finished.
            state = next(
                (leaf for leaf in reversed(jax.tree.leaves(result)) if _is_array(leaf)), None
            )
        shown = jax.tree.leaves(state) if state is not None else metrics.values()
        is_traced = isinstance(next(iter(shown), None), jax.core.Tracer)
        if is_traced or (self._needs_gradient and function.opens and not function.trains(flags)):
            self.cancel()
            return
        step.report(metrics, state=state if function.closes else None)
        if function.closes:
            self._is_first = False
            self._run.end_step(step)

    def cancel(self) -> None:
        self._loop.current = None

    def tell_of_others(self, called: list[Function]) -> None:
        """Of what may be training too, and was not counted."""
        for function in called:
            if function.differentiates and function.calls > 1 and not function.opens:
                words.say(
                    f"{function} also takes a gradient. Its {function.calls:,} calls are not "
                    f"steps; to count them, pass --step-function {function.line}."
                )
        if not self._run.completed_steps:
            self._run.report_finding(
                "no_step",
                f"No step was recorded: {self._choice.first} was chosen, but no call of it was "
                "seen to train and to end.",
                advice=f"To count every call, pass --step-function {self._choice.first.line}.",
                key="",
            )
        if self._missed:
            words.say(f"{self._missed:,} calls of the step on other threads were not counted.")

    def _begin(self) -> Step:
        if self._in_span:
            self._in_span = False
            self._loop.end_spans()
        return self._run.begin_step()

    def _begin_span(self, name: str) -> None:
        """It lasts until the next step."""
        if not self._in_span:
            self._in_span = True
            self._loop.begin_span(name)

    def _is_another_copy(self, function: Function) -> bool:
        """The same function, jitted on another line, as for a second phase of training."""
        if self._wanted is not None:
            return function.is_called(self._wanted)
        first = self._choice.first
        same = (function.qualified_name, function.code) == (first.qualified_name, first.code)
        return same and self._needs_gradient and not self._is_split

    def _between_steps(self, function: Function) -> None:
        """An occasional program, and the work that follows it, is no part of the steps' pace."""
        done, before = self._run.completed_steps, function.ran_at
        function.ran_at = done
        function.calls += 1
        if before is None or done - before >= _OCCASIONAL_STEPS:
            is_eval = function.opens or _EVAL.search(function.names[0])
            self._begin_span("eval" if is_eval else "other_programs")


def _is_array(leaf: Any) -> bool:
    return (
        isinstance(leaf, jax.Array)
        and leaf.size > 0
        and not jnp.issubdtype(leaf.dtype, jax.dtypes.extended)
    )
