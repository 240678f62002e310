"""`MLDiagnosticsSink`: its options, and how a managed run is tied to ours."""

import re
import socket
from collections.abc import Iterable, Sequence

import jax

from flax_profiling._common import checks
from flax_profiling._common.errors import describe, logger
from flax_profiling._job.log.layout import Event
from flax_profiling._job.log.lines import Row
from flax_profiling._metrics.sinks.base import is_guest
from flax_profiling._metrics.sinks.mldiagnostics import sdk
from flax_profiling._metrics.sinks.mldiagnostics.entries import batches, metric_entries
from flax_profiling._metrics.sinks.mldiagnostics.managed import ManagedRun, Report
from flax_profiling._metrics.sinks.mldiagnostics.service import FOLDER, Options, Service
from flax_profiling._metrics.sinks.tracker import TrackerSink
from flax_profiling._run import environment
from flax_profiling._run.callback import Builtin, RunInfo
from flax_profiling._run.run import Run
from flax_profiling._storage.address import in_bucket, resolve
from flax_profiling._storage.backends import live_workspace, open_bucket

# The service calls no other port.
ON_DEMAND_PORT = 9999
_RETRY_SECONDS = 60.0
_PROJECT = r"[a-z0-9][a-z0-9.:-]*"


class MLDiagnosticsSink(TrackerSink):
    """Sends metrics, config and captures to a run in Google Cloud ML Diagnostics.

    Needs the `mldiagnostics` extra. Captures are registered only if they reach a bucket.

    Args:
        project: The Google Cloud project's ID. By default the machine's, from the metadata server.
        region: Where the run is stored, such as "us-central1". By default the SDK finds it in the
            environment, the metadata server or `gcloud`.
        group: The run's group. By default the job's.
        on_demand_profiling: Listens on port 9999, on every interface, for captures that are started
            from the console.
        storage_path: A `gs://` folder, in which the job gets one for the console's captures. By
            default they are in the job folder.
    """

    _joined: tuple[RunInfo, ManagedRun] | None = None

    def __init__(
        self,
        *,
        project: str | None = None,
        region: str | None = None,
        group: str | None = None,
        on_demand_profiling: bool = False,
        storage_path: str | None = None,
    ) -> None:
        if project is not None and not re.fullmatch(_PROJECT, checks.text("project", project)):
            raise ValueError(
                f"project={project!r} is not a project ID. Give the ID, such as 'my-project', "
                "not the project's name or path."
            )
        if storage_path is not None and not in_bucket(storage_path := resolve(storage_path)):
            raise ValueError(
                f"storage_path={storage_path!r} is not in a bucket, and the console reads no other "
                "place. Give gs://bucket/folder, or leave it out."
            )
        self._options = Options(
            project=project,
            region=None if region is None else checks.text("region", region),
            group=None if group is None else checks.text("group", group),
            on_demand_profiling=checks.flag("on_demand_profiling", on_demand_profiling),
            storage_path=storage_path,
        )

    def join_run(self, run: Run, info: RunInfo) -> None:
        self._sdk, on_demand = sdk.load(), self._options.on_demand_profiling
        if any(isinstance(callback, _Member) for callback in run.callbacks):
            raise ValueError("A run takes one MLDiagnosticsSink, but got two. Remove one of them.")
        if self._options.region:
            self._sdk.gcp.validate_region(self._options.region)
        if self._options.storage_path:
            open_bucket(self._options.folder_of(info.directory)).check_writable(FOLDER)
        elif on_demand and not in_bucket(info.directory):
            raise ValueError(
                "on_demand_profiling stores its captures in the job's bucket, but the job is "
                f"in {info.directory}. Pass output_dir='gs://...' or a storage_path, or switch "
                "it off."
            )
        advice = f"Training goes on, and everything is kept in {info.directory}."

        def report(key: str, text: str) -> None:
            run.report_finding("delivery_failed", text, advice=advice, key=f"ML Diagnostics {key}")

        managed = self._managed_run(info, report)
        self._joined = info, managed
        run.add_callback(_Member(managed, on_demand))
        if on_demand and is_guest(info):
            managed.join()

    def open(self, info: RunInfo) -> None:
        super().open(info)
        joined, self._joined = self._joined, None
        # Within a run, its `_Member` ends the managed run.
        self._is_alone = joined is None or joined[0] is not info
        if joined and not self._is_alone:
            self._run = joined[1]
        else:
            self._sdk = sdk.load()
            self._run = self._managed_run(info, lambda key, text: logger.warning("%s", text))
        try:
            self._run.begin()
        except Exception:
            self._finish("FAILED")
            raise

    def may_retry(self, error: Exception, seconds: float) -> bool:
        return seconds < _RETRY_SECONDS and sdk.may_pass(error.__cause__ or error)

    def close(self) -> None:
        self._finish("COMPLETED")

    def _messages(self, rows: Sequence[Row]) -> Iterable[list[Row]]:
        return batches(rows)

    def _send(self, message: list[Row]) -> None:
        units = self._sdk.metric_types.METRIC_UNITS
        entries = [entry for row in message for entry in metric_entries(row, units)]
        try:
            self._run.service.write(entries)
        except Exception as error:
            raise ConnectionError(sdk.explain(error)) from error

    def _managed_run(self, info: RunInfo, report: Report) -> ManagedRun:
        return ManagedRun(Service(self._sdk, self._options, info), report)

    def _finish(self, phase: str) -> None:
        if self._is_alone:
            self._run.finish(phase, environment.shutdown_seconds())

    def __repr__(self) -> str:
        given = (f"{key}={value!r}" for key, value in vars(self._options).items() if value)
        return f"MLDiagnosticsSink({', '.join(given)})"


