"""Import the fixture to fail each test of a module in which the library reports its own bug."""

import pytest


@pytest.fixture(autouse=True)
def no_internal_error(caplog):
    yield
    assert not [r for r in caplog.get_records("call") if "report this as a bug" in r.getMessage()]
