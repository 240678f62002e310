"""Summaries of XSpace traces (`*.xplane.pb`), read without JAX, xprof or TensorFlow."""

from flax_profiling._profile.trace.summary import summarize_in_subprocess, summarize_trace
from flax_profiling._profile.trace.xspace import MAX_TRACE_BYTES, TraceError

__all__ = ["MAX_TRACE_BYTES", "TraceError", "summarize_in_subprocess", "summarize_trace"]
