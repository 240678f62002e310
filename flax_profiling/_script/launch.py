"""Runs a script as `python` would, and begins to observe it when it imports JAX.

JAX reads its environment when it is imported, which a script may first want to set. So nothing
here imports it.
"""

import builtins
import contextlib
import importlib.machinery
import io
import os
import pkgutil
import runpy
import sys
from collections.abc import Callable, Sequence
from types import ModuleType, TracebackType
from typing import Any

from flax_profiling._script import imports
from flax_profiling._script.attachment import Attachment
from flax_profiling._script.options import Options

# Python empties a module that nothing refers to.
_replaced: list[ModuleType] = []


def launch(options: Options, arguments: Sequence[str]) -> int:
    """Raises what the script raises. The interpreter then ends as it would have."""
    attachment = Attachment(options)
    if "jax" in sys.modules:
        attachment.observe()
    else:
        sys.meta_path.insert(0, _AfterImport("jax", attachment.on_import))
    try:
        _run_as_main(options, arguments)
    except BaseException as error:
        _drop_own_frames(error)
        is_success = isinstance(error, SystemExit) and error.code in (None, 0)
        attachment.end(None if is_success else error)
        if not isinstance(error, SystemExit):
            _print_from(error.__traceback__)
        raise
    attachment.end(None)
    return 0


def _run_as_main(options: Options, arguments: Sequence[str]) -> None:
    main = ModuleType("__main__")
    if sys.version_info < (3, 14):  # From then on, an empty one would hide the script's.
        vars(main)["__annotations__"] = {}
    vars(main)["__builtins__"] = builtins
    _replaced.append(sys.modules["__main__"])
    sys.modules["__main__"] = main
    target, path = options.target, os.path.join(os.getcwd(), options.target)
    sys.argv = ["-m" if options.is_module else target, *arguments]
    sys.orig_argv = [sys.orig_argv[0], *["-m"] * options.is_module, target, *arguments]
    # What `python` itself calls for a module, a folder or a zip file.
    run_module = runpy._run_module_as_main  # type: ignore[attr-defined]
    if not sys.flags.safe_path:
        del sys.path[0]
    if options.is_module:
        sys.path[:0] = [] if sys.flags.safe_path else [os.getcwd()]
        imports.make_way()
        run_module(target)
    elif pkgutil.get_importer(path) is not None:
        sys.path.insert(0, path)
        imports.make_way()
        run_module("__main__", False)
    else:
        sys.path[:0] = [] if sys.flags.safe_path else [os.path.dirname(os.path.realpath(path))]
        loader = importlib.machinery.SourceFileLoader("__main__", path)
        vars(main).update(__file__=path, __cached__=None, __loader__=loader)
        with io.open_code(path) as file:
            code = pkgutil.read_code(file) if path.endswith(".pyc") else None
            code = code or compile(file.read(), path, "exec", dont_inherit=True)
        imports.make_way()
        exec(code, vars(main))


def _drop_own_frames(error: BaseException) -> None:
    trace = error.__traceback__
    while trace is not None and trace.tb_frame.f_globals is globals():
        trace = trace.tb_next
    error.__traceback__ = trace


def _print_from(trace: TracebackType | None) -> None:
    """The error gathers the command's frames on its way out. The script's hook gets none."""
    hook = sys.excepthook

    def print_error(kind: type[BaseException], error: BaseException, _: object) -> None:
        sys.excepthook, sys.last_traceback = hook, trace
        hook(kind, error.with_traceback(trace), trace)

    sys.excepthook = print_error


class _AfterImport:
    """An import hook that calls `action` once a module has run, and then leaves no trace."""

    def __init__(self, name: str, action: Callable[[], None]) -> None:
        self._name = name
        self._action = action

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name != self._name:
            return None
        finders = (finder for finder in sys.meta_path if finder is not self)
        spec: Any = next(
            filter(None, (each.find_spec(name, path, target) for each in finders)), None
        )
        if spec is not None and spec.loader is not None:
            spec.loader = _Loader(spec.loader, self._imported)
        return spec

    def _imported(self) -> None:
        with contextlib.suppress(ValueError):
            sys.meta_path.remove(self)
        self._action()


class _Loader:
    def __init__(self, loader: Any, action: Callable[[], None]) -> None:
        self._loader = loader
        self._action = action

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: Any) -> None:
        module.__loader__ = module.__spec__.loader = self._loader
        try:
            self._loader.exec_module(module)
        except BaseException as error:
            _drop_own_frames(error)
            raise
        self._action()
