"""The folder of checkpoints: which are whole, and removing those no longer needed."""

import os
import re
import time
from pathlib import Path

from etils import epath  # type: ignore[import-untyped]

from flax_profiling._engine.cluster import Cluster
from flax_profiling._log import layout
from flax_profiling._storage.workspace import Workspace

# Orbax writes under this suffix and renames. In a bucket it writes in place, and the file last.
_UNFINISHED = ".orbax-checkpoint-tmp"
_COMMITTED = "commit_success.txt"
_STEP = re.compile(r"0|[1-9][0-9]*")
# A network file system may show a new file late.
_VISIBLE_SECONDS = 10.0


class Folder:
    def __init__(self, workspace: Workspace) -> None:
        self.url = f"{workspace.url}/{layout.CHECKPOINTS}"
        self._store = workspace.store
        self._in_bucket = self.url.startswith("gs://")

    def path(self, name: int | str) -> epath.Path:
        return epath.Path(self.url) / str(name)

    def steps(self) -> list[int]:
        """Of the checkpoints that were finished, oldest first."""
        if self._in_bucket:
            marks = self._store.files(layout.CHECKPOINTS, f"*/{_COMMITTED}")
            names = [mark.split("/")[-2] for mark in marks]
        else:
            names = self._store.folders(layout.CHECKPOINTS)
        return sorted(int(name) for name in names if _STEP.fullmatch(name))

    def tidy(self, keep: int | None) -> None:
        """Removes what is half-written, and all but the newest `keep`. No save may be running."""
        steps = self.steps()
        for name in self._store.folders(layout.CHECKPOINTS):
            if _UNFINISHED in name or (_STEP.fullmatch(name) and int(name) not in steps):
                self.path(name).rmtree()
        for step in steps[:-keep] if keep else ():
            # It first stops looking whole, in case the process is killed halfway.
            path = self.path(step)
            if self._in_bucket:
                (path / _COMMITTED).unlink()
            else:
                path = path.rename(self.path(f"{step}{_UNFINISHED}"))
            path.rmtree()

    def check_shared(self, cluster: Cluster) -> None:
        """Raises on every process unless all see the same folder."""
        if cluster.count == 1:
            return
        name = f".probe-{os.urandom(8).hex()}"
        writes = cluster.index == 0 and not self._in_bucket
        if writes:
            Path(self.url).with_name(name).touch()
        try:
            url, probe = cluster.gather([self.url, name])[0]
            shared = url == self.url if self._in_bucket else self._appears(probe)
            answers = cluster.gather(shared)
        finally:
            if writes:
                Path(self.url).with_name(name).unlink()
        if not all(answers):
            raise ValueError(
                f"Process {answers.index(False)} does not see the folder {url} of process 0, and "
                "all processes write one checkpoint together. Give all the same output_dir, on "
                "gs:// or a shared file system."
            )

    def _appears(self, name: str) -> bool:
        deadline = time.monotonic() + _VISIBLE_SECONDS
        while name not in os.listdir(Path(self.url).parent):
            if time.monotonic() > deadline:
                return False
            time.sleep(0.1)
        return True
