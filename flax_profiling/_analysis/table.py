"""Durations and the goodput breakdown as plain text."""

from collections.abc import Mapping
from typing import Any


def duration(seconds: float) -> str:
    for unit, size, from_seconds in (("d", 86400, 172800), ("h", 3600, 7200), ("min", 60, 120)):
        if seconds >= from_seconds:
            return f"{seconds / size:.1f} {unit}"
    return f"{seconds:.2f} s" if seconds >= 0.999 else f"{seconds * 1e3:.3g} ms"


def printable(text: object) -> str:
    """Users' text, with the characters that would drive a terminal written out."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in str(text))


def goodput_table(goodput: Mapping[str, Any]) -> str:
    wall = goodput["wall_seconds"]
    lost = f", {goodput['lost_steps']} steps done again" if goodput["lost_steps"] else ""
    rows = [(printable(name), value) for name, value in goodput["seconds"].items() if value > 0]
    width = max((len(name) for name, _ in rows), default=0)
    lines = [f"Goodput {goodput['fraction']:.1%} of {duration(wall)}{lost}"]
    for name, value in sorted(rows, key=lambda row: (row[0] != "productive", -row[1])):
        lines.append(f"  {name:<{width}}  {duration(value):>9}  {value / wall:6.1%}")
    return "\n".join(lines)
