"""Reads a process's attempts, from their stored totals and whatever of the log those leave out."""

import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass

from flax_profiling._job.attempt import Attempt
from flax_profiling._job.log import totals
from flax_profiling._job.log.layout import Event, loss_key
from flax_profiling._job.log.reader import (
    RunLog,
    parse_block,
    read_from,
    records_of_all_runs,
    rows_of,
)
from flax_profiling._job.log.totals import Chapters
from flax_profiling._job.timeline import TimedStep
from flax_profiling._storage.store import StoredFile, map_files

# Holds the `start` event of nearly any attempt, and all of one that is too short for totals.
_HEAD_BYTES = 1 << 17

_TAIL_BYTES = 1 << 18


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


def nonfinite_step(log: RunLog, attempt: int, stop_reason: object) -> float:
    """The steps after it were in vain. Infinite if there is none."""
    if stop_reason == "nonfinite":
        steps = (
            note.get("step")
            for note in records_of_all_runs(log.store, "notes", attempt)
            if (note.get("kind"), note.get("key")) == ("nonfinite", "stop")
        )
        if known := [step for step in steps if type(step) is int and step >= 0]:
            return min(known)
    return _loss_lost_at(log, attempt)


class LossWatch:
    """A loss that comes back, as after an overflow that a loss scale skips, was never lost."""

    def __init__(self, key: str | None = None) -> None:
        self.key = key
        # The first step of the latest unbroken run of non-finite losses.
        self.lost_at = math.inf

    def add(self, rows: Iterable[tuple[int, Mapping[str, float]]]) -> None:
        for step, scalars in rows:
            self.key = self.key or loss_key(scalars)
            if self.key and self.key in scalars:
                finite = math.isfinite(scalars[self.key])
                self.lost_at = math.inf if finite else min(self.lost_at, step)

    def add_records(self, records: Iterable[Event]) -> None:
        self.add(row for record in records for row in rows_of(record))


def _loss_lost_at(log: RunLog, attempt: int) -> float:
    """For a job that nothing stopped. Only one whose last loss is not finite costs a search."""
    if (file := log.files("metrics", attempt).get(attempt)) is None:
        return math.inf
    tail = file.read(max(0, file.size - _TAIL_BYTES), file.size)
    if b'NaN"' not in tail and b'Infinity"' not in tail:
        return math.inf
    latest = LossWatch()
    latest.add_records(parse_block(tail))
    if latest.lost_at == math.inf:
        return math.inf
    watch, position = LossWatch(latest.key), 0
    stored = log.files(totals.stream_of("metrics"), attempt).get(attempt)
    chapters = list(Chapters(file, stored))
    losses = [chapter["series"].get(latest.key, ((), ())) for chapter in chapters]
    finite = [at for at, (_, values) in enumerate(losses) if any(map(_is_finite, values))]
    if finite:
        position = chapters[finite[-1]]["start"]
    for at in range(finite[-1] + 1 if finite else 0, len(chapters)):
        for records, _ in log.read(file, position, chapters[at]["start"]):
            watch.add_records(records)
        # The totals keep the first non-finite value of every few rows.
        watch.lost_at = min([watch.lost_at, *losses[at][0]])
        position = chapters[at]["end"]
    for records, _ in log.read(file, position):
        watch.add_records(records)
    return watch.lost_at


def _is_finite(value: float | str) -> bool:
    return math.isfinite(float(value))
