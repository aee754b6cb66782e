"""A script as the one test of a run, so that its audit has the gate's reports."""

import runpy
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import pytest

from ..errors import GradientError, Inconclusive, UsageError


class Script:
    def __init__(self, args: Sequence[str], steps: int) -> None:
        self.args, self.steps = args, steps

    @pytest.hookimpl(tryfirst=True)
    def pytest_pycollect_makemodule(self, module_path: Path, parent: pytest.Collector) -> "_File":
        return _File.from_parent(parent, path=module_path, script=self)

    def run(self, path: Path) -> None:
        from ..checking.layers.pytorch.catching.steps import stopped_after

        with pytest.MonkeyPatch.context() as patches, stopped_after(self.steps):
            patches.setattr(sys, "argv", [str(path), *self.args])
            patches.syspath_prepend(path.parent)
            try:
                runpy.run_path(str(path), run_name="__main__")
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
        self.parent.script.run(self.path)

    def repr_failure(self, excinfo: pytest.ExceptionInfo[BaseException], style: Any = None) -> Any:
        if isinstance(excinfo.value, GradientError | Inconclusive | UsageError):
            return str(excinfo.value)
        excinfo.traceback = excinfo.traceback.cut(path=self.path)
        return excinfo.getrepr(style="short", tbfilter=False)

    def reportinfo(self) -> tuple[Path, None, str]:
        return self.path, None, self.path.name
