"""Reads the reports of a run into a ledger, decides, and writes the summary wherever it is wanted."""

import json
from pathlib import Path

import pytest

from .. import github
from ..settings import Settings
from . import summary
from .auditor import list_uncalled
from .ledger import Ledger, gravest
from .loose_ends import LooseEnds
from .matrix import NO_DEVICE
from .recorder import Report, read

_LISTS_ONLY = ("collectonly", "setuponly", "setupplan", "showfixtures", "show_fixtures_per_test", "cacheshow")
_ENDED_NORMALLY = (pytest.ExitCode.OK, pytest.ExitCode.TESTS_FAILED, pytest.ExitCode.NO_TESTS_COLLECTED)


class Gate:
    def __init__(self, config: pytest.Config, settings: Settings, gating: bool, loose: LooseEnds) -> None:
        self.config, self.settings, self.gating, self.loose = config, settings, gating, loose
        self.ledger = Ledger()
        self.interrupted = False
        self.decided = False
        """False for a run that has nothing to do with gradproof, or that only lists tests."""
        self.json = _prepared(config.invocation_params.dir / name) if (name := config.option.gradproof_json) else None

    def pytest_runtest_logreport(self, report: Report) -> None:
        entries, stop = read(report)
        self.ledger.entries += entries
        if report.failed:
            # pytest fails a test for its subtests after the recorder has seen it pass.
            stops = filter(None, (stop, self.ledger.stopped.get(report.nodeid)))
            self.ledger.stopped[report.nodeid] = gravest(stops) or "fail"
        elif report.skipped and isinstance(report.longrepr, tuple):
            self.ledger.not_run[report.longrepr[2].removeprefix("Skipped: ")] += 1
        elif report.skipped and not any(entry.outcome == "xfail" for entry in entries):
            self.ledger.not_run[f"xfail: {getattr(report, 'wasxfail', '') or 'no reason given'}"] += 1

    def pytest_collectreport(self, report: Report) -> None:
        self.pytest_runtest_logreport(report)

    def pytest_keyboard_interrupt(self) -> None:
        self.interrupted = self.gating  # Also called for `pytest.exit`, which may claim success.

    def pytest_sessionfinish(self, session: pytest.Session, exitstatus: int) -> None:
        ledger, option = self.ledger, self.config.option
        ledger.join(self.loose.ledger)
        missing = {device: ledger.not_run[NO_DEVICE.format(device)] for device in self.settings.require_devices}
        concerned = self.gating or self.json or option.gradproof_require_devices or ledger.entries
        if not (concerned or any(missing.values())) or any(getattr(option, name, None) for name in _LISTS_ONLY):
            return
        self.decided = True
        if option.gradproof_package and exitstatus in _ENDED_NORMALLY:
            list_uncalled(option.gradproof_package, ledger, self.settings)

        if exitstatus == pytest.ExitCode.USAGE_ERROR:
            ledger.problems["pytest could not run as asked"] = "error"
        elif (self.interrupted or exitstatus not in _ENDED_NORMALLY) and not ledger.stopped:
            ledger.problems["the run did not finish"] = "inconclusive"
        elif exitstatus == pytest.ExitCode.TESTS_FAILED and not ledger.stopped:
            ledger.problems["another pytest plugin failed the run"] = "fail"
        if not ledger.stopped and not ledger.problems:
            if self.gating and not ledger.having("pass"):
                why = "no hand-written backward pass" if option.gradproof_audit else "no gp.check or gp.explore"
                ledger.problems[f"nothing was checked: {why} passed"] = "inconclusive"
            for device in self.settings.require_devices:
                if not ledger.passed_on(device):
                    why = "is missing" if missing[device] else "had no check pass on it"
                    ledger.problems[f"the required device {device} {why}"] = "inconclusive"
        if ledger.problems and exitstatus == pytest.ExitCode.OK:
            session.exitstatus = pytest.ExitCode.TESTS_FAILED

        if self.json:
            text = json.dumps({"seed": self.settings.seed, "effort": self.settings.effort, **ledger.to_dict()})
            strict = json.loads(text, parse_constant=lambda _: None)  # JSON has no NaN or Infinity.
            self.json.write_text(json.dumps(strict, indent=1) + "\n")
        if github.is_running():
            github.add_to_summary(summary.markdown(ledger, self.settings))

    def pytest_terminal_summary(self, terminalreporter: pytest.TerminalReporter) -> None:
        if not self.decided:
            return
        terminalreporter.section("gradproof")
        for line, colour in summary.lines(self.ledger, self.settings, gating=self.gating):
            terminalreporter.line(line, **({colour: True} if colour else {}))
        if github.is_running():
            for line in summary.annotations(self.ledger):
                terminalreporter.line(line)


def _prepared(path: Path) -> Path:
    """Refuse a bad path before the run, and leave no earlier verdict there in case this run dies."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        if path.suffix != ".json" and path.is_file() and path.stat().st_size:
            raise pytest.UsageError(f"{path} exists and is not a .json file, so the results will not replace it")
        path.write_text("")
    except OSError as error:
        raise pytest.UsageError(f"cannot write {path}: {error.strerror}") from None
    return path
