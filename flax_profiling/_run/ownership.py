"""Notices that a later attempt, on another machine, has taken the job over."""

import time
from collections.abc import Callable
from typing import Any

from flax_profiling._common.errors import FormatError, describe, logger
from flax_profiling._common.worker import Ticker
from flax_profiling._job.log.reader import RunLog
from flax_profiling._storage.store import Store

LOCAL_SECONDS = 2.0
BUCKET_SECONDS = 60.0
ANSWER_SECONDS = 3.0
ADVICE = (
    "This run stops and overwrites nothing. If these are two jobs, give each its own name; "
    "if they are one, let the other run go on."
)
_NEVER_SECONDS = 1e8


class OvertakenError(RuntimeError):
    """A later attempt is training under this job's name."""


class Ownership:
    """The later attempt wins, as a restart must when the machine before it only seemed dead.

    `run` is the folder of process 0, which alone gives its manifest's `start_time` and looks
    unasked. `on_overtaken` gets the message once, on another thread.
    """

    def __init__(
        self,
        store: Store,
        run: str,
        attempt: int,
        start_time: float | None,
        on_overtaken: Callable[[str], None],
    ) -> None:
        self._store = store
        self._run = run
        self._attempt = attempt
        self._start_time = start_time
        self._on_overtaken = on_overtaken
        self._refused: set[int] = set()
        self._message: str | None = None
        self._looking_since: float | None = None
        self._closed = False
        seconds = BUCKET_SECONDS if store.remote else LOCAL_SECONDS
        watch = start_time is not None
        self._ticker = Ticker("ownership", seconds if watch else _NEVER_SECONDS, self._look)

    def check(self) -> None:
        """Looks now, but does not wait long for a store that gives no answer."""
        since = self._looking_since
        if self._message is None and (since is None or time.monotonic() - since < ANSWER_SECONDS):
            self._ticker.flush(ANSWER_SECONDS)
        if self._message is not None:
            self.give_up(self._message)

    def give_up(self, message: str) -> None:
        self._message = message
        raise OvertakenError(f"{message} {ADVICE}")

    def close(self) -> None:
        self._closed = True
        self._ticker.stop(0.1)

    def _look(self) -> None:
        if self._closed or self._message is not None:
            return
        self._looking_since = time.monotonic()
        try:
            successor = self._successor()
        except FormatError:
            successor = "a newer release of flax_profiling"
        except OSError as error:
            logger.info("Cannot see who runs %s: %s", self._store.url, describe(error))
            return
        finally:
            self._looking_since = None
        if successor and not self._closed:
            self._message = f"The job {self._store.url} was taken over by {successor}."
            self._on_overtaken(self._message)

    def _successor(self) -> str | None:
        log = RunLog(self._store, self._run)
        if self._start_time is not None and self._attempt in log.attempts:
            # After the folder was deleted, a new job can get this attempt's number.
            manifest = log.manifest(self._attempt)
            if manifest.get("start_time", self._start_time) != self._start_time:
                return f"a new job, {_where(manifest)}"
        for attempt in log.attempts:
            if attempt <= self._attempt or attempt in self._refused:
                continue
            kinds = (event["type"] for event in log.records("events", attempt))
            first = next((kind for kind in kinds if kind in ("start", "step", "attempt_end")), None)
            if first == "attempt_end":
                self._refused.add(attempt)
            elif first is not None:
                return f"attempt {attempt}, {_where(log.manifest(attempt))}"
        return None


def _where(manifest: dict[str, Any]) -> str:
    return f"on the host {manifest.get('hostname')} (process id {manifest.get('pid')})"
