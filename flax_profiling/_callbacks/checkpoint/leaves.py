"""Turns a training state into a tree that Orbax saves, and what Orbax read back into a state."""

import functools
import sys
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

_PYTHON = (bool, int, float, complex)
_ARRAYS = (jax.Array, jax.ShapeDtypeStruct, np.ndarray, np.generic)


def saved_form(state: Any) -> Any:
    """`state` with NNX objects opened, and None for the leaves that hold no data."""

    def checked(path: Any, leaf: Any) -> Any:
        if not (isinstance(leaf, (*_ARRAYS, *_PYTHON, str)) or _is_function(leaf)):
            raise TypeError(
                f"The state's {name_of(path)!r} is a {type(leaf).__name__}, which a checkpoint "
                "cannot hold. Keep only arrays, numbers and strings in the state, or register "
                "the type as a pytree."
            )
        return leaf if _holds_data(leaf) else None

    tree = jax.tree.map_with_path(checked, _opened(state))
    if not jax.tree.leaves(tree):
        raise ValueError("The state holds no arrays or numbers, so there is nothing to save.")
    return tree


def filled(state: Any, values: dict[str, Any]) -> Any:
    """`state` with `values`, by name. NNX objects change in place, as they do in a step."""

    def close(node: Any, new: Any) -> Any:
        if not _is_nnx(node):
            return new
        sys.modules["flax.nnx"].update(node, new)
        return node

    tree = jax.tree.map_with_path(lambda path, old: values.get(name_of(path), old), _opened(state))
    return jax.tree.map(close, state, tree["state"] if _is_bare(state) else tree, is_leaf=_is_nnx)


def name_of(path: Any) -> str:
    return jax.tree_util.keystr(path, simple=True, separator="/")


def by_name(tree: Any) -> dict[str, Any]:
    return {name_of(path): leaf for path, leaf in jax.tree.leaves_with_path(tree)}


def kind_of(leaf: Any) -> str:
    """What a jitted step tells apart, and Orbax does not store."""
    if isinstance(leaf, np.ndarray | np.generic):
        return "numpy" if isinstance(leaf, np.ndarray) else "numpy_scalar"
    if isinstance(leaf, (*_PYTHON, str)):
        return "python"
    return "weak" if getattr(leaf, "weak_type", False) else "jax"


def is_key(leaf: Any) -> bool:
    return hasattr(leaf, "dtype") and jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def stored_shape(leaf: Any) -> tuple[int, ...]:
    if is_key(leaf):
        return jax.eval_shape(jax.random.key_data, leaf).shape
    return tuple(getattr(leaf, "shape", ()))


def is_host_local(leaf: Any) -> bool:
    """Whether each of several processes has its own copy."""
    sharding = getattr(leaf, "sharding", None)
    return jax.process_count() > 1 and (sharding is None or sharding.is_fully_addressable)


def to_host(leaf: Any) -> np.ndarray:
    return np.asarray(jax.random.key_data(leaf) if is_key(leaf) else leaf)


def placement(leaf: Any) -> jax.sharding.Sharding | None:
    """None for a leaf that `jit` is free to move."""
    return getattr(leaf, "sharding", None) if getattr(leaf, "committed", True) else None


def is_scalar_on_mesh(leaf: Any) -> bool:
    return _whole_mesh(leaf) is not None and leaf.shape == ()


def with_scalars_on_mesh(tree: Any, names: set[str]) -> Any:
    """Puts counters like `step=0` where the first step put them, which saves a second compile."""
    meshes = {_whole_mesh(leaf) for leaf in jax.tree.leaves(tree)} - {None}
    if len(meshes) != 1:
        return tree
    sharding = jax.sharding.NamedSharding(meshes.pop(), jax.sharding.PartitionSpec())

    def placed(path: Any, leaf: Any) -> Any:
        if name_of(path) not in names or placement(leaf) is not None:
            return leaf
        like = jax.eval_shape(lambda: leaf)
        return jax.ShapeDtypeStruct((), like.dtype, sharding=sharding, weak_type=like.weak_type)

    return jax.tree.map_with_path(placed, tree)


def revived(value: Any, kind: str, like: Any) -> Any:
    """What was read, as the `kind` of leaf that was saved, placed as `like` is."""
    if isinstance(value, str):
        return value
    sharding = placement(like)
    if sharding is None and kind not in ("jax", "weak") and not is_key(like):
        value = np.asarray(value)
        return value if kind == "numpy" else value.item() if kind == "python" else value[()]
    if not isinstance(value, jax.Array):
        value = jax.device_put(value)
    if is_key(like) and not is_key(value):
        impl = jax.random.key_impl(jnp.zeros((), like.dtype))
        value = jax.random.wrap_key_data(value, impl=impl)
    if kind == "weak":
        value = _weakened(value)
    return value if sharding is None else jax.device_put(value, sharding)


def _whole_mesh(leaf: Any) -> Any:
    mesh = getattr(placement(leaf), "mesh", None)
    return mesh if mesh is not None and mesh.size == jax.device_count() else None


def _weakened(value: jax.Array) -> jax.Array:
    zero = np.zeros((), value.dtype).item()
    if jnp.result_type(zero) != value.dtype:
        return value
    # JAX has no public cast to a weak type, but `full_like` takes one over from its model.
    return jax.jit(jnp.vectorize(lambda scalar: jax.lax.full_like(zero, scalar)))(value)


def _holds_data(leaf: Any) -> bool:
    return leaf.size > 0 if isinstance(leaf, _ARRAYS) else not _is_function(leaf)


def _is_function(leaf: Any) -> bool:
    """Any other callable object may be a model, whose weights must not go unsaved."""
    return callable(leaf) and (hasattr(leaf, "__name__") or isinstance(leaf, functools.partial))


def _is_nnx(node: Any) -> bool:
    nnx = sys.modules.get("flax.nnx")
    return nnx is not None and isinstance(node, nnx.Pytree)


def _is_bare(state: Any) -> bool:
    return not _is_nnx(state) and jax.tree_util.all_leaves([state])


def _opened(state: Any) -> Any:
    def opened(node: Any) -> Any:
        return sys.modules["flax.nnx"].state(node) if _is_nnx(node) else node

    # Orbax saves no lone array.
    return {"state": state} if _is_bare(state) else jax.tree.map(opened, state, is_leaf=_is_nnx)
