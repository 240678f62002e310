"""Says whether a call under way was given a JAX array, without which it cannot be a read."""

import gc
import itertools
import types
from collections import deque
from collections.abc import Iterable
from typing import Any

from flax_profiling._common.frames import locals_of
from flax_profiling._diagnosis.probes.host.bytecode import instruction_at
from flax_profiling._jax.names import NATIVE, any_within

_MAX_DEPTH = 4
_MAX_OBJECTS = 1000
_MAX_MEMBERS = 100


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
