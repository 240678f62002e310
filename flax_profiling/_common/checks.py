"""Checks of options and of optional extras, with messages that name the mistake and the fix."""

import importlib
import math
import numbers
import operator
from collections.abc import Iterable, Mapping
from types import ModuleType
from typing import Any

from flax_profiling._common.text import printable


def whole(name: str, value: Any, minimum: int) -> int:
    """`value` as an int. NumPy and JAX integers pass, and so does a float like `1e4`."""
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    try:
        number = None if isinstance(value, bool) else operator.index(value)
    except TypeError:
        number = None
    if number is None:
        raise TypeError(f"{name} must be a whole number of {minimum} or more, but got {value!r}.")
    if number < minimum:
        raise ValueError(f"{name} must be {minimum} or more, but got {number}.")
    return number


def optional_whole(name: str, value: Any, minimum: int) -> int | None:
    return None if value is None else whole(name, value, minimum)


def positive(name: str, value: Any) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be a number above 0, but got {value!r}.")
    if not 0 < float(value) < math.inf:
        raise ValueError(f"{name} must be a finite number above 0, but got {value!r}.")
    return float(value)


def optional_positive(name: str, value: Any) -> float | None:
    return None if value is None else positive(name, value)


def flag(name: str, value: Any) -> bool:
    # The string "false" would count as true.
    if value not in (True, False):
        raise TypeError(f"{name} must be True or False, but got {value!r}.")
    return bool(value)


def several(name: str, values: Any) -> tuple[Any, ...]:
    if isinstance(values, str | bytes | Mapping) or not isinstance(values, Iterable):
        raise TypeError(f"{name} takes a list, but got {values!r}. Write {name}=[...].")
    return tuple(values)


def function(name: str, value: Any, call: str) -> None:
    if not callable(value):
        raise TypeError(f"{name} must be a function, called as {call}, but got {value!r}.")


def text(name: str, value: Any) -> str:
    if not isinstance(value, str):
        raise TypeError(f"{name} must be a string, but got {value!r}.")
    if not value.strip():
        raise ValueError(f"{name} is empty. Give it some text.")
    return value


def job_name(value: Any) -> str:
    name = text("name", value)
    bad = name in (".", "..") or "/" in name or "\\" in name or printable(name) != name
    if bad or len(name.encode()) > 200:
        raise ValueError(
            f"name={name!r} cannot name a folder. Use up to 200 bytes with no slash or control "
            "character, and put parent folders in output_dir."
        )
    return name


def require(module_name: str, extra: str, user: str) -> ModuleType:
    """The module, or an ImportError that tells how to install `extra` for `user`."""
    try:
        return importlib.import_module(module_name)
    except ImportError as error:
        raise ImportError(
            f"{user} needs the {extra!r} extra, but {module_name} cannot be imported ({error}). "
            f"In a clone of flax_profiling run: pip install '.[{extra}]'. With its git URL: "
            f"pip install 'flax-profiling[{extra}] @ git+URL'.",
            name=module_name,
        ) from error
