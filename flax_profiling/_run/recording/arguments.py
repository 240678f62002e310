"""Says how a jitted call that compiles differs from the earlier ones of its function."""

import linecache
import os
import re
import sys
from collections import Counter
from types import FrameType
from typing import Any

import jax

from flax_profiling._common.frames import users_frame
from flax_profiling._common.redact import redact_text
from flax_profiling._common.text import listed
from flax_profiling._jax.compiling import Call, Leaf, current_call
from flax_profiling._jax.profiler import is_pgle_compile

_MAX_FUNCTIONS = 256
_CALLS_KEPT = 4
_MAX_LISTED = 3
_JIT = re.compile(r"^[^#]*\b(filter_)?(p?jit|pmap)\b")
_NEAR_LINES = 15


class Arguments:
    def __init__(self) -> None:
        self._calls: dict[str, list[Call]] = {}

    def describe(self, name: str) -> dict[str, Any]:
        """Details for the compile that this thread has just begun, as far as they can be known."""
        details: dict[str, Any] = {}
        if caller := users_frame(sys._getframe()):
            details["called_at"] = _line(caller, caller.f_lineno)
        if (call := current_call()) is None:
            return details
        if call.is_eager:
            details["eager"] = True
        elif call.defined_at:
            details["defined_at"] = f"{name} ({call.defined_at})"
        who = details.get("defined_at", name)
        earlier = self._calls.pop(who, [])
        self._calls[who] = [call, *earlier[: _CALLS_KEPT - 1]]
        if len(self._calls) > _MAX_FUNCTIONS:
            del self._calls[next(iter(self._calls))]
        if earlier:
            changes = min((_changes(other, call) for other in earlier), key=len)
            if not changes and is_pgle_compile():
                details["pgle"] = True
            elif changes or not call.is_eager:
                details["changed"] = redact_text(_sentence(changes))
            if caller and not changes and not call.is_eager:
                details["jitted_at"] = _line(caller, _nearest_jit(caller))
            if changes and _is_new_model(earlier[0], call):
                details["new_model"] = True
        return details


def _line(frame: FrameType, number: int) -> str:
    return f"{os.path.basename(frame.f_code.co_filename)}:{number}"


def _nearest_jit(caller: FrameType) -> int:
    """The line that jits a new function just before its call, or else that of the call."""
    code, last = caller.f_code, caller.f_lineno
    lines = range(last, max(code.co_firstlineno, last - _NEAR_LINES), -1)
    return next((n for n in lines if _JIT.search(linecache.getline(code.co_filename, n))), last)


def _changes(old: Call, new: Call) -> list[str]:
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


def _is_new_model(old: Call, new: Call) -> bool:
    """Weights come back as results, and a new width is on other axes in each of them.

    A batch that is shorter, or a buffer that grows, changes the same axis throughout.
    """
    shapes, axes = Counter[tuple[int, ...]](), set()
    for name, leaf in new.leaves.items():
        before = old.leaves.get(name, leaf).shape
        if before != leaf.shape and len(before) == len(leaf.shape):
            shapes[leaf.shape] += 1
            axes.add(tuple(was != now for was, now in zip(before, leaf.shape, strict=True)))
    return len(axes) > 1 and shapes <= Counter(new.result_shapes)


def _is_respelt(old: Leaf, new: Leaf) -> bool:
    """As `P()` and `P(None)` are. That is seldom the reason for a compile."""
    if old[:2] != new[:2] or old.sharding is None or new.sharding is None:
        return False
    return bool(old.sharding.is_equivalent_to(new.sharding, len(new.shape)))


def _leaf_change(old: Leaf, new: Leaf) -> str:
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
    return listed(changes, _MAX_LISTED, "; ")
