"""Profiler windows, metrics and goodput for JAX training loops, as callbacks."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from flax_profiling._callbacks.checkpoint.callback import (
        CheckpointCallback as CheckpointCallback,
    )
    from flax_profiling._callbacks.evaluate import EvalCallback as EvalCallback
    from flax_profiling._callbacks.goodput import GoodputCallback as GoodputCallback
    from flax_profiling._callbacks.metrics import MetricsCallback as MetricsCallback
    from flax_profiling._callbacks.profile.callback import ProfileCallback as ProfileCallback
    from flax_profiling._callbacks.profile.delivery import Capture as Capture
    from flax_profiling._callbacks.progress import ProgressCallback as ProgressCallback
    from flax_profiling._common.errors import ProfilerError as ProfilerError
    from flax_profiling._diagnosis.callback import HealthCallback as HealthCallback
    from flax_profiling._engine.callback import Activity as Activity
    from flax_profiling._engine.callback import Callback as Callback
    from flax_profiling._engine.callback import RunInfo as RunInfo
    from flax_profiling._engine.callback import Step as Step
    from flax_profiling._engine.media.values import Histogram as Histogram
    from flax_profiling._engine.media.values import Image as Image
    from flax_profiling._engine.media.values import Text as Text
    from flax_profiling._engine.run import Run as Run
    from flax_profiling._from_config.callbacks import callbacks_from_config as callbacks_from_config
    from flax_profiling._job import Job as Job
    from flax_profiling._job import load_job as load_job
    from flax_profiling._sinks.base import Sink as Sink
    from flax_profiling._sinks.clu import CluSink as CluSink
    from flax_profiling._sinks.jsonl import JsonlSink as JsonlSink
    from flax_profiling._sinks.mldiagnostics.sink import MLDiagnosticsSink as MLDiagnosticsSink
    from flax_profiling._sinks.mlflow import MLflowSink as MLflowSink
    from flax_profiling._sinks.tensorboard import TensorBoardSink as TensorBoardSink
    from flax_profiling._sinks.wandb import WandbSink as WandbSink
    from flax_profiling._trainer import FitResult as FitResult
    from flax_profiling._trainer import Trainer as Trainer

# Each name is imported when first used, so that reading a job never imports JAX.
_MODULES = {
    "Activity": "_engine.callback",
    "Callback": "_engine.callback",
    "Capture": "_callbacks.profile.delivery",
    "CheckpointCallback": "_callbacks.checkpoint.callback",
    "CluSink": "_sinks.clu",
    "EvalCallback": "_callbacks.evaluate",
    "FitResult": "_trainer",
    "GoodputCallback": "_callbacks.goodput",
    "HealthCallback": "_diagnosis.callback",
    "Histogram": "_engine.media.values",
    "Image": "_engine.media.values",
    "Job": "_job",
    "JsonlSink": "_sinks.jsonl",
    "MLDiagnosticsSink": "_sinks.mldiagnostics.sink",
    "MLflowSink": "_sinks.mlflow",
    "MetricsCallback": "_callbacks.metrics",
    "ProfileCallback": "_callbacks.profile.callback",
    "ProfilerError": "_common.errors",
    "ProgressCallback": "_callbacks.progress",
    "Run": "_engine.run",
    "RunInfo": "_engine.callback",
    "Sink": "_sinks.base",
    "Step": "_engine.callback",
    "TensorBoardSink": "_sinks.tensorboard",
    "Text": "_engine.media.values",
    "Trainer": "_trainer",
    "WandbSink": "_sinks.wandb",
    "callbacks_from_config": "_from_config.callbacks",
    "load_job": "_job",
}
__all__ = sorted(_MODULES)  # noqa: PLE0605


def __dir__() -> list[str]:
    return __all__


if not TYPE_CHECKING:  # A type checker would take any misspelt name for a valid one.

    def __getattr__(name: str) -> Any:
        if name not in _MODULES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        value = getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)
        globals()[name] = value
        return value
