"""`gradproof derive`."""

import click


@click.command()
@click.argument("formula", metavar="NAME_OR_FILE")
@click.option("--emit", type=click.Choice(["numpy", "torch"]), default="numpy", help="Write this to standard output.")
def derive(formula: str, emit: str) -> None:
    """Show the derivation of a formula and the status of each claim."""
    from ..symbolic import derivation

    click.echo(derivation.derive(formula).source("torch" if emit == "torch" else "numpy"), nl=False)
