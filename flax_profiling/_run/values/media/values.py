"""`Text`, `Image` and `Histogram`. They are pytrees, so a jitted step can return them."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

CHANNELS = (1, 3, 4)


class Media:
    value: Any

    def __repr__(self) -> str:
        shape = getattr(self.value, "shape", None)
        return f"{type(self).__name__}({repr(self.value)[:80] if shape is None else shape})"


class Text(Media):
    """A metric that is text, such as a sample from the model.

    Args:
        text: It is shown as it is written, never as Markdown or HTML.

    Examples:
        ```python
        with fp.Run() as run:
            run.log({"sample": fp.Text("To be"), "weights": fp.Histogram(weights)})
        ```
    """

    def __init__(self, text: str) -> None:
        if not isinstance(text, str):
            raise TypeError(f"Text takes a string, but got a {type(text).__name__}. Use str().")
        self.value = text


class Image(Media):
    """A metric that is a picture.

    Args:
        pixels: Of shape `(height, width)`, or `(height, width, channels)` with 1, 3 or 4 channels.
            With a batch axis in front of those three, the pictures are laid out in a grid.
            Floats run from 0 to 1 and integers to 255; others are stretched to fit.
    """

    def __init__(self, pixels: Any) -> None:
        self.value = _real_array("Image", pixels)
        shape = self.value.shape
        if len(shape) < 2 or 0 in shape or (len(shape) > 2 and shape[-1] not in CHANNELS):
            raise ValueError(
                f"Image takes the shape (height, width), or (..., height, width, channels) with "
                f"1, 3 or 4 channels, but got {shape}. Move the channels last, or for a batch of "
                "grey pictures pass pixels[..., None]."
            )


class Histogram(Media):
    """A metric that is the distribution of an array's elements.

    Args:
        values: An array of real numbers, of any shape.
    """

    def __init__(self, values: Any) -> None:
        self.value = _real_array("Histogram", values)


def kind_of(media: Media) -> str:
    return next(kind.__name__.lower() for kind in _KINDS if isinstance(media, kind))


def _flatten(media: Media) -> tuple[list[Any], str | None]:
    if isinstance(media, Text):
        return [], media.value
    return [(jax.tree_util.GetAttrKey("value"), media.value)], None


def _unflatten(kind: type[Media], text: str | None, children: Any) -> Media:
    # JAX also puts shardings and placeholders here, which the constructor would refuse.
    media = object.__new__(kind)
    (media.value,) = children or [text]
    return media


_KINDS: tuple[type[Media], ...] = (Text, Image, Histogram)
for _kind in _KINDS:
    jax.tree_util.register_pytree_with_keys(_kind, _flatten, functools.partial(_unflatten, _kind))


def _real_array(who: str, given: Any) -> Any:
    if hasattr(given, "__jax_array__") and not isinstance(given, jax.Array):
        given = given.__jax_array__()
    elif isinstance(given, list | tuple) and given and isinstance(given[0], jax.Array):
        given = jnp.stack(given)  # NumPy would wait for the device.
    array = given if isinstance(given, jax.Array) else np.asarray(given)
    if not any(jnp.issubdtype(array.dtype, kind) for kind in (jnp.floating, jnp.integer, bool)):
        raise TypeError(
            f"{who} takes one array of real numbers, but got a {type(given).__name__} of "
            f"{array.dtype}. For a tree of arrays, use jax.tree.map({who}, tree)."
        )
    return array
