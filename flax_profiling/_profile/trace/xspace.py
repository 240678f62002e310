"""Opens a trace file, and resolves the ids that its planes use in place of names."""

from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

from flax_profiling._profile.trace import schema
from flax_profiling._profile.trace.schema import text

MAX_TRACE_BYTES = 256 * 2**20
"""The largest file that is summarised. docs/performance.md has the cost at this size."""

SHORTER_CAPTURE = "capture fewer steps (num_steps) and leave the Python tracer off"

# A TPU's plane has an event of this name where its buffers overflowed. A GPU's profiler warns.
TPU_DROPPED = b"Trace Buffers Dropped"
GPU_DROPPED = b"events dropped"


class TraceError(ValueError):
    """A trace cannot be summarised. The message says why, and what to try."""


def read_space(path: Path) -> Any:
    """Returns the XSpace message in a file. Raises protobuf's `DecodeError` if it is damaged."""
    try:
        with path.open("rb") as file:
            size = path.stat().st_size
            data = file.read(MAX_TRACE_BYTES) if size <= MAX_TRACE_BYTES else None
    except OSError as error:
        raise TraceError(
            f"Cannot read {path}: {error.strerror}. Give the path of an .xplane.pb file."
        ) from error
    if data is None:
        raise TraceError(
            f"{path} is {size / 2**20:,.0f} MiB, and files over {MAX_TRACE_BYTES / 2**20:,.0f} MiB "
            f"are kept but not summarised. Open it in xprof, or {SHORTER_CAPTURE}."
        )
    if not data:
        raise TraceError(
            f"{path} is empty. The profiler leaves 0 bytes when a trace passes 2 GB or the disk is "
            f"full: check the disk, or {SHORTER_CAPTURE}."
        )
    if data.startswith(b"\x1f\x8b"):
        raise TraceError(
            f"{path} is a gzip file, not an XSpace trace. Give the .xplane.pb file of the capture, "
            "uncompressed."
        )
    space = schema.XSpace.FromString(data)
    if not any(plane.name for plane in space.planes):
        raise TraceError(
            f"{path} has no planes, so it is not an XSpace trace or the profiler recorded nothing."
            f"{profiler_errors(space)} Give an .xplane.pb file, or capture again."
        )
    return space


def profiler_errors(space: Any) -> str:
    """Returns what the profiler itself reported, as a sentence after a space; "" if nothing."""
    said = "; ".join(text(each)[:300].rstrip(".") for each in [*space.errors, *space.warnings][:3])
    return f" The profiler reported: {said}." if said else ""


def dropped_events(space: Any) -> bool:
    """Whether the profiler ran out of room, so that part of the devices' work is missing."""
    names = (entry.value.name for plane in space.planes for entry in plane.event_metadata)
    return any(GPU_DROPPED in warning for warning in space.warnings) or TPU_DROPPED in names


class Plane:
    """One device, or one host's threads."""

    def __init__(self, message: Any) -> None:
        self.name = text(message.name)
        self.lines = message.lines
        self.metadata = {entry.key: entry.value for entry in message.event_metadata}
        self._names = {key: text(value.name) for key, value in self.metadata.items()}
        self._strings = {entry.key: text(entry.value.name) for entry in message.stat_metadata}

    def events(self, line: Any) -> Iterator[tuple[str, int, Any]]:
        """Yields the name, the start in picoseconds and the message of each event on a line."""
        origin = line.timestamp_ns * 1000
        for event in map(schema.XEvent.FromString, line.events):
            yield self._names.get(event.metadata_id, ""), origin + event.offset_ps, event

    def values_of(self, stat_name: str) -> Iterator[Any]:
        """Yields the values of a stat that few events have, without parsing most of the others."""
        for key in self.stat_ids({stat_name}):
            # A stat begins with its id, in the same field as an event does.
            needle = schema.XEvent(metadata_id=key).SerializeToString()
            for data in (data for line in self.lines for data in line.events if needle in data):
                yield from self.stats(schema.XEvent.FromString(data), {key: stat_name}).values()

    def stat_ids(self, names: Collection[str]) -> dict[int, str]:
        """Returns the ids of those of the named stats that the plane has, for `stats`."""
        return {key: name for key, name in self._strings.items() if name in names}

    def stats(self, owner: Any, ids: dict[int, str]) -> dict[str, Any]:
        """Returns the chosen stats of an event or of its metadata."""
        found: dict[str, Any] = {}
        for stat in owner.stats:
            name = ids.get(stat.metadata_id)
            if name is not None and (kind := stat.WhichOneof("value")):
                value = getattr(stat, kind)
                if kind == "ref_value":
                    value = self._strings.get(value, "")
                elif kind == "str_value":
                    value = text(value)
                found[name] = value
        return found


def integer(value: object) -> int | None:
    """Reads a stat that some profilers store as a number and others as text."""
    if isinstance(value, str) and value.removeprefix("-").isdecimal() and len(value) <= 21:
        return int(value)
    return value if isinstance(value, int) else None


def program_id(value: object) -> str:
    """Spells a program id as xprof does, unsigned; "" if there is none."""
    number = integer(value)
    return "" if number is None else str(number % 2**64)
