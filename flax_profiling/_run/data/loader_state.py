"""Reads and sets the position of a loader that has one, as JSON that runs no code when read."""

import base64
import sys
from collections.abc import Mapping
from typing import Any

import numpy as np

_METHODS = (("get_state", "set_state"), ("state_dict", "load_state_dict"))


def has_state(holder: object) -> bool:
    return _methods(holder) is not None


def get_state(holder: object) -> Any:
    return _encoded(_methods(holder)[0]())


def set_state(holder: object, state: Any) -> None:
    _methods(holder)[1](_decoded(state))


def _methods(holder: object) -> Any:
    pairs = ([getattr(holder, name, None) for name in names] for names in _METHODS)
    return next((pair for pair in pairs if all(map(callable, pair))), None)


def _encoded(value: Any) -> Any:
    """Lists and plain values stand as they are, and all else as `{kind: parts}`."""
    if value is None or type(value) in (bool, int, str):
        return value
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind not in "OV":
        kind = "array" if isinstance(value, np.ndarray) else "scalar"
        return {kind: [value.dtype.str, list(value.shape), _encoded(value.tobytes())]}
    if isinstance(value, float):
        return {"float": repr(value)}
    if isinstance(value, bytes):
        return {"bytes": base64.b64encode(value).decode()}
    if isinstance(value, Mapping):
        return {"dict": [[_encoded(key), _encoded(child)] for key, child in value.items()]}
    if type(value) in (list, tuple, set):
        children = [_encoded(child) for child in value]
        return children if type(value) is list else {type(value).__name__: children}
    if (torch := sys.modules.get("torch")) and isinstance(value, torch.Tensor):
        return {"torch": _encoded(value.numpy())}
    raise TypeError(f"it holds a {type(value).__name__}, which a checkpoint cannot")


def _decoded(value: Any) -> Any:
    if not isinstance(value, dict):
        return [_decoded(child) for child in value] if isinstance(value, list) else value
    [(kind, parts)] = value.items()
    if kind in ("array", "scalar"):
        array = np.frombuffer(_decoded(parts[2]), parts[0]).reshape(parts[1]).copy()
        return array if kind == "array" else array[()]
    if kind == "bytes":
        return base64.b64decode(parts)
    if kind == "torch":
        return sys.modules["torch"].from_numpy(_decoded(parts))
    return {"float": float, "dict": dict, "tuple": tuple, "set": set}[kind](_decoded(parts))
