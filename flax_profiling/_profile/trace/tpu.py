"""Reads a TPU's plane."""

import functools
import itertools

from flax_profiling._profile.trace.categories import COMPUTE, op_category
from flax_profiling._profile.trace.hlo import Programs
from flax_profiling._profile.trace.schema import text
from flax_profiling._profile.trace.scopes import parse_op_name
from flax_profiling._profile.trace.timeline import Op, Span
from flax_profiling._profile.trace.xspace import Plane, integer, program_id


def tpu_spans(plane: Plane, programs: Programs) -> list[Span]:
    """Returns the ops on the TensorCore. The other lines repeat them, or run beside them."""
    op_stats = plane.stat_ids({"program_id", "hlo_category", "tf_op"})
    clock_stats = plane.stat_ids({"device_offset_ps", "device_duration_ps"})

    @functools.cache
    def describe(metadata_id: int, expression: str) -> Op:
        metadata = plane.metadata.get(metadata_id)
        stats = {} if metadata is None else plane.stats(metadata, op_stats)
        hlo_name = expression.partition(" = ")[0].removeprefix("%")
        name = hlo_name if metadata is None else text(metadata.display_name) or hlo_name
        program = program_id(stats.get("program_id"))
        known = programs.get(program).instruction(hlo_name)
        category = op_category(str(stats.get("hlo_category", "")))
        if category == COMPUTE:
            category = known.category if known else op_category(hlo_name)
        if known and known.module:
            return Op(name, program, category, known.module, known.backward)
        op_name = str(stats.get("tf_op", "")).rsplit(":", 1)[0]  # It is "<op name>:<op type>".
        return Op(name, program, category, *parse_op_name(op_name))

    spans = []
    for line in plane.lines:
        if line.name != b"XLA Ops":
            continue
        for expression, start, event in plane.events(line):
            clock = plane.stats(event, clock_stats)
            offset = integer(clock.get("device_offset_ps"))
            duration = integer(clock.get("device_duration_ps"))
            if offset is None or duration is None:
                offset, duration = start, event.duration_ps
            op = describe(event.metadata_id, expression)
            spans.append(Span(op, offset, offset + max(duration, 0)))
    # An op of no length at the edge of another does not make that one a parent.
    timed = sorted((s for s in spans if s.end > s.start), key=lambda s: (s.start, -s.end))
    for span, following in itertools.pairwise(timed):
        span.is_parent = following.end <= span.end
    return spans
