"""One process's part in a managed run, with a deadline on everything that it waits for."""

import os
import shutil
import threading
import time
from collections.abc import Callable, Sequence
from concurrent import futures
from pathlib import Path

from flax_profiling._common.errors import logger
from flax_profiling._common.retry import retry
from flax_profiling._common.worker import in_background
from flax_profiling._job.log import layout
from flax_profiling._metrics.sinks.mldiagnostics import sdk
from flax_profiling._metrics.sinks.mldiagnostics.entries import config_entry
from flax_profiling._metrics.sinks.mldiagnostics.service import FOLDER, Service
from flax_profiling._storage.backends import open_bucket
from flax_profiling._storage.workspace import Workspace

CALL_SECONDS = 60.0
START_SECONDS = 20.0
_LATE_START_SECONDS = 3600.0
_UPLOAD_SECONDS = 600.0

# Gets a finding's key and its message. Any thread may call it.
Report = Callable[[str, str], None]


class _Task:
    """Tries `action`, which has no timeout of its own, in the background until it works.

    It gives up when `may_pass` refuses the error, or after `seconds`. `first` comes once before,
    and may take as long as it needs. `key` and `purpose` are for the finding about a failure.
    """

    def __init__(
        self,
        key: str,
        purpose: str,
        action: Callable[[], object],
        may_pass: Callable[[BaseException], bool] = sdk.may_pass,
        seconds: float = 300.0,
        first: Callable[[], object] = lambda: None,
    ) -> None:
        self.key, self.purpose = key, purpose
        self.last_error: BaseException | None = None
        self.abandoned = threading.Event()

        def try_once() -> None:
            try:
                error = in_background("mldiagnostics", action).exception(CALL_SECONDS)
            except TimeoutError:
                error = TimeoutError(f"no answer in {CALL_SECONDS:g} s")
            if error is not None:
                self.last_error = error
                raise error

        def run() -> None:
            first()
            pauses = {"first_pause": 0.25, "longest_pause": 20.0, "seconds": seconds}
            retry(try_once, **pauses, may_pass=may_pass, wait=self.abandoned.wait)

        self.outcome = in_background("mldiagnostics", run)


class ManagedRun:
    def __init__(self, service: Service, report: Report) -> None:
        self.service = service
        self._report = report
        self._owner = False
        self._settling = threading.Lock()
        self._pending: set[_Task] = set()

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
        purpose = "create the run and send its config"
        starting = _Task("run", purpose, start, sdk.is_busy, _LATE_START_SECONDS)
        # Listed at once, so that the end of the run finds it after Ctrl-C.
        self._pending.add(starting)
        done = futures.wait([starting.outcome], START_SECONDS).done
        if done and (error := starting.outcome.exception()):
            self._pending.remove(starting)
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
        self._watch(starting)

    def join(self) -> None:
        """Lists this machine in a run that another process owns."""
        self._watch(_Task("target", "list this machine for on-demand profiling", self.service.join))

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

        self._watch(_Task("capture", f"register the capture {name}", register, first=upload))

    def finish(self, phase: str, seconds: float) -> None:
        """Returns within `seconds`. A third of them is kept for the run's last phase."""
        deadline = time.monotonic() + seconds
        self._wait(seconds * 2 / 3)
        if self._owner:
            self._owner = False
            self._watch(_Task("end", f"mark the run as {phase}", lambda: self.service.end(phase)))
        self._wait(deadline - time.monotonic())
        for task in list(self._pending):
            self._settle(task)

    def _wait(self, seconds: float) -> None:
        futures.wait([task.outcome for task in list(self._pending)], max(0.0, seconds))

    def _watch(self, task: _Task) -> None:
        self._pending.add(task)
        task.outcome.add_done_callback(lambda _: self._settle(task))

    def _settle(self, task: _Task) -> None:
        """Reports a failure once, whether its end or that of the run comes first."""
        with self._settling:
            if task not in self._pending:
                return
            if not task.outcome.done():
                task.abandoned.set()
                last = f", after {sdk.explain(task.last_error)}" if task.last_error else ""
                self._failed(task, f"the run's shutdown deadline passed{last}")
            elif error := task.outcome.exception():
                self._failed(task, sdk.explain(error))
            self._pending.remove(task)

    def _failed(self, task: _Task, reason: str) -> None:
        self._report(task.key, f"MLDiagnosticsSink could not {task.purpose}: {reason.rstrip('.')}.")


def _link(file: Path, target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    try:
        os.link(file, target)
    except OSError:
        shutil.copyfile(file, target)
