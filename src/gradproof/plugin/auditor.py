"""`--gradproof-audit`: each test runs as it is, and then the backward passes that it called are checked."""

import sys
from collections.abc import Generator

import pytest

from ..errors import UsageError
from ..settings import Settings
from .ledger import Entry, Ledger
from .matrix import marked


class Auditor:
    def __init__(self, explore: bool, prove: bool) -> None:
        from ..checking.audit.api import Audit

        self.audit = Audit(None, None, explore, prove)

    def pytest_sessionstart(self, session: pytest.Session) -> None:
        session.config.add_cleanup(self.audit.recording.__enter__().__exit__)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtestloop(self) -> Generator[None, object, object]:
        returned = yield
        self.audit.check_new_calls(raising=False)  # Those that no test took over.
        return returned

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_call(self, item: pytest.Item) -> Generator[None, object, object]:
        """The checks run before the test's fixtures end. A test's own failure comes before theirs."""
        __tracebackhide__ = True
        recording, is_ignored = self.audit.recording, bool(marked(item).get("ignore"))
        recording.is_paused, has_passed = is_ignored, False
        try:
            returned = yield
            has_passed = True
            return returned
        finally:
            recording.is_paused = False
            if not (is_ignored or isinstance(sys.exception(), KeyboardInterrupt)):
                self.audit.check_new_calls(raising=has_passed)

    def report(self, ledger: Ledger) -> None:
        ledger.left_out |= dict.fromkeys(f"not checked: {what}: {why}" for what, why in self.audit.not_checked.items())
        ledger.called |= dict.fromkeys(op.full_name for op in self.audit.recording.counts)


def list_uncalled(packages: list[str], ledger: Ledger, settings: Settings) -> None:
    from ..checking.audit.calls import undecided
    from ..checking.audit.packages import ops_in

    for package in packages:
        try:
            ops, unreadable = ops_in(package)
        except UsageError as error:
            ledger.problems[str(error)] = "error"
            continue
        ledger.left_out |= dict.fromkeys(f"not checked: the ops of {name}: {why}" for name, why in unreadable.items())
        for op in (op for op in ops if op.full_name not in ledger.called):
            if why := op.entry_in(settings.ops).get("skip"):
                ledger.left_out[f"not checked: {op.name}: {why}"] = None
                continue
            result = undecided(op.name, f"backward at {op.place}", "nothing called it")
            ledger.entries.append(Entry(op.name, result, "inconclusive"))
            ledger.left_out[f"not checked: {op.name}: nothing called it; backward at {op.place}"] = None
            if not settings.allow_inconclusive:
                ledger.problems[f"some ops of {package} were never called"] = "inconclusive"
