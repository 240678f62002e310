"""The one redaction of all that is stored or sent: configs, command lines, records and text."""

import re
from collections.abc import Iterable, Mapping
from typing import Any

from flax_profiling._common.commands import password_spans
from flax_profiling._common.plain import to_plain
from flax_profiling._common.secrets import (
    REDACTED,
    by_name,
    by_value,
    hide,
    is_secret,
    known_secrets,
    remember,
)
from flax_profiling._common.text import encodable

_OVERRIDE = re.compile(r"([-+\w.]+)=(.*)", re.DOTALL)


def redact_config(config: object) -> dict[str, Any]:
    """Returns a readable, strictly JSON-safe copy of any config object, without its secrets.

    The secrets found are also removed from all text that is redacted later in this process.
    """
    if config is None:
        return {}
    plain = to_plain(config)
    hidden = _hide_named(plain if isinstance(plain, dict) else {"value": plain})
    return _scrub_strings(hidden, known_secrets())


def redact_record(record: Mapping[str, Any], keep: Iterable[str]) -> dict[str, Any]:
    """Readers go by the names of the fields and by the values of those to `keep`, so they stay."""
    hidden = _hide_named({name: record[name] for name in record.keys() - keep})
    secrets = known_secrets()
    return {**record, **{name: _scrub_strings(value, secrets) for name, value in hidden.items()}}


def redact_argv(argv: Iterable[object]) -> list[str]:
    """Returns a command line without the values of its secret flags and `key=value` overrides."""
    return _scrub_strings(_hide_arguments([str(argument) for argument in argv]), known_secrets())


def redact_text(text: str) -> str:
    """Returns a traceback, a message or a string of flags without its secrets."""
    return _scrub_strings(text, known_secrets())


def redact_values(text: str, secrets: Iterable[str]) -> str:
    """For a model's samples and the names of metrics, in which `token: the` is no secret."""
    return hide(text, by_value(text, secrets))


def _hide_named(value: Any, names: tuple[str, ...] = ()) -> Any:
    """Hides each leaf that stands, at any depth, under a secret's name."""
    if isinstance(value, dict):
        # Kubernetes and others write a variable as {"name": ..., "value": ...}.
        label = str(value.get("name", "value"))
        return {
            key: _hide_named(item, (*names, label if key == "value" else str(key)))
            for key, item in value.items()
        }
    if isinstance(value, list | tuple):
        return _hide_arguments([_hide_named(item, names) for item in value])
    if not isinstance(value, str | int | float | None):
        value = str(value)  # As the log would store an exception or a path.
    if any(is_secret(name, str(value)) for name in names[:-1]):
        # Not remembered on this ground alone: `credentials.project` is no secret elsewhere.
        _hide(names[-1], value)
        return REDACTED
    return _hide(names[-1], value)


def _hide(name: str, value: Any) -> Any:
    if isinstance(value, str):
        remember(name, value)
    return REDACTED if is_secret(name, str(value)) else value


def _hide_arguments(items: list[Any]) -> list[Any]:
    """Hides whole values, spaces included, in `--name value` and `name=value` items."""
    hidden = []
    for before, item in zip([None, *items], items, strict=False):
        if isinstance(before, str) and isinstance(item, str | int) and _names_next(before, items):
            item = item if str(item).startswith("--") else _hide(before, item)
        if isinstance(item, str) and (override := _OVERRIDE.fullmatch(item)):
            item = f"{override[1]}={_hide(override[1], override[2])}"
        hidden.append(item)
    words = [str(item).replace("\0", " ") if isinstance(item, str | int) else "" for item in hidden]
    line = "".join(f"{word}\0" for word in words)
    safe = hide(line, password_spans(line)).split("\0")
    return [
        item if new == old else new for item, old, new in zip(hidden, words, safe, strict=False)
    ]


def _names_next(item: str, items: list[Any]) -> bool:
    """Whether `item` is a flag, or the name in a pair such as ("X-Api-Key", "...")."""
    if not re.fullmatch(r"[-\w.]+", item):
        return False
    # ["token", "label"] is a list of columns.
    return item.startswith("-") or (len(items) == 2 and item != "token")


def _scrub_strings(value: Any, secrets: set[str]) -> Any:
    if isinstance(value, dict):
        return {_scrub_strings(k, secrets): _scrub_strings(v, secrets) for k, v in value.items()}
    if isinstance(value, list):
        return [_scrub_strings(item, secrets) for item in value]
    if isinstance(value, str):
        return encodable(hide(value, [*by_value(value, secrets), *by_name(value)]))
    return value
