"""The truths for a layer that has no reference, and how each earns its place."""

import math
from collections.abc import Iterator
from contextlib import suppress

import torch

from gradproof.checking.evidence import Reading
from gradproof.checking.layers.base import LayerError, Noise
from gradproof.checking.numerics import policy
from gradproof.checking.numerics.precision import DOUBLE
from gradproof.checking.numerics.tensors import Cotangents, all_finite, dtype_name, finite, inner, minus, norm, typical
from gradproof.checking.subject import Claim, Subject
from gradproof.checking.truth.arithmetic import Quantity, copies
from gradproof.checking.truth.differences import Differences
from gradproof.checking.truth.entries import Entries, Truth
from gradproof.checking.verdicts.comparison import Comparison
from gradproof.checking.verdicts.quick import Quick

DIFFERENCES = "finite differences"


def own_truths(subject: Subject, cotangents: Cotangents) -> Iterator[Truth]:
    """The sharpest first."""
    if replay := earned_replay(subject, cotangents):
        yield replay
    point = subject.layer.point
    for dtype in (torch.float64, torch.float32):
        if any(x.itemsize < dtype.itemsize for x in point):
            name = f"{DIFFERENCES} in {dtype_name(dtype)}"
            twin = Truth(name, subject.layer.widened(dtype), is_own=True, is_twin=True)
            if _is_the_same_function(subject, twin) and Quantity(twin.layer, "gradient", cotangents, point).at():
                yield twin
    yield itself(subject)


def itself(subject: Subject) -> Truth:
    return Truth(DIFFERENCES, subject.layer, is_own=True, is_twin=True)


def earned_replay(subject: Subject, cotangents: Cotangents) -> Truth | None:
    """A replay shares the framework's derivative rules, and takes a bisection for a staircase. So it is believed
    only if finite differences of it find nothing against its gradient."""
    if (layer := subject.layer.replay()) is None:
        return None
    truth = Truth("a float64 replay", layer, is_own=True)
    with suppress(LayerError):
        if not _is_the_same_function(subject, truth):
            return None
        claim = Claim(cotangents, copies(layer.evaluate("gradient", cotangents, layer.point)))
        if not all(map(all_finite, claim.gradients)):
            return None
        differences, everything = Differences(layer, cotangents), set(range(len(layer.point)))
        quick = Quick(layer, differences.outputs, subject.draws)
        left = everything - quick.clear(claim, everything, by_slices=False).keys()
        lines = [(left, policy.REPLAY_SPACINGS)] * bool(left) + [(everything, [policy.TREAD])] * layer.has_steps
        if not any(_is_refuted(subject, differences, claim, *each) for each in lines):
            return truth
    return None


def _is_refuted(subject: Subject, differences: Differences, claim: Claim, moving: set[int], sizes: list[float]) -> bool:
    units = [subject.draws.signed(x) * (typical(x) or 1.0) for x in differences.layer.point]
    for size in sizes:
        if line := differences.line([unit * size if k in moving else None for k, unit in enumerate(units)]):
            spread = math.hypot(*(norm(claim.gradients[k] * units[k]) * size for k in moving))
            excess = abs(inner(line.steps, claim.gradients) - line.slope) - line.doubt - policy.CONVERGENCE * spread
            if excess > 0:
                # The gradient may be nothing but the rounding of terms that cancel.
                gradient = Quantity(differences.layer, "gradient", claim.cotangents, claim.gradients)
                terms = gradient.simulate(Noise("terms", policy.QUICK_STEP, 0)) or [unit * 0 for unit in units]
                return excess > policy.OWN_UNITS * DOUBLE.outright * size * sum(
                    norm(terms[k] * units[k]) for k in moving
                )
            if line.doubt <= policy.TREAD * spread or line.is_flat:
                break
    return False


def _is_the_same_function(subject: Subject, truth: Truth) -> bool:
    """Code may compute something else in another dtype. A replay has been seen to follow the layer step by step."""
    if (values := Quantity(truth.layer, "forward", (), subject.outputs).at()) is None:
        return False
    pairs = zip(map(finite, subject.outputs), map(finite, values), strict=True)
    is_near = not truth.is_twin and all(
        norm(minus(value, y)) <= policy.SAME_FUNCTION * norm(value) for y, value in pairs
    )
    return is_near or not judge_forward(subject, truth).failed


def judge_forward(subject: Subject, truth: Truth) -> Reading:
    return Comparison(Entries(subject, truth, "forward", (), subject.outputs)).judge_all()
