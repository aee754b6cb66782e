"""The `device` and `dtype` arguments of tests.

The names are common ones. So they are parameters, not fixtures, and are supplied only in a project that uses gradproof,
where nothing else does.
"""

import os
import sys
from collections.abc import Generator, Sequence
from pathlib import Path
from typing import Any

import pytest

from ..errors import UsageError
from ..settings import Settings

NO_DEVICE = "no {} device"
"""The reason with which a test is skipped."""
_FIXTURE = type(pytest.fixture(len))


def marked(node: pytest.Item) -> dict[str, Any]:
    """The options of the `gradproof` marks on a test, its class and its module; the closest wins."""
    marks = reversed(list(node.iter_markers("gradproof")))
    return {name: value for mark in marks for name, value in mark.kwargs.items()}


class Matrix:
    def __init__(self, config: pytest.Config, settings: Settings, is_asked_for: bool) -> None:
        self.config, self.settings, self._is_asked_for = config, settings, is_asked_for
        self._read: set[str] = set()

    # Outermost, so that every other parametrisation has been made.
    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_generate_tests(self, metafunc: pytest.Metafunc) -> Generator[None, object, object]:
        others = yield
        wanted, names = _wanted(metafunc.definition), {"device", "dtype"}.intersection(metafunc.fixturenames)
        if names and (metafunc.definition.get_closest_marker("gradproof") or self._is_related()):
            self._supply(metafunc, names - self._fixtures(metafunc), wanted)
        return others

    def _is_related(self) -> bool:
        """Whether any of the project's own code that is loaded mentions gradproof."""
        root = f"{self.config.rootpath}{os.sep}"
        for module in () if self._is_asked_for else list(sys.modules.values()):
            file = str(getattr(module, "__dict__", {}).get("__file__"))
            if (
                file.startswith(root)
                and file.endswith(".py")
                and "site-packages" not in file
                and file not in self._read
            ):
                self._read.add(file)
                self._is_asked_for |= Path(file).is_file() and b"gradproof" in Path(file).read_bytes()
        return self._is_asked_for

    def _fixtures(self, metafunc: pytest.Metafunc) -> set[str]:
        """The names of those that the test can see."""
        holders: list[object] = [metafunc.module]
        for node in metafunc.definition.listchain():
            holders += node.obj.__mro__ if isinstance(node, pytest.Class) else ()
        for plugin in self.config.pluginmanager.get_plugins():
            file = Path(getattr(plugin, "__file__", None) or "")
            if file.name != "conftest.py" or metafunc.definition.path.is_relative_to(file.parent):
                holders += [plugin, type(plugin)]
        held = (each for holder in holders for each in getattr(holder, "__dict__", {}).values())
        return {each.name for each in held if type(each) is _FIXTURE}

    def _supply(self, metafunc: pytest.Metafunc, unsupplied: set[str], wanted: dict[str, list[str]]) -> None:
        if not unsupplied:
            return
        from ..checking.layers.pytorch import hardware

        if "device" in unsupplied:
            offered = list(dict.fromkeys([*self.settings.devices, *self.settings.require_devices]))
            kinds = wanted.get("devices", offered)
            devices = [name for name in offered if name in kinds or name.partition(":")[0] in kinds]
            present = {name: None if hardware.is_present(name) else NO_DEVICE.format(name) for name in devices}
            _parametrize(metafunc, "device", _cases({name: name for name in devices}, present, "device", kinds))
        if "dtype" in unsupplied:
            kinds = wanted.get("dtypes", list(self.settings.dtypes))
            dtypes = {name: hardware.dtype_named(name) for name in kinds if name in self.settings.dtypes}
            _parametrize(metafunc, "dtype", _cases(dtypes, {}, "dtype", kinds))


def _parametrize(metafunc: pytest.Metafunc, name: str, cases: list[Any]) -> None:
    try:
        metafunc.parametrize(name, cases)
    except (ValueError, pytest.Collector.CollectError) as error:  # Only so does pytest say that the name is taken.
        if "duplicate" not in str(error):
            raise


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
