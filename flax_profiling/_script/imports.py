"""Keeps the command's imports and the script's apart, though they share one interpreter.

A script may have a `statistics.py` or a `queue.py` of its own. We must not run it, and the script
must not get the module of that name which we have loaded.
"""

import contextlib
import os
import sys
import threading
import warnings
from collections.abc import Iterable, Iterator
from importlib.machinery import ModuleSpec, PathFinder
from typing import Any

_STANDARD = os.path.dirname(os.__file__)
# Without the script's folder, and with nothing ahead of the standard library.
_OUR_PATH = sorted(
    sys.path[not sys.flags.safe_path :],
    key=lambda entry: not entry.startswith(_STANDARD) or "-packages" in entry,
)


def make_way() -> None:
    """Call it once `sys.path` is the script's. What `site` has loaded, `python` has loaded too."""
    names = list(sys.modules)
    _take_out(names[names.index("site" if "site" in names else "__main__") + 1 :], sys.path)


@contextlib.contextmanager
def apart() -> Iterator[None]:
    """Around whatever may import for us while the script runs."""
    # A package of the script's choice, such as its own build of JAX, has to be shared.
    names = [
        name
        for name, module in list(sys.modules.items())
        if name in sys.stdlib_module_names or not _spec(module).submodule_search_locations
    ]
    theirs = _take_out(names, _OUR_PATH)
    before, finders, finder = set(sys.modules), sys.meta_path, _Finder()
    variables = set(os.environ)
    at = finders.index(PathFinder) if PathFinder in finders else 0
    # A new list, since another thread may be going through the old one.
    sys.meta_path = [*finders[:at], finder, *finders[at:]]
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        finders[:] = [each for each in sys.meta_path if each is not finder]
        sys.meta_path = finders
        _take_out(finder.names - before, sys.path)
        sys.modules.update(theirs)
        for name in os.environ.keys() - variables:  # tensorboardX sets one.
            os.environ.pop(name, None)


class _Finder:
    def __init__(self) -> None:
        self._thread = threading.get_ident()
        self.names: set[str] = set()

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if path is not None or threading.get_ident() != self._thread:
            return None
        self.names.add(name)
        ours = PathFinder.find_spec(name, _OUR_PATH)
        if ours is None and name != "flax_profiling" and _file(name, sys.path):
            raise ModuleNotFoundError(f"No module named {name!r}", name=name)
        return ours


def _take_out(names: Iterable[str], path: list[str]) -> dict[str, Any]:
    """Removes from `sys.modules` each that stands in the way of another file on `path`."""
    taken = set()
    for name in names:
        spec = _spec(sys.modules.get(name))
        if not (spec.has_location and spec.name == name and name.isidentifier()):
            continue
        if _file(name, path) not in (None, os.path.realpath(spec.origin or "")):
            taken.add(name)
    taken -= {"flax_profiling", "__main__"}
    inside = [name for name in list(sys.modules) if name.partition(".")[0] in taken]
    return {name: sys.modules.pop(name) for name in inside}


def _file(name: str, path: list[str]) -> str | None:
    spec = PathFinder.find_spec(name, path)
    return os.path.realpath(spec.origin) if spec and spec.origin else None


def _spec(module: Any) -> ModuleSpec:
    """An ordinary look-up would load a lazy module."""
    with contextlib.suppress(AttributeError):
        if isinstance(spec := object.__getattribute__(module, "__spec__"), ModuleSpec):
            return spec
    return ModuleSpec("", None)
