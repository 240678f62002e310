"""Looks at the outer fields of a serialized trace, without parsing or copying its events."""

from collections.abc import Iterator

from flax_profiling._profile.trace.xspace import GPU_DROPPED, TPU_DROPPED

_PLANES, _WARNINGS, _HOSTNAMES = 1, 3, 4
_PLANE_NAME, _PLANE_LINES, _PLANE_EVENT_NAMES = 2, 3, 4
_LINE_EVENTS = 4


def with_hostname(trace: bytes, hostname: str) -> list[bytes | memoryview]:
    """The trace in parts, as from another host. xprof counts a capture's hosts by this name."""
    parts: list[bytes | memoryview] = [
        whole for number, whole, _ in _fields(memoryview(trace)) if number != _HOSTNAMES
    ]
    name = hostname.encode()
    size = bytes([len(name)]) if len(name) < 128 else bytes([len(name) | 128, len(name) >> 7])
    return [*parts, bytes([_HOSTNAMES << 3 | 2]) + size + name]


def has_planes(trace: bytes) -> bool:
    return any(_values(memoryview(trace), _PLANES))


def has_device_events(trace: bytes) -> bool:
    return any(
        any(_values(line, _LINE_EVENTS))
        for plane in _planes(trace, b"/device:GPU", b"/device:TPU")
        for line in _values(plane, _PLANE_LINES)
    )


def has_dropped_events(trace: bytes) -> bool:
    warnings = _values(memoryview(trace), _WARNINGS)
    return any(GPU_DROPPED in bytes(warning) for warning in warnings) or any(
        TPU_DROPPED in bytes(entry)
        for plane in _planes(trace, b"/device:TPU")
        for entry in _values(plane, _PLANE_EVENT_NAMES)
    )


def _planes(trace: bytes, *prefixes: bytes) -> Iterator[memoryview]:
    for plane in _values(memoryview(trace), _PLANES):
        if bytes(next(_values(plane, _PLANE_NAME), b"")).startswith(prefixes):
            yield plane


def _values(message: memoryview, wanted: int) -> Iterator[memoryview]:
    return (value for number, _, value in _fields(message) if number == wanted)


def _fields(message: memoryview) -> Iterator[tuple[int, memoryview, memoryview]]:
    """Each field's number, all of its bytes, and the bytes of its value."""
    start = 0
    while start < len(message):
        tag, at = _varint(message, start)
        if tag & 7 == 2:
            size, at = _varint(message, at)
            end = at + size
        else:
            end = _varint(message, at)[1] if tag & 7 == 0 else at + (8 if tag & 7 == 1 else 4)
        yield tag >> 3, message[start:end], message[at:end]
        start = end


def _varint(data: memoryview, at: int) -> tuple[int, int]:
    value = shift = 0
    while True:
        byte = data[at]
        at += 1
        value |= (byte & 127) << shift
        if byte < 128:
            return value, at
        shift += 7
