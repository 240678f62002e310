"""Reads an NVIDIA or AMD GPU's plane."""

import functools

from flax_profiling._profile.trace.categories import (
    COMPUTE,
    COPIES,
    is_control_flow,
    kernel_category,
    op_category,
)
from flax_profiling._profile.trace.hlo import Programs
from flax_profiling._profile.trace.scopes import parse_op_name
from flax_profiling._profile.trace.timeline import Op, Span
from flax_profiling._profile.trace.xspace import Plane

# Lines that xprof derives from the streams ("XLA Ops", "Steps"...) repeat the same time.
_DERIVED_LINE_IDS = range(0xDEADBEEF, 0xDEADBEEF + 1024)
_IDENTITY = ("hlo_op", "program_id", "hlo_module", "name")
_TRANSFER = {"memcpy_details", "Memset_details"}
_WORK = {"kernel_details", *_TRANSFER}
_BOOKKEEPING = {"memalloc_details", "MemFree_details", "MemoryResidency_details"}
_IN_GRAPH = "cuda_graph_id"
_WHOLE_GRAPH = "cuda_graph_exec_id"


def gpu_spans(plane: Plane, programs: Programs) -> list[Span]:
    """Returns the kernels and transfers of all streams."""
    ids = plane.stat_ids({*_IDENTITY, *_WORK, *_BOOKKEEPING, _IN_GRAPH, _WHOLE_GRAPH})
    describe = functools.cache(functools.partial(_describe, programs))
    shared = {key: plane.stats(metadata, ids) for key, metadata in plane.metadata.items()}
    spans = []
    for line in plane.lines:
        if line.id % 2**32 in _DERIVED_LINE_IDS:
            continue
        is_stream = line.name.startswith(b"Stream")
        last_op, first_kernel = None, ""
        for kernel, start, event in plane.events(line):
            stats = shared.get(event.metadata_id, {}) | plane.stats(event, ids)
            is_work = not _WORK.isdisjoint(stats)
            if not (is_work or (is_stream and _BOOKKEEPING.isdisjoint(stats))):
                continue
            identity = tuple(map(stats.get, _IDENTITY))
            op = describe(kernel, not _TRANSFER.isdisjoint(stats), _IN_GRAPH in stats, identity)
            # One run of an op can be several kernels; it has run again when the first one returns.
            is_new = (op.name, op.program) != last_op or kernel == first_kernel
            if is_new:
                last_op, first_kernel = (op.name, op.program), kernel
            is_graph = _WHOLE_GRAPH in stats and not is_work
            end = start + max(event.duration_ps, 0)
            spans.append(Span(op, start, end, is_parent=is_graph, count=int(is_new)))
    return spans


def _describe(
    programs: Programs, kernel: str, is_transfer: bool, tagged: bool, identity: tuple[object, ...]
) -> Op:
    hlo_op, identifier, module_name, op_name = identity
    program_id = programs.identify(identifier, module_name)
    program = programs.get(program_id)
    name = str(hlo_op or "").rpartition("::")[2]  # Nested ops are joined, the innermost last.
    known = program.instruction(name)
    in_graph = known is None and name.startswith("command_buffer")
    if known is None and (not name or in_graph):
        # The kernels of a CUDA graph have the graph's name, which is no instruction, or none.
        name = program.name_of_kernel(kernel) or ""
        known = program.instruction(name)
    elif known and is_control_flow(known.opcode):
        # A graph that is an instruction keeps its name, as in xprof. The kernel gives the module.
        known = program.instruction(program.name_of_kernel(kernel) or name)
        in_graph = not is_transfer

    category = known.category if known else op_category(name or kernel)
    if category == COMPUTE:
        category = COPIES if is_transfer else kernel_category(kernel)
    if known and known.module:
        module, backward = known.module, known.backward
    else:
        module, backward = parse_op_name(str(op_name or ""))
    in_graph = in_graph or (tagged and name != hlo_op)
    return Op(name or kernel, program_id, category, module, backward, bool(name), in_graph)
