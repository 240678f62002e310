"""The `nsys` that runs this process: its command line, the one it should have, and its reports."""

import glob
import os
import re
import shlex
import socket
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import psutil

from flax_profiling._common.redact import redact_argv
from flax_profiling._common.retry import wait_until

DOMAIN = "flax_profiling"
CAPTURE_RANGE = "capture"
SUFFIX = ".nsys-rep"
_LONG_NAMES = {
    "c": "capture-range",
    "f": "force-overwrite",
    "o": "output",
    "p": "nvtx-capture",
    "t": "trace",
}

_END = b"[END]"
_SESSION_FIELD = b"R"  # The tag of protobuf field 10.
_HEAD_BYTES = 1 << 12
_TAIL_BYTES = 1 << 22

# Each report's size and time of change.
Listing = dict[Path, tuple[int, int]]


def can_sync(program: str) -> bool:
    """Whether this nsys knows `repeat:sync`, which came in 2026.1. False if it cannot be asked."""
    try:
        version = subprocess.run(
            [program, "--version"], capture_output=True, timeout=30, check=True
        )
    except (OSError, subprocess.SubprocessError):
        return False
    year = re.search(rb"version (\d{4})\.", version.stdout)
    return year is not None and int(year[1]) >= 2026


def range_end(sync: bool, several: bool) -> str:
    """An older nsys writes the report of one range at once, and those of several only at exit."""
    return "--capture-range-end=" + ("repeat:sync" if sync else "repeat" if several else "stop")


def recommended(gpu: bool, end: str) -> str:
    """The command that starts this program again, under nsys."""
    trace = ["--trace=cuda,nvtx", "--cuda-graph-trace=node"] if gpu else ["--trace=nvtx"]
    options = [
        *trace,
        "--sample=none",
        "--cpuctxsw=none",
        "--capture-range=nvtx",
        f"--nvtx-capture={CAPTURE_RANGE}@{DOMAIN}",
        end,
        "--output=nsys-%h-%p",
    ]
    return shlex.join(["nsys", "profile", *options, *redact_argv(sys.orig_argv)])


@dataclass(frozen=True)
class Command:
    """`options` is None if they cannot be seen, as with `nsys launch`. Then all is allowed."""

    options: dict[str, str] | None
    folder: Path
    program: str = "nsys"
    argv: Sequence[str] = field(default=(), repr=False)
    environment: Mapping[str, str] = field(default_factory=dict, repr=False)

    @classmethod
    def parse(cls, argv: Sequence[str], folder: Path, program: str = "nsys") -> "Command":
        options = dict(_options(argv[2:]))
        visible = list(argv[1:2]) == ["profile"] and "command-file" not in options
        return cls(options if visible else None, folder, program, argv)

    @classmethod
    def of_this_process(cls) -> "Command":
        for parent in psutil.Process().parents():
            try:
                argv = parent.cmdline()
                if argv and Path(argv[0]).name == "nsys":
                    command = cls.parse(argv, Path(parent.cwd()), parent.exe())
                    return replace(command, environment=parent.environ())
            except psutil.Error:
                continue
        return cls(None, Path.cwd())

    @property
    def trigger(self) -> str | None:
        """What starts a capture: "nvtx", "cudaprofilerapi", "none", or None if unknown."""
        return None if self.options is None else self._get("capture-range", "none").lower()

    @property
    def max_ranges(self) -> int | None:
        """How many capture ranges nsys records before it ignores them."""
        kind, *details = self._end
        if self.trigger in (None, "none") or kind == "none":
            return None
        counts = [int(detail) for detail in details if detail.isdecimal()]
        return 1 if kind.startswith("stop") else next(iter(counts), None)

    @property
    def reports_at_exit(self) -> bool:
        kind, *details = self._end
        deferred = kind.startswith("repeat") and not {"sync", "async"} & set(details)
        return self.trigger is not None and (self.trigger == "none" or kind == "none" or deferred)

    @property
    def blocks(self) -> bool:
        """Whether the end of a range is sure to wait for its report."""
        return "sync" in self._end

    @property
    def output(self) -> Path:
        """The report's path without its suffix, with `%` for each part that nsys chooses."""
        name = self._get("output", "report%n") if self.options is not None else "%n"
        name = re.sub(r"%q\{(\w+)\}", lambda match: os.environ.get(match[1], ""), name)
        return self.folder / re.sub(r"%[hnp%]", "%", name).removesuffix(SUFFIX)

    def mistake(self) -> str | None:
        """Why these options would lose the capture, or the job."""
        if self.trigger is None:
            return None
        if self.trigger not in ("none", "nvtx", "cudaprofilerapi"):
            return f"--capture-range={self.trigger} does not follow the profiler's windows"
        ours = (f"{CAPTURE_RANGE}@{DOMAIN}", f"{CAPTURE_RANGE}@*")
        if self.trigger == "nvtx" and self._get("nvtx-capture", "") not in ours:
            return f"--nvtx-capture is not {ours[0]}, so nothing would be recorded"
        needed = {"nvtx": "nvtx", "cudaprofilerapi": "cuda"}.get(self.trigger)
        traced = self._get("trace", "cuda,nvtx").lower().split(",")
        if needed and not any(name.startswith(needed) for name in traced):
            return f"--trace lacks {needed}, so nothing would be recorded"
        if needed and self._end[0].endswith("shutdown") and self._get("kill", "") != "none":
            return f"--capture-range-end={self._end[0]} would kill the job after a capture"
        if "%" not in str(self.output.parent) and not self.output.parent.is_dir():
            return f"the folder of --output, {self.output.parent}, does not exist"
        report = Path(f"{self.output}{SUFFIX}")
        overwrites = self._get("force-overwrite", "false").lower() == "true"
        if self._end[0].startswith("stop") and report.exists() and not overwrites:
            return f"{report} exists, and nsys would not replace it"
        return None

    @property
    def _end(self) -> list[str]:
        return self._get("capture-range-end", "stop-shutdown").lower().split(":")

    def _get(self, name: str, default: str) -> str:
        return (self.options or {}).get(name, default)


