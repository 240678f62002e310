"""What the sinks for experiment trackers have in common."""

import hashlib
import json
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from flax_profiling._job.log.layout import Event
from flax_profiling._job.log.lines import Row
from flax_profiling._metrics.sinks.base import BatchSink
from flax_profiling._metrics.sinks.identity import first_start
from flax_profiling._metrics.sinks.media import Shown
from flax_profiling._run.callback import RunInfo


class TrackerSink(BatchSink):
    """Sends each batch as several messages. A retry goes on from the message that failed."""

    _batch: Sequence[Row] | None = None

    def open(self, info: RunInfo) -> None:
        # How the attempt ended, as the job's summary says it.
        self._status = "finished"
        self._shown = Shown()

    def write_event(self, event: Event) -> None:
        if event["type"] == "attempt_end":
            self._status = event["status"]
        elif media := self._shown.media_of(event):
            self._show(media)

    def write_rows(self, rows: Sequence[Row]) -> None:
        if rows is not self._batch:
            self._batch, self._unsent = rows, deque(self._messages(rows))
        while self._unsent:
            self._send(self._unsent[0])
            self._unsent.popleft()
        self._batch = None

    def _show(self, media: Event) -> None:
        """Its `type` is "finding" for the text of one."""

    def _messages(self, rows: Sequence[Row]) -> Iterable[Any]:
        return rows

    def _send(self, message: Any) -> None:
        raise NotImplementedError


def identity(info: RunInfo) -> str:
    """The same through a job's restarts, and another for a new job in the same folder."""
    return digest(info.directory, info.run_name, first_start(info))


def digest(*facts: object) -> str:
    return hashlib.sha256(json.dumps(facts).encode()).hexdigest()[:20]


def flat_config(config: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Dotted keys, each with a number, a bool or a string."""
    for key, value in config.items():
        if isinstance(value, Mapping) and value:
            yield from flat_config(value, f"{prefix}{key}.")
        elif isinstance(value, str | int | float):
            yield f"{prefix}{key}", value
        else:
            yield f"{prefix}{key}", json.dumps(value, ensure_ascii=False, default=str)
