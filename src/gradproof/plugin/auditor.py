"""`--gradproof-audit`: each test runs as it is, and then the backward passes that it called are checked."""

from collections.abc import Generator

import pytest

from ..errors import UsageError
from ..settings import Settings
from .ledger import Entry, Ledger
from .matrix import marked


class Auditor:
    def __init__(self, explore: bool) -> None:
        from ..checking.audit.api import Audit

        self.audit = Audit(None, None, explore)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtestloop(self) -> Generator[None, object, object]:
        with self.audit.recording:
            return (yield)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_call(self, item: pytest.Item) -> Generator[None, object, object]:
        """The checks run before the test's fixtures end. A test's own failure comes before theirs."""
        __tracebackhide__ = True
        try:
            returned = yield
        except (Exception, pytest.fail.Exception, pytest.skip.Exception):
            self._check(item, raising=False)
            raise
        self._check(item, raising=True)
        return returned

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_teardown(self, item: pytest.Item) -> Generator[None, object, object]:
        return (yield from self.pytest_runtest_call(item))

    def _check(self, item: pytest.Item, raising: bool) -> None:
        __tracebackhide__ = True
        if marked(item).get("ignore"):
            self.audit.recording.forget()
        else:
            self.audit.check_new_calls(raising)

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
