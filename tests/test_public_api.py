"""Pins the public names, signatures and command-line flags, which every release keeps.

After adding to them, store the new surface: python tests/test_public_api.py
"""

import argparse
import dataclasses
import inspect
from pathlib import Path

import flax_profiling as fp
from flax_profiling._cli.main import _parser

PINNED = Path(__file__).with_name("public_api.txt")


def signature(function):
    found = inspect.signature(function)
    bare = [p.replace(annotation=p.empty) for name, p in found.parameters.items() if name != "self"]
    return str(found.replace(parameters=bare, return_annotation=found.empty))


def members(name, cls):
    if dataclasses.is_dataclass(cls):
        yield from (f"{name}.{field.name}" for field in dataclasses.fields(cls))
        return
    if issubclass(cls, Exception):
        yield f"{name}: {cls.__base__.__name__}"
        return
    yield name + (signature(cls) if cls is not fp.Sink else "")
    if cls is not fp.Callback and issubclass(cls, fp.Callback):
        return
    for attribute, value in inspect.getmembers(cls):
        if not attribute.startswith("_"):
            yield f"{name}.{attribute}{signature(value) if callable(value) else ''}"


def surface():
    for name in fp.__all__:
        value = getattr(fp, name)
        yield from members(name, value) if isinstance(value, type) else [name + signature(value)]
    [commands] = (a for a in _parser()._actions if isinstance(a, argparse._SubParsersAction))
    for name, parser in commands.choices.items():
        words = [
            "/".join(action.option_strings) or action.metavar for action in parser._actions[1:]
        ]
        yield f"flax-profiling {name} {' '.join(words)}"


def test_the_public_surface_is_the_pinned_one():
    assert list(surface()) == PINNED.read_text().splitlines()


def test_every_public_name_has_a_docstring_and_is_in_the_manual():
    manual = "".join(page.read_text() for page in (PINNED.parents[1] / "docs").glob("*.md"))
    assert [
        name for name in fp.__all__ if not getattr(fp, name).__doc__ or name not in manual
    ] == []


if __name__ == "__main__":
    PINNED.write_text("".join(f"{line}\n" for line in surface()))
