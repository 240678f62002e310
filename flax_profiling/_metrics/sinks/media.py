"""What the sinks that show more than scalars have in common."""

import base64
from collections import Counter

import numpy as np

from flax_profiling._common import png
from flax_profiling._common.text import encodable
from flax_profiling._job.log.layout import Event


class Shown:
    """Makes a finding into a text, so that a sink shows it as it does the user's."""

    def __init__(self) -> None:
        self._kinds: Counter[str] = Counter()
        self._numbers: dict[tuple[str, str], int] = {}

    def media_of(self, event: Event) -> Event | None:
        if event["type"] != "finding":
            return event if event["type"] == "media" else None
        # Under one key, two findings of one step would replace each other.
        kind = event["kind"]
        if (kind, event["key"]) not in self._numbers:
            self._kinds[kind] += 1
        number = self._numbers.setdefault((kind, event["key"]), self._kinds[kind])
        key = f"findings/{kind}" + (f"/{number}" if number > 1 else "")
        text = f"{event['message']} {event['advice']}".rstrip()
        return {**event, "kind": "text", "key": encodable(key), "text": encodable(text)}


def png_of(image: Event) -> bytes:
    return base64.b64decode(image["png"])


def pixels_of(image: Event) -> np.ndarray:
    return png.decode(png_of(image))


def centres_of(histogram: Event) -> np.ndarray:
    edges = np.array(histogram["edges"])
    return (edges[:-1] + edges[1:]) / 2
