"""Profiler backends."""
