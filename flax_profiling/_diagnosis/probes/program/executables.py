"""Finds the step's programs among all that JAX has compiled, and reads them."""

import ast
import itertools
import math
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

import jax
from flax_profiling._diagnosis.finding import Line
from flax_profiling._diagnosis.probes import source
from flax_profiling._diagnosis.probes.program.reading import Program, read_program
from flax_profiling._jax import live

# On an accelerator, asking for a program's name copies the program, so few are asked.
_MAX_ASKED = 200
_MAX_CANDIDATES = 8
_LOOPS = (ast.For, ast.While, ast.ListComp, ast.DictComp, ast.SetComp, ast.GeneratorExp)


class Results(NamedTuple):
    """What a step reported: for each number of elements on a device, how many arrays have it."""

    state: Counter[int]
    metrics: Counter[int]
    # The call that made them.
    callers: list[Line]


def describe_results(state: Any, metrics: Any) -> Results:
    state, metrics = _arrays(state), _arrays(metrics)
    callers = next(filter(None, map(live.made_at, [*metrics[:1], *state[:1]])), [])
    return Results(Counter(map(_size, state)), Counter(map(_size, metrics)), callers)


def _arrays(tree: Any) -> list[jax.Array]:
    leaves = jax.tree.leaves(tree)
    # A random key has another shape in the program.
    return [one for one in leaves if isinstance(one, jax.Array) and isinstance(one.dtype, np.dtype)]


def _size(array: jax.Array) -> int:
    return math.prod(array.sharding.shard_shape(array.shape))


def share_of_state(program: Program, state: Counter[int]) -> float:
    """How much of the state could be among the program's outputs."""
    covered = state & Counter(output.array.size for output in program.outputs)
    return sum(covered.elements()) / max(1, sum(state.elements()))


def named(functions: Iterable[str]) -> list[Program]:
    """The newest program of each of these functions."""
    wanted = {live.letters(function): function for function in functions}
    programs = []
    for executable in _newest_first():
        if not wanted:
            break
        if function := wanted.pop(live.letters(executable.name()), None):
            programs.append(read_program(executable, function))
    return programs[::-1]


def returning(results: Results) -> Program | None:
    """For a step that was compiled before the run: the one function that returns such arrays."""
    if not results.state and not results.metrics:
        return None
    least_bytes = sum(results.state.elements()) // 2
    call = "".join(line.text for line in results.callers[:1])
    candidates: dict[str, live.Executable] = {}
    for executable in _newest_first():
        memory = executable.memory()
        if min(memory.output_bytes, 2 * memory.argument_bytes) >= least_bytes:
            candidates.setdefault(executable.name().removeprefix("jit_"), executable)
    called = [name for name in candidates if re.search(rf"\b{re.escape(name)}\(", call)]
    names = called or (list(candidates) if results.state else [])
    programs = (read_program(candidates[name], name) for name in names[:_MAX_CANDIDATES])
    fitting = [program for program in programs if _returns(program, results)]
    return fitting[0] if len(fitting) == 1 else None


def _returns(program: Program, results: Results) -> bool:
    outputs = Counter(output.array.size for output in program.outputs)
    # What is left of the outputs must hold a metric, or this only makes or moves the state.
    has_metric = not results.metrics or bool((outputs - results.state) & results.metrics)
    return has_metric and (not results.state or share_of_state(program, results.state) > 0.9)


def _newest_first() -> Iterator[live.Executable]:
    return itertools.islice(live.executables(), _MAX_ASKED)


def repeated_at(callers: list[Line], outside: list[Line], alone: bool) -> Line | None:
    """The call, if it is in a loop within the step, or with other programs under an `if`.

    Args:
        callers: The stack of the call.
        outside: The stack on which the step began.
        alone: Whether this is the step's only program with products.
    """
    for line in (line for line in callers if line not in outside):
        begun = [each.number for each in outside if each.file == line.file]
        for node in source.enclosing(line):
            varies = isinstance(node, _LOOPS) or (not alone and isinstance(node, ast.If))
            if varies and not any(source.spans(node, number) for number in begun):
                return line
    return None


def placed_at(shapes: set[tuple[int, ...]], callers: list[Line]) -> Line | None:
    """The line that put an array on several devices, in pieces of one of these shapes."""
    firsts = (lines[0] for lines in live.placements(shapes) if lines)
    return next((line for line in firsts if line not in callers), None)
