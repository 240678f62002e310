"""What this library stores with a checkpoint, in Orbax's custom metadata."""

import json
import zlib
from typing import Any, TypedDict, cast

KEY = "flax_profiling"
_SEAL = "notes_checksum"


class Damaged(Exception):
    """The checkpoint is not what was saved. Its text says how, in words that are safe to store."""


class Notes(TypedDict, total=False):
    """docs/format.md explains each. Earlier releases wrote only some, and other programs none."""

    kinds: dict[str, str]
    on_mesh: list[str]
    process_count: int
    per_process: list[str]
    per_process_text: dict[str, list[str]]
    shapes: dict[str, list[int]]
    leaf_checksums: dict[str, int]
    data: list[Any]
    nonfinite_from_start: dict[str, str]
    lasting: bool


def sealed(notes: Notes) -> dict[str, Any]:
    """Orbax's custom metadata, with a checksum of the notes themselves."""
    plain = json.loads(json.dumps(notes))
    return {KEY: {**plain, _SEAL: _checksum(plain)}}


def parsed(file: str) -> Notes | None:
    """From Orbax's record of a checkpoint. None if another program wrote it. Raises Damaged."""
    try:
        custom = dict(json.loads(file)).get("custom_metadata")
        notes = dict(custom[KEY]) if isinstance(custom, dict) and KEY in custom else None
    except (ValueError, TypeError):
        raise Damaged("its notes are missing or cannot be parsed") from None
    # Damage may have hit any one key, so either of two shows that there was a seal.
    if f'"{_SEAL}"' in file or '"leaf_checksums"' in file:
        seal = notes and notes.pop(_SEAL, None)
        if seal != _checksum(notes):
            raise Damaged("its notes do not match their checksum")
    return cast(Notes | None, notes)


def _checksum(notes: Any) -> int:
    return zlib.crc32(json.dumps(notes, sort_keys=True).encode())
