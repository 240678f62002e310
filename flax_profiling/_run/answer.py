"""Prints the ranked answer when a run has closed."""

import contextlib
import shlex
import sys

from flax_profiling._common.errors import describe
from flax_profiling._common.signals import pass_on_interrupt
from flax_profiling._common.text import printable
from flax_profiling._common.worker import in_background
from flax_profiling._diagnosis.answer.verdict import verdict_lines
from flax_profiling._job.log.runs import find_runs
from flax_profiling._job.summary import summarize
from flax_profiling._storage.store import Store

_PATIENCE_SECONDS = 10.0


def print_answer(store: Store, timeout: float) -> None:
    with contextlib.suppress(OSError, ValueError):  # The terminal has gone.
        print(answer(store, timeout), file=sys.stderr, flush=True)


def answer(store: Store, timeout: float = _PATIENCE_SECONDS) -> str:
    """It reads the stored job, so that it says what `summary` will. It never raises."""
    try:
        reading = in_background("answer", lambda: _read(store))
        lines = reading.result(min(timeout, _PATIENCE_SECONDS))
    except Exception as error:
        pass_on_interrupt(error)
        reason = "it took too long" if isinstance(error, TimeoutError) else describe(error)
        command = f"flax-profiling summary {shlex.quote(store.url)}"
        lines = [printable(f"The job was not read for advice ({reason}). Try: {command}")]
    return "\n".join(lines)


def _read(store: Store) -> list[str]:
    if (found := find_runs(store)) is None:
        raise FileNotFoundError("its folder is gone")
    return verdict_lines(summarize(*found))
