"""Follows each check that a test begins, works out what the test did with its end, and puts that on the report."""

import json
from collections.abc import Generator, Hashable, Sequence
from dataclasses import asdict
from typing import NamedTuple

import pytest

from .. import attempts, results
from ..attempts import Attempt
from ..errors import FormulaError, GradientError, Inconclusive, UsageError
from ..results import Result
from ..settings import Settings
from .expectations import Expectations, leaves
from .ledger import Entry, Outcome, Stop, gravest
from .matrix import marked

Report = pytest.TestReport | pytest.CollectReport

ALLOWED = "the rest of it, after an inconclusive check that the settings allow"
_CAUGHT = "The test caught this and went on. If it is meant to happen, say so with pytest.raises or xfail."
_VERDICTS = (GradientError, Inconclusive)


def read(report: Report) -> tuple[list[Entry], Stop | None]:
    """What the recorder left on a report: its entries, and what it means if the report was a failure then."""
    entries = [Entry.from_dict(entry) for entry in json.loads(getattr(report, "gradproof_entries", "[]"))]
    return entries, getattr(report, "gradproof_stop", None)


class Published(NamedTuple):
    result: Result
    attempt: Attempt | None

    @property
    def identity(self) -> Hashable:
        return self.result.layer, self.attempt and self.attempt.identity

    def is_among(self, errors: Sequence[BaseException]) -> bool:
        own = self.attempt and self.attempt.error
        return any(error is own or getattr(error, "result", None) is self.result for error in errors)


