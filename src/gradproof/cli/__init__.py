"""The `gradproof` command. Each subcommand imports what it needs when it runs."""

import sys
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import click

from ..errors import FormulaError, FormulaWarning, UsageError
from .audit import audit
from .build import build
from .catalogue import list_formulas
from .check import check
from .derive import derive
from .layers import explore, prove
from .status import Status


@contextmanager
def _plain_warnings() -> Iterator[None]:
    """A warning about a formula is one line. Those of the user's code keep their source lines."""
    usual = warnings.showwarning

    def show(message: Warning | str, category: type[Warning], *place: Any, **more: Any) -> None:
        if issubclass(category, FormulaWarning):
            click.echo(f"warning: {message}", err=True)
        else:
            usual(message, category, *place, **more)

    warnings.showwarning = show
    try:
        yield
    finally:
        warnings.showwarning = usual


class _Commands(click.Group):
    def main(self, args: Sequence[str] | None = None, *more: Any, **options: Any) -> Any:
        """As a program, a command finds its whole command line in `context.obj`."""
        return super().main(args, *more, obj=sys.argv[1:] if args is None else None, **options)

    def invoke(self, context: click.Context) -> Any:
        try:
            with _plain_warnings():
                return super().invoke(context)
        except ExceptionGroup as group:
            errors, others = group.split((FormulaError, UsageError))
            if errors is None or others is not None:
                raise
            problems = list(map(str, errors.exceptions))
        except (FormulaError, UsageError) as error:
            problems = [str(error)]
        except BrokenPipeError:
            raise
        except OSError as error:
            problems = [f"{error.filename}: {error.strerror}" if error.filename else str(error)]
        for problem in problems:
            click.echo(f"error: {problem}", err=True)
        raise click.exceptions.Exit(Status.BAD_INPUT)


@click.group(
    cls=_Commands,
    commands=[audit, build, check, derive, explore, list_formulas, prove],
    context_settings={"help_option_names": ["-h", "--help"]},
)
@click.version_option(package_name="gradproof")
def main() -> None:
    """Derive gradients from formulas, and verify hand-written ones.

    Exit status: 0 all holds; 1 wrong, refuted or stale; 2 bad usage or input; 3 inconclusive or undecided.
    """
