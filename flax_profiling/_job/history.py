"""Reads a process's attempts, from their stored totals and whatever of the log those leave out."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from flax_profiling._job.attempt import Attempt
from flax_profiling._job.log import totals
from flax_profiling._job.log.reader import RunLog, parse_block, read_from
from flax_profiling._job.log.totals import Chapters
from flax_profiling._job.nonfinite import nonfinite_step
from flax_profiling._job.status import unended_status
from flax_profiling._job.timeline import TimedStep
from flax_profiling._storage.files import StoredFile, map_files

# Holds the `start` event of nearly any attempt, and all of one that is too short for totals.
_HEAD_BYTES = 1 << 17


@dataclass
class Source:
    """One attempt's events, found but not yet read."""

    number: int
    file: StoredFile
    chapters: Chapters
    start_step: int | None
    # A later attempt started from this step.
    limit: float = math.inf

    @property
    def bytes_to_read(self) -> int:
        """About how much of the log `read_attempt` parses: what no totals cover, and a rollback."""
        last = self.chapters.last
        return self.file.size - (last["start"] if last else 0)


def read_attempts(log: RunLog) -> list[Attempt]:
    """The attempts that left any event, each rolled back by those after it."""
    files = log.files("events")
    remote = any(file.remote for file in files.values())
    newest_first = map_files(lambda source: read_attempt(log, source), sources(log, files), remote)
    attempts = [attempt for attempt in newest_first if attempt.has_events][::-1]
    for index, attempt in enumerate(attempts):
        # After a restart, the step that it started from tells what was lost.
        if attempt.limit == math.inf and attempt.done.steps:
            limit = nonfinite_step(log, attempt.number, attempt.ending.get("stop_reason"))
            if limit < attempt.last_step:
                source = next(sources(log, {attempt.number: files[attempt.number]}, limit))
                attempts[index] = read_attempt(log, source)
            attempts[index].limit = limit
    return attempts


def current(attempts: Sequence[Attempt]) -> int:
    """The index of the attempt whose status is the job's.

    That is the last one, unless it was refused its start beside one that trained on.
    """
    index = len(attempts) - 1
    while index > 0 and attempts[index].status is not None and attempts[index].start_step is None:
        index -= 1
    return index if attempts[index].end > attempts[-1].end else len(attempts) - 1


def status_of(attempt: Attempt, log: RunLog, last_manifest: dict[str, Any]) -> str:
    if attempt.status is not None:
        return attempt.status
    is_last = attempt.number == log.attempts[-1]
    manifest = last_manifest if is_last else log.manifest(attempt.number)
    return unended_status(manifest, attempt.updated)


def unread_bytes(log: RunLog) -> int:
    """How much of the log `read_attempts` would parse, which is what makes it slow."""
    return sum(source.bytes_to_read for source in sources(log, log.files("events")))


def sources(log: RunLog, files: dict[int, StoredFile], limit: float = math.inf) -> Iterator[Source]:
    """Newest first, since an attempt's limit comes from those after it."""
    stored = log.files(totals.stream_of("events")) if files else {}

    def find(number: int) -> Source:
        file = files[number]
        chapters = Chapters(file, stored.get(number))
        known = chapters.last["state"]["start_step"] if chapters.last else None
        return Source(number, file, chapters, _start_step(file) if known is None else known)

    remote = any(file.remote for file in files.values())
    for source in map_files(find, sorted(files, reverse=True), remote):
        source.limit = limit
        yield source
        if source.start_step is not None:
            limit = min(limit, source.start_step)


def read_attempt(log: RunLog, source: Source) -> Attempt:
    attempt, last = Attempt(source.number, source.limit), source.chapters.last
    if last is not None:
        if last["state"]["last_step"] > source.limit > (source.start_step or 0):
            _read_kept(log, source, attempt)
        attempt.skip_to(last["state"])
        attempt.position = last["end"]
    for _ in read_on(log, source.file, attempt):
        pass
    return attempt


def read_on(
    log: RunLog, file: StoredFile, attempt: Attempt, end: int | None = None
) -> Iterator[list[TimedStep]]:
    """Gives the attempt the events that it has not had, and yields their steps in batches."""
    for events, position in log.read(file, attempt.position, end):
        attempt.position = position
        yield attempt.add(events)


def _read_kept(log: RunLog, source: Source, attempt: Attempt) -> None:
    """Takes the attempt past its limit, through the one chapter in which that lies."""
    end = None
    for chapter in source.chapters.backwards():
        if chapter["state"]["last_step"] <= source.limit:
            attempt.skip_to(chapter["state"])
            attempt.position = chapter["end"]
            break
        end = chapter["end"]
    for _ in read_on(log, source.file, attempt, end):
        pass


def _start_step(file: StoredFile) -> int | None:
    head, probe = file.hold(_HEAD_BYTES), Attempt(0)
    # Only a line with this word can be the event, and the steps after it need not be parsed.
    for line in head.split(b'"before_us"', 1)[0].splitlines():
        if b'"start"' in line:
            probe.add(parse_block(line))
    if probe.start_step is None and b'"before_us"' not in head:
        for events, _ in read_from(file):
            if probe.add(events) or probe.start_step is not None:
                break
    return probe.start_step
