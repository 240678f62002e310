"""The library's errors, its logger, and how a caught error is put into words."""

import logging

from flax_profiling._common.forks import printing
from flax_profiling._common.redact import redact_text
from flax_profiling._common.text import printable


def _make_safe(record: logging.LogRecord) -> bool:
    """Whichever handler gets the record, it may write to a terminal or to a shared log."""
    record.msg, record.args = printable(redact_text(record.getMessage())), ()
    return True


logger = logging.getLogger("flax_profiling")
logger.addFilter(_make_safe)
# Background threads warn too, and a handler locks its stream while it writes.
logger.callHandlers = printing()(logger.callHandlers)  # type: ignore[method-assign]

BUG_ADVICE = "Some records may be missing; please report this as a bug in flax_profiling."


class ProfilerError(RuntimeError):
    """A capture could not start or stop, and `ProfileCallback` was given `strict=True`."""


class NotAJobError(FileNotFoundError):
    """The folder holds no job."""


class FormatError(ValueError):
    """The job folder was written in a format that this version cannot read."""


def describe(error: BaseException) -> str:
    """One line about `error` that is safe to store."""
    text = " ".join(redact_text(str(error)).split())[:500]
    return f"{type(error).__name__}: {text}" if text else type(error).__name__
