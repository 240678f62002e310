"""Summarises a trace in a child process, away from the training process's GIL and memory."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from flax_profiling._common.child import call_in_child
from flax_profiling._profile.trace.summary import checked_paths, summarize_trace
from flax_profiling._profile.trace.xspace import SHORTER_CAPTURE, TraceError


def summarize_in_subprocess(paths: Sequence[Path], *, timeout_seconds: float) -> dict[str, Any]:
    """Returns `summarize_trace(paths)`, worked out by a fresh low-priority interpreter.

    The calling thread waits without the GIL.

    Raises:
        TraceError: As `summarize_trace` does, or the child cannot start, dies or takes too long.
    """
    if not 0 < timeout_seconds < math.inf:
        raise ValueError(f"timeout_seconds must be positive and finite, got {timeout_seconds!r}.")
    files = [str(path) for path in checked_paths(paths)]
    failure = f"Could not summarise {', '.join(files)}"
    advice = f"The trace is kept: run `flax-profiling trace` on it, or {SHORTER_CAPTURE}."
    try:
        reply = call_in_child(_summary_or_error, [files], timeout_seconds)
    except TimeoutError:
        raise TraceError(f"{failure} within {timeout_seconds:g} s. {advice}") from None
    except ChildProcessError as error:
        raise TraceError(f"{failure}: {error}. {advice}") from error
    if "error" in reply:
        raise TraceError(reply["error"])
    return dict(reply["summary"])


def _summary_or_error(paths: list[Path]) -> dict[str, Any]:
    try:
        return {"summary": summarize_trace(paths)}
    except TraceError as error:
        return {"error": str(error)}
