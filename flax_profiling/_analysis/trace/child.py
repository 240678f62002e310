"""Summarises a trace in a child process, away from the training process's GIL and memory."""

import json
import math
import os
import signal
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from flax_profiling._analysis.trace.summary import checked_paths, summarize_trace
from flax_profiling._analysis.trace.xspace import SHORTER_CAPTURE, TraceError

# Not the lowest priority: a CPU job keeps every core busy, and the child must still finish.
_NICENESS = 10

_BOOTSTRAP = f"""
import gc, json, os, sys
gc.disable()
if hasattr(os, "nice"):
    os.nice({_NICENESS})
request = json.load(sys.stdin)
sys.path[:] = request["sys_path"]
from {__name__} import answer
answer(request)
"""


def summarize_in_subprocess(paths: Sequence[Path], *, timeout_seconds: float) -> dict[str, Any]:
    """Returns `summarize_trace(paths)`, worked out by a fresh low-priority interpreter.

    The calling thread waits without the GIL.

    Raises:
        TraceError: As `summarize_trace` does, or the child cannot start, dies or takes too long.
    """
    if not 0 < timeout_seconds < math.inf:
        raise ValueError(f"timeout_seconds must be positive and finite, got {timeout_seconds!r}.")
    files = [str(path) for path in checked_paths(paths)]
    # The package's own folder is last, in case sys.path or the working directory has changed.
    sys_path = [*(entry for entry in sys.path if isinstance(entry, str)), str(_import_root())]
    request = {"paths": files, "sys_path": sys_path, "timeout_seconds": timeout_seconds}
    failure = f"Could not summarise {', '.join(files)}"
    advice = f"The trace is kept: run `flax-profiling trace` on it, or {SHORTER_CAPTURE}."
    try:
        # With no preexec_fn, subprocess runs no Python and no at-fork hook before the exec.
        done = subprocess.run(
            [sys.executable or "", "-P", "-c", _BOOTSTRAP],
            input=json.dumps(request).encode(),
            capture_output=True,
            timeout=timeout_seconds,
            check=False,
            # Out of reach of the terminal's Ctrl-C. A new session would do that too, but Linux
            # then schedules the child as its own group, where niceness does nothing.
            process_group=0 if os.name == "posix" else None,
        )
    except subprocess.TimeoutExpired:
        raise TraceError(f"{failure} within {timeout_seconds:g} s. {advice}") from None
    except OSError as error:
        raise TraceError(f"{failure}: Python did not start ({error}). {advice}") from error
    try:
        # Site hooks may print too, so the reply is on a marked line.
        reply = json.loads(done.stdout.rpartition(b"\nreply:")[2].partition(b"\n")[0])
        if "error" not in reply:
            return dict(reply["summary"])
    except (ValueError, TypeError, KeyError):
        raise TraceError(f"{failure}: {_cause_of_death(done)}. {advice}") from None
    raise TraceError(reply["error"])


def answer(request: dict[str, Any]) -> None:
    """The child's side: prints the summary or the error."""
    if hasattr(signal, "alarm"):
        # Ends the child even if its parent is killed first.
        signal.alarm(math.ceil(request["timeout_seconds"]) + 1)
    reply: dict[str, Any]
    try:
        reply = {"summary": summarize_trace(request["paths"])}
    except TraceError as error:
        reply = {"error": str(error)}
    print(f"\nreply:{json.dumps(reply)}", flush=True)


def _import_root() -> Path:
    return Path(__file__).parents[__name__.count(".")]


def _cause_of_death(done: subprocess.CompletedProcess[bytes]) -> str:
    if done.returncode < 0:
        return f"the child process was killed by signal {-done.returncode}, maybe for its memory"
    last_line = done.stderr.decode(errors="replace").strip().rpartition("\n")[2]
    return f"the child process ended with status {done.returncode} ({last_line or 'no message'})"
