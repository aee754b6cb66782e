"""`gradproof build`."""

from collections import Counter
from pathlib import Path

import click

from .status import Status, status_of_claims


@click.command()
@click.option("--check", is_flag=True, help="Write nothing; fail if code or derivation Markdown is stale.")
@click.pass_context
def build(context: click.Context, check: bool) -> None:
    """Regenerate reference/ and reports/ from derivations/."""
    from ..build import project

    outcome = project.build(Path("derivations"), Path("reference"), Path("reports"), check=check)
    stale = [*outcome.changed, *outcome.obsolete] if check else []
    for path in stale:
        click.echo(f"stale: {path}")
    for derivation in outcome.derivations:
        for claim, proof in zip(derivation.formula.claims, derivation.proofs, strict=True):
            if proof.status != "proved":
                click.echo(f"{claim.place.file}:{claim.place.line}: {proof}")
    claims = Counter(proof.status for derivation in outcome.derivations for proof in derivation.proofs)
    files = f"{len(outcome.changed)} written, {len(outcome.obsolete)} removed"
    if check:
        files = f"{len(stale)} stale; run `gradproof build`" if stale else "up to date"
    counts = ", ".join(f"{count} {status}" for status, count in sorted(claims.items())) or "none"
    click.echo(f"Formulas: {len(outcome.derivations)}. Claims: {counts}. Files: {files}.")
    context.exit(Status.WRONG if stale else status_of_claims(claims))
