"""Says what a frame was calling. Native functions leave no frame of their own."""

import dis
import functools
from types import CodeType
from typing import NamedTuple

from flax_profiling._diagnosis.finding import Line

_VARIABLES = ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_FAST", "LOAD_DEREF")
_ATTRIBUTES = ("LOAD_ATTR", "LOAD_METHOD")


class Instruction(NamedTuple):
    line: Line
    # Such as ("np", "asarray"). Empty if it is no call. A part that has no name is "".
    callee: tuple[str, ...]
    # Whether the first of those names is looked up in the module.
    is_global: bool
    # Whether it takes the next item of an iterator.
    iterates: bool


@functools.lru_cache(maxsize=1024)
def instruction_at(code: CodeType, offset: int) -> Instruction:
    *before, last = [each for each in _instructions(code) if each.offset <= max(0, offset)]
    start = _start(last)
    line = Line(code.co_filename, start[0] or code.co_firstlineno)
    if "CALL" not in last.opname:
        return Instruction(line, (), False, last.opname == "FOR_ITER")
    # The parts of the callee begin where the call does, and no argument can.
    parts = [each for each in before if _start(each) == start]
    roots = [each for each in parts if each.opname.startswith(_VARIABLES)]
    root = str(roots[0].argval) if roots else ""
    callee = (root, *(each.argval for each in parts if each.opname in _ATTRIBUTES))
    is_global = bool(roots) and roots[0].opname in _VARIABLES[:2]
    return Instruction(line, callee, is_global, callee == ("next",))


def _start(instruction: dis.Instruction) -> tuple[int | None, int | None]:
    position = instruction.positions
    return (position.lineno, position.col_offset) if position else (None, None)


@functools.lru_cache(maxsize=64)
def _instructions(code: CodeType) -> list[dis.Instruction]:
    return list(dis.get_instructions(code))
