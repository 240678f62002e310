"""Managed runs in Google Cloud ML Diagnostics."""