class _Member(Builtin):
    """Gives the managed run this process's captures and port, and its last phase.

    It does not use the sink's thread, which may be stuck on metrics. Nor does it use the SDK's own
    tracer, which calls the service from the training thread, swallows its failures, and gives two
    processes on one host the same file.
    """

    def __init__(self, managed: ManagedRun, on_demand: bool) -> None:
        self._managed = managed
        self._listens = on_demand
        self._said: set[str] = set()
        # The service has no phase for a job that was preempted or interrupted.
        self._phase = "FAILED"

    def on_run_begin(self, run: Run) -> None:
        try:
            if self._listens:
                # JAX raises nothing when the port is taken.
                socket.create_server(("", ON_DEMAND_PORT)).close()
                jax.profiler.start_server(ON_DEMAND_PORT)
        except (OSError, ValueError, RuntimeError) as error:
            self._listens = False
            run.report_finding(
                "capture_failed",
                f"On-demand profiling cannot listen on port {ON_DEMAND_PORT}: {describe(error)}.",
                advice="A host has room for one such server. ProfileCallback's windows still work.",
                key="on demand",
            )

    def observe(self, run: Run, events: Sequence[Event]) -> None:
        for event in events:
            if event["type"] == "attempt_end" and event["status"] == "finished":
                self._phase = "COMPLETED"
            elif event["type"] == "capture":
                line = self._register(run, event)
                if run.info.process_index == 0 and line not in self._said:
                    self._said.add(line)
                    logger.warning("%s", line)

    def on_run_closed(self, run: Run) -> None:
        try:
            self._managed.finish(self._phase, environment.shutdown_seconds())
        finally:
            if self._listens:
                jax.profiler.stop_server()

    def _register(self, run: Run, capture: Event) -> str:
        """Returns where such captures go."""
        workspace = live_workspace(run.info.directory, run.info.process_index)
        if not all(path.endswith(".xplane.pb") for path in capture["files"]):
            return "ML Diagnostics shows only xplane traces, so captures go to the job folder only."
        if workspace is None or not self._managed.service.in_bucket:
            return (
                "ML Diagnostics reads traces from a bucket, so captures go to the job folder only. "
                "Pass output_dir='gs://...' to see them in the console."
            )
        files = [workspace.local / path for path in capture["files"]]
        times = capture["began"], capture["ended"]
        self._managed.add_capture(workspace, capture["name"], *times, files)
        return "One profiler serves both: captures go to the job folder and to ML Diagnostics."
