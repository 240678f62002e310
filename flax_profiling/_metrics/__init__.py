"""Metrics, their sinks, and the small callbacks that make more of them."""
