"""Turns one device's spans into self times and a split of the device's time."""

from collections import Counter
from dataclasses import dataclass, field
from typing import NamedTuple

from flax_profiling._profile.trace.op_names import CATEGORIES


class Op(NamedTuple):
    """What ran in a span."""

    name: str
    program: str
    category: str
    module: str = ""
    backward: bool = False
    has_hlo_name: bool = True
    # It ran in a CUDA graph, so only its kernel's name says what it was.
    in_graph: bool = False


@dataclass(slots=True)
class Span:
    """One event, in picoseconds."""

    op: Op
    start: int
    end: int
    is_parent: bool = False  # It runs other ops, as a `while` does.
    handed_off: int | None = None  # When a CPU op left its thread and went on in the thread pool.
    count: int = 1  # 0 for the later kernels of an op that launches several.


@dataclass
class Totals:
    """Sums over devices, in picoseconds."""

    self_time: Counter[Op] = field(default_factory=Counter)
    count: Counter[Op] = field(default_factory=Counter)
    split: Counter[str] = field(default_factory=Counter)
    devices: int = 0

    def add_device(self, spans: list[Span]) -> None:
        """Adds all the spans of one device, in any order."""
        self.devices += 1
        # A parent sorts before the children that start with it.
        spans.sort(key=lambda span: (span.start, -span.end))
        for span in spans:
            self.count[span.op] += span.count
            if not span.is_parent:
                own_end = span.end if span.handed_off is None else span.handed_off
                self.self_time[span.op] += own_end - span.start
        self._sweep(spans)

    def _sweep(self, spans: list[Span]) -> None:
        """Walks through time, to settle whatever depends on what else is running."""
        running = dict.fromkeys(CATEGORIES, 0)
        parents: dict[int, Op] = {}  # In order of start, so the last is the innermost.
        # The time that an op would have had so far, had it shared equally with all running ops.
        share = 0
        share_at_hand_off: dict[int, int] = {}
        now = spans[0].start
        for edge in _edges(spans):
            time, rest = divmod(edge, 3 * len(spans))
            kind, index = divmod(rest, len(spans))
            if elapsed := time - now:
                now = time
                if busy := sum(running.values()):
                    self.split[next(name for name in CATEGORIES if running[name])] += elapsed
                    share += elapsed // busy
                elif parents:
                    parent = next(reversed(parents.values()))
                    self.self_time[parent] += elapsed
                    self.split[parent.category] += elapsed
                else:
                    self.split["idle"] += elapsed
            span = spans[index]
            if span.is_parent:
                if kind == _START:
                    parents[index] = span.op
                elif kind == _END:
                    del parents[index]
            elif kind == _START:
                running[span.op.category] += 1
            elif kind == _HAND_OFF:
                share_at_hand_off[index] = share
            else:
                running[span.op.category] -= 1
                if span.handed_off is not None:
                    self.self_time[span.op] += share - share_at_hand_off.pop(index)


_START, _HAND_OFF, _END = range(3)


def _edges(spans: list[Span]) -> list[int]:
    """Returns each (time, kind, span index) in order, packed in one integer to save memory."""
    size = len(spans)
    edges = []
    for index, span in enumerate(spans):
        edges.append((3 * span.start + _START) * size + index)
        if span.handed_off is not None:
            edges.append((3 * span.handed_off + _HAND_OFF) * size + index)
        edges.append((3 * span.end + _END) * size + index)
    edges.sort()
    return edges
