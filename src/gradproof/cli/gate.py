"""Running pytest as a gate, for `check` and `audit`."""

import signal
import subprocess
import sys
import tempfile
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

import click

from .. import settings
from .status import Status

if TYPE_CHECKING:
    import pytest

    from ..plugin.gate import Gate

PASSES_ON = {"ignore_unknown_options": True, "help_option_names": ["--help"]}
_STATUSES = {"pass": Status.HOLDS, "fail": Status.WRONG, "error": Status.BAD_INPUT, "inconclusive": Status.UNSURE}
_DONE = " done"
_OPTIONS: list[Any] = [
    click.option("--reports", metavar="FOLDER", help="Where measured/ gets the page of this run.  [default: reports]"),
    click.option("--no-report", is_flag=True, help="Do not write that page."),
    click.option(
        "--effort", type=click.Choice(list(settings.EFFORTS)), help="thorough makes ten times the random draws."
    ),
    click.option("--require-devices", metavar="A,B", help="Fail unless a check passes on each of these."),
    click.option("--allow-inconclusive/--no-allow-inconclusive", default=None, help="Let weak evidence through."),
    click.option("--json", metavar="FILE", help="Write the summary and the results as JSON."),
    click.option("--receipt", type=Path, hidden=True),
    click.argument("rest", metavar="[PYTEST ARGS]", nargs=-1, type=click.UNPROCESSED),
    click.pass_context,
]


def gate_options(command: Callable[..., None]) -> Callable[..., None]:
    for option in reversed(_OPTIONS):
        command = option(command)
    return command


def run_gate(context: click.Context, args: Sequence[str], flags: Mapping[str, Any], *plugins: object) -> NoReturn:
    """`flags` are those of `gate_options` but `rest`, and any that the plugin has under the same name."""
    flags = dict(flags)
    receipt, reports, no_report, allows = map(flags.pop, ("receipt", "reports", "no_report", "allow_inconclusive"))
    if context.params["rest"] == ("-h",):  # Not declared to click, which would then pick the h out of "-khinge".
        click.echo(context.get_help())
        context.exit()
    if context.obj and not receipt:
        context.exit(_supervised(context.obj))
    import pytest

    folder = settings.load(Path.cwd()).updated({"reports": reports}, "command line").reports
    ours = [f"--gradproof-{name.replace('_', '-')}={value}" for name, value in flags.items() if value is not None]
    ours += [f"--gradproof-{'' if allows else 'no-'}allow-inconclusive"] * (allows is not None)
    sys.path.insert(0, str(Path.cwd()))  # As `python -m pytest` does, so that checks can import reference/.
    code = pytest.main(["-p", "gradproof", *ours, *args], plugins=[run := _Run(receipt), *plugins])
    status = Status.HOLDS if code == pytest.ExitCode.OK else Status.BAD_INPUT
    if run.gate and run.gate.decided:
        status = _STATUSES[run.gate.ledger.verdict]
        if not no_report and code != pytest.ExitCode.USAGE_ERROR:
            from ..plugin.page import write_page

            click.echo(f"Report: {write_page(run.gate.ledger, run.gate.settings, folder)}")
    if receipt:
        receipt.write_text(f"{status:d}{_DONE}")
    context.exit(status)


def _supervised(command_line: Sequence[str]) -> int:
    """A test may end its process with any status. So the run gets a process of its own, and must sign off."""
    with tempfile.TemporaryDirectory() as folder:
        (receipt := Path(folder, "receipt")).write_text("0")
        name, *rest = command_line
        with subprocess.Popen([sys.executable, "-m", "gradproof", name, f"--receipt={receipt}", *rest]) as run:
            signal.signal(signal.SIGINT, signal.SIG_IGN)  # The terminal sends it to both.
            signal.signal(signal.SIGTERM, lambda *_: run.terminate())
        signed = receipt.read_text()
    if signed.endswith(_DONE) or run.returncode == Status.BAD_INPUT:
        return int(signed[0]) or (Status.BAD_INPUT if not signed.endswith(_DONE) else Status.HOLDS)
    click.echo(f"\nGate NOT PASSED: the process ended with status {run.returncode} before the run did", err=True)
    return int(signed[:1] or 0) or Status.UNSURE


class _Run:
    """A pytest plugin that brings the gate out of `pytest.main`."""

    def __init__(self, receipt: Path | None) -> None:
        self.receipt = receipt
        self.gate: Gate | None = None

    def pytest_configure(self, config: "pytest.Config") -> None:
        from ..plugin import GATE

        self.gate = config.pluginmanager.get_plugin(GATE)
        if config.option.tbstyle == "auto":  # Not passed as a flag, which would override the project's addopts.
            config.option.tbstyle = "short"

    def pytest_runtest_logfinish(self) -> None:
        if self.receipt and self.gate and self.gate.ledger.stopped:
            self.receipt.write_text(f"{_STATUSES[self.gate.ledger.verdict]:d}")
