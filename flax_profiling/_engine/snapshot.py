"""Takes hold of a step's metrics on the training thread, without waiting for the device."""

import dataclasses
import numbers
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

MANY_METRICS = 2000
_MAX_DEPTH = 16


class Deferred(NamedTuple):
    """An accumulator, such as a `clu.metrics` collection, whose leaves are `values[start:stop]`."""

    key: str
    structure: Any
    start: int
    stop: int


class Snapshot(NamedTuple):
    keys: Sequence[str]
    values: list[Any]
    deferred: Sequence[Deferred] = ()


class Snapshots:
    """Flattens metrics, and copies the arrays that the next step would delete.

    A metric may be a leaf of donated state. Finding that out from the state would mean flattening
    it at every step, so a new key is copied once and its original is checked one step later.
    """

    def __init__(self, reject: Callable[[str, str], None], warn_many: Callable[[int], None]):
        self._reject = reject
        self._warn_many = warn_many
        self._donated: dict[str, bool] = {}
        self._watched: dict[str, jax.Array] = {}
        self._plain: tuple[Any, ...] | None = None
        self._plain_keys: Sequence[str] = ()
        self._array_at: list[int] = []

    def of_step(self, metrics: Any) -> tuple[Snapshot, list[jax.Array]]:
        """The snapshot, and the arrays in it."""
        shape = None
        if type(metrics) is dict:
            values = list(metrics.values())
            shape = (*metrics, *map(type, values))
            if shape == self._plain:
                at = self._array_at
                arrays = values if len(at) == len(values) else [values[i] for i in at]
                return Snapshot(self._plain_keys, values), arrays
        self._donated.update((key, array.is_deleted()) for key, array in self._watched.items())
        self._watched.clear()
        snapshot = self._flatten(metrics)
        keys, values = snapshot.keys, snapshot.values
        self._array_at = [i for i, value in enumerate(values) if isinstance(value, jax.Array)]
        for index in self._array_at:
            donated = self._donated.get(keys[index])
            if donated is None:
                self._watched[keys[index]] = values[index]
            if donated is not False:
                values[index] = _copy(values[index])
        as_given = shape is not None and list(map(id, metrics.values())) == list(map(id, values))
        self._plain, self._plain_keys = shape if as_given else None, keys
        return snapshot, [values[index] for index in self._array_at]

    def of_log(self, scalars: Any) -> tuple[Snapshot, list[jax.Array]]:
        snapshot = self._flatten(scalars)
        snapshot.values[:] = [_copy(v) if isinstance(v, jax.Array) else v for v in snapshot.values]
        return snapshot, [value for value in snapshot.values if isinstance(value, jax.Array)]

    def was_deleted(self, key: str) -> None:
        """From now on `key` is copied. Any thread may call this."""
        self._donated[key] = True
        self._plain = None

    def _flatten(self, metrics: Any) -> Snapshot:
        keys: list[str] = []
        values: list[Any] = []
        deferred: list[Deferred] = []

        def visit(key: str, value: Any, depth: int) -> None:
            if isinstance(value, jax.Array | np.ndarray | np.generic | numbers.Real):
                key = key or "loss"
                if problem := _problem(value):
                    self._reject(key, problem)
                else:
                    keys.append(key)
                    values.append(_frozen(value))
            elif callable(getattr(value, "compute", None)):
                leaves, structure = jax.tree.flatten(value)
                deferred.append(Deferred(key, structure, len(values), len(values) + len(leaves)))
                keys.extend(f"{key}#{index}" for index in range(len(leaves)))
                values.extend(map(_frozen, leaves))
            elif depth < _MAX_DEPTH and (children := _children(value)) is not None:
                for name, child in children.items():
                    # MaxText's steps return their tags inside {"scalar": ...}.
                    inline = not key and name == "scalar" and isinstance(child, Mapping)
                    visit("" if inline else join(key, name), child, depth + 1)
            elif depth or value is not None:
                self._reject(key or "(all)", f"is {_kind(value)}, not a number")

        visit("", metrics, 0)
        if len(values) > MANY_METRICS:
            self._warn_many(len(values))
        return Snapshot(tuple(keys), values, deferred)


def join(prefix: str, name: object) -> str:
    # A lone surrogate, as from an undecodable file name, cannot be written as UTF-8.
    text = str(name).encode(errors="backslashreplace").decode()
    return f"{prefix}/{text}" if prefix else text


def _children(value: Any) -> Mapping[Any, Any] | None:
    if isinstance(value, Mapping):
        return value
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return dict(zip(value._fields, value, strict=True))
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    return None


def _problem(value: Any) -> str | None:
    if isinstance(value, jax.core.Tracer):
        return "is a tracer, so it was reported from inside jit"
    if getattr(value, "size", 1) != 1:
        return f"has shape {value.shape}, not one element"
    if isinstance(value, jax.Array):
        if value.is_deleted():
            return "was deleted before it was reported"
        if not (value.is_fully_addressable or value.is_fully_replicated):
            return "is sharded over processes"
    return None


def _kind(value: Any) -> str:
    return "None" if value is None else f"a {type(value).__name__}"


def _frozen(value: Any) -> Any:
    """The user may write to a NumPy array before it is read."""
    return value.copy() if isinstance(value, np.ndarray) else value


def _copy(array: jax.Array) -> jax.Array:
    # Copying one local shard involves no other process and compiles nothing.
    local = array.addressable_data(0) if array.is_fully_replicated else array
    return jax.device_put(local, may_alias=False)