def _options(arguments: Sequence[str]) -> Iterator[tuple[str, str]]:
    """Every option of `nsys profile` has a value. What follows them is the program's."""
    rest = iter(arguments)
    for argument in rest:
        match = re.fullmatch(r"(?:--(\w[-\w]*)|-(\w))=?(.*)", argument, re.DOTALL)
        if match is None:
            return
        yield match[1] or _LONG_NAMES.get(match[2], match[2]), match[3] or next(rest, "")


class Reports:
    def __init__(self, output: Path, session_id: str) -> None:
        """`output` is the reports' path without the suffix, with `%` for what varies."""
        self.pattern = "*".join(map(glob.escape, f"{output}%".split("%"))).replace("**", "*")
        self.pattern += SUFFIX
        # As a whole field: a report also lists the host's processes, whose paths have other ids.
        self._session_id = _SESSION_FIELD + _sized(session_id)
        self._taken: Listing = {}

    def listing(self) -> Listing:
        found = {}
        for path in map(Path, glob.glob(self.pattern)):
            try:
                status = path.stat()
            except OSError:
                continue
            found[path] = (status.st_size, status.st_mtime_ns)
        return found

    def take(self, before: Listing, deadline: float) -> Path | None:
        """Waits for this session's first finished report that is not in `before`, nor taken."""
        return wait_until(lambda: self._take_new(before), deadline - time.monotonic(), 0.1)

    def _take_new(self, before: Listing) -> Path | None:
        for path, state in sorted(self.listing().items(), key=lambda item: item[1][1]):
            new = state not in (before.get(path), self._taken.get(path))
            if new and self.is_finished_and_ours(path):
                # It may have been finished since the listing, and would then seem new again.
                self._taken[path] = self.listing().get(path, state)
                return path
        return None

    def is_finished_and_ours(self, path: Path) -> bool:
        """A report begins with its host's name, and ends with its session's id and a mark."""
        try:
            with path.open("rb") as file:
                head = file.read(_HEAD_BYTES)
                file.seek(max(0, file.seek(0, os.SEEK_END) - _TAIL_BYTES))
                tail = file.read()
        except OSError:
            return False
        # Ids come from process ids, which repeat across the hosts that share a folder.
        host = socket.gethostname()
        this_host = _sized(host) in head or _sized(host.partition(".")[0]) in head
        return tail.endswith(_END) and self._session_id in tail and this_host


def _sized(text: str) -> bytes:
    """A short string as protobuf stores it."""
    return bytes([len(data := text.encode())]) + data
