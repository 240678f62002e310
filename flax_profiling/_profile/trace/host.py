"""Reads the host's threads: step annotations, and the ops of the CPU backend."""

import bisect
import functools
from collections import defaultdict
from dataclasses import dataclass, field

from flax_profiling._profile.trace.categories import is_control_flow, op_category
from flax_profiling._profile.trace.hlo import Programs
from flax_profiling._profile.trace.timeline import Op, Span
from flax_profiling._profile.trace.xspace import Plane, integer

_OP_STATS = {"hlo_op", "hlo_module", "program_id", "device_ordinal", "correlation_id", "_p", "_c"}


def step_numbers(plane: Plane) -> set[int]:
    """Returns the numbers given to `StepTraceAnnotation`."""
    numbers = map(integer, plane.values_of("step_num"))
    return {number for number in numbers if number is not None}


def cpu_devices(plane: Plane, programs: Programs) -> list[list[Span]]:
    """Returns the spans of each CPU device. Any thread can run any device's ops."""

    @functools.cache
    def describe(name: str, identifier: object, module_name: object) -> tuple[Op, bool]:
        program = programs.identify(identifier, module_name)
        if known := programs.get(program).instruction(name):
            op = Op(name, program, known.category, known.module, known.backward)
            return op, is_control_flow(known.opcode)
        return Op(name, program, op_category(name)), is_control_flow(name)

    ids = plane.stat_ids(_OP_STATS)
    if "hlo_op" not in ids.values():
        return []
    devices = defaultdict(list)
    # An op's event covers only its first thread. An "end: <op>" marker, on whichever thread
    # finished the work, carries as `_c` the id that the event carries as `_p`.
    started: dict[object, Span] = {}
    markers: list[tuple[object, int, _Thread]] = []
    for line in plane.lines:
        thread = _Thread()
        for name, start, event in plane.events(line):
            if name == "ThreadpoolListener::StartRegion":
                thread.task_starts.append(start)
                continue
            stats = plane.stats(event, ids)
            if name.startswith("end: ") and "_c" in stats:
                markers.append((stats["_c"], start, thread))
            # The host calls that launch GPU kernels have `hlo_op` too.
            elif stats.get("hlo_op") == name and "correlation_id" not in stats:
                op, is_parent = describe(name, stats.get("program_id"), stats.get("hlo_module"))
                span = Span(op, start, start + max(event.duration_ps, 0), is_parent)
                devices[stats.get("device_ordinal", 0)].append(span)
                started[stats.get("_p")] = span
                thread.op_starts.append(start)
        thread.task_starts.sort()
        thread.op_starts.sort()
    for key, marker, thread in markers:
        if (op_span := started.pop(key, None)) and marker > op_span.end:
            op_span.handed_off, op_span.end = op_span.end, thread.finish_time(op_span.end, marker)
    return list(devices.values())


@dataclass
class _Thread:
    task_starts: list[int] = field(default_factory=list)
    op_starts: list[int] = field(default_factory=list)

    def finish_time(self, handed_off: int, marker: int) -> int:
        """The task that finishes an op runs the ops that waited for it before it marks the end."""
        task = bisect.bisect_right(self.task_starts, marker)
        since = max(handed_off, self.task_starts[task - 1]) if task else handed_off
        following = bisect.bisect_left(self.op_starts, since)
        return min([marker, *self.op_starts[following : following + 1]])
