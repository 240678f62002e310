"""Reads the compiled step, and finds the waste that shows in it."""