class Recorder:
    def __init__(self, settings: Settings, gating: bool, seeding: bool) -> None:
        self.settings, self.gating, self.seeding = settings, gating, seeding
        self.published: list[Published] = []
        self.broken: list[Attempt] = []
        """Those that raised without a verdict."""
        self.outside: list[Entry] = []
        self.lost_outside: list[str] = []
        self.expectations = Expectations()
        self.is_ignoring = False
        """Whether the running test's results count for nothing. Finding what it expects searches the whole heap."""
        results.listeners.append(self.record)
        attempts.on_error.append(self.record_error)

    def close(self) -> None:
        if self.record in results.listeners:
            results.listeners.remove(self.record)
        attempts.on_error.remove(self.record_error)

    def record(self, result: Result) -> None:
        self.published.append(Published(result, attempts.current.get()))
        if not (result.passed or self.is_ignoring):
            self.expectations.look()

    def record_error(self, attempt: Attempt) -> None:
        if not isinstance(attempt.error, _VERDICTS):
            self.broken.append(attempt)
            self.expectations.look()

    def take(self, raised: Sequence[BaseException] = (), xfail: str | None = None) -> tuple[list[Entry], list[str]]:
        """What has ended since the last time: entries, and the errors that nobody expected or let through."""
        published, broken, self.published, self.broken = self.published, self.broken, [], []
        expected = self.expectations.met()
        decided = {each.identity for each in published if each.result.verdict != "inconclusive"}
        entries: dict[Hashable, Entry] = {}
        for each in published:
            result = each.result
            outcome: Outcome = result.verdict
            if not result.passed and each.is_among(expected):
                outcome = "expected"
            elif not result.passed and xfail is not None:
                outcome = "xfail"
            elif outcome == "inconclusive" and not each.is_among(raised) and each.identity in decided:
                outcome = "set aside"
            key = (result.layer, result.truth, result.dtype, result.device, result.verdict, outcome)
            entries.setdefault(key, Entry(result.layer, result, outcome, reason=xfail or "")).add(result)
        lost = [each for each in broken if not any(each.error is error for error in (*expected, *raised))]
        texts = (f"the check of {each.layer} raised {type(each.error).__name__}: {each.error}" for each in lost)
        return list(entries.values()), list(dict.fromkeys(texts))

    def put_aside(self) -> None:
        """What has ended belongs to no test, so the marks of the next one must not excuse it."""
        entries, lost = self.take()
        self.outside += entries
        self.lost_outside += lost

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_setup(self) -> None:
        """A gate gives the same verdict each time, also on `torch.randn(...)`. Fixtures may seed again."""
        if self.seeding:
            from ..checking.layers.pytorch.hardware import seed_generators

            seed_generators(self.settings.seed)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_call(self, item: pytest.Item) -> Generator[None, None, None]:
        self.is_ignoring = bool(marked(item).get("ignore"))
        try:
            return (yield)
        finally:
            self.is_ignoring = False

    def pytest_collectstart(self, collector: pytest.Collector) -> None:
        if isinstance(collector, pytest.Module):  # It may draw values as it is imported.
            self.pytest_runtest_setup()

    @pytest.hookimpl(wrapper=True)
    def pytest_make_collect_report(
        self, collector: pytest.Collector
    ) -> Generator[None, pytest.CollectReport, pytest.CollectReport]:
        report = yield
        if report.failed:
            entries, _ = self.take()
            stops: list[Stop] = [entry.result.verdict for entry in entries if entry.result.verdict != "pass"]
            _attach(report, entries, gravest(stops) or "error", collector)
        else:
            self.put_aside()
        return report

    # Outermost, so that xfail marks and unittest's outcomes have been applied.
    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item, call: pytest.CallInfo[None]
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        if not (self.published or self.broken or report.failed):
            return report
        errors = list(leaves(call.excinfo.value)) if call.excinfo else []
        entries, lost = self.take(errors, getattr(report, "wasxfail", None) if report.skipped else None)
        if marked(item).get("ignore"):
            entries, lost = [], []
        if not (self.gating or report.failed):
            for entry in (entry for entry in entries if entry.outcome == "fail"):
                entry.outcome = "caught"
        stop = self.settle(report, [_stop_for(error, call.when) for error in errors], entries, lost, item)
        _attach(report, entries, stop, item)
        item.user_properties += [("gradproof", f"{e.outcome}: {str(e.result).splitlines()[0]}") for e in entries]
        return report

    def settle(
        self, report: pytest.TestReport, raised: list[Stop], entries: list[Entry], lost: list[str], item: pytest.Item
    ) -> Stop | None:
        """Fail a test in which a check did not end well, and skip one that only met an allowed inconclusive one."""
        ill: list[tuple[Stop, str]] = [("error", text) for text in lost if self.gating and not report.skipped]
        for entry in entries:
            if entry.outcome == "fail" or (entry.outcome == "inconclusive" and not self.settings.allow_inconclusive):
                ill.append((entry.outcome, str(entry.result)))
        if not (report.failed or (ill and self.gating)):
            return None
        stop = gravest([*((raised or ["fail"]) if report.failed else ()), *(stop for stop, _ in ill)])
        if not report.failed:
            report.outcome, report.longrepr = "failed", "\n".join([*(text for _, text in ill), _CAUGHT])
        elif stop == "inconclusive" and self.settings.allow_inconclusive:
            report.outcome, report.longrepr = "skipped", (str(item.path), (item.location[1] or 0) + 1, ALLOWED)
        return stop


def _stop_for(error: BaseException, phase: str) -> Stop:
    if isinstance(error, Inconclusive):
        return "inconclusive"
    if isinstance(error, UsageError | FormulaError) or (phase != "call" and not isinstance(error, AssertionError)):
        return "error"
    return "fail"


def _attach(report: Report, entries: list[Entry], stop: Stop | None, node: pytest.Item | pytest.Collector) -> None:
    line = node.location[1] if isinstance(node, pytest.Item) else None
    for entry in entries:
        entry.test, entry.file, entry.line = node.nodeid, str(node.path), None if line is None else line + 1
        if entry.layer in ("<lambda>", "partial"):  # These would put unrelated layers on one line.
            entry.layer += f" in {node.name.partition('[')[0]}"
    # As text, since xdist sends only built-in types, and a margin may be a NumPy number.
    encoded = json.dumps([asdict(entry) for entry in entries], default=float)
    vars(report).update(gradproof_entries=encoded, gradproof_stop=stop)
