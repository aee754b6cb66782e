import logging

import pytest


@pytest.fixture(autouse=True)
def diagnosis_does_not_crash(caplog):
    """It keeps its own errors from the user, so look for them in the log."""
    caplog.set_level(logging.DEBUG, "gradproof.checking.diagnose")
    yield
    assert not [record for record in caplog.get_records("call") if record.name.startswith("gradproof")]
