import gc

import pytest


def pytest_configure(config):
    config.addinivalue_line("markers", "reads_failures: a failing layer's forward pass is read as a formula")
    # With torch, SymPy and JAX loaded, the collector's usual pace takes a tenth of the run.
    gc.set_threshold(50_000)


def pytest_runtest_protocol():
    """What earlier tests left in caches is set aside, so that no collection or search of the heap walks it again."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def _failures_stay_unread(request, monkeypatch):
    """Reading changes no verdict, and would add half a second to each of several hundred planted faults."""
    if not request.node.get_closest_marker("reads_failures"):
        monkeypatch.setattr("gradproof.checking.diagnose.api.read", lambda *given: None)


def pytest_itemcollected(item):
    """These tests check faulty layers on purpose, so the plugin's summary is left to checks/."""
    item.add_marker(pytest.mark.gradproof(ignore=True))
