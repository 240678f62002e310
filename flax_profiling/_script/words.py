"""What the command says. It goes to the process's standard error, whatever the script redirects."""

import contextlib
import logging
import sys

from flax_profiling._common.errors import describe, logger
from flax_profiling._common.forks import printing
from flax_profiling._common.text import printable

_ABOUT_SPANS = (
    "flax-profiling: run.span needs a Run in the script. Put the loop in `with "
    "flax_profiling.Run(callbacks=...) as run:`, and each step in `with run.step():`."
)


def say(text: str) -> None:
    write(f"flax-profiling: {printable(text)}")


def write(text: str) -> None:
    if "run.span" in text:  # The advice is shared with loops that have one.
        text += f"\n{_ABOUT_SPANS}"
    with contextlib.suppress(AttributeError, OSError, ValueError), printing():
        sys.__stderr__.write(f"{text}\n")  # type: ignore[union-attr]
        sys.__stderr__.flush()  # type: ignore[union-attr]


def say_fault(error: BaseException) -> None:
    say(f"The script goes on, but is no longer observed: {describe(error).rstrip('.')}.")


class _Handler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        say(record.getMessage())


_handler = _Handler(logging.WARNING)


def take_logger() -> None:
    """The script's own handlers may write to its standard output or its log files."""
    logger.addHandler(_handler)
    logger.propagate = False


def release_logger() -> None:
    logger.removeHandler(_handler)
    logger.propagate = True
