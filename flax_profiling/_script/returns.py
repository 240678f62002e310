"""Picks the scalars out of what a function returns, and names them."""

import ast
import sys
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from flax_profiling._diagnosis.probes import source

_MAX_LAYOUTS = 64
_SequenceKey = jax.tree_util.SequenceKey


class Scalar(NamedTuple):
    """The leaf `start`, or with `structure` an accumulator whose leaves end before `stop`."""

    path: tuple[Any, ...]
    start: int
    stop: int
    structure: Any
    is_float: bool

    def take(self, leaves: Sequence[Any]) -> Any:
        if self.structure is None:
            return leaves[self.start]
        return jax.tree.unflatten(self.structure, leaves[self.start : self.stop])


class Returns:
    """`library` is the module that called `jax.jit`, and may have packed the results."""

    def __init__(self, library: str) -> None:
        self._is_nnx = library.startswith("flax.nnx")
        self._is_equinox = library == "equinox._jit"
        self._target: ast.expr | None = None
        self._layouts: dict[Any, list[Scalar]] = {}
        # The results that come back as inputs, and the items of the tuple that hold only such.
        self._state: set[tuple[Any, ...]] = set()
        self._is_unread: list[bool] = []
        self._structure: Any = None
        self._named: list[tuple[str, Scalar]] = []

    def unpack(self, result: Any) -> Any:
        """What the user's function returned."""
        if type(result) is tuple:
            if self._is_nnx and len(result) in (2, 3):
                return result[0 if len(result) == 2 else 2]
            if self._is_equinox and len(result) == 3:
                return result[1]
        return result

    def scalars(self, result: Any) -> list[tuple[Scalar, Any]]:
        """All of them, while it is not known which are state."""
        value = self.unpack(result)
        leaves, structure = jax.tree.flatten(value)
        return [(scalar, scalar.take(leaves)) for scalar in self._layout(value, structure)]

    def leave_out(self, state: Collection[tuple[Any, ...]]) -> None:
        self._state.update(state)

    def leave_out_weights(self, result: Any, inputs: list[tuple[Any, Any]]) -> None:
        """A result with the shapes of a run of `inputs` is weights, or their gradient."""
        value = self.unpack(result)
        items = list(enumerate(value)) if type(value) is tuple else [(None, value)]
        for index, item in items:
            leaves = [leaf for leaf in jax.tree.leaves(item) if isinstance(leaf, jax.Array)]
            types = [(leaf.shape, leaf.dtype) for leaf in leaves]
            starts = range(len(inputs)) if any(not _is_scalar(leaf) for leaf in leaves) else ()
            if any(
                inputs[at] == types[0] and inputs[at : at + len(types)] == types for at in starts
            ):
                prefix = () if index is None else (_SequenceKey(index),)
                self.leave_out([(*prefix, *path) for path, _ in jax.tree.leaves_with_path(item)])

    def named(self, scalars: list[tuple[Scalar, Any]]) -> dict[str, Any]:
        values = {scalar.path: value for scalar, value in scalars}
        names = self._names([scalar for scalar, _ in scalars])
        return {name: values[scalar.path] for name, scalar in names}

    def metrics(self, result: Any) -> dict[str, Any]:
        """For every step, so it does not walk through the state."""
        whole = value = self.unpack(result)
        if type(value) is tuple and len(value) == len(self._is_unread):
            value = [None if unread else item for item, unread in zip(value, self._is_unread)]  # noqa: B905
        structure: Any
        leaves, structure = jax.tree.flatten(value)
        if self._structure is None or structure != self._structure:
            self._structure, self._named = structure, self._names(self._layout(value, structure))
            if type(whole) is tuple and value is whole:
                read = {scalar.path[0].idx for _, scalar in self._named}
                filled = [child.num_leaves > 0 for child in structure.children()]
                self._is_unread = [has and index not in read for index, has in enumerate(filled)]
        return {name: scalar.take(leaves) for name, scalar in self._named}

    def _layout(self, value: Any, structure: Any) -> list[Scalar]:
        if (layout := self._layouts.get(structure)) is not None:
            return layout
        if not self._layouts:
            self._target = _assigned_to()
        if len(self._layouts) >= _MAX_LAYOUTS:
            self._layouts.clear()
        layout, start = [], 0
        for path, part in jax.tree.leaves_with_path(value, is_leaf=_is_accumulator):
            inner: Any = jax.tree.structure(part)
            stop = start + inner.num_leaves
            if _is_accumulator(part):
                layout.append(Scalar(path, start, stop, inner, False))
            elif _is_scalar(part):
                is_float = bool(jnp.issubdtype(part.dtype, jnp.floating))
                layout.append(Scalar(path, start, stop, None, is_float))
            start = stop
        self._layouts[structure] = layout
        return layout

    def _names(self, layout: list[Scalar]) -> list[tuple[str, Scalar]]:
        scalars = [scalar for scalar in layout if scalar.path not in self._state]
        parts = [self._name_parts(scalar.path) for scalar in scalars]
        names = [own.removeprefix("scalar/") or variable for variable, own in parts]
        bare = [i for i, (_, own) in enumerate(parts) if not own and scalars[i].is_float]
        if bare and "loss" not in names:
            # `train_loss`, `l` or no name: that is what the views look for as "loss".
            first = names[bare[0]]
            is_only = sum("loss" in name for name in names) <= ("loss" in first)
            if is_only and ("loss" in first or len(first) <= 2 or first == "value"):
                names[bare[0]] = "loss"
        for index, scalar in enumerate(scalars):
            if (not names[index] and scalar.structure is None) or names[index] in names[:index]:
                names[index] = f"output/{_joined(scalar.path)}"
        return list(zip(names, scalars, strict=True))

    def _name_parts(self, path: tuple[Any, ...]) -> tuple[str, str]:
        """The variable that the script puts a result in, and the result's own keys."""
        target = self._target
        while path and isinstance(path[0], _SequenceKey):
            items = getattr(target, "elts", [])
            known = path[0].idx < len(items) and not any(isinstance(i, ast.Starred) for i in items)
            target, path = items[path[0].idx] if known else None, path[1:]
        variable = getattr(target, "id", None) or getattr(target, "attr", "")
        return variable.strip("_"), _joined(path)


def _joined(path: tuple[Any, ...]) -> str:
    return jax.tree_util.keystr(path, simple=True, separator="/")


def _assigned_to() -> ast.expr | None:
    """The left side of the user's statement that this thread is in, as `state, loss`."""
    for line in source.users_lines(sys._getframe())[:1]:
        for node in reversed(source.enclosing(line)):
            if isinstance(node, ast.Assign) and isinstance(node.value, ast.Call):
                return node.targets[0]
    return None


def _is_accumulator(value: Any) -> bool:
    """A `clu.metrics` object, which the engine knows how to read."""
    return any(base.__module__ == "clu.metrics" for base in type(value).__mro__)


def _is_scalar(leaf: Any) -> bool:
    if not isinstance(leaf, jax.Array) or jnp.issubdtype(leaf.dtype, jax.dtypes.extended):
        return False
    if jnp.issubdtype(leaf.dtype, jnp.complexfloating):
        return False
    if leaf.size == 1 or isinstance(leaf, jax.core.Tracer):
        return leaf.size == 1
    # pmap returns one element on each device.
    spread = leaf.ndim == 1 and not leaf.is_fully_replicated
    return spread and leaf.size == len(leaf.sharding.device_set)
