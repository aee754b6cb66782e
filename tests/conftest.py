import pytest


def pytest_itemcollected(item):
    """These tests check faulty layers on purpose, so the plugin's summary is left to checks/."""
    item.add_marker(pytest.mark.gradproof(ignore=True))
