"""What one compiled program does, as plain values that keep nothing of JAX's alive."""

from collections import Counter

import jax

from flax_profiling._diagnosis.finding import Json, Line
from flax_profiling._diagnosis.probes import source
from flax_profiling._diagnosis.probes.program.flops import Op, Walk, total_flops
from flax_profiling._diagnosis.probes.program.hlo_text import (
    Array,
    Computation,
    Instruction,
    Module,
)
from flax_profiling._diagnosis.rules.large_constant import LEAST_BYTES
from flax_profiling._jax.live import Executable, Pieces
from flax_profiling._profile.trace.op_names import COLLECTIVES, op_category, parse_op_name

_MAX_HOPS = 20


class Program:
    def __init__(self, executable: Executable, name: str) -> None:
        module = Module(executable.text())
        pieces = executable.pieces_of_arguments(module.devices, len(module.entry.parameters()))
        # The stack on which it was compiled, and where it is jitted, or else called.
        self.callers = executable.callers()
        defined, line = _jitted(module, self.callers)
        self.where = str(line) if line else _first(self.callers)
        # JAX's pmap hides the name of its function.
        self.name = defined or name if name in ("_fun", "call_wrapped") else name
        self.devices, self.memory = module.devices, executable.memory()
        if module.devices > 1 and jax.__version_info__ < (0, 10):
            module.forget_lines()  # Its partitioner gives ops the frames of other ops.
        walk = Walk(module)
        # Of one call, over all devices.
        self.flops = total_flops(walk.ops) * module.devices
        self.doubts = list(dict.fromkeys(walk.doubts))
        donated, parameters = set(module.aliases.values()), module.entry.parameters()
        # The part on one device, how many different parts there are, and whether it is donated.
        self.arguments = [
            (array, len(set(pieces[index])), index in donated)
            for index, each in enumerate(parameters)
            for array in each.arrays
        ]
        self.outputs = _outputs(module)
        self.output_sizes = Counter(array.size for array, _, _ in self.outputs)
        self.copies_of_the_work = _copies_of_the_work(module, pieces)
        collectives = (op for op in walk.ops if _is_collective(op.instruction))
        self.collectives = [_collective(op, module) for op in collectives]
        # The line of each callback that runs in every call, and how often.
        self.callbacks: Counter[str | None] = Counter()
        for op in walk.ops:
            if _is_callback(op.instruction) and not op.in_branch:
                self.callbacks[_first(module.lines(op.instruction))] += op.times
        # For the fact `compiled`.
        self.contents = {
            "constants": _constants(module),
            "callbacks": self.callbacks.most_common(),
            "collectives": dict(self.collectives),
            "cuts": _cuts(module),
        }


def _first(lines: list[Line]) -> str | None:
    return str(lines[0]) if lines else None


def _is_callback(instruction: Instruction) -> bool:
    # A TPU's program sends its values to the host.
    sends = instruction.opcode == "send" and "is_host_transfer=true" in instruction.rest
    return sends or ("python" in instruction.target and "callback" in instruction.target)


def _is_collective(instruction: Instruction) -> bool:
    """Of an asynchronous pair only the second half, whose type is that of the result."""
    opcode = instruction.opcode
    other_half = opcode.endswith(("-start", "-update")) or opcode in ("send", "send-done", "recv")
    to_host = "is_host_transfer=true" in instruction.rest
    return op_category(opcode) == COLLECTIVES and not other_half and not to_host


def _collective(op: Op, module: Module) -> tuple[str, Json]:
    instruction = op.instruction
    # A trace knows a pair by its first half.
    name = instruction.operands[0] if instruction.opcode.endswith("-done") else instruction.name
    return name, {
        "kind": instruction.opcode.removesuffix("-done"),
        "bytes": sum(array.bytes for array in instruction.arrays),  # On one device, each time.
        "count": op.times,
        "module": parse_op_name(instruction.op_name)[0],
        "where": _first(module.lines(instruction)),
    }


