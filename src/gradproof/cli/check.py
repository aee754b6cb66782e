"""`gradproof check`."""

import shlex
from pathlib import Path
from typing import Any

import click

from .. import settings
from .gate import PASSES_ON, gate_options, run_gate


@click.command(context_settings=PASSES_ON)
@click.option("--checks", metavar="FOLDER", help="What to run if no path is given.  [default: checks]")
@click.option("--seed", type=int, help="Seeds check, explore, Hypothesis and the global generators.  [default: 0]")
@click.option("--devices", metavar="A,B", help="The values of a test's `device` argument.  [default: cpu,cuda]")
@click.option("--dtypes", metavar="A,B", help="The values of a test's `dtype` argument.  [default: all four]")
@gate_options
def check(context: click.Context, /, rest: tuple[str, ...], checks: str | None, **flags: Any) -> None:
    """Run checks/ through pytest, with a line per layer.

    Other arguments go to pytest. Options override [tool.gradproof] in pyproject.toml.
    """
    folder = settings.load(Path.cwd()).updated({"checks": checks}, "command line").checks
    args = ["--gradproof", f"--gradproof-checks={folder}"]
    if folder.exists():
        args += ["-o", f"testpaths={shlex.quote(str(folder))}"]  # So that its conftest.py can add options.
    run_gate(context, [*args, *rest], flags)
