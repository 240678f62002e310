"""Every use of JAX's private modules. Each gives None where a release has moved them."""

import contextlib
import importlib
import threading
import traceback
from collections.abc import Callable
from typing import Any, NamedTuple

# The frame that holds a call's arguments. JAX 0.8 has them in the second.
_JIT_FRAMES = ("cache_miss", "_python_pjit_helper")
CALLER_OF_LISTENERS = "jax._src.monitoring"


def _find(module: str, *names: str) -> Any:
    try:
        found: Any = importlib.import_module(module)
    except ImportError:
        return None
    for name in names:
        found = getattr(found, name, None)
    return found


def coordination_client() -> Any:
    """The key-value store and barriers of `jax.distributed`, which need no device."""
    client = _find("jax._src.distributed", "global_state", "client")
    return client if hasattr(client, "key_value_try_get") else None


def preemption_is_noticed() -> bool:
    """Whether JAX's preemption sync has begun, as it does when any process is told to leave."""
    try:
        coordination_client().key_value_try_get("RECEIVED_PREEMPTION_NOTICE")
    except Exception:
        return False
    return True


def raw_session(options: Any) -> "RawSession | None":
    """Starts a trace that stops into bytes, skipping the slow export to JSON."""
    session_type = _find("jax._src.lib", "_profiler", "ProfilerSession")
    state = _find("jax._src.profiler", "_profile_state")
    if not (hasattr(session_type, "stop") and hasattr(state, "lock") and hasattr(state, "reset")):
        return None
    return RawSession(session_type(options), state)


class RawSession:
    """Stands in JAX's own slot while it runs.

    Otherwise a `start_trace` beside it would seem to work, fail at its stop, and leave JAX unable
    to trace again.
    """

    def __init__(self, session: Any, state: Any) -> None:
        self._session = session
        self._state = state
        self._slot = "session" if hasattr(state, "session") else "profile_session"
        with state.lock:
            if getattr(state, self._slot, None) is None:
                setattr(state, self._slot, self)

    def stop(self, locked: threading.Event, collect: bool = True) -> bytes:
        """From when `locked` is set, a `start_trace` waits for this stop and then works."""
        with self._state.lock:
            locked.set()
            try:
                # A session that is let go stops recording, and frees what it has.
                return self._session.stop() if collect else b""
            finally:
                self._session = None
                if getattr(self._state, self._slot, None) is self:
                    self._state.reset()


def pause_pgle() -> Callable[[], None] | None:
    """Keeps PGLE off the profiler until the result is called. It then goes on where it was.

    The flag `jax_enable_pgle` cannot do this: a change of it compiles every function again.
    """
    profiler = _find("jax._src.profiler", "PGLEProfiler")
    trace = vars(profiler).get("trace") if profiler else None
    if trace is None:
        return None
    profiler.trace = staticmethod(lambda runner: contextlib.nullcontext())
    return lambda: setattr(profiler, "trace", trace)


def is_pgle_compile() -> bool:
    """Whether this thread is compiling with the measurements that PGLE has taken."""
    for frame, _ in traceback.walk_stack(None):
        if frame.f_code.co_name == "_pjit_call_impl_python":
            return frame.f_locals.get("fdo_profile") is not None
    return False


class JitCall(NamedTuple):
    function: Any
    leaves: dict[str, Any]
    structure: Any
    static: dict[str, Any]
    result_shapes: list[tuple[int, ...]]


def jit_call() -> JitCall | None:
    """The call that this thread is compiling for, read from JAX's own frame on the stack."""
    for frame, _ in traceback.walk_stack(None):
        if frame.f_code.co_name in _JIT_FRAMES and frame.f_code.co_filename.endswith("pjit.py"):
            break
    else:
        return None
    try:
        found = frame.f_locals
        params, options, args = found["p"], found["jit_info"], found["args"]
        names = list(options.fun_signature.parameters) if options.fun_signature else []
        given = dict(zip(names, args, strict=False)) | found["kwargs"]
        static = {name: given[name] for name in options.static_argnames if name in given}
        if not options.static_argnames:
            static = {f"args[{i}]": args[i] for i in options.static_argnums if i < len(args)}
        # Constants that the function closes over come first.
        values = found["args_flat"][len(found["args_flat"]) - len(params.arg_names) :]
        leaves = {name or f"args[{i}]": values[i] for i, name in enumerate(params.arg_names)}
        results = getattr(params.params.get("jaxpr"), "out_avals", ())
        shapes = [getattr(result, "shape", ()) for result in results]
        return JitCall(found["fun"], leaves, params.in_tree, static, shapes)
    except (AttributeError, KeyError, IndexError, TypeError):
        return None