def _cuts(module: Module) -> list[str]:
    """The ops that keep only a device's own part of a collective's result."""
    cuts = []
    for computation in module.computations.values():
        for each in computation.instructions.values():
            if "dynamic-slice" in each.name:
                whole = computation.instructions.get(next(iter(each.operands), ""))
                cuts += [each.name] if whole and _is_collective(whole) else []
    return cuts


def _outputs(module: Module) -> list[tuple[Array, bool, bool]]:
    """Each with whether it reuses an argument's memory, and whether it is a gradient."""
    root, aliases = module.entry.root, module.aliases
    makers = module.entry.operands(root) if root.opcode == "tuple" else [root] * len(root.arrays)
    return [
        (array, index in aliases, "transpose(" in maker.op_name)
        for index, (array, maker) in enumerate(zip(root.arrays, makers, strict=False))
    ]


def _constants(module: Module) -> list[Json]:
    parameters = module.entry.parameters()
    # Closed-over arrays come before the function's own arguments, and have no name.
    named = next((index for index, each in enumerate(parameters) if each.op_name), 0)
    found = [(each, module.entry) for each in parameters[:named]]
    for computation in module.computations.values():
        instructions = computation.instructions.values()
        # The text spells out the values of small constants only.
        found += [(each, computation) for each in instructions if each.rest.startswith("{...}")]
    return [
        # An embedded one is the program's own copy. Newer JAX passes it as a hidden argument.
        {"array": str(array), "bytes": array.bytes, "embedded": each.opcode == "constant"}
        | {"where": _first_use(module, computation, each)}
        for each, computation in found
        for array in each.arrays
        if array.bytes >= LEAST_BYTES
    ]


def _first_use(module: Module, computation: Computation, value: Instruction) -> str | None:
    """Follows a value into fusions and loops, to the first op that was traced from a line."""
    # Its place, while it travels in a tuple.
    member = None
    for _ in range(_MAX_HOPS):
        users = (each for each in computation.instructions.values() if value.name in each.rest)
        user = next((each for each in users if _takes(each, value, member)), None)
        if user is None:
            return None
        index = user.operands.index(value.name)
        if user.opcode in ("fusion", "call", "while"):
            [computation] = module.called(user, "calls|to_apply|body")
            user = computation.parameters()[index]
        elif user.opcode in ("tuple", "get-tuple-element"):
            member = index if user.opcode == "tuple" else None
        elif lines := module.lines(user):
            return str(lines[0])
        value = user
    return None


def _takes(user: Instruction, value: Instruction, member: int | None) -> bool:
    if user.opcode == "get-tuple-element" and user.numbers(r"\bindex=(\d+)") != [member]:
        return False
    return value.name in user.operands


def _jitted(module: Module, callers: list[Line]) -> tuple[str, Line | None]:
    """The function's name in the source, and the line that jits it."""
    traced = (each for each in module.entry.instructions.values() if "/" in each.op_name)
    by_frame = {each.find(r"((?:stack_frame_id|source_line)=\d+)"): each for each in traced}
    stacks = [module.lines(each) for each in list(by_frame.values())[-200:]]
    stacks = [[line for line in stack if line not in callers] for stack in stacks]
    # Stacks are cut short, so the shortest is the likeliest to reach the function.
    outermost = list(dict.fromkeys(stack[-1] for stack in sorted(filter(None, stacks), key=len)))
    return source.jit_line(outermost[:10], [line.file for line in callers]) or ("", None)


def _copies_of_the_work(module: Module, arguments: list[Pieces]) -> int:
    """How many devices compute each result. Devices with the same arguments do the same work."""
    if module.devices == 1 or not arguments:
        return 1
    # A program that asks which device it is on can split the work by itself.
    every = (each for part in module.computations.values() for each in part.instructions.values())
    if any(each.opcode in ("partition-id", "replica-id") for each in every):
        return 1
    return module.devices // len(set(zip(*set(arguments), strict=True)))
