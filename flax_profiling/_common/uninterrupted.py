"""Runs C code with no other thread in between.

The GIL is enough for that from Python 3.12. Python 3.11 may collect garbage wherever C code makes
an object, and JAX's callback for collections then lets other threads run.
"""

import functools
import gc
import operator
import sys
from collections.abc import Callable
from typing import Any, TypeVar, cast

T = TypeVar("T")

_COLLECTS_INSIDE_CALLS = sys.version_info < (3, 12)


def uninterrupted(builtin: Callable[..., T], *arguments: Any) -> T:
    """`builtin`, and any iterator that it consumes, must run no Python code."""
    if not (_COLLECTS_INSIDE_CALLS and gc.isenabled()):
        return builtin(*arguments)
    calls: Any = gc.isenabled, gc.disable, functools.partial(builtin, *arguments), gc.enable
    try:
        # All in C, so that no other thread, and no fork, ever finds the collector off.
        was_enabled, _, result, _ = map(operator.call, calls)
    except BaseException:
        gc.enable()
        raise
    if not was_enabled:  # Another thread switched it off since the first check.
        gc.disable()
    return cast(T, result)
