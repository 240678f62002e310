"""Captures of the profiler."""
