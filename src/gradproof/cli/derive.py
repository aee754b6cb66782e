"""`gradproof derive`."""

import shutil
import sys

import click

from .status import status_of_claims


@click.command()
@click.argument("formula", metavar="NAME_OR_FILE")
@click.option(
    "--emit",
    type=click.Choice(["numpy", "torch", "markdown", "html", "latex"]),
    help="Write code, or the report in this format, to standard output.",
)
@click.pass_context
def derive(context: click.Context, formula: str, emit: str | None) -> None:
    """Show the derivation of a formula and the status of each claim."""
    from ..document.terminal import terminal
    from ..symbolic import derivation

    derived = derivation.derive(formula)
    if emit in ("numpy", "torch"):
        text = derived.source("torch" if emit == "torch" else "numpy")
    elif emit:
        text = derived.report(emit)
    else:
        columns = shutil.get_terminal_size((100, 0)).columns
        text = terminal(derived.document, columns=columns, colour=sys.stdout.isatty())
    # As bytes, since a pipe's encoding may have no Greek.
    click.echo(text.encode(), nl=False)
    if emit:
        for claim, proof in zip(derived.formula.claims, derived.proofs, strict=True):
            if not proof:
                click.echo(f"{claim.place.file}:{claim.place.line}: {proof}", err=True)
    context.exit(status_of_claims(proof.status for proof in derived.proofs))
