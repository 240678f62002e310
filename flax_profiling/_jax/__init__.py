"""Every private or unstable use of JAX and Orbax. Each has a canary in `tests/jax/`."""

import pkgutil
from typing import Any


def find(name: str) -> Any:
    """Such as `module:attribute`. None if a release has moved it."""
    try:
        return pkgutil.resolve_name(name)
    except (ImportError, AttributeError):
        return None
