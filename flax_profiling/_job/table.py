"""Durations, tables and the goodput breakdown as plain text."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from flax_profiling._common.text import printable


def duration(seconds: float) -> str:
    for unit, size, from_seconds in (("d", 86400, 172800), ("h", 3600, 7200), ("min", 60, 120)):
        if seconds >= from_seconds:
            return f"{seconds / size:.1f} {unit}"
    return f"{seconds:.2f} s" if seconds >= 0.999 else f"{seconds * 1e3:.3g} ms"


def microseconds(count: float) -> str:
    return duration(count / 1e6)


def byte_size(count: float) -> str:
    for unit, size in (("TB", 1e12), ("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if count >= 0.9995 * size:
            return f"{count / size:.3g} {unit}"
    return f"{count:.0f} B"


def shorten(text: object, limit: int) -> str:
    """Cuts the middle, since long names tend to differ at either end."""
    text, half = str(text), (limit - 3) // 2
    return text if len(text) <= limit else f"{text[:half]}...{text[-half:]}"


def counted(count: int, noun: str, plural: str = "") -> str:
    return f"{count:,} {noun if count == 1 else plural or noun + 's'}"


def columns(rows: Iterable[Sequence[object]], align: str, indent: str = "  ") -> str:
    """A table of users' text. `align` has a `<` or a `>` for each column."""
    cells = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(_width, column)) for column in zip(*cells, strict=True)]

    def pad(cell: str, width: int, side: str) -> str:
        return f"{cell:{side}{width + len(cell) - _width(cell)}}"

    return "\n".join((indent + "  ".join(map(pad, row, widths, align))).rstrip() for row in cells)


def _width(text: str) -> int:
    if text.isascii():
        return len(text)
    from rich.cells import cell_len

    return cell_len(text)


def shares(goodput: Mapping[str, Any]) -> list[tuple[str, float, float]]:
    """Each category that took any time, with its seconds and its share. Productive comes first."""
    wall = goodput["wall_seconds"]
    rows = [(name, value, value / wall) for name, value in goodput["seconds"].items() if value > 0]
    return sorted(rows, key=lambda row: (row[0] != "productive", -row[1]))


def goodput_table(goodput: Mapping[str, Any]) -> str:
    lost = f", {goodput['lost_steps']} steps done again" if goodput["lost_steps"] else ""
    title = f"Goodput {goodput['fraction']:.1%} of {duration(goodput['wall_seconds'])}{lost}"
    rows = [(name, f"{duration(v):>9}", f"{share:6.1%}") for name, v, share in shares(goodput)]
    return f"{title}\n{columns(rows, '<>>')}".rstrip()
