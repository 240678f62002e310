"""Reads the manual as the site shows it, with the docstrings that make up its reference."""

import inspect
import re
import textwrap

import flax_profiling as fp
from support.paths import ROOT

REFERENCE = ROOT / "docs" / "reference.md"


def reference_names():
    return re.findall(r"^::: flax_profiling\.(\w+)$", REFERENCE.read_text(), re.MULTILINE)


def docstrings(name):
    """Those of a public name and of the members that the reference shows: its own, if described."""
    value = getattr(fp, name)
    members = (vars(fp.Run.__base__) if value is fp.Run else {}) | dict(vars(value))
    found = {name: value.__doc__} | {
        f"{name}.{attribute}": member.__doc__
        for attribute, member in members.items()
        if not attribute.startswith("_")
        and (inspect.isfunction(member) or isinstance(member, property))
    }
    return {title: inspect.cleandoc(text) for title, text in found.items() if text}


def anchors(page):
    prose = re.sub(r"^```.*?^```", "", page.read_text(), flags=re.DOTALL | re.MULTILINE)
    headings = re.findall(r"^#+ (.*)", prose, re.MULTILINE)
    found = {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}
    if page.resolve() == REFERENCE.resolve():
        found |= {f"flax_profiling.{t}" for name in reference_names() for t in docstrings(name)}
    return found


def blocks(text, language):
    """The contents of the fenced blocks of one language. A docstring's are indented."""
    found = re.findall(rf"^( *)```{language}\n(.*?)^\1```", text, re.DOTALL | re.MULTILINE)
    return [textwrap.dedent(code) for _, code in found]


def section(page, heading):
    """A page's text from that heading to the next of any level."""
    text = (ROOT / "docs" / page).read_text()
    return re.search(rf"^##+ {re.escape(heading)}\n(.*?)(?=^##+ |\Z)", text, re.S | re.M)[1]
