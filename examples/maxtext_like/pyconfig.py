"""Reads `CONFIG.yml key=value ...` into a Config.

Values are kept as text until their key's type is known. YAML's own guesses would make `1e-3` a
string and `run_name: 007` the number 7.
"""

import decimal
import difflib
import math
import typing
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any, Literal

import yaml

from settings import PRESETS, Config, ConfigError

BASE_YML = Path(__file__).with_name("base.yml")
TYPES = typing.get_type_hints(Config, include_extras=True)

_BOOLEANS = dict.fromkeys(("true", "yes", "on", "1"), True) | dict.fromkeys(
    ("false", "no", "off", "0"), False
)


def load_config(arguments: Sequence[str]) -> Config:
    """Layers base.yml, the file named first (if any) and the overrides, the later winning."""
    values = read_yaml(BASE_YML)
    if arguments and ("=" not in arguments[0] or Path(arguments[0]).is_file()):
        values |= read_yaml(Path(arguments[0]).expanduser())
        arguments = arguments[1:]
    values |= dict(map(parse_override, arguments))
    if missing := TYPES.keys() - values.keys():
        raise ConfigError(f"{BASE_YML} must set every key; add {', '.join(sorted(missing))}")
    preset = PRESETS[values["model_name"]]
    values |= {key: size for key, size in preset.items() if values[key] == -1}
    return Config(**values)


def parse_override(argument: str) -> tuple[str, Any]:
    key, equals, text = argument.partition("=")
    if not equals:
        raise ConfigError(f"expected key=value with no spaces around '=', not {argument!r}")
    text = text.strip()
    # Launchers that run no shell leave the quotes of profiler="" in place.
    if len(text) > 1 and text[0] == text[-1] and text[0] in "'\"":
        text = text[1:-1]
    return _setting(key.strip().removeprefix("--"), text)


def read_yaml(path: Path) -> dict[str, Any]:
    try:
        data = path.read_bytes()
        root = yaml.compose(data, yaml.SafeLoader)
    except OSError as error:
        raise ConfigError(f"cannot read the config file {str(path)!r}: {error.strerror}") from None
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        hint = "; replace its non-breaking spaces" if "\xa0".encode() in data else ""
        raise ConfigError(f"{path}, line {line}: not valid YAML: {error.problem}{hint}") from None
    except yaml.YAMLError:
        raise ConfigError(f"{path} is not UTF-8 text; save it as UTF-8") from None
    if root is None:
        return {}
    if not isinstance(root, yaml.MappingNode):
        raise ConfigError(f"{path} must hold one `key: value` a line")
    values: dict[str, Any] = {}
    for key_node, node in root.value:
        where = f"{path}, line {key_node.start_mark.line + 1}"
        if not (isinstance(key_node, yaml.ScalarNode) and isinstance(node, yaml.ScalarNode)):
            raise ConfigError(f"{where}: expected `key: value` with a single value")
        try:
            key, value = _setting(key_node.value, "" if node.tag.endswith(":null") else node.value)
        except ConfigError as error:
            raise ConfigError(f"{where}: {error}") from None
        if key in values:
            raise ConfigError(f"{where}: {key} is set twice; remove one")
        values[key] = value
    return values


def _setting(name: str, text: str) -> tuple[str, Any]:
    key = name.replace("managed_profiler", "managed_mldiagnostics", 1)
    if key not in TYPES:
        nearest = difflib.get_close_matches(key.lower(), TYPES, n=1, cutoff=0)[0]
        raise ConfigError(f"unknown key {name!r}; the nearest is {nearest!r} (base.yml lists all)")
    try:
        return key, _convert(TYPES[key], text)
    except ValueError as error:
        raise ConfigError(f"{name} must be {error}, not {text!r}") from None


def _convert(kind: Any, text: str) -> Any:
    """Returns `text` as a `kind`, or raises a ValueError that says what was expected."""
    if kind is str:
        return text
    word = text.strip().lower()
    if kind is bool:
        if word not in _BOOLEANS:
            raise ValueError("true or false")
        return _BOOLEANS[word]
    if typing.get_origin(kind) is Literal:
        if word not in typing.get_args(kind):
            raise ValueError("one of " + ", ".join(map(repr, typing.get_args(kind))))
        return word
    assert typing.get_origin(kind) is Annotated
    return _number(word, *typing.get_args(kind))


def _number(text: str, kind: type, bounds: tuple[float, float]) -> Any:
    low, high = bounds
    try:
        number = decimal.Decimal(text)  # Exact, so that 1e3 is a whole number and 1.5 is not.
        usable = math.isfinite(number) and (kind is float or number == int(number))
    except (decimal.InvalidOperation, ValueError):
        usable = False
    if not (usable and low <= number <= high):
        span = f"from {low} to {high}" if math.isfinite(high) else f"of at least {low}"
        raise ValueError(f"a {'whole ' if kind is int else ''}number {span}")
    return kind(number)
