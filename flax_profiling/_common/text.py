"""Makes users' text fit for a file, a terminal or a message."""

import re
from collections.abc import Sequence

# Control codes, line separators, what reverses the text after it, and lone surrogates.
# `str.isprintable` would also take the spaces and joiners that many languages need.
_UNPRINTABLE = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u206f\ud800-\udfff]")


def printable(text: object) -> str:
    """Users' text as one line that a terminal or a page only shows."""
    return _UNPRINTABLE.sub(lambda match: repr(match[0])[1:-1], str(text))


def encodable(text: str) -> str:
    """A lone surrogate, as from an undecodable file name, cannot be written as UTF-8."""
    return text.encode(errors="backslashreplace").decode()


def listed(names: Sequence[str], most: int, separator: str = ", ") -> str:
    """Such as `a, b and 3 more`."""
    more = f"{separator.lstrip(',')}and {len(names) - most} more" if len(names) > most else ""
    return separator.join(names[:most]) + more
