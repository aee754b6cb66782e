"""What no test's report can tell: tests and files that were left out, and checks that ended outside any test."""

import ast
import os
import re
import sys
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import pytest

from .. import attempts
from .ledger import Ledger
from .recorder import Recorder

_HAS_TESTS = re.compile(r"^\s*(async\s+)?def test", re.MULTILINE)
_CHECKS = re.compile(r"gradproof.*\b(check|explore|prove|audit)\(", re.DOTALL)
_KEY = "gradproof_loose_ends"


class LooseEnds:
    """Runs where the tests do. Under xdist, each worker sends its ledger to the controller's."""

    def __init__(self, config: pytest.Config, recorder: Recorder) -> None:
        self.config, self.recorder, self.ledger = config, recorder, Ledger()
        self.sources: list[Callable[[Ledger], None]] = []
        """Each adds what it knows to the ledger, once the tests have run."""
        self._modules: set[Path] = set()
        self._collected: list[pytest.Item] = []
        self._has_collected = False

    def pytest_collectstart(self, collector: pytest.Collector) -> None:
        self._has_collected = True
        if isinstance(collector, pytest.File):
            self._modules.add(collector.path.resolve())

    def pytest_itemcollected(self, item: pytest.Item) -> None:
        self._collected.append(item)

    def pytest_collection_finish(self, session: pytest.Session) -> None:
        if count := len(set(self._collected).difference(session.items)):
            self.ledger.not_run["deselected"] = count

    def pytest_warning_recorded(self, warning_message: Any) -> None:
        if isinstance(warning_message.message, pytest.PytestCollectionWarning):
            self.ledger.left_out[f"not run: {warning_message.message}"] = None

    @pytest.hookimpl(tryfirst=True)
    def pytest_sessionfinish(self) -> None:
        ledger, gating = self.ledger, self.recorder.gating
        self.recorder.put_aside()
        entries, lost = self.recorder.outside, self.recorder.lost_outside
        ledger.entries += entries
        if gating:
            ledger.problems |= dict.fromkeys(lost, "error")
            for outcome in {entry.outcome for entry in entries}:
                if outcome == "fail" or (outcome == "inconclusive" and not self.recorder.settings.allow_inconclusive):
                    ledger.problems["a check did not pass outside any test that finished"] = outcome
            for begun in attempts.under_way:
                ledger.problems[f"the check of {begun.layer} had not ended when the tests did"] = "inconclusive"
            for place in (
                (*map(os.path.relpath, self._uncollected()), *self._passed_over()) if self._has_collected else ()
            ):
                ledger.left_out[f"not run: {place}: pytest did not collect it"] = None
        if self.config.option.gradproof_audit and self._has_collected and not self._collected:
            for file in (given for given in self.config.args if given.endswith(".py")):
                ledger.left_out[f"{file} has no tests; to audit a script, use: gradproof audit --run {file}"] = None
        for source in self.sources:
            source(ledger)
        if (output := getattr(self.config, "workeroutput", None)) is not None:
            output[_KEY] = ledger.to_text()

    @pytest.hookimpl(optionalhook=True)
    def pytest_testnodedown(self, node: Any) -> None:
        if text := getattr(node, "workeroutput", {}).get(_KEY):
            self.ledger.join(Ledger.from_text(text))

    def _passed_over(self) -> Iterator[str]:
        """Tests in a collected file that a later one of the same name hides, or whose class is not named Test."""
        if any("::" in given for given in self.config.args):
            return
        distinct = {
            (item.path.resolve(), getattr(item, "originalname", item.name), item.parent) for item in self._collected
        }
        found = Counter((file, name) for file, name, _ in distinct)
        for file in sorted({file for file, _ in found if file.suffix == ".py"}):
            tree = ast.parse(file.read_bytes())
            bodies = [tree.body, *(node.body for node in ast.walk(tree) if isinstance(node, ast.ClassDef))]
            defined = Counter(node.name for body in bodies for node in body if isinstance(node, ast.FunctionDef))
            for name in (name for name in defined if name.startswith("test_") and defined[name] > found[file, name]):
                yield f"{os.path.relpath(file)}::{name}"

    def _uncollected(self) -> Iterator[Path]:
        """Files with tests, and those with checks that nothing imported."""
        imported = {getattr(module, "__dict__", {}).get("__file__") for module in list(sys.modules.values())}
        for given in self.config.args:
            for folder, inner, names in os.walk((self.config.invocation_params.dir / given).resolve()):
                inner[:] = sorted(name for name in inner if not name.startswith(".") and "pyvenv.cfg" not in names)
                for file in (Path(folder, name) for name in sorted(names) if name.endswith(".py")):
                    if file.resolve() in self._modules or file.name == "conftest.py" or not file.is_file():
                        continue
                    text = file.read_text("utf-8", "replace")
                    if _HAS_TESTS.search(text) or (_CHECKS.search(text) and str(file) not in imported):
                        yield file
