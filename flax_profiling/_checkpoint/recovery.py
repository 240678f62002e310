"""Finds the newest checkpoint that is whole, and sets aside the damaged ones after it."""

import gc
import re
from collections.abc import Callable
from typing import Any, NamedTuple

from flax_profiling._checkpoint import contents, interrupts, leaves, reader, survey
from flax_profiling._checkpoint.folder import Folder
from flax_profiling._checkpoint.notes import Damaged, Notes, parsed
from flax_profiling._checkpoint.writer import Failed, on_all
from flax_profiling._job.log.checkpoints import MAXTEXT_STATE
from flax_profiling._run.cluster.cluster import Cluster

# How tensorstore, XLA and Python name trouble that says nothing about the files.
_MAY_PASS = re.compile(
    r"\b(UNAVAILABLE|DEADLINE_EXCEEDED|ABORTED|PERMISSION_DENIED|UNAUTHENTICATED|Out of memory"
    r"|Too many open files|Error allocating|(Connection\w*|Timeout|Memory|Permission)Error)\b"
)


class Restored(NamedTuple):
    step: int
    state: Any
    notes: Notes
    looks: dict[str, survey.Look]
    is_maxtexts: bool


class Recovery:
    """Nothing is moved until an older checkpoint has been read into the same state.

    That rules out causes in the state, the devices or the software, and it leaves a job with no
    whole checkpoint unable to start from scratch.
    """

    def __init__(self, folder: Folder, cluster: Cluster, report: Callable[..., None]) -> None:
        self._folder = folder
        self._cluster = cluster
        self._report = report

    @interrupts.never_disguised()
    def newest_whole(self, steps: list[int], state: Any) -> Restored:
        """A collective, which raises OSError or ValueError on every process."""
        template = leaves.outline(state)
        damaged: dict[int, str] = {}
        for step in reversed(steps):
            found = self._read_twice(step, template)
            if isinstance(found, Restored):
                for bad, why in damaged.items():
                    self._set_aside(bad, why, step)
                return found
            damaged[step] = found
        reasons = [f"{self._folder.path(step)}: {why}" for step, why in damaged.items()]
        raise OSError(
            f"No checkpoint of this job can be read. {leaves.listed(reasons, '. ')}. Nothing was "
            "deleted or moved. Put a whole copy there, or give the job another name to start over."
        )

    def _read_twice(self, step: int, template: Any) -> Restored | str:
        """Or what is wrong with it. Damage shows again, while the store serves every file."""
        for is_last_try in (False, True):
            try:
                return self._read(step, template)
            except (Damaged, Failed) as error:
                why = str(error).rstrip(".")
                if isinstance(error, Failed) and _MAY_PASS.search(why):
                    raise self._out_of_reach(step, why) from error.__cause__
            gc.collect()  # What Orbax read is in cycles, and the next read needs the room.
            if not is_last_try:
                self._ask_first(step, lambda: self._folder.touch_files(step))
        return why

    def _read(self, step: int, template: Any) -> Restored:
        folder = self._folder
        record, items = self._ask_first(step, lambda: [folder.record(step), folder.items(step)])
        if (notes := parsed(record)) is not None:
            items = []  # Whatever it lacks is damage, and no other program's layout.
        item = contents.STATE if not items or contents.STATE in items else MAXTEXT_STATE
        if items and item not in items:
            raise ValueError(
                f"Another program wrote the checkpoint {folder.path(step)}: it has "
                f"{', '.join(map(repr, items))}, and no item {contents.STATE!r}. Nothing was "
                "deleted. Restore it yourself and pass start_step, or give the job another name."
            )
        notes = notes or Notes()
        state, looks = reader.read(folder.path(step), template, notes, self._cluster, item)
        return Restored(step, state, notes, looks, item == MAXTEXT_STATE)

    def _set_aside(self, step: int, why: str, resumed: int) -> None:
        try:
            aside = on_all(self._cluster, lambda: self._folder.set_aside(step), only_first=True)
        except Failed as error:
            raise OSError(
                f"The checkpoint {self._folder.path(step)} is damaged ({why}), and cannot be set "
                f"aside: {error}. Move it out of that folder, and the job goes on from {resumed}."
            ) from error.__cause__
        self._report(
            "checkpoint_damaged",
            f"The checkpoint of step {step} is damaged: {why}. The job went back to step "
            f"{resumed}.",
            advice=f"It is kept as {aside}. Check the storage, and delete it when you like.",
            key=str(step),
            step=step,
            resumed_from=resumed,
            moved_to=aside,
        )

    def _ask_first(self, step: int, action: Callable[[], Any]) -> Any:
        """Process 0 looks for all, so that they cannot disagree."""
        try:
            return on_all(self._cluster, action, only_first=True)
        except Failed as error:
            raise self._out_of_reach(step, str(error)) from error.__cause__

    def _out_of_reach(self, step: int, why: str) -> OSError:
        return OSError(
            f"Cannot read the checkpoint {self._folder.path(step)}: {why}. That is no sign of "
            "damage, so nothing was moved. Start the job again once the cause has passed."
        )
