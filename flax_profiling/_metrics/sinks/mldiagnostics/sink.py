"""`MLDiagnosticsSink`: its options, and how a managed run is tied to ours."""

import re
from collections.abc import Iterable, Sequence

from flax_profiling._common import checks
from flax_profiling._common.errors import logger
from flax_profiling._job.log.lines import Row
from flax_profiling._metrics.sinks.base import is_guest
from flax_profiling._metrics.sinks.mldiagnostics import sdk
from flax_profiling._metrics.sinks.mldiagnostics.entries import batches, metric_entries
from flax_profiling._metrics.sinks.mldiagnostics.managed import ManagedRun, Report
from flax_profiling._metrics.sinks.mldiagnostics.member import Member
from flax_profiling._metrics.sinks.mldiagnostics.service import FOLDER, Options, Service
from flax_profiling._metrics.sinks.tracker import TrackerSink
from flax_profiling._run import environment
from flax_profiling._run.callback import RunInfo
from flax_profiling._run.run import Run
from flax_profiling._storage.address import in_bucket, resolve
from flax_profiling._storage.backends import open_bucket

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
        if any(isinstance(callback, Member) for callback in run.callbacks):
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
        run.add_callback(Member(managed, on_demand))
        if on_demand and is_guest(info):
            managed.join()

    def open(self, info: RunInfo) -> None:
        super().open(info)
        joined, self._joined = self._joined, None
        # Within a run, its `Member` ends the managed run.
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
