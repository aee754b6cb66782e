"""`gradproof derive`."""

import shutil
import sys
from typing import TYPE_CHECKING, Any, cast

import click

from ..catalogue import SUFFIX
from ..errors import UsageError
from ..targets import TARGET
from .layers import CALL_OPTIONS, layer_call, with_options
from .status import status_of_claims

if TYPE_CHECKING:
    from ..symbolic.emit.spellings import Target


@click.command()
@click.argument("formula", metavar="NAME_OR_FILE_OR_MODULE:LAYER")
@click.option(
    "--emit",
    type=click.Choice(["formula", "numpy", "torch", "jax", "markdown", "html", "latex"]),
    help="Write the formula, code, or the report in this format, to standard output.",
)
@with_options(CALL_OPTIONS)
@click.pass_context
def derive(context: click.Context, /, formula: str, emit: str | None, **given: Any) -> None:
    """Show the derivation of a formula and the status of each claim.

    For FILE_OR_MODULE:LAYER, the formula is read from the forward pass. Say what it takes with --shapes or --inputs.
    """
    from ..document.terminal import terminal
    from ..symbolic import derivation

    if TARGET.fullmatch(formula) and not formula.endswith(SUFFIX):
        from ..checking.prove.api import trace

        layer, options = layer_call(formula, given)
        derived = trace(layer, **options)
    elif any(given.values()):
        raise UsageError(f"--shapes and the like are for a layer, such as layers.py:norm, and not for {formula}")
    else:
        derived = derivation.derive(formula)
    if emit == "formula":
        text = derived.text
    elif emit in ("numpy", "torch", "jax"):
        text = derived.source(cast("Target", emit))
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
