"""A script as the one test of a run, so that its audit has the gate's reports."""

import sys
from collections.abc import Iterable, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any, cast

import pytest

from ..errors import GradientError, Inconclusive, UsageError
from . import GATE
from .gate import Gate
from .summary import counted


class Script:
    def __init__(self, args: Sequence[str], steps: int) -> None:
        self.args, self.steps = args, steps

    @pytest.hookimpl(tryfirst=True)
    def pytest_pycollect_makemodule(self, module_path: Path, parent: pytest.Collector) -> "_File":
        return _File.from_parent(parent, path=module_path, script=self)

    def run(self, item: pytest.Item) -> None:
        from ..checking.layers.pytorch.catching.steps import Enough, stopping_after

        path, patches, main = item.path, pytest.MonkeyPatch(), ModuleType("__main__")
        item.addfinalizer(patches.undo)  # The checks come first, and the ops may look for the script's own names.
        patches.setattr(sys, "argv", [str(path), *self.args])
        patches.setitem(sys.modules, "__main__", main)
        patches.syspath_prepend(path.parent)
        main.__file__ = str(path)
        try:
            with stopping_after(self.steps):
                exec(compile(path.read_bytes(), path, "exec"), vars(main))
        except Enough:
            rest = f"not run: the rest of {path.name}, after {counted(self.steps, 'step')}; see --steps"
            cast(Gate, item.config.pluginmanager.get_plugin(GATE)).ledger.left_out[rest] = None
        except SystemExit as leaving:
            if leaving.code:
                raise UsageError(f"{path.name} exited with {leaving.code!r}") from None


class _File(pytest.File):
    def __init__(self, *, script: Script, **node: Any) -> None:
        super().__init__(**node)
        self.script = script

    def collect(self) -> Iterable[pytest.Item]:
        yield _Run.from_parent(self, name="run")


class _Run(pytest.Item):
    def runtest(self) -> None:
        assert isinstance(self.parent, _File)
        self.parent.script.run(self)

    def repr_failure(self, excinfo: pytest.ExceptionInfo[BaseException], style: Any = None) -> Any:
        if isinstance(excinfo.value, GradientError | Inconclusive | UsageError):
            return str(excinfo.value)
        excinfo.traceback = excinfo.traceback.cut(path=self.path)
        return excinfo.getrepr(style="short", tbfilter=False)

    def reportinfo(self) -> tuple[Path, None, str]:
        return self.path, None, self.path.name
