"""Sends staged files in order from background threads, and never gives up on one."""

import contextlib
import hashlib
import os
import threading
from collections.abc import Callable
from pathlib import Path

from flax_profiling._common.errors import describe
from flax_profiling._common.retry import retry
from flax_profiling._common.worker import spawn
from flax_profiling._storage import pieces
from flax_profiling._storage.bucket.joining import Extender, Merger
from flax_profiling._storage.store import ObjectStore

# A finished file above this size takes its own thread, so that it holds up no piece of the log.
_BULK_BYTES = 1 << 20
_FIRST_PAUSE_SECONDS = 1.0


class Uploader:
    def __init__(self, bucket: ObjectStore, on_failure: Callable[[str], None]) -> None:
        self.last_error: Exception | None = None
        self._bucket = bucket
        self._on_failure = on_failure
        self._merger = Merger(bucket)
        self._extender = Extender(bucket)
        self._changed = threading.Condition()
        # Each maps a local file to its path in the job folder.
        self._small: dict[Path, str] = {}
        self._bulk: dict[Path, str] = {}
        self._refused: set[Path] = set()
        self._kept: list[Path] = []
        self._threads: list[threading.Thread] = []
        self._finishing = False
        self._stopped = False

    def start(self) -> None:
        self._threads = self._threads or [
            spawn("upload", lambda: self._serve(self._small)),
            spawn("upload-large", lambda: self._serve(self._bulk)),
        ]

    def add(self, file: Path, path: str) -> None:
        with self._changed:
            self._small[file] = path
            self._changed.notify_all()

    def unsent(self) -> dict[Path, str]:
        with self._changed:
            return self._small | self._bulk

    def wait_for(self, file: Path, timeout: float) -> bool:
        with self._changed:
            self._changed.wait_for(lambda: self._stopped or self._is_settled(file), timeout)
            return file not in self.unsent()

    def finish(self, timeout: float, small_only: bool = False) -> None:
        """Tries everything again at once, and waits until it is sent or refused."""
        with self._changed:
            if not self._finishing:
                self._finishing = True
                self._refused.clear()
                self._changed.notify_all()
            self._changed.wait_for(
                lambda: all(map(self._is_settled, self._small if small_only else self.unsent())),
                timeout,
            )

    def stop(self, timeout: float) -> None:
        """Also deletes the local copies of what was sent."""
        with self._changed:
            self._stopped = True
            self._changed.notify_all()
        if not self.unsent():
            for thread in self._threads:
                thread.join(timeout)
        self._merger.close(timeout)
        for file in self._kept:
            _remove(file)

    def _is_settled(self, file: Path) -> bool:
        return file in self._refused or (file not in self._small and file not in self._bulk)

    def _serve(self, queue: dict[Path, str]) -> None:
        finishing = False

        def send() -> None:
            nonlocal finishing
            with self._changed:
                self._changed.wait_for(lambda: queue or self._stopped)
                batch, finishing = list(queue.items()), self._finishing
            self._send_all(queue, batch)

        def wait(seconds: float) -> None:
            with self._changed:
                self._changed.wait_for(
                    lambda: self._stopped or self._finishing != finishing,
                    _FIRST_PAUSE_SECONDS if finishing else seconds,
                )

        while not self._stopped:
            retry(send, first_pause=_FIRST_PAUSE_SECONDS, longest_pause=30.0, wait=wait)

    def _send_all(self, queue: dict[Path, str], batch: list[tuple[Path, str]]) -> None:
        failure = None
        for file, path in batch:
            if self._stopped:
                break
            try:
                self._send(queue, file, path)
            except Exception as error:
                failure = error
                self._failed(file, error)
                # In an outage the order is kept. One refused file must not block the others.
                if isinstance(error, ConnectionError):
                    break
        if failure is not None:
            raise failure

    def _send(self, queue: dict[Path, str], file: Path, path: str) -> None:
        piece = pieces.is_piece(path)
        try:
            opened = file.open("rb")
        except FileNotFoundError:
            # An upload that outlived the run before this one may have sent and removed it.
            if not self._bucket.has(path):
                self._on_failure(f"{file} was deleted before it could be sent.")
            self._done(queue, file)
            return
        with opened:
            size = opened.seek(0, os.SEEK_END)
            if queue is self._small and size > _BULK_BYTES and not piece:
                with self._changed:
                    self._bulk[file] = self._small.pop(file)
                    self._changed.notify_all()
                return
            if piece and pieces.is_tensorboard(path):
                self._extender.send(path, opened)
            elif not self._bucket.create(path, opened, piece):
                opened.seek(0)
                spare = f"conflicts/{hashlib.file_digest(opened, 'sha256').hexdigest()[:16]}/{path}"
                self._bucket.create(spare, opened)
                self._on_failure(
                    f"{self._bucket.url}/{path} already has other content, so this machine's is "
                    f"stored as {spare}. Is the job running twice?"
                )
            elif piece:
                self._merger.add(path, size)
        if piece:
            _remove(file)
        else:
            # Sinks and the trace summary may read it until the run ends.
            self._kept.append(file)
        self._done(queue, file)

    def _done(self, queue: dict[Path, str], file: Path) -> None:
        with self._changed:
            queue.pop(file, None)
            self._refused.discard(file)
            self._changed.notify_all()

    def _failed(self, file: Path, error: Exception) -> None:
        self.last_error = error
        if not self._finishing:
            self._on_failure(f"An upload failed. {reason(error)} The local copy is {file}.")
        if isinstance(error, PermissionError | FileNotFoundError):
            with self._changed:
                self._refused.add(file)
                self._changed.notify_all()


def reason(error: Exception) -> str:
    """The bucket's errors are sentences already."""
    return str(error) if isinstance(error, OSError) and not error.errno else f"{describe(error)}."


def _remove(file: Path) -> None:
    # One that stays is sent again by the next attempt, which does no harm.
    with contextlib.suppress(OSError):
        file.unlink()
