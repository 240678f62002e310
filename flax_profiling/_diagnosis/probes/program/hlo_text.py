"""Parses the text of a compiled program.

The text leaves out the values of large constants. The protocol buffer that traces hold would copy
them all, with the GIL held.
"""

import codecs
import math
import re
import time
from typing import NamedTuple

from flax_profiling._common.frames import is_users
from flax_profiling._diagnosis.finding import Line

_INSTRUCTION = re.compile(r"\s+(ROOT )?%(\S+) = (.*?) ([a-z][\w-]*)\((.*)")
_COMPUTATION = re.compile(r"(ENTRY )?%(\S+) .*\{$")
_ARRAY = re.compile(r"\b([a-z]\w*)\[([\d,<= ]*)\]")
_NAME = re.compile(r"%([\w.-]+)")
_TABLE_ROW = re.compile(r"(\d+) (.*)")
# A busy Python thread makes the training thread wait 5 ms whenever that wants the GIL.
_SECONDS_BETWEEN_PAUSES = 0.001


class Array(NamedTuple):
    dtype: str
    shape: tuple[int, ...]

    def __str__(self) -> str:
        return f"{self.dtype}{list(self.shape)}"

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def bytes(self) -> int:
        bits = re.search(r"\d+", self.dtype)
        return self.size * (int(bits[0]) if bits else 8 * (self.dtype == "pred")) // 8


class Instruction(NamedTuple):
    name: str
    type: str
    opcode: str
    # From the operands on. Few instructions are ever asked about it.
    rest: str

    @property
    def arrays(self) -> list[Array]:
        """Those that its type names: one, or the members of a tuple."""
        found = _ARRAY.findall(self.type)
        return [Array(dtype, tuple(map(int, re.findall(r"\d+", sizes)))) for dtype, sizes in found]

    @property
    def operands(self) -> list[str]:
        return _NAME.findall(self.rest.partition("), ")[0])

    @property
    def op_name(self) -> str:
        return self.find(r'op_name="((?:[^"\\]|\\.)*)"').replace("\\'", "'")

    @property
    def target(self) -> str:
        return self.find(r'custom_call_target="([^"]*)"')

    def find(self, pattern: str) -> str:
        """The pattern's first group in the attributes, or nothing."""
        match = re.search(pattern, self.rest)
        return match[1] if match else ""

    def numbers(self, pattern: str) -> list[int]:
        return [int(number) for number in re.findall(r"\d+", self.find(pattern))]


class Computation:
    def __init__(self) -> None:
        self.instructions: dict[str, Instruction] = {}
        self.root = Instruction("", "", "", "")

    def operands(self, instruction: Instruction) -> list[Instruction]:
        return [self.instructions[name] for name in instruction.operands]

    def parameters(self) -> list[Instruction]:
        found = (each for each in self.instructions.values() if each.opcode == "parameter")
        return sorted(found, key=lambda each: int(each.rest.partition(")")[0]))


class Module:
    def __init__(self, text: str) -> None:
        self.header, *lines = text.splitlines()
        self.computations: dict[str, Computation] = {}
        self._tables: dict[str, dict[int, str]] = {}
        entry, current, table = None, Computation(), {}
        self._paused = time.perf_counter()
        for line in lines:
            self.give_way()
            if match := _INSTRUCTION.match(line):
                instruction = current.instructions[match[2]] = Instruction(*match.group(2, 3, 4, 5))
                if match[1]:
                    current.root = instruction
            elif match := _COMPUTATION.match(line):
                current = self.computations[match[2]] = Computation()
                entry = current if match[1] else entry
            elif match := _TABLE_ROW.match(line):
                table[int(match[1])] = match[2]
            elif line.isalpha():
                table = self._tables[line] = {}
        if entry is None:
            raise ValueError("its text has no entry computation")
        self.entry = entry

    def give_way(self) -> None:
        """Lets other threads have the GIL now and then."""
        if time.perf_counter() - self._paused > _SECONDS_BETWEEN_PAUSES:
            time.sleep(1e-4)
            self._paused = time.perf_counter()

    @property
    def devices(self) -> int:
        counts = re.findall(r"\b(?:num_partitions|replica_count)=(\d+)", self.header)
        return math.prod(map(int, counts))

    @property
    def aliases(self) -> dict[int, int]:
        """For each output that reuses a donated argument's memory, that argument."""
        pairs = re.findall(r"\{(\d*)\}: \((\d+), \{", self.header)
        return {int(output or 0): int(parameter) for output, parameter in pairs}

    def called(self, instruction: Instruction, attribute: str) -> list[Computation]:
        names = instruction.find(rf"\b(?:{attribute})=(\{{[^}}]*\}}|%[\w.-]+)")
        return [self.computations[name] for name in _NAME.findall(names)]

    def forget_lines(self) -> None:
        self._tables.clear()

    def lines(self, instruction: Instruction) -> list[Line]:
        """The user's part of the stack that traced an instruction, from the inside out."""
        lines = []
        if file := instruction.find(r'source_file="([^"]*)"'):
            lines.append(Line(file, int(instruction.find(r"source_line=(\d+)") or 0)))
        frames = self._tables.get("StackFrames", {})
        frame = int(instruction.find(r"stack_frame_id=(\d+)") or 0)
        while frame in frames:
            at = self._tables["FileLocations"][_field(frames[frame], "file_location_id")]
            file = self._tables["FileNames"][_field(at, "file_name_id")]
            # XLA escapes the bytes of a path as C does.
            file = codecs.escape_decode(file[1:-1])[0].decode(errors="replace")
            lines.append(Line(file, _field(at, "line")))
            # The first frame has no parent, and XLA has printed that both as 0 and as 1.
            parent = _field(frames[frame], "parent_frame_id") - _field(frames[1], "parent_frame_id")
            frame = parent if parent < frame else 0
        return [line for line in lines if is_users(line.file)]


def _field(row: str, name: str) -> int:
    match = re.search(rf"\b{name}=(\d+)", row)
    return int(match[1]) if match else 0
