"""The `device` and `dtype` arguments of tests.

They are parameters, not fixtures, and are supplied only where nothing else does: the names are common ones.
"""

from collections.abc import Sequence
from typing import Any

import pytest

from ..errors import UsageError
from ..settings import Settings

NO_DEVICE = "no {} device"
"""The reason with which a test is skipped."""


def marked(node: pytest.Item) -> dict[str, Any]:
    """The options of the `gradproof` marks on a test, its class and its module; the closest wins."""
    marks = reversed(list(node.iter_markers("gradproof")))
    return {name: value for mark in marks for name, value in mark.kwargs.items()}


class Matrix:
    def __init__(self, settings: Settings) -> None:
        self.settings = settings

    @pytest.hookimpl(trylast=True)
    def pytest_generate_tests(self, metafunc: pytest.Metafunc) -> None:
        # pytest has no public way to ask whether a fixture or an earlier parametrisation supplies a name.
        unsupplied = {"device", "dtype"}.intersection(metafunc.fixturenames).difference(metafunc._arg2fixturedefs)
        wanted = _wanted(metafunc.definition)
        if not unsupplied:
            return
        from ..checking.layers.pytorch import hardware

        if "device" in unsupplied:
            offered = list(dict.fromkeys([*self.settings.devices, *self.settings.require_devices]))
            kinds = wanted.get("devices", offered)
            devices = [name for name in offered if name in kinds or name.partition(":")[0] in kinds]
            present = {name: None if hardware.is_present(name) else NO_DEVICE.format(name) for name in devices}
            metafunc.parametrize("device", _cases({name: name for name in devices}, present, "device", kinds))
        if "dtype" in unsupplied:
            kinds = wanted.get("dtypes", list(self.settings.dtypes))
            dtypes = {name: hardware.dtype_named(name) for name in kinds if name in self.settings.dtypes}
            metafunc.parametrize("dtype", _cases(dtypes, {}, "dtype", kinds))


def _wanted(node: pytest.Item) -> dict[str, list[str]]:
    """The devices and dtypes that marks name, as strings or as torch's objects."""
    wanted = marked(node)
    wanted.pop("ignore", None)
    if any(mark.args for mark in node.iter_markers("gradproof")) or wanted.keys() - {"devices", "dtypes"}:
        pytest.fail(f"{node.nodeid}: the gradproof mark takes devices=, dtypes= and ignore=", pytrace=False)
    for name, values in wanted.items():
        if isinstance(values, list | tuple):
            wanted[name] = [str(value).removeprefix("torch.") for value in values]
    try:
        Settings().updated(wanted, f"{node.nodeid}: the gradproof mark")
    except UsageError as error:
        raise pytest.fail.Exception(str(error), pytrace=False) from None
    return wanted


def _cases(values: dict[str, Any], obstacles: dict[str, str | None], what: str, wanted: Sequence[str]) -> list[Any]:
    if not values:
        reason = f"the {what}s setting leaves out {', '.join(wanted)}"
        return [pytest.param(None, id=wanted[0], marks=pytest.mark.skip(reason=reason))]
    return [
        pytest.param(value, id=name, marks=[pytest.mark.skip(reason=why)] if (why := obstacles.get(name)) else [])
        for name, value in values.items()
    ]
