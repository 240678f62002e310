"""A short text that tells one batch from another, and is the same in every attempt."""

import dataclasses
import zlib
from collections.abc import Mapping
from concurrent.futures import Future
from typing import Any

import jax
import numpy as np

from flax_profiling._common.signals import ignoring_errors
from flax_profiling._common.worker import in_background
from flax_profiling._run.recording.completion import all_ready
from flax_profiling._run.values import arrays

# Ends the fingerprint of a batch that could not be read in full.
UNSURE = "?"
_MAX_PARTS = 5000
_MAX_ELEMENTS = 1 << 16
_PLAIN = (str, bytes, bytearray, int, float, complex, range, type(None))


def fingerprint(batch: Any) -> Future[str]:
    """Never fails, and never waits for the device. It reads only this process's shards."""
    parts: list[Any] = [Ellipsis]
    with ignoring_errors(), jax.transfer_guard("allow"):
        parts = _parts(batch)
        if not all_ready([part for part in parts if isinstance(part, jax.Array)]):
            copies = list(map(arrays.copied, parts))
            return in_background("fingerprint", lambda: _digest(copies))
    done = Future[str]()
    done.set_result(_digest(parts))
    return done


def _parts(batch: Any) -> list[Any]:
    """Arrays and plain values, with an Ellipsis for anything else."""
    parts: list[Any] = []
    queue = [batch]
    for index, value in enumerate(queue):
        if index == _MAX_PARTS:
            return [*parts, Ellipsis]
        if isinstance(value, jax.Array):
            if jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key):
                value = jax.random.key_data(value)
            is_whole = arrays.is_whole_here(value)
            parts += [value] if is_whole else [each.data for each in arrays.local_shards(value)]
        elif isinstance(value, _PLAIN) or hasattr(type(value), "__array__"):
            parts.append(value)
        elif isinstance(value, list | tuple):
            queue += value[:_MAX_PARTS]
        elif isinstance(value, Mapping):
            queue += [value[key] for key in sorted(value, key=str)[:_MAX_PARTS]]
        elif dataclasses.is_dataclass(value):
            queue += [getattr(value, field.name, None) for field in dataclasses.fields(value)]
        elif not jax.tree_util.all_leaves([value]):
            queue += jax.tree.leaves(value)
        else:
            parts.append(Ellipsis)
            if not (callable(value) or hasattr(value, "__next__")):
                queue += getattr(value, "__dict__", {}).values()
    return parts


def _digest(parts: list[Any]) -> str:
    total, read = 0, 0
    for part in parts:
        with ignoring_errors(), jax.transfer_guard("allow"):
            total, read = zlib.crc32(_bytes(part), total), read + 1
    return f"{total:08x}{UNSURE * (read < len(parts))}"


def _bytes(part: Any) -> bytes:
    if isinstance(part, _PLAIN):
        return ascii(part).encode()
    if part is Ellipsis:
        raise TypeError("It cannot be read.")
    array = np.asarray(part)
    # An odd stride does not stay in one column.
    sample = array.flat[:: array.size // _MAX_ELEMENTS | 1]
    if array.dtype.hasobject:  # Its bytes are addresses.
        return b"".join(map(_bytes, _parts(sample.tolist())))
    return bytes(sample.tobytes())
