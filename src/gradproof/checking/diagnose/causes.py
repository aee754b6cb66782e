"""The explanations that need no formula. Each is a function from a symptom to a cause, or to None."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from gradproof.checking.diagnose.regions import describe
from gradproof.checking.diagnose.scaling import Scaling, fit
from gradproof.checking.diagnose.symptom import CLEAR, Symptom
from gradproof.checking.numerics.tensors import Cotangents, identical, wide

MIN_VALUES = 3
"""An explanation with no free number still has to match this many values."""
MAX_OTHERS = 6
"""The most other tensors, or outputs, that are tried as the culprit."""


class Cause(NamedTuple):
    """A sentence, or factors to be put in words and followed by the text."""

    text: str = ""
    scalings: Sequence[Scaling] = ()
    place: str = ""
    """The positions that it names, if any."""


def missing(symptom: Symptom) -> Cause | None:
    if not symptom.evidence.missing:
        return None
    return Cause(f"{symptom.label} is missing: the backward pass gives None for it, or the graph does not reach it")


def not_finite(symptom: Symptom) -> Cause | None:
    # Without the truth, an infinite gradient may be right; but then this entry would not have failed.
    bad = ~symptom.claimed.isfinite() & ~symptom.expected.isinf()
    if not bad.any() or symptom.excess[~bad].gt(CLEAR).any():
        return None
    what = "NaN" if symptom.claimed[bad].isnan().all() else "not finite"
    wrong = bad.any(0)
    if wrong.all():
        return Cause(f"{symptom.label} is {what} throughout")
    region = describe(symptom, wrong, ~wrong)
    return Cause(f"{symptom.label} is {what} {region.text}", place=region.place) if region else None


def constant_factor(symptom: Symptom) -> Cause | None:
    if not (found := fit(symptom, [symptom.expected])):
        return None
    factor = found[0].factor
    holds = (
        symptom.is_true_throughout(symptom.claimed[0] / factor)
        if factor
        else symptom.entries is None or not symptom.claimed.any()
    )
    return Cause(_equal_argument(symptom, found[0]), found) if holds else None


def _equal_argument(symptom: Symptom, scaling: Scaling) -> str:
    """A forgotten scalar argument looks like a constant factor, and one call cannot tell the two apart."""
    for name, x in _factors(symptom):
        if x.numel() == 1 and (value := x.item()):
            for text, factor in ((f"1/{name}", 1 / value), (name, value)):
                if scaling.factor and scaling.is_near(factor):
                    return f" (a factor equal to {text} here)"
    return ""


def _matches(symptom: Symptom, predicted: Tensor, extra: Tensor | float = 0.0) -> bool:
    return int(symptom.stands_out(predicted).sum()) >= MIN_VALUES and symptom.is_explained_by(predicted, extra)


def _conjugate(real: Tensor) -> Tensor:
    return real * real.new_tensor([1, -1])


def conjugate(symptom: Symptom) -> Cause | None:
    label = symptom.label
    if not symptom.is_gradient:
        return None
    is_complex = symptom.call.variables[symptom.evidence.index].tensor.is_complex()
    if is_complex and _matches(symptom, _conjugate(symptom.expected)):
        return Cause(f"{label} is the conjugate of the true gradient: a conjugate is missing, or there is one too many")
    outputs = [y.is_complex() for y in symptom.start.run.native]
    if not any(outputs):
        return None
    flipped = [
        [_conjugate(v) if v is not None and flip else v for v, flip in zip(each, outputs, strict=True)]
        for each in symptom.cotangents
    ]
    value, error = symptom.truth_for(flipped)
    if _matches(symptom, _conjugate(value) if is_complex else value, error):
        return Cause(f"{label} lacks a conjugate: it multiplies the cotangent by the derivative, not by its conjugate")
    return Cause(f"{label} conjugates the cotangent") if _matches(symptom, value, error) else None


def _first_entry(v: Tensor) -> Tensor:
    return v.reshape(-1)[0].expand(v.shape)


def _first_row(v: Tensor) -> Tensor:
    return v[:1].expand(v.shape) if v.ndim else v


Change = Callable[[Tensor], Tensor]
# What the gradient does with a cotangent, and a change of the cotangent that it would then not notice.
MISUSES: list[tuple[str, Change, Change]] = [
    ("ignores the cotangent {}, taking it to be 1", torch.ones_like, torch.neg),
    ("leaves out the cotangent {}", torch.zeros_like, torch.neg),
    ("applies the cotangent {} twice", torch.square, torch.neg),
    ("takes the absolute value of the cotangent {}", torch.abs, torch.neg),
    ("uses only the sign of the cotangent {}", torch.sign, torch.sign),
    ("uses only the first entry of the cotangent {}", _first_entry, _first_entry),
    ("uses the first row of the cotangent {} for every row", _first_row, _first_row),
]


def cotangent_misused(symptom: Symptom) -> Cause | None:
    if not symptom.is_gradient:
        return None
    subject, first = symptom.subject, symptom.cotangents[0]
    used = [k for k, v in enumerate(first) if v is not None and v.numel()]
    for chosen in [used, *([k] for k in used[:MAX_OTHERS] if len(used) > 1)]:

        def changed(cotangents: Cotangents, change: Change, chosen: list[int] = chosen) -> Cotangents:
            return [change(v).contiguous() if v is not None and k in chosen else v for k, v in enumerate(cotangents)]

        for text, misuse, unnoticed in MISUSES:
            again = wide(symptom.call.backward(changed(first, unnoticed))[symptom.evidence.index])
            if identical(again, symptom.claimed[0]):
                value, error = symptom.truth_for([changed(each, misuse) for each in symptom.cotangents])
                if _matches(symptom, value, error):
                    names = ", ".join(f"d{subject.output_name(k)}" for k in chosen[:MAX_OTHERS])
                    return Cause(f"{symptom.label} {text.format(names)}")
    return None


def misplaced(symptom: Symptom) -> Cause | None:
    """The right numbers in the wrong place."""
    expected, label = symptom.expected, symptom.label
    is_square = expected.ndim > 2 and expected.shape[-1] == expected.shape[-2]
    if is_square and symptom.entries is None and _matches(symptom, expected.mT, symptom.allowance.mT):
        return Cause(f"{label} is transposed")
    point = symptom.call.point if symptom.is_gradient else []
    alike = [k for k, x in enumerate(point) if k != symptom.evidence.index and x.shape == expected.shape[1:]]
    for k in alike[:MAX_OTHERS]:
        if _matches(symptom, *symptom.truth_for(symptom.cotangents, k)):
            return Cause(f"{label} holds the gradient of {symptom.call.variables[k].name}")
    return None


def _factors(symptom: Symptom) -> Iterator[tuple[str, Tensor]]:
    call, shape = symptom.call, symptom.expected.shape[1:]
    for slot, x in list(zip(call.slots, call.given, strict=True))[:MAX_OTHERS]:
        if x.layout == torch.strided and x.is_floating_point() and x.ndim <= len(shape):
            for start in range(len(shape) - x.ndim + 1):
                if all(a in (1, b) for a, b in zip(x.shape, shape[start:], strict=False)):
                    yield slot.name, wide(x).reshape([*x.shape, *[1] * (len(shape) - x.ndim - start)])


def argument_as_factor(symptom: Symptom) -> Cause | None:
    for name, x in _factors(symptom):
        for text, factor in (("lacks the factor", 1 / x), ("has an extra factor", x)):
            explains = _matches(symptom, symptom.expected * factor, symptom.allowance * factor.abs())
            if explains and symptom.is_true_throughout(symptom.claimed[0] / factor):
                return Cause(f"{symptom.label} {text} {name}")
    return None


def confined(symptom: Symptom) -> Cause | None:
    """The error is all in one region, and the rest is right."""
    excess = symptom.excess.amax(0)
    wrong = excess > 1
    # An error that fades into the rounding has no edge.
    if not wrong.any() or excess[wrong].median() < CLEAR**2:
        return None
    # An entry counts as right only if the relative error of the wrong ones would have shown in it.
    size = torch.maximum(symptom.expected.abs(), symptom.claimed.abs())
    share = ((symptom.claimed - symptom.expected).abs() / size)[symptom.excess > 1].nanmedian().clamp(max=1)
    right = symptom.stands_out(size * share).any(0) & ~wrong
    if symptom.entries is not None:  # Only entries left at zero can be found without the truth.
        zeros = (symptom.claimed == 0).all(0)
        if (wrong & ~zeros).any() or not symptom.is_true_throughout(symptom.claimed[0], ~zeros):
            return None
        wrong, right = zeros & (wrong | ~symptom.known.any(0)), ~zeros
    if not (region := describe(symptom, wrong, right)):
        return None
    text, inside, place = region
    if not symptom.claimed[:, inside].any():
        return Cause(f"{symptom.label} is zero {text}, and right elsewhere", place=place)
    if found := fit(symptom.within(inside), [symptom.expected]):
        return Cause(f" {text}, and right elsewhere", found, place)
    return Cause(f"{symptom.label} is wrong only {text}", place=place)
