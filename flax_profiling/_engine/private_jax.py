"""Every use of JAX's private modules. Each gives None where a release has moved them."""

import importlib
import threading
from typing import Any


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

    def stop(self, locked: threading.Event) -> bytes:
        """From when `locked` is set, a `start_trace` waits for this stop and then works."""
        with self._state.lock:
            locked.set()
            try:
                return self._session.stop()
            finally:
                self._session = None
                if getattr(self._state, self._slot, None) is self:
                    self._state.reset()
