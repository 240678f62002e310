"""MLflow's REST calls without their retries, whose pauses grow to two minutes.

Those would hide a wrong address for as long, and outlast a run's shutdown after an outage.
"""

import importlib
from typing import Any

from flax_profiling._common.errors import describe
from flax_profiling._common.redact import redact_text

_REQUEST_SECONDS = 60


class Server:
    def __init__(self, uri: str) -> None:
        self._uri = uri
        self._rest = importlib.import_module("mlflow.utils.rest_utils")
        self._credentials = importlib.import_module("mlflow.utils.credentials")
        try:
            self._request("GET", "/health")
        except self._rest.MlflowException as error:
            raise ConnectionError(
                f"The MLflow server at {redact_text(uri)} does not answer ({describe(error)}). "
                "Start it, or correct tracking_uri or MLFLOW_TRACKING_URI."
            ) from None

    def post(self, method: str, **body: Any) -> None:
        endpoint = f"/api/2.0/mlflow/runs/{method}"
        self._rest.verify_rest_response(self._request("POST", endpoint, json=body), endpoint)

    def _request(self, verb: str, endpoint: str, **options: Any) -> Any:
        credentials = self._credentials.get_default_host_creds(self._uri)
        return self._rest.http_request(
            credentials, endpoint, verb, max_retries=0, timeout=_REQUEST_SECONDS, **options
        )
