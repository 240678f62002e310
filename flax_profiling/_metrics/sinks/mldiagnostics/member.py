"""Ties a managed run to ours on every process: its captures, its port and its last phase."""

import socket
from collections.abc import Sequence

import jax

from flax_profiling._common.errors import describe, logger
from flax_profiling._job.log.layout import Event
from flax_profiling._metrics.sinks.mldiagnostics.managed import ManagedRun
from flax_profiling._run.callback import Builtin
from flax_profiling._run.environment import shutdown_seconds
from flax_profiling._run.run import Run
from flax_profiling._storage.backends import live_workspace

# The service calls no other port.
ON_DEMAND_PORT = 9999


class Member(Builtin):
    """It does not use the sink's thread, which may be stuck on metrics.

    The SDK's own tracer is not used. It calls the service from the training thread, swallows its
    failures, and gives two processes on one host the same file.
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
            self._managed.finish(self._phase, shutdown_seconds())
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
