"""Whether an attempt with no end record is still running."""

import os
import time
from pathlib import Path
from typing import Any

import psutil

# Covers the heartbeat, the delay of an upload, and some skew between clocks.
RECENT_SECONDS = 120.0


def machine_id() -> str | None:
    """Equal for two processes only if a process id means the same to both."""
    try:
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        return f"{boot}/{os.stat('/proc/self/ns/pid').st_ino}"
    except OSError:
        return None


def unended_status(manifest: dict[str, Any], last_record: float) -> str:
    if time.time() - last_record > RECENT_SECONDS:
        return "lost"
    here = machine_id()
    if here is not None and manifest.get("machine") == here and not _alive(manifest.get("pid")):
        return "lost"
    return "running"


def _alive(pid: object) -> bool:
    try:
        return isinstance(pid, int) and psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except (psutil.Error, ValueError):
        return False
