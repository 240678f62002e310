"""The functions that a script jits or differentiates, known by where it does so."""

import functools
import inspect
import re
from types import FrameType
from typing import Any

from flax_profiling._common.frames import outwards
from flax_profiling._diagnosis.probes.source import Line, users_lines
from flax_profiling._script.returns import Returns

_ASSIGNED = re.compile(r"\s*([\w.]+)\s*(?::[^=]+)?=[^=]")


def identity_of(fun: Any) -> int:
    try:
        return hash(fun)  # Unlike its id, it is the same for each look-up of a method.
    except Exception:
        return id(fun)


def flags_of(identity: int, args: Any, kwargs: Any) -> tuple[Any, ...]:
    """What may decide whether a call takes a gradient."""
    flags: list[Any] = [identity]
    for value in (*args, *kwargs.values()) if kwargs else args:
        if type(value) is bool or (type(value) is str and value.isalpha()):
            flags.append(value)
    return tuple(flags)


class Function:
    """One that is jitted anew in every step is still the same function."""

    def __init__(self, name: str, line: Line, code: Any, library: str, is_gradient: bool) -> None:
        self.qualified_name = name
        self.line = line
        self.code = code
        self.is_gradient = is_gradient
        self.returns = Returns(library)
        self.differentiates = is_gradient
        # Whether it took a gradient with these flags. All that jit the same code share this.
        self.variants: dict[tuple[Any, ...], bool] = {}
        self.calls = 0
        # What JAX called it when it compiled it, as "jit(train_step)".
        self.program = ""
        # Its part in a step, and the number of steps done when it last ran outside of one.
        self.opens = self.closes = False
        self.ran_at: int | None = None

    @functools.cached_property
    def names(self) -> list[str]:
        """Its own name, then the variable that it was assigned to, each long and short."""
        assigned = _ASSIGNED.match(self.line.text)
        names = [self.qualified_name, *([assigned[1]] if assigned else [])]
        # The gradient of `loss` is called `loss` too.
        if "<lambda>" in names[0] or "grad(" in self.line.text:
            names.reverse()
        return [each for name in names for each in (name.rpartition(".")[2], name)]

    def trains(self, flags: tuple[Any, ...]) -> bool:
        """False if it is known to take no gradient with these flags, as with `train=False`."""
        return self.variants.get(flags, True)

    def is_called(self, name: str) -> bool:
        return name in self.names or name == str(self.line)

    def __str__(self) -> str:
        return f"{self.names[0]} ({self.line})"


class Functions:
    def __init__(self) -> None:
        self.known: dict[tuple[str, Line, bool], Function] = {}
        self._variants: dict[Any, dict[tuple[Any, ...], bool]] = {}
        self._around_gradients: set[Any] = set()

    def note_gradient(self, frame: FrameType) -> None:
        self._around_gradients.update(each.f_code for each in outwards(frame))

    def note_compile(self, function: Function, flags: tuple[Any, ...]) -> None:
        """JAX traces a function once, and may have done so unseen, as in `jax.make_jaxpr`."""
        variants = function.variants
        was_unseen = function.code in self._around_gradients and not any(variants.values())
        variants.setdefault(flags, was_unseen)

    def find(self, fun: Any, caller: FrameType, is_gradient: bool) -> Function | None:
        """None if no line of the user's led to it."""
        lines = users_lines(caller)
        if not lines:
            return None
        inner = inspect.unwrap(fun)
        while isinstance(inner, functools.partial):
            inner = inspect.unwrap(inner.func)
        name = str(getattr(inner, "__qualname__", type(inner).__name__))
        key = name, lines[0], is_gradient
        if key not in self.known:
            library = str(caller.f_globals.get("__name__"))
            code = getattr(inner, "__code__", None)
            self.known[key] = Function(name, lines[0], code, library, is_gradient)
            if code is not None and not is_gradient:
                self.known[key].variants = self._variants.setdefault((name, code), {})
        return self.known[key]

    def called(self) -> list[Function]:
        """Those that the script itself has called, the most often called first."""
        called = [function for function in list(self.known.values()) if function.calls]
        return sorted(called, key=lambda function: -function.calls)
