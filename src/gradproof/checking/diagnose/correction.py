"""The forward pass of a failed call, read as a formula: the terms to look for, and the right gradient to print."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

from gradproof.checking.judge import Report

if TYPE_CHECKING:
    from gradproof.symbolic.derivation import Derivation

MAX_STEPS, MAX_TEXT = 4000, 1200
"""The effort for reading a forward pass, and the length of a formula that still says something."""
MAX_LINES = 40


class Read(NamedTuple):
    formula: "Derivation"
    names: dict[int, str]
    """For each slot that it takes, its name there."""
    options: Sequence[str] = ()
    """The other arguments, whose values it holds as numbers."""


def read(report: Report, lengths: Sequence[Sequence[tuple[int, str]]]) -> Read | None:
    """The formula that the truth computes, if it is small enough to derive at once. `lengths` name the axes."""
    from gradproof.checking.reading.forward import derivation_of
    from gradproof.checking.reading.signature import Signature
    from gradproof.symbolic.reading.program import Unreadable
    from gradproof.symbolic.workload import MAX_WORKLOAD, workload

    truth = report.reference or report.call
    pairs = enumerate(zip(lengths, report.call.given, strict=False))
    named = {k: [each if each[1] else None for each in axes] for k, (axes, x) in pairs if len(axes) == x.ndim}
    signature = Signature(report.call, named)
    try:
        formula, names = derivation_of(signature, truth, as_autograd=bool(report.reference), steps=MAX_STEPS)
    except Unreadable:
        return None
    is_small = len(formula.text) <= MAX_TEXT and workload(formula.formula) <= MAX_WORKLOAD // 2
    return Read(formula, dict(enumerate(names)), signature.options) if is_small else None


def correction(found: Read, names: list[str], with_code: bool) -> list[str]:
    """For the gradients of these inputs."""
    formula, given = found.formula, f", with {', '.join(found.options)}," * bool(found.options)
    statements = [line for line in formula.text.splitlines() if line and not line.startswith("#")]
    lines = [f"the forward pass{given} reads as:", *(f"    {line}" for line in statements)]
    lines += [
        "the right gradient is:",
        *(f"    {line}" for name in names for line in formula.closed_form(name).splitlines()),
    ]
    if not with_code:
        return lines
    code = ["or in PyTorch:", *(f"    {line}" for line in formula.sketch(names).splitlines())]
    return lines + code * (len(code) <= MAX_LINES)
