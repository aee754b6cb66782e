"""Forward mode."""

from contextlib import suppress
from dataclasses import replace

from gradproof.checking.evidence import Reading, gravest
from gradproof.checking.layers.base import LayerError
from gradproof.checking.layers.transposed import Transposed
from gradproof.checking.messages import Wording
from gradproof.checking.numerics import policy
from gradproof.checking.numerics.tensors import Cotangents, moved, narrow
from gradproof.checking.subject import Claim, Subject
from gradproof.checking.truth.entries import Entries, Truth
from gradproof.checking.verdicts.comparison import Comparison
from gradproof.checking.verdicts.gradients import Gradients


def judge_tangents(subject: Subject, first: Claim, truth: Truth | None) -> list[Reading]:
    """A reading for each variable alone. With several, they are then moved together."""
    draws = [narrow(subject.draws.signed(x), x) for x in subject.layer.point]
    readings = []
    for index, name in enumerate(subject.names):
        tangents = [draw if k == index else None for k, draw in enumerate(draws)]
        readings.append(_judge(subject, first, truth, tangents).renamed(f"{name} (jvp)", f"jvp in {name}"))
    if len(draws) > 1 and not any(reading.failed for reading in readings):
        together = _judge(subject, first, truth, draws).renamed("all arguments (jvp)", "jvp in all arguments")
        readings += [together] * together.failed
    return readings


def _judge(subject: Subject, first: Claim, truth: Truth | None, tangents: Cotangents) -> Reading:
    claimed = [t.clone() for t in subject.layer.evaluate("tangent", tangents)]
    with suppress(LayerError):  # The truth may have no forward mode.
        if truth:
            values = [t * used for t, used in zip(truth.layer.evaluate("tangent", tangents), subject.used, strict=True)]
            return Comparison(Entries(subject, truth, "tangent", tangents, claimed, values)).judge_all()
    reading = _as_transpose(subject, first, tangents)
    if reading.failed:
        # At a kink, the two modes may take different sides.
        shift = subject.precision.eps**policy.SHIFT_POWER
        aside = replace(
            subject, layer=subject.layer.at([moved(x, subject.draws.inward(x), shift) for x in subject.layer.point])
        )
        with suppress(LayerError):
            if _as_transpose(aside, aside.claim(first.cotangents), tangents).passed:
                return Wording(subject, "tangent", 0).undecided("kinks")
    return replace(reading, evidence=None)


def _as_transpose(subject: Subject, first: Claim, tangents: Cotangents) -> Reading:
    """Forward mode must be the transpose of the backward pass, which has been judged."""
    names = [subject.output_name(k) for k, v in enumerate(first.cotangents) if v is not None]
    if not names:
        return Wording(subject, "tangent", 0).passed()
    layer, used = Transposed(subject.layer, first.cotangents), [t is not None for t in tangents]
    transposed = Subject(
        layer, names, first.gradients, used, subject.draws, subject.approx, precisions=subject.precisions
    )
    return gravest(*Gradients(transposed, transposed.claim(tangents), None).judge(range(len(names))).values())
