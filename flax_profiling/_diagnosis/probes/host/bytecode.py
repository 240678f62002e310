"""Says what a frame was calling. Native functions leave no frame of their own."""

import dis
import functools
import gc
import itertools
import types
from collections import deque
from collections.abc import Iterable
from types import CodeType
from typing import Any, NamedTuple

from flax_profiling._common.frames import locals_of
from flax_profiling._diagnosis.finding import Line
from flax_profiling._jax.names import NATIVE, any_within

_VARIABLES = ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_FAST", "LOAD_DEREF")
_ATTRIBUTES = ("LOAD_ATTR", "LOAD_METHOD")

_MAX_DEPTH = 4
_MAX_OBJECTS = 1000
_MAX_MEMBERS = 100


class Instruction(NamedTuple):
    line: Line
    # Such as ("np", "asarray"). Empty if it is no call. A part that has no name is "".
    callee: tuple[str, ...]
    # Whether the first of those names is looked up in the module.
    is_global: bool
    # Whether it takes the next item of an iterator.
    iterates: bool
    # For a call, the variables in its callee and its arguments.
    variables: tuple[str, ...] = ()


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
    return Instruction(line, callee, is_global, callee == ("next",), _variables(before, start))


def _variables(before: list[dis.Instruction], start: tuple[Any, Any]) -> tuple[str, ...]:
    """Those loaded since the expression at `start` began."""
    since = itertools.dropwhile(lambda each: _start(each) != start, before)
    loaded = [each.argval for each in since if each.opname.startswith(_VARIABLES)]
    # From Python 3.13 on, one instruction can load two.
    return tuple(name for each in loaded for name in (each if isinstance(each, tuple) else [each]))


def _start(instruction: dis.Instruction) -> tuple[int | None, int | None]:
    position = instruction.positions
    return (position.lineno, position.col_offset) if position else (None, None)


@functools.lru_cache(maxsize=64)
def _instructions(code: CodeType) -> list[dis.Instruction]:
    return list(dis.get_instructions(code))


def is_given_an_array(frame: types.FrameType, offset: int) -> bool:
    """Whether a variable in the call leads to an array or a jitted function. Runs no user code."""
    variables = instruction_at(frame.f_code, offset).variables
    own = locals_of(frame) if variables else {}
    found = [(own[name] if name in own else frame.f_globals.get(name), 0) for name in variables]
    for value, depth in itertools.islice(found, _MAX_OBJECTS):
        if any_within([str(type(value).__module__)], NATIVE):
            return True
        if depth < _MAX_DEPTH and len(found) < _MAX_OBJECTS:
            found += [(each, depth + 1) for each in itertools.islice(_members(value), _MAX_MEMBERS)]
    return False


def _members(value: Any) -> Iterable[Any]:
    kind = type(value)
    if issubclass(kind, types.ModuleType | type):
        return ()
    # Of a long one, only the newest are looked at.
    if kind in (list, tuple, deque):
        return reversed(value)
    return reversed(value.values()) if kind is dict else gc.get_referents(value)
