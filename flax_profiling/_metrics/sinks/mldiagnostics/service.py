"""One run as Google's service knows it. Any call here may raise, or hang for good."""

import copy
import datetime
import functools
import hashlib
import inspect
import json
import os
from collections.abc import Sequence
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

from flax_profiling._common.redact import redact_text
from flax_profiling._metrics.sinks.mldiagnostics import sdk as google_sdk
from flax_profiling._metrics.sinks.mldiagnostics.entries import Entry, user_config
from flax_profiling._metrics.sinks.tracker import first_start
from flax_profiling._run.callback import RunInfo

# In the job folder, and named as in MaxText. The console reads <run id>/plugins/profile in it.
FOLDER = "managed-mldiagnostics"


@dataclass(frozen=True)
class Options:
    project: str | None
    region: str | None
    group: str | None
    on_demand_profiling: bool
    storage_path: str | None

    def folder_of(self, job: str) -> str:
        """The folder that holds `FOLDER`."""
        return f"{self.storage_path}/{job.rpartition('/')[2]}" if self.storage_path else job


class Service:
    def __init__(self, sdk: SimpleNamespace, options: Options, info: RunInfo) -> None:
        """`info.run_name` names the managed run."""
        self._sdk = sdk
        self._options = options
        self._info = info
        self.folder = options.folder_of(info.directory)
        self.in_bucket = self.folder.startswith("gs://")
        self.config, self.config_is_whole = user_config(info.config)
        self.created = False
        self._phase = "ACTIVE"
        self._run_id: str | None = None
        shared = info.run_name == info.name
        # Google's operator reaches pods only through a run that is tied to their workload.
        tied = options.on_demand_profiling and shared and os.getenv("GKE_DIAGON_IDENTIFIER")
        self._orchestrator = "GKE" if tied else google_sdk.custom_orchestrator(sdk)

    @property
    def run_id(self) -> str:
        if self._run_id is None:
            self._run_id = self._sdk.host.get_identifier(self._orchestrator, self._workload)
        return self._run_id

    @property
    def url(self) -> str:
        client = self._client
        return (
            "https://console.cloud.google.com/cluster-director/diagnostics/details/"
            f"{client.location}/{self.run_id}?project={client.project_id}"
        )

    def connect(self) -> None:
        """Finds the project, the region, the credentials and the run's ID."""
        _ = self._logs, self.run_id

    def create(self) -> None:
        """Creates the run, or makes the one of an earlier attempt active again."""
        sdk, info = self._sdk, self._info
        hardware = sdk.config.get_hardware_config()
        software = {
            key: redact_text(text) for key, text in sdk.config.get_software_config().items()
        }
        labels = {
            "created_by": "diagon_sdk",
            "create-tool-mode": "regular",
            "diagon_sdk_version": sdk.version.get_version().replace(".", "-"),
            "on_demand_xprof": "enabled" if self._options.on_demand_profiling else "disabled",
            "sdk_report_system_metrics": "false",
            "metric_only_run": "false",
            "accelerator_type": hardware["accelerator_type"],
            "framework": "jax",
        }
        run: dict[str, Any] = {
            "name": self.run_id,
            "display_name": info.run_name,
            "run_group": self._options.group or info.group,
            "run_phase": "ACTIVE",
            "configs": {
                "softwareConfigs": software,
                "hardwareConfigs": hardware,
                "userConfigs": self.config,
            },
            "tools": [{"xprof": {}}],
            "artifacts": {"gcsPath": f"{self.folder}/{FOLDER}"} if self.in_bucket else None,
            "labels": labels,
            "workload_targets": self._targets,
        }
        try:
            answer = self._control().create_ml_run(
                **run, orchestrator=self._orchestrator, workload_details=self._workload
            )
        except OSError as error:
            # The client itself rejoins only if the refusal names the existing run.
            if google_sdk.status_of(error) != 409:
                raise
            update = self._control().update_ml_run
            # Before 1.0.13 an update cannot name the group, which the run has already.
            known = inspect.signature(update).parameters
            answer = update(**{key: value for key, value in run.items() if key in known})
        # On GKE the service may have made a run for the workload already.
        self._run_id = (answer.get("name") or self.run_id).rstrip("/").rpartition("/")[2]
        self.created = True
        if self._phase != "ACTIVE":  # This call hung until after the end.
            self.end(self._phase)

    def end(self, phase: str) -> None:
        self._phase = phase
        if self.created:
            self._control().update_ml_run(name=self.run_id, force=True, run_phase=phase)
        else:
            self.create()

    def write(self, entries: Sequence[Entry]) -> None:
        self._logs.write(entries, self.run_id)

    def join(self) -> str:
        """Makes this machine one of the run's targets, and returns its name there."""
        control, hostname = self._control(), self._sdk.host.get_hostname()
        target = _find_target(control.get_ml_run(self.run_id), hostname)
        if target is None:
            # On GKE this makes the service look up the workload's pods.
            control.update_ml_run(
                name=self.run_id,
                force=True,
                workload_targets=self._targets,
                update_mask="workload_details",
            )
            target = _find_target(control.get_ml_run(self.run_id), hostname)
        if target is None:
            raise LookupError(f"the run does not list this machine, {hostname}, as a target")
        return target

    def register(self, capture: str, start: float, end: float) -> None:
        """In the SDK's two steps. If another process was first, the client joins its session."""
        control = self._control()
        session = {
            "ml_run_id": self.run_id,
            "profiler_session_id": capture,
            "gsc_file_path": f"{self.folder}/{FOLDER}/{capture}",
            "profiler_target": self.join(),
            "start_time": start,
        }
        _check(control.create_profiler_session(**session, end_time=None, session_phase="ACTIVE"))
        _check(control.update_profiler_session(**session, end_time=end, session_phase="SUCCEEDED"))

    @functools.cached_property
    def _workload(self) -> dict[str, Any]:
        info = self._info
        if self._orchestrator == "GKE":
            return self._sdk.host.get_workload_details("GKE")
        # The SDK's own identity changes with each submission, and is one for all processes.
        facts = json.dumps([info.directory, info.run_name, first_start(info)])
        digest = hashlib.sha256(facts.encode()).hexdigest()
        return {
            "id": f"flax-profiling-{digest[:32]}",
            "display_name": info.run_name,
            "create_time": datetime.datetime.now(datetime.UTC).isoformat(),
            "_is_workload_id_set": True,
        }

    def _control(self) -> Any:
        """A client for one thread. It remembers no version of the run, which others change too."""
        return copy.copy(self._client)

    @functools.cached_property
    def _client(self) -> Any:
        return google_sdk.control_client(self._sdk, self._options.project, self._options.region)

    @functools.cached_property
    def _logs(self) -> google_sdk.MetricLog:
        client = self._client
        return google_sdk.MetricLog(client.project_id, client.location, client.credentials)

    @functools.cached_property
    def _targets(self) -> list[dict[str, Any]] | None:
        options = self._options
        if self._orchestrator == "GKE":
            return None
        ask_metadata = options.on_demand_profiling or not (options.project and options.region)
        return [google_sdk.describe_host(self._sdk, ask_metadata)]


def _find_target(run: dict[str, Any], hostname: str) -> str | None:
    """The SDK's own search takes host-10 for host-1. A pod's name adds a dash and a suffix."""
    targets = (run.get("workloadDetails") or {}).get("targets") or []
    exact = [t for t in targets if hostname in (t.get("hostname"), t.get("displayName"))]
    pods = [t for t in targets if t.get("displayName", "").rpartition("-")[0] == hostname]
    found = exact or (pods if run.get("orchestrator") == "GKE" else [])
    return found[-1].get("displayName") if found else None


def _check(operation: dict[str, Any]) -> None:
    """The client returns an operation that failed at once as if it had worked."""
    if error := operation.get("error"):
        raise RuntimeError(f"the service answered {error}")
