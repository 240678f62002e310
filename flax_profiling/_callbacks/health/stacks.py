"""What the threads of this process are doing."""

import gc
import os
import sys
import threading
import traceback
from collections import Counter, deque
from collections.abc import Callable
from typing import Any

from flax_profiling._analysis.health.samples import Sample
from flax_profiling._analysis.health.signs import GARBAGE_COLLECTOR
from flax_profiling._redact import redact_text

_NOT_THE_USERS = {"flax_profiling", "jax", "jaxlib", "flax", "numpy", *sys.stdlib_module_names}
_MAX_FRAMES = 50
_MAX_CHARACTERS = 200_000


def place(thread: int) -> str:
    """The innermost line of the user's code on a thread's stack, or else the innermost of all."""
    top = sys._current_frames().get(thread)
    if top is None:
        return ""
    frames = list(traceback.walk_stack(top))
    frame, line = next(
        (
            (frame, line)
            for frame, line in frames
            if str(frame.f_globals.get("__name__")).partition(".")[0] not in _NOT_THE_USERS
        ),
        frames[0],
    )
    return f"{frame.f_code.co_name} ({os.path.basename(frame.f_code.co_filename)}:{line})"


def all_stacks(training_thread: int) -> str:
    """The training thread's first. Threads with the same stack share an entry."""
    names = {thread.ident: thread.name for thread in threading.enumerate()}
    names[training_thread] = f"{names.get(training_thread, '')} (training)"
    threads: dict[str, list[str]] = {}
    frames = sys._current_frames()
    for ident in sorted(frames, key=lambda ident: ident != training_thread):
        stack = "".join(traceback.format_stack(frames[ident], _MAX_FRAMES))
        threads.setdefault(stack, []).append(names.get(ident, str(ident)))
    text = "\n".join(f"Thread {', '.join(who)}:\n{stack}" for stack, who in threads.items())
    return redact_text(text)[:_MAX_CHARACTERS]


class Activity:
    """Remembers what the training thread did while steps were overdue."""

    def __init__(self, thread: int, now: Callable[[], float]) -> None:
        # The usual seconds of a step, or 0 until they are known.
        self.usual = 0.0
        self._thread = thread
        self._now = now
        self._places: deque[tuple[float, str]] = deque(maxlen=512)
        # No thread can look during a collection, so those are timed instead.
        self._collections: deque[tuple[float, float]] = deque(maxlen=64)
        self._collecting_since = 0.0
        gc.callbacks.append(self._on_collection)

    def close(self) -> None:
        if self._on_collection in gc.callbacks:
            gc.callbacks.remove(self._on_collection)

    def look(self) -> None:
        self._places.append((self._now(), place(self._thread)))

    def during(self, sample: Sample) -> str:
        start, end = sample.time - sample.total, sample.time
        collecting = sum(max(0.0, min(b, end) - max(a, start)) for a, b in self._collections.copy())
        if collecting > (sample.total - self.usual) / 2 > 0:
            return GARBAGE_COLLECTOR
        places = Counter(where for time, where in self._places.copy() if start <= time <= end)
        return places.most_common(1)[0][0] if places else ""

    def _on_collection(self, phase: str, info: dict[str, Any]) -> None:
        if info["generation"] == 2:
            if phase == "start":
                self._collecting_since = self._now()
            else:
                self._collections.append((self._collecting_since, self._now()))
