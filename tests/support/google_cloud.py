"""Loopback stand-ins for the ML Diagnostics control plane, Cloud Logging and the metadata server.

They show what the SDK sends, not what Google accepts. In a test:

    with stand_ins() as cloud:
        ...  # MLDiagnosticsSink(**PLACE) now talks to `cloud`.

Or say `pytest_plugins = ["support.google_cloud"]` and take the `cloud` fixture.

A subprocess gets `cloud.env` and calls `install()` first.

Tests import this module before pytest loads it as a plugin, hence PYTEST_DONT_REWRITE.
"""

import contextlib
import json
import os
import re
import threading
import time
import urllib.request
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple
from unittest import mock
from urllib.parse import parse_qsl, urlsplit

import pytest

from support.loopback_guard import is_local

PLACE = {"project": "my-project", "region": "us-central1"}
_VARIABLE = "GOOGLE_CLOUD_STAND_IN"
_SERVICES = {
    "hypercomputecluster.googleapis.com": "control",
    "logging.googleapis.com": "logging",
    "metadata.google.internal": "metadata",
}
_RUNS = re.compile(
    r"/v1alpha/(projects/[^/]+/locations/[^/]+/machineLearningRuns)"
    r"(?:/([^/]+))?(/profilerSessions)?(?:/([^/]+))?"
)


class Request(NamedTuple):
    service: str
    method: str
    path: str
    query: dict
    body: dict
    raw: bytes


class Cloud:
    """Holds `requests`, `runs` by ID, `sessions` by run ID and name, and log `entries`.

    `before` may be set to a function of each request. It can wait, or return an error status.
    """

    def __init__(self):
        self.requests, self.entries = [], []
        self.runs, self.sessions = {}, {}
        self.metadata = {
            "project/project-id": "found-project",
            "instance/zone": "projects/1/zones/europe-west4-a",
            "instance/id": "1234",
        }
        self.pods = []
        self.before = lambda request: None
        self.released = threading.Event()
        self._lock = threading.Lock()
        self._server = ThreadingHTTPServer(("127.0.0.1", 0), _Handler)
        self._server.cloud = self
        self.url = f"http://127.0.0.1:{self._server.server_port}"
        self.env = {_VARIABLE: self.url, "GOOGLE_CLOUD_DISABLE_GRPC": "true"}
        threading.Thread(target=self._server.serve_forever, args=(0.01,), daemon=True).start()

    def fail(self, service, status):
        self.before = lambda request: status if request.service == service else None

    def delay(self, seconds):
        self.before = lambda request: time.sleep(seconds)

    def hang(self, service):
        """Until `released` is set, as it is when the test ends."""
        self.before = lambda request: request.service == service and not self.released.wait()

    def run(self, display_name):
        (run,) = [run for run in self.runs.values() if run["displayName"] == display_name]
        return run

    def payloads(self, display_name, metric):
        run_id = self.run(display_name)["name"].rpartition("/")[2]
        labelled = ((entry["resource"]["labels"], entry) for entry in list(self.entries))
        return [
            entry["jsonPayload"]
            for labels, entry in labelled
            if (labels["node_id"], labels["namespace"]) == (run_id, metric)
        ]

    def series(self, display_name, metric):
        """[(step, value), ...]"""
        return [(p["step_index"], p["values"][0]) for p in self.payloads(display_name, metric)]

    def config(self, display_name):
        return self.payloads(display_name, "mlrun_configs")[-1]["userConfigs"]

    def sent_bytes(self):
        return b"".join(request.raw for request in self.requests)

    def close(self):
        self._server.shutdown()
        self._server.server_close()

    def answer(self, request):
        self.requests.append(request)
        if status := self.before(request):
            return _error(status, f"The stand-in was told to answer {status}")
        with self._lock:
            if request.service == "metadata":
                value = self.metadata.get(request.path.removeprefix("/computeMetadata/v1/"))
                return (200, value) if value else (404, "")
            if request.service == "logging" and request.path == "/v2/entries:write":
                return self._write(request)
            if request.service == "control" and (match := _RUNS.fullmatch(request.path)):
                return self._control(request, *match.groups())
            return _error(400, "The stand-in knows no such address")

    def _write(self, request):
        entries = request.body["entries"]
        if len(request.raw) > 10e6 or any(len(json.dumps(entry)) > 256_000 for entry in entries):
            return _error(400, "Too large")
        self.entries += entries
        return 200, {}

    def _control(self, request, parent, run_id, sessions, session_id):
        body = _camel_case_details(request.body)
        if run_id is None:
            run_id = request.query["machine_learning_run_id"]
            if run_id in self.runs:
                return _exists(f"{parent}/{run_id}")
            self.runs[run_id] = {**body, "name": f"{parent}/{run_id}", "etag": "1"}
            return _done(self.runs[run_id])
        if (run := self.runs.get(run_id)) is None:
            return _error(404, "No such run")
        if sessions:
            return self._session(request, run, run_id, session_id)
        if request.method == "GET":
            return 200, run
        if body.get("etag") != run["etag"]:
            return _error(409, "The run has changed")
        if request.query["update_mask"] == "workload_details":
            body = {"workloadDetails": body["workloadDetails"]}
            if run["orchestrator"] == "GKE":
                body["workloadDetails"]["targets"] = [{"displayName": pod} for pod in self.pods]
        run.update(body, etag=str(int(run["etag"]) + 1))
        return _done(run)

    def _session(self, request, run, run_id, name):
        body = json.loads(json.dumps(request.body))
        targets = {target["displayName"] for target in run["workloadDetails"].get("targets", ())}
        if not targets.issuperset(body["profilerTargets"]):
            return _error(404, "No such target")
        if request.method == "PATCH":
            self.sessions[run_id, name]["targetSessions"].update(body["targetSessions"])
            return _done({})
        name = request.query["profiler_session_id"]
        if (run_id, name) in self.sessions:
            return _exists(f"{run['name']}/profilerSessions/{name}")
        self.sessions[run_id, name] = body
        return _done({})


