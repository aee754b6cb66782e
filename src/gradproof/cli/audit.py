"""`gradproof audit`."""

import os
from pathlib import Path
from typing import Any

import click

from ..errors import UsageError
from .gate import PASSES_ON, gate_options, run_gate


@click.command(context_settings=PASSES_ON)
@click.option("--run", "script", metavar="SCRIPT", help="Run this script in place of tests. Other arguments go to it.")
@click.option(
    "--steps", type=click.IntRange(1), default=2, help="Stop the script after this many backward passes.  [default: 2]"
)
@click.option(
    "--package", "packages", multiple=True, metavar="NAME", help="Its ops that nothing called are inconclusive."
)
@click.option("--explore", is_flag=True, help="Also explore each op.")
@click.option("--prove", is_flag=True, help="Also explore each op, and try to prove it.")
@click.option("--junitxml", metavar="FILE", help="Write a JUnit report.")
@gate_options
def audit(
    context: click.Context,
    /,
    rest: tuple[str, ...],
    script: str | None,
    steps: int,
    packages: tuple[str, ...],
    explore: bool,
    prove: bool,
    junitxml: str | None,
    **flags: Any,
) -> None:
    """Run a test suite or a script as it is, and check each hand-written backward pass that it calls.

    Other arguments go to pytest, or to the script. So does all that follows --.
    """
    args = ["--gradproof-audit", *(f"--gradproof-package={name}" for name in packages)]
    args += (
        ["--gradproof-explore"] * explore + ["--gradproof-prove"] * prove + [f"--junitxml={junitxml}"] * bool(junitxml)
    )
    if script is None:
        run_gate(context, [*args, *rest], flags)
    if not (script.endswith(".py") and Path(script).is_file()):
        raise UsageError(f"--run takes a Python file, and there is none at {script}")
    from ..plugin.script import Script

    # The project's settings for pytest are not for a script.
    alone = ["-c", os.devnull, f"--rootdir={Path.cwd()}", "--noconftest", "--assert=plain", "-s", "-q"]
    alone += ["-p", "no:cacheprovider", "-p", "no:warnings", "-p", "no:logging"]
    run_gate(context, [*args, *alone, str(Path(script).absolute())], flags, Script(rest, steps))
