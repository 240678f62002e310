"""Tells a mounted bucket from a file system that can append and rename."""

import os
import re
from pathlib import Path

import psutil

VARIABLE = "FLAX_PROFILING_MOUNTED_BUCKETS"
# A driver gives its name as the type, `fuse.<name>`, or as the source.
_DRIVERS = re.compile(r"gcsfuse|s3|goofys|geesefs|blobfuse|rclone|ossfs|cosfs|obsfs|cloudfuse")
# GKE mounts a bucket with the bare type `fuse`, and only these others are known to do so.
_ORDINARY_SOURCES = re.compile(r"ceph-fuse|(mfs|sshfs)#.*|bindfs|encfs|JuiceFS:.*|/.*")


def is_mounted_bucket(folder: str | Path) -> bool:
    """`folder` need not exist. A wrong yes is the safer mistake, as pieces work on any disk."""
    path = Path(os.path.realpath(folder))
    named = filter(None, os.environ.get(VARIABLE, "").split(os.pathsep))
    if any(path.is_relative_to(os.path.realpath(os.path.expanduser(each))) for each in named):
        return True
    kind, source = _mount_of(path)
    if kind == "fuse":
        return not _ORDINARY_SOURCES.fullmatch(source)
    return kind.startswith("fuse.") and bool(_DRIVERS.search(kind))


def _mount_of(path: Path) -> tuple[str, str]:
    """The type and the source of the file system that holds `path`."""
    try:
        mounts = psutil.disk_partitions(all=True)
    except OSError:
        return "", ""
    # Of two mounts on one folder, the later hides the earlier.
    systems = {mount.mountpoint: (mount.fstype, mount.device) for mount in mounts}
    return next((systems[at] for at in map(str, (path, *path.parents)) if at in systems), ("", ""))
