"""One process's part in a managed run, with a deadline on everything that it waits for."""

import functools
import os
import shutil
import threading
import time
from collections.abc import Callable, Sequence
from pathlib import Path

from flax_profiling._common.errors import logger
from flax_profiling._job.log import layout
from flax_profiling._metrics.sinks.mldiagnostics import sdk
from flax_profiling._metrics.sinks.mldiagnostics.background_call import BackgroundCall
from flax_profiling._metrics.sinks.mldiagnostics.entries import config_entry
from flax_profiling._metrics.sinks.mldiagnostics.service import FOLDER, Service
from flax_profiling._storage.backends import open_bucket
from flax_profiling._storage.workspace import Workspace

START_SECONDS = 20.0
_LATE_START_SECONDS = 3600.0
_UPLOAD_SECONDS = 600.0

# Gets a finding's key and its message. Any thread may call it.
Report = Callable[[str, str], None]


class ManagedRun:
    def __init__(self, service: Service, report: Report) -> None:
        self.service = service
        self._report = report
        self._owner = False
        self._settling = threading.Lock()
        self._pending: dict[BackgroundCall, tuple[str, str]] = {}

    def begin(self) -> None:
        """Raises if the run is refused. A service that is only slow or busy stops no job."""
        service = self.service
        service.connect()
        if not service.config_is_whole:
            logger.warning(
                "The config is too large for ML Diagnostics, which gets a shortened copy. "
                "The job folder has all of it."
            )

        def start() -> None:
            if not service.created:
                service.create()
            service.write([config_entry(service.config)])
            logger.info("The run is in ML Diagnostics: %s", service.url)

        self._owner = True
        starting = BackgroundCall(start, sdk.is_busy, seconds=_LATE_START_SECONDS)
        # Listed at once, so that the end of the run finds it after Ctrl-C.
        self._pending[starting] = task = "run", "create the run and send its config"
        done = starting.wait(START_SECONDS)
        if done and (error := starting.outcome.exception()):
            del self._pending[starting]
            self._owner = service.created
            raise ConnectionError(
                f"ML Diagnostics did not take the run ({sdk.explain(error)}). Check the project, "
                "that its Cluster Director API is enabled, and that this account has "
                "roles/clusterdirector.editor and roles/logging.logWriter."
            ) from error
        if not done:
            self._report(
                "start",
                f"ML Diagnostics did not take the run in {START_SECONDS:g} s, so that is being "
                "tried in the background.",
            )
        self._watch(starting, *task)

    def join(self) -> None:
        """Lists this machine in a run that another process owns."""
        joining = BackgroundCall(self.service.join, sdk.may_pass)
        self._watch(joining, "target", "list this machine for on-demand profiling")

    def add_capture(
        self, workspace: Workspace, name: str, start: float, end: float, files: Sequence[Path]
    ) -> None:
        """Puts the files where the console looks, and registers them once they are there."""
        service = self.service

        def upload() -> None:
            folder = f"{FOLDER}/{service.run_id}/{layout.CAPTURES}/{name}"
            if service.folder != workspace.url:
                for file in files:
                    with file.open("rb") as opened:
                        open_bucket(service.folder).create(f"{folder}/{file.name}", opened)
                return
            for file in files:
                _link(file, workspace.local / folder / file.name)
                workspace.deliver(f"{folder}/{file.name}")
            if not all(workspace.wait_for(f"{folder}/{f.name}", _UPLOAD_SECONDS) for f in files):
                raise TimeoutError(f"its files did not reach {workspace.url}/{folder}")

        def register() -> None:
            if self._owner and not service.created:
                service.create()
            service.register(name, start, end)

        call = BackgroundCall(register, sdk.may_pass, first=upload)
        self._watch(call, "capture", f"register the capture {name}")

    def finish(self, phase: str, seconds: float) -> None:
        """Returns within `seconds`. A third of them is kept for the run's last phase."""
        deadline = time.monotonic() + seconds
        for call in list(self._pending):
            call.wait(deadline - seconds / 3 - time.monotonic())
        if self._owner:
            self._owner = False
            ending = BackgroundCall(functools.partial(self.service.end, phase), sdk.may_pass)
            self._watch(ending, "end", f"mark the run as {phase}")
        for call in list(self._pending):
            call.wait(deadline - time.monotonic())
            self._settle(call)

    def _watch(self, call: BackgroundCall, key: str, task: str) -> None:
        self._pending[call] = key, task
        call.outcome.add_done_callback(lambda _: self._settle(call))

    def _settle(self, call: BackgroundCall) -> None:
        """Reports a failure once, whether its end or that of the run comes first."""
        with self._settling:
            if (watched := self._pending.get(call)) is None:
                return
            if not call.outcome.done():
                call.abandon()
                last = f", after {sdk.explain(call.last_error)}" if call.last_error else ""
                self._failed(*watched, f"the run's shutdown deadline passed{last}")
            elif error := call.outcome.exception():
                self._failed(*watched, sdk.explain(error))
            del self._pending[call]

    def _failed(self, key: str, task: str, reason: str) -> None:
        self._report(key, f"MLDiagnosticsSink could not {task}: {reason.rstrip('.')}.")


def _link(file: Path, target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    try:
        os.link(file, target)
    except OSError:
        shutil.copyfile(file, target)