def _camel_case_details(body):
    """Google's JSON APIs read either spelling of a field, and answer in one."""

    def respell(fields):
        return {re.sub("_(.)", lambda m: m[1].upper(), k): v for k, v in fields.items()}

    body = json.loads(json.dumps(body))
    if "workloadDetails" in body:
        body["workloadDetails"] = json.loads(
            json.dumps(body["workloadDetails"]), object_hook=respell
        )
    return body


def _done(response):
    return 200, {"name": "operations/1", "done": True, "response": response}


def _error(status, message, **more):
    return status, {"error": {"code": status, "message": message, **more}}


def _exists(name):
    detail = {"@type": "type.googleapis.com/google.rpc.ResourceInfo", "resourceName": name}
    return _error(409, "Already exists", details=[detail])


def _refuse_constant(constant):
    raise ValueError(f"{constant} is not JSON")


class _Handler(BaseHTTPRequestHandler):
    def handle_any(self):
        data = self.rfile.read(int(self.headers.get("Content-Length") or 0))
        url = urlsplit(self.path)
        host, _, path = url.path[1:].partition("/")
        service = _SERVICES.get(host.rstrip("."), host)
        raw = f"{self.requestline}\n{self.headers}".encode() + data
        try:
            body = json.loads(data or "{}", parse_constant=_refuse_constant)
        except ValueError as error:
            status, answer = _error(400, str(error))
        else:
            query = dict(parse_qsl(url.query))
            request = Request(service, self.command, f"/{path}", query, body, raw)
            status, answer = self.server.cloud.answer(request)
        text = (answer if isinstance(answer, str) else json.dumps(answer)).encode()
        with contextlib.suppress(ConnectionError):
            self.send_response(status)
            self.send_header("Metadata-Flavor", "Google")
            self.send_header("Content-Length", str(len(text)))
            self.end_headers()
            self.wfile.write(text)

    do_GET = do_POST = do_PATCH = handle_any

    def log_message(self, *arguments):
        pass


def _redirect(url):
    """Sends every request for another host to `url`, through the SDK's four ways out."""
    import google.api_core.grpc_helpers
    import google.auth
    import google.oauth2.credentials
    import requests.adapters

    def moved(address):
        parts = urlsplit(address)
        return address if is_local(parts.hostname) else f"{url}/{address.partition('://')[2]}"

    real_send = requests.adapters.HTTPAdapter.send

    def send(adapter, request, **options):
        request.url = moved(request.url)
        return real_send(adapter, request, **{**options, "proxies": {}})

    class Mover(urllib.request.BaseHandler):
        handler_order = 1

        def http_request(self, request):
            request.full_url = moved(request.full_url)
            return request

        https_request = http_request

    def credentials(*arguments, **options):
        return google.oauth2.credentials.Credentials("stand-in"), None

    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}), Mover())
    no_grpc = mock.Mock(side_effect=ConnectionRefusedError("gRPC has no stand-in"))
    return [
        mock.patch.object(requests.adapters.HTTPAdapter, "send", send),
        mock.patch.object(urllib.request, "_opener", opener),
        mock.patch.object(google.auth, "default", credentials),
        mock.patch.object(google.api_core.grpc_helpers, "create_channel", no_grpc),
    ]


def install():
    """Redirects this process, for good, to the stand-ins that `cloud.env` names."""
    for patch in _redirect(os.environ[_VARIABLE]):
        patch.start()


@contextlib.contextmanager
def stand_ins():
    with contextlib.closing(Cloud()) as cloud, contextlib.ExitStack() as patches:
        for patch in _redirect(cloud.url):
            patches.enter_context(patch)
        try:
            yield cloud
        finally:
            cloud.before = lambda request: None
            cloud.released.set()
            # A call that a run gave up on must end while it is still redirected.
            names = ("flax_profiling.mldiagnostics", "flax_profiling.sink.MLDiagnosticsSink")
            while left := [t for t in threading.enumerate() if t.name.startswith(names)]:
                left[0].join()


@pytest.fixture
def cloud(monkeypatch):
    # The SDK learns about its machine from these too, and from gcloud on the PATH.
    for name in list(os.environ):
        if name.endswith(("REGION", "ZONE")) or name.startswith(("GKE_", "KUBERNETES_", "SLURM")):
            monkeypatch.delenv(name)
    monkeypatch.setenv("PATH", "")
    monkeypatch.setenv("HOSTNAME", "host-1")
    with stand_ins() as cloud:
        yield cloud
