"""Keeps the repeats of a finding out of the notes, which would otherwise grow with each."""

from flax_profiling._job.log.layout import Event


class Repeats:
    """The notes get a finding's first record, and its last when the attempt ends."""

    def __init__(self) -> None:
        self._known: set[tuple[str, str]] = set()
        self._latest: dict[tuple[str, str], Event] = {}
        self._changed = False

    def sift(self, notes: list[Event], ended: bool) -> list[Event]:
        """Returns those that go into the notes now."""
        first = []
        for note in notes:
            identity = note.get("kind", ""), note.get("key", "")
            if note["type"] == "finding" and identity in self._known:
                self._latest[identity] = note
                self._changed = True
            else:
                first.append(note)
                if note["type"] == "finding":
                    self._known.add(identity)
        if ended:
            first += self._latest.values()
            self._latest.clear()
        return first

    def take_changed(self) -> list[Event]:
        """The latest record of every finding that repeated, unless none has since the last call."""
        changed, self._changed = self._changed, False
        return list(self._latest.values()) if changed else []
