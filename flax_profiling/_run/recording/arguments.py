"""Says how a jitted call that compiles differs from the earlier ones of its function."""

import functools
import inspect
import linecache
import os
import re
import sys
from collections import Counter, OrderedDict
from types import FrameType
from typing import Any, NamedTuple

import jax

from flax_profiling._common.redact import redact_text
from flax_profiling._jax import private_jax
from flax_profiling._run.stacks import users_frame

_MAX_FUNCTIONS = 256
_CALLS_KEPT = 4
_MAX_LISTED = 3
_JIT = re.compile(r"^[^#]*\b(filter_)?(p?jit|pmap)\b")
_NEAR_LINES = 15
# Those of JAX's settings that a `with` block often changes, and that each need a compile.
_SETTINGS = (
    "jax_default_matmul_precision",
    "jax_default_device",
    "jax_enable_x64",
    "jax_numpy_dtype_promotion",
    "jax_numpy_rank_promotion",
)


class _Leaf(NamedTuple):
    shape: tuple[int, ...]
    dtype: str
    # None unless the array is committed.
    sharding: Any


class _Call(NamedTuple):
    """Holds no array and no function, so it keeps nothing large alive."""

    leaves: dict[str, _Leaf]
    static: dict[str, tuple[int, str]]
    structure: int
    context: dict[str, str]


class Arguments:
    def __init__(self) -> None:
        self._calls: OrderedDict[str, list[_Call]] = OrderedDict()

    def describe(self, name: str) -> dict[str, Any]:
        """Details for the compile that this thread has just begun, as far as they can be known."""
        details: dict[str, Any] = {}
        if caller := users_frame(sys._getframe()):
            details["called_at"] = _line(caller, caller.f_lineno)
        found = private_jax.jit_call()
        if found is None:
            return details
        function = inspect.unwrap(found.function)
        while isinstance(function, functools.partial):
            function = inspect.unwrap(function.func)
        code = getattr(function, "__code__", None)
        if str(getattr(function, "__module__", "")).startswith("jax."):
            details["eager"] = True
        elif code is not None:
            place = f"{os.path.basename(code.co_filename)}:{code.co_firstlineno}"
            details["defined_at"] = f"{name} ({place})"

        call = _Call(
            {key: _leaf(value) for key, value in found.leaves.items()},
            {key: (hash(value), _short(value)) for key, value in found.static.items()},
            hash(found.structure),
            _context(),
        )
        who = details.get("defined_at", name)
        earlier = self._calls.pop(who, [])
        self._calls[who] = [call, *earlier[: _CALLS_KEPT - 1]]
        if len(self._calls) > _MAX_FUNCTIONS:
            self._calls.popitem(last=False)
        if earlier:
            changes = min((_changes(other, call) for other in earlier), key=len)
            if not changes and private_jax.is_pgle_compile():
                details["pgle"] = True
            elif changes or "eager" not in details:
                details["changed"] = redact_text(_sentence(changes))
            if caller and not changes and "eager" not in details:
                details["jitted_at"] = _line(caller, _nearest_jit(caller))
            if changes and _is_new_model(earlier[0], call, found.result_shapes):
                details["new_model"] = True
        return details


def _line(frame: FrameType, number: int) -> str:
    return f"{os.path.basename(frame.f_code.co_filename)}:{number}"


def _nearest_jit(caller: FrameType) -> int:
    """The line that jits a new function just before its call, or else that of the call."""
    code, last = caller.f_code, caller.f_lineno
    lines = range(last, max(code.co_firstlineno, last - _NEAR_LINES), -1)
    return next((n for n in lines if _JIT.search(linecache.getline(code.co_filename, n))), last)


def _leaf(value: Any) -> _Leaf:
    kind = jax.typeof(value)
    dtype = f"{'weak ' if getattr(kind, 'weak_type', False) else ''}{getattr(kind, 'dtype', '')}"
    committed = not isinstance(value, jax.core.Tracer) and getattr(value, "committed", False)
    return _Leaf(getattr(kind, "shape", ()), dtype, value.sharding if committed else None)


def _context() -> dict[str, str]:
    mesh = str(dict(jax.sharding.get_abstract_mesh().shape) or None)
    return {"mesh": mesh} | {name: str(getattr(jax.config, name, None)) for name in _SETTINGS}


def _short(value: Any) -> str:
    # Any other object's text could be huge, or hold a whole config.
    return repr(value) if isinstance(value, int | float | None) else ""


def _changes(old: _Call, new: _Call) -> list[str]:
    changes = [
        f"JAX's {name} around the call changed from {old.context[name]} to {now}"
        for name, now in new.context.items()
        if now != old.context[name]
    ]
    changes += [f"{name} is new" for name in new.leaves if name not in old.leaves]
    changes += [f"{name} is gone" for name in old.leaves if name not in new.leaves]
    respelt: list[str] = []
    for name, leaf in new.leaves.items():
        if (before := old.leaves.get(name, leaf)) != leaf:
            found = respelt if _is_respelt(before, leaf) else changes
            found.append(f"{name} {_leaf_change(before, leaf)}")
    for name in sorted(old.static.keys() | new.static.keys()):
        was, now = old.static.get(name, (0, "")), new.static.get(name, (0, ""))
        if was != now:
            values = f" from {was[1]} to {now[1]}" if was[1] and now[1] else ""
            changes.append(f"the static argument {name} changed{values}")
    if not changes and old.structure != new.structure:
        changes.append("the structure or a static field of an argument changed")
    return changes or respelt


def _is_new_model(old: _Call, new: _Call, results: list[tuple[int, ...]]) -> bool:
    """Weights come back as results, and a new width is on other axes in each of them.

    A batch that is shorter, or a buffer that grows, changes the same axis throughout.
    """
    shapes, axes = Counter[tuple[int, ...]](), set()
    for name, leaf in new.leaves.items():
        before = old.leaves.get(name, leaf).shape
        if before != leaf.shape and len(before) == len(leaf.shape):
            shapes[leaf.shape] += 1
            axes.add(tuple(was != now for was, now in zip(before, leaf.shape, strict=True)))
    return len(axes) > 1 and shapes <= Counter(results)


def _is_respelt(old: _Leaf, new: _Leaf) -> bool:
    """As `P()` and `P(None)` are. That is seldom the reason for a compile."""
    if old[:2] != new[:2] or old.sharding is None or new.sharding is None:
        return False
    return bool(old.sharding.is_equivalent_to(new.sharding, len(new.shape)))


def _leaf_change(old: _Leaf, new: _Leaf) -> str:
    if old.shape != new.shape:
        return f"changed shape from {list(old.shape)} to {list(new.shape)}"
    if old.dtype != new.dtype:
        return f"changed dtype from {old.dtype} to {new.dtype}"
    return f"changed sharding from {_sharding(old.sharding)} to {_sharding(new.sharding)}"


def _sharding(sharding: Any) -> str:
    if sharding is None:
        return "uncommitted"
    if isinstance(sharding, jax.sharding.NamedSharding):
        return f"{sharding.spec} on mesh {dict(sharding.mesh.shape)}"
    devices = sharding.device_set
    return str(next(iter(devices))) if len(devices) == 1 else f"{len(devices)} devices"


def _sentence(changes: list[str]) -> str:
    if not changes:
        return "no argument changed, so it is a new function object, or JAX's settings changed"
    more = f"; and {len(changes) - _MAX_LISTED} more" if len(changes) > _MAX_LISTED else ""
    return "; ".join(changes[:_MAX_LISTED]) + more
