"""For tests that plant secrets, and for those that a developer's own would disturb."""

import os

import pytest

from flax_profiling._common import secrets
from flax_profiling._common.redact import redact_config


@pytest.fixture
def no_secrets(monkeypatch):
    """None in the environment, and none remembered from another test."""
    monkeypatch.setattr(secrets, "_remembered", set())
    for name, value in redact_config(dict(os.environ)).items():
        if secrets.REDACTED in value:
            monkeypatch.delenv(name, raising=False)
    secrets._remembered.clear()
