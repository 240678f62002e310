"""Finds the line of the user's source that a finding should name."""

import ast
import functools
import linecache
import re
from collections.abc import Iterable, Iterator
from types import FrameType
from typing import Any

from flax_profiling._common.frames import is_users, outwards
from flax_profiling._diagnosis.finding import Line

_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda)
_JIT = re.compile(r"\b(p?jit|filter_jit|pmap|filter_pmap)\b")


def installed_as(file: str) -> str:
    """The package in site-packages that a file belongs to, if it is there."""
    found = re.search(r"(?:site|dist)-packages[/\\]([^/\\]+)", file)
    return found[1] if found else ""


def users_lines(frame: FrameType | None) -> list[Line]:
    """The user's part of a stack, from the inside out."""
    lines = (Line(each.f_code.co_filename, each.f_lineno or 0) for each in outwards(frame))
    return [line for line in lines if is_users(line.file)]


def enclosing(line: Line) -> list[Any]:
    """The statements and expressions around a line, from its function inwards."""
    around = [node for node in _nodes(line.file) if spans(node, line.number)]
    # A one-line lambda shares its line with the code around it, so only `def` counts.
    starts = [index for index, node in enumerate(around) if isinstance(node, ast.FunctionDef)]
    return around[max(starts, default=0) :]


def spans(node: Any, number: int) -> bool:
    return bool(node.lineno <= number <= node.end_lineno)


def jit_line(inside: Iterable[Line], files: list[str]) -> tuple[str, Line] | None:
    """A function's name, and where it is jitted: a decorator, or the nearest call that names it.

    Args:
        inside: Lines that were traced. Those likeliest to be in the function itself come first.
        files: Where else to look for the call.
    """
    around = (
        (line, node)
        for line in inside
        for node in reversed(_nodes(line.file))
        if isinstance(node, _FUNCTIONS) and spans(node, line.number)
    )
    for line, function in around:
        name = getattr(function, "name", "")
        for decorator in getattr(function, "decorator_list", ()):
            if _JIT.search(ast.unparse(decorator)):
                return name, Line(line.file, decorator.lineno)
        calls = [
            Line(file, call.lineno)
            for file in dict.fromkeys([line.file, *files])
            for call in _jit_calls(file, function)
        ]
        if calls:
            return name, min(
                calls, key=lambda at: (at.file != line.file, abs(at.number - line.number))
            )
    return None


def _jit_calls(file: str, function: Any) -> Iterator[Any]:
    name = getattr(function, "name", "")
    text = "".join(linecache.getlines(file))
    # Parsing holds the GIL, so files that cannot have the call are passed over.
    for node in _nodes(file) if name in text and _JIT.search(text) else ():
        if isinstance(node, ast.Call) and node.args and _JIT.search(_name(node.func)):
            given = list(ast.walk(node.args[0]))
            if function in given or (name and name in map(_name, given)):
                yield node


def growing_line(name: str, file: str) -> Line | None:
    """The first line that adds to a container of that name."""
    lines = [node.lineno for node in _nodes(file) if _name(_grown(node)) == name]
    return Line(file, min(lines)) if lines else None


def _grown(node: Any) -> Any:
    """The container that a piece of code adds to, if it adds to one."""
    target = None
    if isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute):
        if node.func.attr in ("append", "appendleft", "extend", "add", "setdefault", "put"):
            target = node.func.value
    elif isinstance(node, ast.AugAssign):
        target = node.target
    elif isinstance(node, ast.Assign) and isinstance(node.targets[0], ast.Subscript):
        target = node.targets[0]
    while isinstance(target, ast.Subscript):
        target = target.value
    return target


def _name(node: Any) -> str:
    return str(getattr(node, "id", None) or getattr(node, "attr", ""))


def _nodes(file: str) -> list[Any]:
    """Outer nodes come before inner ones. There are none if the source is not at hand."""
    return _parsed("".join(linecache.getlines(file)))


@functools.lru_cache(maxsize=8)
def _parsed(source: str) -> list[Any]:
    try:
        return [node for node in ast.walk(ast.parse(source)) if hasattr(node, "end_lineno")]
    except (SyntaxError, ValueError):
        return []
