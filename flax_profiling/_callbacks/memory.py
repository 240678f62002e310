"""Reads the memory in use on this host and its devices."""

import contextlib

import jax
import psutil

_DEVICE_TAGS = {
    "bytes_in_use": "memory/device_bytes_in_use",
    "peak_bytes_in_use": "memory/device_peak_bytes",
    "bytes_limit": "memory/device_limit_bytes",
}


def read_memory() -> dict[str, float]:
    """What can be read of the process's resident size and of its fullest device."""
    scalars: dict[str, float] = {}
    with contextlib.suppress(psutil.Error, OSError):
        scalars["memory/host_bytes"] = float(psutil.Process().memory_info().rss)
    with contextlib.suppress(RuntimeError):
        stats = [device.memory_stats() or {} for device in jax.local_devices()]
        fullest = max(stats, key=lambda device: device.get("peak_bytes_in_use", 0))
        scalars |= {tag: float(fullest[key]) for key, tag in _DEVICE_TAGS.items() if key in fullest}
    return scalars
