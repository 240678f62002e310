"""Names modules from the Python stack of each op, where op names do not tell them apart.

NNX gives its modules no scope, and Equinox gives all layers of a class the same.
"""

import re
from collections.abc import Iterable
from typing import Any, NamedTuple

from flax_profiling._profile.trace.schema import text

_LIBRARY_FILE = re.compile(
    r"/(jax/(_src|experimental)/|optax/|flax/(?!nnx/nn/)\w+/|equinox/(_|internal/))"
)
_MODEL_FILE = re.compile(r"/(flax/nnx|equinox)/")


class CallSite(NamedTuple):
    """One place in the model's code where a module is called."""

    label: str  # The classes on the stack, and where the last is called: `Net/Linear@net.py:9:4`.
    locations: tuple[int, ...]


class CallSites:
    """The call sites of one program's stack frames."""

    def __init__(self, index: Any, jitted_function: str) -> None:
        files = dict(enumerate((text(n).replace("\\", "/") for n in index.file_names), 1))
        functions = dict(enumerate(map(text, index.function_names), 1))
        self._sites: dict[int, CallSite] = {}
        if not any(map(_MODEL_FILE.search, files.values())):
            return
        locations = dict(enumerate(index.file_locations, 1))
        # Frame -> its classes, its locations and its own position. Parents come before children.
        stacks: dict[int, tuple[tuple[str, ...], tuple[int, ...], str]] = {}
        for frame_id, frame in enumerate(index.stack_frames, 1):
            if (at := locations.get(frame.file_location_id)) is None:
                continue
            classes, callers, caller = stacks.get(frame.parent_frame_id, ((), (), ""))
            file = files.get(at.file_name_id, "")
            owner, _, method = functions.get(at.function_name_id, "").rpartition(".")
            if method == jitted_function:
                classes = ()  # The callers of the step are not part of the model.
            if owner and method == "__call__" and not _LIBRARY_FILE.search(file):
                classes += (owner.rpartition(".")[2],)
                label = "/".join(classes) + (f"@{caller}" if len(classes) > 1 else "")
                self._sites[frame_id] = CallSite(label, callers)
            elif classes and frame.parent_frame_id in self._sites:
                self._sites[frame_id] = self._sites[frame.parent_frame_id]
            position = f"{file.rpartition('/')[2]}:{at.line}:{at.column}"
            stacks[frame_id] = (classes, (*callers, frame.file_location_id), position)

    def get(self, frame_id: int) -> CallSite | None:
        """Returns the innermost module call that a frame is in."""
        return self._sites.get(frame_id)


def kernel_owner(argument: str) -> tuple[str, ...]:
    """Returns ("mlp", "up") for the argument `state['mlp']['up']['kernel'].value`, else ()."""
    keys = re.findall(r"\w+", argument.removesuffix(".value"))[1:]
    if keys[-1:] not in (["kernel"], ["weight"]):
        return ()
    while keys[0].isdigit() or keys[0] == "params":
        del keys[0]
    return tuple(keys[:-1])


def common_path(owners: Iterable[tuple[str, ...]]) -> str:
    """Names the modules that one line calls in a loop, as in `layers/*/up`; "" if none fits."""
    owners = set(owners)
    if len({len(owner) for owner in owners}) != 1:
        return ""
    keys = [column[0] if len(set(column)) == 1 else "*" for column in zip(*owners, strict=True)]
    return "" if set(keys) == {"*"} else "/".join(keys)
