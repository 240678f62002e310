"""The run: hooks, step timing and recording."""
