"""Every import from Google's SDK, and what its errors mean.

The SDK's `machinelearning_run` keeps one run for the whole process, takes over the exit hooks and
SIGTERM, and swallows failed writes. The clients beneath it do none of that, so they are used here.
"""

import datetime
import logging
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

from flax_profiling._common.checks import require
from flax_profiling._common.errors import describe
from flax_profiling._common.redact import redact_text
from flax_profiling._metrics.sinks.mldiagnostics.entries import Entry, payload

_MODULES = {
    "control": "clients.control_plane_client",
    "metric_types": "custom_types.metric_types",
    "run_types": "custom_types.mlrun_types",
    "config": "utils.config_utils",
    "gcp": "utils.gcp",
    "host": "utils.host_utils",
    "libtpu": "utils.libtpu_utils.libtpu_metric",
    "version": "_version",
}
_LOG_NAME = "ml_diagnostics_metric"


def load() -> SimpleNamespace:
    modules = {
        key: require(f"google_cloud_mldiagnostics.{name}", "mldiagnostics", "MLDiagnosticsSink")
        for key, name in _MODULES.items()
    }
    for key in ("control", "libtpu"):
        logging.getLogger(modules[key].__name__).addFilter(_worth_logging)
    return SimpleNamespace(**modules)


def _worth_logging(record: logging.LogRecord) -> bool:
    """The SDK logs a traceback for each failed try. One finding says it all."""
    ours = (record.threadName or "").startswith("flax_profiling.")
    return not ours or record.levelno <= logging.DEBUG


def custom_orchestrator(sdk: SimpleNamespace) -> str:
    """The name for a workload that is not Kubernetes' or Slurm's. It changed in 1.0.9."""
    return "CUSTOM" if hasattr(sdk.run_types.Orchestrator, "CUSTOM") else "GCE"


def control_client(sdk: SimpleNamespace, project: str | None, region: str | None) -> Any:
    from google.auth.exceptions import DefaultCredentialsError

    project, region = _locate(sdk, project, region)
    try:
        return sdk.control.ControlPlaneClient(project, environment="prod", location=region)
    except DefaultCredentialsError as error:
        raise PermissionError(
            f"ML Diagnostics needs Google credentials ({describe(error)}). Run `gcloud auth "
            "application-default login`, or set GOOGLE_APPLICATION_CREDENTIALS."
        ) from error


def _locate(sdk: SimpleNamespace, project: str | None, region: str | None) -> tuple[str, str]:
    """Asks the SDK's discovery for whichever of the two was not given."""
    place = {
        "project": project or _discover(sdk.gcp.get_project_id),
        "region": region or _discover(sdk.gcp.get_instance_region),
    }
    if missing := [key for key, value in place.items() if not value]:
        examples = {"project": "project='my-project'", "region": "region='us-central1'"}
        raise ValueError(
            f"The {' and '.join(missing)} for ML Diagnostics could not be found on this machine. "
            f"Pass MLDiagnosticsSink({', '.join(examples[key] for key in missing)}), or set "
            f"{' and '.join(f'managed_mldiagnostics_{key}' for key in missing)} in the config."
        )
    return place["project"], place["region"]


def describe_host(sdk: SimpleNamespace, ask_metadata: bool) -> dict[str, Any]:
    """This machine as a run's target, with the SDK's own values for what is not known."""
    hostname = sdk.host.get_hostname()
    instance = _discover(sdk.host.get_instance_id) if ask_metadata else ""
    return {
        "display_name": hostname,
        "instance_id": instance or "unknown-instance-id",
        "hostname": hostname,
        "zone": _discover(sdk.gcp.get_instance_zone) if instance else None,
        "state": "RUNNING",
    }


def _discover(ask: Any) -> str:
    try:
        return ask() or ""
    except (OSError, RuntimeError):
        return ""


class MetricLog:
    """Writes the entries that the SDK's own client would.

    That client always asks the metadata server, and before 1.0.9 it drops text and gives a whole
    batch one time.
    """

    def __init__(self, project: str, region: str, credentials: Any) -> None:
        from google.cloud import logging_v2

        # Unlike gRPC, HTTP leaves no native threads behind for a loader's forks to trip over.
        client = logging_v2.Client(project=project, credentials=credentials, _use_grpc=False)
        self._resource = logging_v2.Resource
        self._logger = client.logger(_LOG_NAME, resource=self._resource("global", {}))
        self._place = {"project_id": project, "location": region}

    def write(self, entries: Sequence[Entry], run_id: str) -> None:
        now = datetime.datetime.now(datetime.UTC)
        with self._logger.batch() as batch:
            for entry in entries:
                labels = {**self._place, "namespace": entry["metric_name"], "node_id": run_id}
                batch.log_struct(
                    payload(entry),
                    severity="INFO",
                    timestamp=entry.get("timestamp", now),
                    resource=self._resource("generic_node", labels),
                )


def status_of(error: BaseException) -> int | None:
    return getattr(getattr(error, "response", None), "status_code", None)


def is_busy(error: BaseException) -> bool:
    """Whether the service was reached, and is slow or overloaded."""
    status = status_of(error) or 0
    return isinstance(error, TimeoutError) or status in (408, 429) or status >= 500


def may_pass(error: BaseException) -> bool:
    """404 may mean that process 0 has yet to create the run, and 409 that another changed it."""
    from google.auth.exceptions import GoogleAuthError

    if (status := status_of(error)) is None:
        return isinstance(error, OSError | GoogleAuthError)
    return is_busy(error) or status in (404, 409)


def explain(error: BaseException) -> str:
    """With Google's own words, which name the missing permission or API."""
    try:
        message = error.response.json()["error"]["message"]  # type: ignore[attr-defined]
    except (AttributeError, ValueError, LookupError, TypeError):
        return describe(error)
    return f"HTTP {status_of(error)}: {' '.join(redact_text(str(message)).split())[:500]}"
