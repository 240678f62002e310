"""Bounds a capture that nobody asked for.

The profiler keeps every operation of every round of a loop, and cannot be asked how many it has.
So the process is watched, and the trace is dropped unread, which takes no further memory.
"""

import threading
import time
from collections.abc import Callable, Collection

import jax
import psutil

from flax_profiling._common.worker import spawn
from flax_profiling._jax import live

_SECONDS = 10.0
# Collecting a trace takes about five times what recording it did. An accelerator's profiler takes
# large buffers however little it records.
_BYTES, _BYTES_ON_ACCELERATORS = 16_000_000, 256_000_000
_POLL_SECONDS = 0.005
# Asking for a program's name copies the program.
_NOTABLE_BYTES = 1_000_000


class Limit:
    """`programs` are JAX's names for what a step runs, as "jit(train_step)"."""

    def __init__(self, programs: Collection[str]) -> None:
        self._programs = set(map(live.letters, programs))
        self._process = psutil.Process()
        self._ceiling = 0
        self._excess = ""

    def watch(self, discard: Callable[[], None]) -> Callable[[], str]:
        """The result ends the watch, and says what the trace exceeded if it was discarded."""
        on_cpu = jax.default_backend() == "cpu"
        room = _BYTES if on_cpu else _BYTES_ON_ACCELERATORS
        # A step may take its buffers before those of the last one are given back.
        needed = self._process.memory_info().rss + (2 * self._working_bytes() if on_cpu else 0)
        # A second trace first fills what the dropped one has freed, which does not show.
        self._ceiling = max(self._ceiling, needed + (room // 4 if self._ceiling else room))
        self._excess, deadline, over = "", time.monotonic() + _SECONDS, threading.Event()

        def look() -> None:
            while not (self._excess or over.wait(_POLL_SECONDS)):
                if self._process.memory_info().rss > self._ceiling:
                    self._excess = "too much memory"
                elif time.monotonic() > deadline:
                    self._excess = f"over {_SECONDS:g} s"
            if self._excess:
                discard()

        def end() -> str:
            over.set()
            thread.join()
            return self._excess

        thread = spawn("limit", look)
        return end

    def _working_bytes(self) -> int:
        """What a step itself takes while it runs."""
        sizes: dict[str, int] = {}
        for executable in live.executables():
            memory = executable.memory()
            size = memory.temporary_bytes + memory.output_bytes - memory.donated_bytes
            if size > _NOTABLE_BYTES:
                sizes.setdefault(live.letters(executable.name()), size)
        return sum(sizes.get(name, 0) for name in self._programs)
