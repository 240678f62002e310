"""The coordination service of `jax.distributed`."""

from typing import Any

from flax_profiling._jax import find


def coordination_client() -> Any:
    """The key-value store and barriers of `jax.distributed`, which need no device."""
    client = find("jax._src.distributed:global_state.client")
    return client if hasattr(client, "key_value_try_get") else None


def preemption_is_noticed() -> bool:
    """Whether JAX's preemption sync has begun, as it does when any process is told to leave."""
    try:
        coordination_client().key_value_try_get("RECEIVED_PREEMPTION_NOTICE")
    except Exception:
        return False
    return True
