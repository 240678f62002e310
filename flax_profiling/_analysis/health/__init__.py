"""Detectors that find trouble in the events of a run. None reads a clock or imports JAX."""
