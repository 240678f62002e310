"""Decides what it means that a loop has ended as it did. It has no clock, thread or signal."""

from typing import NamedTuple

from flax_profiling._run.recording.ending import PREEMPTED


class Preempted(SystemExit):
    """Ends a loop that went on or was stuck after SIGTERM, as the signal itself would have."""


class Aborted(BaseException):
    """Why a run was ended from outside its loop."""


class LoaderInterrupted(BaseException):
    """Raised inside a loader that blocks after SIGTERM. No `except Exception` there retries it."""


class Outcome(NamedTuple):
    reason: str | None
    # Whether the state can be trusted, so that a last checkpoint is due.
    saves: bool
    # What the attempt ends with. None if the loop's error was only the preemption's doing.
    error: BaseException | None


def may_be_from_sigterm(error: BaseException | None) -> bool:
    """The signal also ends a loader's workers, and any exception can come of that."""
    return isinstance(error, Exception | LoaderInterrupted)


def outcome(
    reason: str | None, heard: bool, error: BaseException | None, state_is_whole: bool
) -> Outcome:
    """`reason` is why the loop was to stop, `heard` is of SIGTERM, and `error` ended the loop."""
    if error is None:
        return Outcome(reason or (PREEMPTED if heard else None), True, None)
    if isinstance(error, Preempted) or (heard and state_is_whole and may_be_from_sigterm(error)):
        return Outcome(PREEMPTED, state_is_whole, None if state_is_whole else error)
    return Outcome(reason, state_is_whole and isinstance(error, Aborted), error)
