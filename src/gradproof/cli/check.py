"""`gradproof check`."""

import shlex
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from .. import settings
from .status import Status

if TYPE_CHECKING:
    import pytest

    from ..plugin.gate import Gate

_STATUSES = {"pass": Status.HOLDS, "fail": Status.WRONG, "error": Status.BAD_INPUT, "inconclusive": Status.UNSURE}


@click.command(context_settings={"ignore_unknown_options": True, "help_option_names": ["--help"]})
@click.option("--checks", metavar="FOLDER", help="What to run if no path is given.  [default: checks]")
@click.option("--reports", metavar="FOLDER", help="Where measured/ gets the page of this run.  [default: reports]")
@click.option("--no-report", is_flag=True, help="Do not write that page.")
@click.option("--seed", type=int, help="Seeds check, explore, Hypothesis and the global generators.  [default: 0]")
@click.option("--effort", type=click.Choice(list(settings.EFFORTS)), help="thorough makes ten times the random draws.")
@click.option("--devices", metavar="A,B", help="The values of a test's `device` argument.  [default: cpu,cuda]")
@click.option("--dtypes", metavar="A,B", help="The values of a test's `dtype` argument.  [default: all four]")
@click.option("--require-devices", metavar="A,B", help="Fail unless a check passes on each of these.")
@click.option("--allow-inconclusive/--no-allow-inconclusive", default=None, help="Let weak evidence through.")
@click.option("--json", metavar="FILE", help="Write the summary and the results as JSON.")
@click.argument("pytest_args", nargs=-1, type=click.UNPROCESSED)
@click.pass_context
def check(
    context: click.Context,
    /,
    pytest_args: tuple[str, ...],
    checks: str | None,
    reports: str | None,
    no_report: bool,
    allow_inconclusive: bool | None,
    **flags: Any,
) -> None:
    """Run checks/ through pytest, with a line per layer.

    Other arguments go to pytest. Options override [tool.gradproof] in pyproject.toml.
    """
    if pytest_args == ("-h",):  # Not declared to click, which would then pick the h out of "-khinge".
        click.echo(context.get_help())
        context.exit()
    import pytest

    chosen = settings.load(Path.cwd()).updated({"checks": checks, "reports": reports}, "command line")
    args = ["-p", "gradproof", "--gradproof", f"--gradproof-checks={chosen.checks}"]
    if chosen.checks.exists():
        args += ["-o", f"testpaths={shlex.quote(str(chosen.checks))}"]  # So that its conftest.py can add options.
    args += [f"--gradproof-{name.replace('_', '-')}={value}" for name, value in flags.items() if value is not None]
    if allow_inconclusive is not None:
        args.append(f"--gradproof-{'' if allow_inconclusive else 'no-'}allow-inconclusive")
    sys.path.insert(0, str(Path.cwd()))  # As `python -m pytest` does, so that checks can import reference/.
    run = _Run()
    code = pytest.main([*args, *pytest_args], plugins=[run])
    if run.gate is None or not run.gate.decided:
        context.exit(Status.HOLDS if code == pytest.ExitCode.OK else Status.BAD_INPUT)
    if not no_report and code != pytest.ExitCode.USAGE_ERROR:
        from ..plugin.page import write_page

        click.echo(f"Report: {write_page(run.gate.ledger, run.gate.settings, chosen.reports)}")
    context.exit(_STATUSES[run.gate.ledger.verdict])


class _Run:
    """A pytest plugin that brings the gate out of `pytest.main`."""

    gate: "Gate | None" = None

    def pytest_configure(self, config: "pytest.Config") -> None:
        if config.option.tbstyle == "auto":  # Not passed as a flag, which would override the project's addopts.
            config.option.tbstyle = "short"

    def pytest_unconfigure(self, config: "pytest.Config") -> None:
        from ..plugin import GATE

        self.gate = config.pluginmanager.get_plugin(GATE)
