"""`gradproof build`."""

from collections import Counter
from pathlib import Path

import click

from .. import github, settings
from ..errors import FormulaError
from .status import Status, status_of_claims


@click.command()
@click.option("--check", is_flag=True, help="Write nothing; fail if code or derivation Markdown is stale.")
@click.option("--derivations", metavar="FOLDER", help="Where the formulas are.  [default: derivations]")
@click.option("--reference", metavar="FOLDER", help="Where the NumPy modules go.  [default: reference]")
@click.option("--reports", metavar="FOLDER", help="Where the derivation reports go.  [default: reports]")
@click.option("--allow-inconclusive/--no-allow-inconclusive", default=None, help="Let undecided claims through.")
@click.pass_context
def build(context: click.Context, /, check: bool, allow_inconclusive: bool | None, **folders: str | None) -> None:
    """Regenerate reference/ and reports/ from derivations/.

    Options override [tool.gradproof] in pyproject.toml.
    """
    from ..build import project

    chosen = settings.load(Path.cwd()).updated({**folders, "allow-inconclusive": allow_inconclusive}, "command line")
    try:
        outcome = project.build(chosen.derivations, chosen.reference, chosen.reports, check=check)
    except ExceptionGroup as group:
        for error in group.exceptions:
            if isinstance(error, FormulaError):
                _annotate("error", "bad formula", str(error), Path(error.place.file), error.place.line)
        raise
    stale = [*outcome.changed, *outcome.obsolete] if check else []
    for path in stale:
        click.echo(f"stale: {path}")
        _annotate("error", "stale file", f"{path} is out of date. Run `gradproof build` and commit the result.", path)
    for path in () if check else outcome.obsolete:
        click.echo(f"removed: {path}")
    for path, note in outcome.notes:
        click.echo(f"{path}: {note}")
        _annotate("warning", "file", f"{path}: {note}", path)
    for derivation in outcome.derivations:
        for claim, proof in zip(derivation.formula.claims, derivation.proofs, strict=True):
            if proof.status != "proved":
                click.echo(f"{claim.place.file}:{claim.place.line}: {proof}")
                level: github.Level = (
                    "warning" if proof.status == "undecided" and chosen.allow_inconclusive else "error"
                )
                _annotate(level, f"claim {proof.status}", str(proof), Path(claim.place.file), claim.place.line)
    claims = Counter(proof.status for derivation in outcome.derivations for proof in derivation.proofs)
    files = f"{len(outcome.changed)} written, {len(outcome.obsolete)} removed"
    if check:
        files = f"{len(stale)} stale; run `gradproof build`" if stale else "up to date"
    counts = ", ".join(f"{count} {status}" for status, count in sorted(claims.items())) or "none"
    conclusion = f"Formulas: {len(outcome.derivations)}. Claims: {counts}. Files: {files}."
    click.echo(conclusion)
    if github.is_running():
        github.add_to_summary(f"### gradproof build\n\n{conclusion}\n")
    status = Status.WRONG if stale else status_of_claims(claims)
    context.exit(Status.HOLDS if status == Status.UNSURE and chosen.allow_inconclusive else status)


def _annotate(level: github.Level, title: str, message: str, file: Path, line: int | None = None) -> None:
    if github.is_running():
        click.echo(github.annotation(level, f"gradproof: {title}", message, file, line))
