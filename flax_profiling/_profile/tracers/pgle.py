"""JAX's profile-guided latency estimation, which takes the profiler for itself.

It traces the first few calls of each function, and compiles the function again at the next. If a
capture holds the profiler then, that call raises.
"""

import contextlib
from collections.abc import Callable, Iterator

import jax

from flax_profiling._common.errors import ProfilerError
from flax_profiling._jax import private_jax

# The windows of several callbacks can overlap.
_pauses = 0
_resume: Callable[[], None]


def is_on() -> bool:
    return settling_calls() > 0


def settling_calls() -> int:
    """How often a function is called before it runs as it will for the rest of the job."""
    runs = jax.config.jax_pgle_profiling_runs  # type: ignore[attr-defined]
    return runs + 1 if runs > 0 and jax.config.jax_enable_pgle else 0  # type: ignore[attr-defined]


@contextlib.contextmanager
def paused() -> Iterator[None]:
    """All processes must pause for the same steps, since they share what PGLE measures."""
    global _pauses, _resume
    if not _pauses:
        if (resume := private_jax.pause_pgle()) is None:
            raise ProfilerError("PGLE needs the profiler, and this JAX cannot make it wait")
        _resume = resume
    _pauses += 1
    try:
        yield
    finally:
        _pauses -= 1
        if not _pauses:
            _resume()
