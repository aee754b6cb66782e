"""`gradproof list`."""

import click

from ..catalogue import catalogue, read_formula, summary


@click.command("list")
def list_formulas() -> None:
    """Show the catalogue: the names that `derive` and `against=` take."""
    formulas = catalogue()
    width = max(map(len, formulas))
    for name, path in formulas.items():
        click.echo(f"{name:{width}}  {summary(read_formula(path))}")
