"""Saves and restores the training state with Orbax."""
