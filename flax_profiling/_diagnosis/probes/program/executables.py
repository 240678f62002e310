"""Finds the step's programs among all that JAX has compiled, and reads them."""

import ast
import math
import operator
import re
from collections import Counter
from collections.abc import Iterable
from typing import Any, NamedTuple

import jax
import jax.extend.backend
import numpy as np

from flax_profiling._diagnosis.finding import Line
from flax_profiling._diagnosis.probes import source
from flax_profiling._diagnosis.probes.program.reading import Program, read_program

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
    origins = (array.traceback for array in [*metrics[:1], *state[:1]])
    callers = next(filter(None, map(source.made_at, origins)), [])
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
    wanted = {_letters(function): function for function in functions}
    programs = []
    for executable in _newest_first():
        if not wanted:
            break
        hlo = executable.hlo_modules()[0]
        if function := wanted.pop(_letters(hlo.name), None):
            programs.append(read_program(executable, hlo, function))
    return programs[::-1]


def returning(results: Results) -> Program | None:
    """For a step that was compiled before the run: the one function that returns such arrays."""
    if not results.state and not results.metrics:
        return None
    least_bytes = sum(results.state.elements()) // 2
    call = "".join(line.text for line in results.callers[:1])
    candidates: dict[str, tuple[Any, Any]] = {}
    for executable in _newest_first():
        stats = executable.get_compiled_memory_stats()
        if min(stats.output_size_in_bytes, 2 * stats.argument_size_in_bytes) >= least_bytes:
            hlo = executable.hlo_modules()[0]
            candidates.setdefault(hlo.name.removeprefix("jit_"), (executable, hlo))
    called = [name for name in candidates if re.search(rf"\b{re.escape(name)}\(", call)]
    names = called or (list(candidates) if results.state else [])
    programs = (read_program(*candidates[name], name) for name in names[:_MAX_CANDIDATES])
    fitting = [program for program in programs if _returns(program, results)]
    return fitting[0] if len(fitting) == 1 else None


def _returns(program: Program, results: Results) -> bool:
    outputs = Counter(output.array.size for output in program.outputs)
    # What is left of the outputs must hold a metric, or this only makes or moves the state.
    has_metric = not results.metrics or bool((outputs - results.state) & results.metrics)
    return has_metric and (not results.state or share_of_state(program, results.state) > 0.9)


def _newest_first() -> list[Any]:
    return list(jax.extend.backend.get_backend().live_executables()[:_MAX_ASKED])


def _letters(name: str) -> str:
    """XLA's name for `jit(<lambda>)` is `jit__lambda`."""
    return re.sub(r"[^a-zA-Z0-9]", "", re.sub(r"^(jit|pmap)[_(]", "", name))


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
    # The arrays are let go at once, or a state that the loop drops would stay in memory.
    arrays = list(map(operator.attrgetter("sharding", "shape", "traceback"), jax.live_arrays()))
    for sharding, shape, origin in arrays:
        if len(sharding.device_set) > 1 and sharding.shard_shape(shape) in shapes:
            lines = source.made_at(origin)
            if lines and lines[0] not in callers:
                return lines[0]
    return None
