"""What JAX knows of a jitted call while it compiles it."""

import functools
import inspect
import os
import traceback
from typing import Any, NamedTuple

import jax
from jax.extend import source_info_util

# The frame that holds a call's arguments. JAX 0.8 has them in the second.
_JIT_FRAMES = ("cache_miss", "_python_pjit_helper")
# Those of JAX's settings that a `with` block often changes, and that each need a compile.
_SETTINGS = (
    "jax_default_matmul_precision",
    "jax_default_device",
    "jax_enable_x64",
    "jax_numpy_dtype_promotion",
    "jax_numpy_rank_promotion",
)


class Leaf(NamedTuple):
    shape: tuple[int, ...]
    dtype: str
    # None unless the array is committed.
    sharding: Any


class Call(NamedTuple):
    """Holds no array and no function, so it keeps nothing large alive."""

    is_eager: bool
    # Such as `train.py:12`, if that is known.
    defined_at: str
    leaves: dict[str, Leaf]
    static: dict[str, tuple[int, str]]
    structure: int
    context: dict[str, str]
    result_shapes: list[tuple[int, ...]]


def current_call() -> Call | None:
    """The one that this thread is compiling for, read from JAX's own frame on the stack."""
    for frame, _ in traceback.walk_stack(None):
        if frame.f_code.co_name in _JIT_FRAMES and frame.f_code.co_filename.endswith("pjit.py"):
            try:
                return _read(frame.f_locals)
            except (AttributeError, KeyError, IndexError, TypeError):
                break
    return None


def _read(found: dict[str, Any]) -> Call:
    params, options, args = found["p"], found["jit_info"], found["args"]
    names = list(options.fun_signature.parameters) if options.fun_signature else []
    given = dict(zip(names, args, strict=False)) | found["kwargs"]
    static = {name: given[name] for name in options.static_argnames if name in given}
    if not options.static_argnames:
        static = {f"args[{i}]": args[i] for i in options.static_argnums if i < len(args)}
    # Constants that the function closes over come first.
    values = found["args_flat"][len(found["args_flat"]) - len(params.arg_names) :]
    results = getattr(params.params.get("jaxpr"), "out_avals", ())
    function = inspect.unwrap(found["fun"])
    while isinstance(function, functools.partial):
        function = inspect.unwrap(function.func)
    code = getattr(function, "__code__", None)
    mesh = str(dict(jax.sharding.get_abstract_mesh().shape) or None)
    return Call(
        str(getattr(function, "__module__", "")).startswith("jax."),
        f"{os.path.basename(code.co_filename)}:{code.co_firstlineno}" if code else "",
        {name or f"args[{i}]": _leaf(values[i]) for i, name in enumerate(params.arg_names)},
        {name: _static(value) for name, value in static.items()},
        hash(params.in_tree),
        {"mesh": mesh} | {name: str(getattr(jax.config, name, None)) for name in _SETTINGS},
        [getattr(result, "shape", ()) for result in results],
    )


def _leaf(value: Any) -> Leaf:
    kind = jax.typeof(value)
    dtype = f"{'weak ' if getattr(kind, 'weak_type', False) else ''}{getattr(kind, 'dtype', '')}"
    committed = not isinstance(value, jax.core.Tracer) and getattr(value, "committed", False)
    return Leaf(getattr(kind, "shape", ()), dtype, value.sharding if committed else None)


def _static(value: Any) -> tuple[int, str]:
    # Any other object's text could be huge, or hold a whole config.
    return hash(value), repr(value) if isinstance(value, int | float | None) else ""


def hide_from_programs(folder: str) -> None:
    """Keeps its frames out of the source lines that JAX stores with each operation."""
    source_info_util.register_exclusion(folder)
