"""Reads a config's keys, with errors that use the config's names."""

from collections.abc import Mapping
from typing import Any

from flax_profiling._common import checks


class Keys:
    def __init__(self, config: Any) -> None:
        if isinstance(config, str | bytes) or config is None:
            raise TypeError(
                f"config must be a mapping or an object with attributes, not {config!r}."
            )
        self._config = config

    def given(self, key: str, default: Any) -> Any:
        """Unlike `get`, this tells None from a key that is absent."""
        try:
            mapping = isinstance(self._config, Mapping)
            return self._config[key] if mapping else getattr(self._config, key)
        except (KeyError, AttributeError, ValueError):  # MaxText's own config raises ValueError.
            return default

    def get(self, key: str, default: Any = None) -> Any:
        value = self.given(key, default)
        return default if value is None else value

    def flag(self, key: str, default: bool) -> bool:
        value = self.get(key, default)
        if isinstance(value, str):
            value = {"true": True, "false": False}.get(value.lower(), value)
        return checks.flag(key, value)

    def text(self, *names: str) -> str | None:
        """The first of these keys that is not empty."""
        return next((str(value) for name in names if (value := self.get(name))), None)

    def whole(self, key: str, default: int, minimum: int) -> int:
        return checks.whole(key, self.get(key, default), minimum)

    def period(self, key: str, default: int = -1) -> int | None:
        """MaxText switches a period off with -1 or 0."""
        return max(0, self.whole(key, default, -1)) or None

    def differs(self, key: str, default: Any) -> bool:
        return bool(plain(self.get(key, default)) != plain(default))


def plain(value: Any) -> Any:
    """YAML, a command line and MaxText's config object spell one value in several ways."""
    value = getattr(value, "value", value)  # Of an enum.
    if isinstance(value, list | tuple):
        return list(map(plain, value)) or None
    if not isinstance(value, str):
        return value
    words = {"": None, "none": None, "null": None, "true": True, "false": False}
    try:
        return words[value.lower()] if value.lower() in words else float(value)
    except ValueError:
        return value
