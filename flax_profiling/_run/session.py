"""The parts of a live run. Each owns its own facts."""

from collections.abc import Callable
from dataclasses import dataclass

from flax_profiling._run.callback import RunInfo
from flax_profiling._run.cluster.cluster import Cluster
from flax_profiling._run.ownership import Ownership
from flax_profiling._run.recording.findings import Findings
from flax_profiling._run.recording.position import Position, Spans
from flax_profiling._run.recording.recorder import Recorder
from flax_profiling._run.recording.steps import Steps
from flax_profiling._run.settings import Settings
from flax_profiling._run.stop.stop import Stop
from flax_profiling._storage.workspace import Workspace


@dataclass(frozen=True, slots=True)
class Session:
    settings: Settings
    info: RunInfo
    now: Callable[[], float]
    workspace: Workspace
    cluster: Cluster
    ownership: Ownership
    position: Position
    spans: Spans
    stop: Stop
    steps: Steps
    recorder: Recorder
    findings: Findings
