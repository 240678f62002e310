"""Finds the host work that keeps the device idle, and says what removing it would gain."""
