"""Paths that Orbax takes literally, and the addresses that it cannot be made to."""

import fnmatch
import importlib
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from etils import epath  # type: ignore[import-untyped]

from flax_profiling._storage.address import in_bucket

_WILDCARD = re.compile(r"[*?\[]")


def orbax_path(url: str) -> Any:
    """Raises ValueError if Orbax would write somewhere else."""
    if in_bucket(url) and (cut := re.search(r"[#?]", url)):
        raise ValueError(
            f"Checkpoints cannot be kept in {url}: Orbax ends a bucket's address at {cut[0]!r}, "
            "so jobs would read each other's weights. Take '#' and '?' out of name and output_dir."
        )
    path = epath.Path(url)
    if str(path) != url:
        raise ValueError(
            f"Checkpoints cannot be kept in {url}: Orbax takes that for {path}. Give another "
            "output_dir, such as a symbolic link to that folder."
        )
    return _LiteralPath(url) if _WILDCARD.search(url) else path


class _LiteralPath(epath.gpath.PosixGPath):  # type: ignore[misc]
    """`epath` reads `*`, `?` and `[` anywhere in a path as a pattern, which other jobs may match.

    Orbax keeps the type of the path that it is given.
    """

    def glob(self, pattern: str) -> Iterator[Any]:
        first, _, rest = pattern.partition("/")
        for child in self.iterdir() if self.is_dir() else ():
            if fnmatch.fnmatchcase(child.name, first):
                yield from child.glob(rest) if rest else [child]

    def unlink(self, missing_ok: bool = False) -> None:
        if in_bucket(str(self)):
            _buckets().rm_file(str(self))
        else:
            super().unlink(missing_ok)

    def rmtree(self, missing_ok: bool = False) -> None:
        if in_bucket(str(self)):
            for name in _buckets().find(str(self)):
                _buckets().rm_file(name)
        else:
            super().rmtree(missing_ok)


def move(source: Any, target: Any) -> None:
    """Renames a folder. In a bucket, mounted or not, that takes a copy of each object.

    The files that mark a checkpoint as whole go last, or a kill would leave it to be cleared away.
    """
    if not in_bucket(str(source)):
        try:
            source.rename(target)
        except OSError:
            for file in sorted(filter(Path.is_file, Path(source).rglob("*")), key=_height):
                moved = Path(target, file.relative_to(source))
                moved.parent.mkdir(parents=True, exist_ok=True)
                file.rename(moved)
            source.rmtree()
        return
    buckets = _buckets()
    for name in sorted(buckets.find(str(source)), key=_height):
        buckets.cp_file(name, f"{target}{f'gs://{name}'.removeprefix(str(source))}")
        buckets.rm_file(name)


def _height(path: Any) -> int:
    return -str(path).count("/")


def _buckets() -> Any:
    return importlib.import_module("fsspec").filesystem("gcs")
