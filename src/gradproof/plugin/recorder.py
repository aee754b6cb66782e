"""Collects the results that a test publishes, works out what the test did with each, and puts them on its report."""

import json
from collections.abc import Generator, Iterator
from dataclasses import asdict
from typing import Any

import pytest

from .. import results
from ..errors import FormulaError, GradientError, Inconclusive, UsageError
from ..settings import Settings
from .ledger import Entry, Stop, gravest
from .matrix import marked

Report = pytest.TestReport | pytest.CollectReport

_CAUGHT = "The test caught this and went on. If it is meant to happen, say so with pytest.raises or xfail."


def read(report: Report) -> tuple[list[Entry], Stop]:
    """What the recorder left on a report: its entries, and what it means if the report is a failure."""
    entries = [Entry.from_dict(entry) for entry in json.loads(getattr(report, "gradproof_entries", "[]"))]
    return entries, getattr(report, "gradproof_stop", "fail")


class Recorder:
    def __init__(self, settings: Settings, gating: bool, patches: pytest.MonkeyPatch) -> None:
        self.settings, self.gating, self.patches = settings, gating, patches
        self.pending: dict[tuple[str, ...], Entry] = {}
        self.watching = False
        results.listeners.append(self.record)

    def close(self) -> None:
        if self.record in results.listeners:
            results.listeners.remove(self.record)

    def record(self, result: results.Result) -> None:
        key = (result.layer, result.truth, result.dtype, result.device, result.verdict)
        self.pending.setdefault(key, Entry(result.layer, result, result.verdict)).add(result)
        if not result.passed and not self.watching:
            self.watch_raises()

    def take(self) -> list[Entry]:
        entries, self.pending = list(self.pending.values()), {}
        return entries

    def watch_raises(self) -> None:
        """No hook says that `pytest.raises` met an exception, so listen to the method that it asks."""
        matches = pytest.RaisesExc.matches

        def listening(context: Any, error: BaseException | None) -> bool:
            if matched := matches(context, error):
                self.expect(error)
            return matched

        self.patches.setattr(pytest.RaisesExc, "matches", listening)
        self.watching = True

    def expect(self, error: BaseException | None) -> None:
        met = {(leaf.result.layer, leaf.result.verdict) for leaf in _leaves(error) if isinstance(leaf, _VERDICTS)}
        for key, entry in list(self.pending.items()):
            if (entry.layer, entry.outcome) in met:
                entry.outcome = "expected"
                # Under a key of its own, so that a later failure of the same layer is not excused with it.
                self.pending[*key, str(len(self.pending))] = self.pending.pop(key)

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_setup(self) -> None:
        """A gate gives the same verdict each time, also on `torch.randn(...)`. Fixtures may seed again."""
        if self.gating:
            from ..checking.layers.pytorch.hardware import seed_generators

            seed_generators(self.settings.seed)

    def pytest_collectstart(self, collector: pytest.Collector) -> None:
        if isinstance(collector, pytest.Module):  # It may draw values as it is imported.
            self.pytest_runtest_setup()

    @pytest.hookimpl(wrapper=True)
    def pytest_make_collect_report(
        self, collector: pytest.Collector
    ) -> Generator[None, pytest.CollectReport, pytest.CollectReport]:
        report = yield
        if report.failed:
            entries = self.take()
            stops: list[Stop] = [entry.result.verdict for entry in entries if entry.result.verdict != "pass"]
            _attach(report, entries, gravest(stops) or "error", collector)
        return report

    # Outermost, so that xfail marks and unittest's outcomes have been applied.
    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item, call: pytest.CallInfo[None]
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        if not (self.pending or report.failed):
            return report
        entries = self.take()
        if marked(item).get("ignore"):
            entries = []
        errors = list(_leaves(call.excinfo.value)) if call.excinfo else []
        stop = gravest(_stop_for(error, call.when) for error in errors) or "fail"
        self.settle(entries, item, report, errors)

        open_ = [entry for entry in entries if entry.outcome in ("fail", "inconclusive")]
        stopping = [entry for entry in open_ if entry.outcome == "fail" or not self.settings.allow_inconclusive]
        wrong = any(entry.outcome == "fail" for entry in open_)
        if report.failed and wrong:
            stop = "fail"
        elif report.failed and stop == "inconclusive" and self.settings.allow_inconclusive:
            report.outcome = "skipped"
            report.longrepr = (str(item.path), (item.location[1] or 0) + 1, "inconclusive, which the settings allow")
        elif not report.failed and stopping and self.gating:
            stop, report.outcome = "fail" if wrong else "inconclusive", "failed"
            report.longrepr = "\n".join([*(str(entry.result) for entry in stopping), _CAUGHT])
        _attach(report, entries, stop, item)
        item.user_properties += [("gradproof", f"{e.outcome}: {str(e.result).splitlines()[0]}") for e in entries]
        return report

    def settle(
        self, entries: list[Entry], item: pytest.Item, report: pytest.TestReport, errors: list[BaseException]
    ) -> None:
        """Give each result that is not a pass the outcome that says what the test did with it."""
        raised = {(error.result.layer, error.result.verdict) for error in errors if isinstance(error, _VERDICTS)}
        decided = {entry.layer for entry in entries if entry.result.verdict != "inconclusive"}
        for entry in entries:
            if entry.outcome not in ("fail", "inconclusive"):
                continue
            caught = (entry.layer, entry.outcome) not in raised
            if report.skipped and hasattr(report, "wasxfail"):
                entry.outcome, entry.reason = "xfail", report.wasxfail
            elif caught and _asserts_raises(item):
                entry.outcome = "expected"
            elif caught and entry.outcome == "inconclusive" and entry.layer in decided:
                entry.outcome = "set aside"
            elif caught and entry.outcome == "fail" and not (self.gating or report.failed):
                entry.outcome = "caught"


_VERDICTS = (GradientError, Inconclusive)


def _leaves(error: BaseException | None) -> Iterator[BaseException]:
    if isinstance(error, BaseExceptionGroup):
        for inner in error.exceptions:
            yield from _leaves(inner)
    elif error is not None:
        yield error


def _stop_for(error: BaseException, phase: str) -> Stop:
    if isinstance(error, Inconclusive):
        return "inconclusive"
    if isinstance(error, UsageError | FormulaError) or (phase != "call" and not isinstance(error, AssertionError)):
        return "error"
    return "fail"


def _asserts_raises(item: pytest.Item) -> bool:
    """Whether the test calls unittest's `assertRaises`, which leaves no other trace."""
    code = getattr(getattr(item, "function", None), "__code__", None)
    return code is not None and any(name.startswith("assertRaises") for name in code.co_names)


def _attach(report: Report, entries: list[Entry], stop: Stop, node: pytest.Item | pytest.Collector) -> None:
    line = node.location[1] if isinstance(node, pytest.Item) else None
    for entry in entries:
        entry.test, entry.file, entry.line = node.nodeid, str(node.path), None if line is None else line + 1
        if entry.layer in ("<lambda>", "partial"):  # These would put unrelated layers on one line.
            entry.layer += f" in {node.name.partition('[')[0]}"
    # As text, since xdist sends only built-in types, and a margin may be a NumPy number.
    encoded = json.dumps([asdict(entry) for entry in entries], default=float)
    vars(report).update(gradproof_entries=encoded, gradproof_stop=stop)
