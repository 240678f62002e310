"""Emits how much memory the job uses. When asked, also the room left and what piles up."""

import contextlib
import math
import re
import sys
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
import psutil

from flax_profiling._diagnosis.live import Diagnosis
from flax_profiling._diagnosis.probes import holders, source
from flax_profiling._diagnosis.steps import Timed
from flax_profiling._metrics.memory import IN_USE, LIMIT, read_device
from flax_profiling._profile.tracers.base import a_trace_takes_memory
from flax_profiling._run.callback import Builtin, Step
from flax_profiling._run.run import Run

_WARM_UP_STEPS = 2
_MAX_CENSUSES = 12
# Captures that follow each other without a break must not hide a leak for longer than this.
_MAX_UNREAD_SECONDS = 180.0
# Finding them reads every process of the machine.
_CHILDREN_SECONDS = 30.0
# For cgroups v2 and v1: the folder, and the files with the limit and the use.
_CGROUPS = (
    (r"^0::/(.*)", "/sys/fs/cgroup", "memory.max", "memory.current"),
    (r":memory:/(.*)", "/sys/fs/cgroup/memory", "memory.limit_in_bytes", "memory.usage_in_bytes"),
)


class MemoryProbe(Builtin):
    def __init__(self, run: Run, diagnosis: Diagnosis) -> None:
        self._run, self._diagnosis = run, diagnosis
        self._host = HostGauge()
        self._steps = self._read_at_step = 0
        self._began = self._tracing_since = math.inf
        self._due = 0.0
        # Only the training thread can look at its variables. It does so twice for each question.
        self._census: tuple[float, Counter[Any], dict[int, holders.Container]] | None = None
        self._wants_census = self._has_answered = False
        self._censuses = 0
        diagnosis.after_steps.append(self._read)

    def on_step_end(self, run: Run, step: Step) -> None:
        if self._wants_census:
            self._take_census()

    def on_run_end(self, run: Run, error: BaseException | None) -> None:
        self._due = math.inf
        if "memory" in self._diagnosis.context.questions:
            self._tell_room()
            if self._census and not self._has_answered:
                self._take_census()

    def _read(self, steps: Sequence[Timed]) -> None:
        now, step = self._run.now(), self._run.completed_steps
        self._steps += len(steps)
        self._tracing_since = min(self._tracing_since, now) if a_trace_takes_memory() else math.inf
        if self._steps < _WARM_UP_STEPS or 0 <= now - self._tracing_since < _MAX_UNREAD_SECONDS:
            return
        if step == self._read_at_step or now < self._due:
            return
        self._began, self._read_at_step = min(self._began, now), step
        self._due = now + (0.2 if now - self._began < 10 else 0.9)
        questions = self._diagnosis.context.questions
        used = {"host": self._host.used(now), "device": _fullest_device().get(IN_USE)}
        if "memory" in questions:
            self._tell_room()
        self._diagnosis.tell("memory", step=step, **used)
        if "memory" not in questions:
            self._census, self._has_answered = None, False
        self._wants_census = "memory" in questions and not self._has_answered

    def _tell_room(self) -> None:
        host = min([psutil.virtual_memory().available, *cgroup_room()])
        stats = _fullest_device()
        device = stats[LIMIT] - stats.get(IN_USE, 0) if LIMIT in stats else None
        self._diagnosis.tell("room", host=host, device=device)

    def _take_census(self) -> None:
        self._wants_census, self._censuses = False, self._censuses + 1
        found: dict[str, Any] = {}
        if self._censuses <= _MAX_CENSUSES:
            old, now = self._census, self._run.now()
            arrays, containers = holders.live_arrays(), holders.containers(sys._getframe())
            if old is None:
                self._census = now, arrays, containers
                return
            found = {"seconds": now - old[0], "arrays": holders.largest(arrays - old[1], 3)}
            container, gained = holders.fastest_growing(old[2], containers)
            if container and gained > 0:
                line = source.growing_line(container.name, container.file)
                found.update(container=container.name, gained=gained, where=line and str(line))
        self._has_answered = True
        self._diagnosis.tell("holders", **found)


class HostGauge:
    """This process and its children, such as a loader's workers."""

    def __init__(self) -> None:
        self._processes = [psutil.Process()]
        self._listed: float | None = None

    def used(self, now: float) -> float | None:
        if self._listed is None:
            self._listed = now - _CHILDREN_SECONDS + 3  # Workers start with the first batches.
        if now - self._listed > _CHILDREN_SECONDS:
            self._listed = now
            with contextlib.suppress(psutil.Error, OSError):
                self._processes[1:] = self._processes[0].children(recursive=True)
        total = 0
        for process in self._processes:
            with contextlib.suppress(psutil.Error, OSError):
                memory = process.memory_info()
                # Pages of a mapped file, such as a data set, are given back when room is short.
                total += memory.rss - getattr(memory, "shared", 0)
        return total or None


def cgroup_room(root: Path = Path("/")) -> list[int]:
    """What is left under each limit of this process's container."""
    room = []
    for pattern, mount, limit, use in _CGROUPS:
        with contextlib.suppress(OSError):
            own = re.search(pattern, (root / "proc/self/cgroup").read_text(), re.MULTILINE)
            for group in (Path(own[1]), *Path(own[1]).parents) if own else ():
                folder = root / mount[1:] / group
                with contextlib.suppress(OSError, ValueError):
                    left = int((folder / limit).read_text()) - int((folder / use).read_text())
                    stats = (folder / "memory.stat").read_text()
                    cached = re.findall(r"^(?:in)?active_file (\d+)", stats, re.MULTILINE)
                    room.append(left + sum(map(int, cached)))
    return room


def _fullest_device() -> dict[str, float]:
    """A CPU reports nothing: its arrays are in the host's memory."""
    with contextlib.suppress(RuntimeError):
        return max(map(read_device, jax.local_devices()), key=lambda each: each.get(IN_USE, 0))
    return {}
