"""Remembers a step that failed on the device, which raises nothing until a result is read."""

import threading
from collections.abc import Iterable
from typing import Any

import jax

from flax_profiling._common.errors import describe
from flax_profiling._common.signals import ignoring_errors
from flax_profiling._run.recording.completion import all_ready, wait_for
from flax_profiling._run.recording.findings import Findings


class DeviceFailure:
    """Any thread may use this."""

    def __init__(self, findings: Findings) -> None:
        self.error: Exception | None = None
        self._findings = findings
        self._lock = threading.Lock()
        self._step = -1

    def add(self, step: int, error: Exception) -> None:
        with self._lock:
            if step <= self._step:
                return
            self.error, self._step = self.error or error, step
        message = f"A step failed on the device: {describe(error).rstrip('.')}."
        advice = "JAX raises this error where its results are next read."
        self._findings.report("step_failed", message, advice, step=step)

    def add_success(self, step: int, values: Iterable[Any]) -> None:
        """A failure spreads to all that uses its results, so a later result shows a recovery."""
        with self._lock:
            if step > self._step and any(isinstance(value, jax.Array) for value in values):
                self.error = None

    def check_state(self, step: int, state: Any) -> None:
        """For a loop whose metrics do not come from the device. It waits for nothing."""
        with ignoring_errors():  # A state that is no pytree.
            leaves = [leaf for leaf in jax.tree.leaves(state) if isinstance(leaf, jax.Array)]
            if error := error_in(leaf for leaf in leaves if all_ready([leaf])):
                self.add(step, error)


def error_in(values: Iterable[Any]) -> Exception | None:
    """What the device raised while it computed any of them."""
    try:
        wait_for([value for value in values if isinstance(value, jax.Array)])
    except jax.errors.JaxRuntimeError as error:
        return error.with_traceback(None)  # Its frames would keep the arrays alive.
    return None
