"""The explanations of a wrong tensor. Each is a function from a symptom to a cause, or to None."""

import itertools
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from gradproof.checking.diagnose.correction import Read
from gradproof.checking.diagnose.regions import describe
from gradproof.checking.diagnose.scaling import ROUND_FACTORS, Scaling, fit
from gradproof.checking.diagnose.symptom import CLEAR, MAX_OTHERS, Symptom
from gradproof.checking.numerics.tensors import Cotangents, finite, identical, is_inexact, norm, wide

if TYPE_CHECKING:
    from gradproof.symbolic.derivation import Derivation

Change = Callable[[Tensor], Tensor]
MIN_VALUES = 3
"""An explanation with no free number still has to match this many values."""
MAX_FITS, MAX_TERMS, MAX_TERM_VALUES = 400, 64, 2**24
USUAL_CONSTANTS = (0.0, *(10.0**-k for k in range(1, 13)), 2.0**-23, 2.0**-52)
"""What a small constant such as eps is usually set to."""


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
    is_zero = symptom.entries is None or not symptom.claimed.any()
    holds = symptom.is_true_throughout(symptom.claimed[0] / factor) if factor else is_zero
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


def _changed(cotangents: Cotangents, change: Change, chosen: Sequence[int]) -> Cotangents:
    return [change(v).contiguous() if v is not None and k in chosen else v for k, v in enumerate(cotangents)]


def _conjugate(real: Tensor) -> Tensor:
    return real * real.new_tensor([1, -1])


def conjugate(symptom: Symptom) -> Cause | None:
    label = symptom.label
    if not symptom.is_gradient:
        return None
    is_complex = symptom.call.variables[symptom.index].tensor.is_complex()
    if is_complex and _matches(symptom, _conjugate(symptom.expected)):
        return Cause(f"{label} is the conjugate of the true gradient: a conjugate is missing, or there is one too many")
    if not (complex_outputs := [k for k, y in enumerate(symptom.outputs) if y.is_complex()]):
        return None
    flipped = [_changed(each, _conjugate, complex_outputs) for each in symptom.cotangents]
    value, error = symptom.truth_for(flipped, symptom.index)
    if _matches(symptom, _conjugate(value) if is_complex else value, error):
        return Cause(f"{label} lacks a conjugate: it multiplies the cotangent by the derivative, not by its conjugate")
    return Cause(f"{label} conjugates the cotangent") if _matches(symptom, value, error) else None


def _first_entry(v: Tensor) -> Tensor:
    return v.reshape(-1)[0].expand(v.shape)


def _first_row(v: Tensor) -> Tensor:
    return v[:1].expand(v.shape) if v.ndim else v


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
        for text, misuse, unnoticed in MISUSES:
            again = wide(symptom.call.backward(_changed(first, unnoticed, chosen))[symptom.index])
            if identical(again, symptom.claimed[0]):
                misused = [_changed(each, misuse, chosen) for each in symptom.cotangents]
                if _matches(symptom, *symptom.truth_for(misused, symptom.index)):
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
    alike = [k for k, x in enumerate(point) if k != symptom.index and x.shape == expected.shape[1:]]
    for k in alike[:MAX_OTHERS]:
        if _matches(symptom, *symptom.truth_for(symptom.cotangents, k)):
            return Cause(f"{label} holds the gradient of {symptom.call.variables[k].name}")
    return None


def _factors(symptom: Symptom) -> list[tuple[str, Tensor]]:
    return [(name, x) for name, x in symptom.arguments() if x.is_floating_point()]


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


def _formula_at(symptom: Symptom) -> "tuple[Derivation, list[Any], str] | None":
    """The formula, its arguments as arrays, and for a gradient its name for the input; None if it does not apply."""
    reference, call = symptom.report.reference, symptom.report.call
    if symptom.call is not call or (reference and reference.draws_noise):
        return None
    found = Read(reference.formula, reference.formula_names) if reference and reference.formula else None
    if not (found := found or (symptom.read() if symptom.is_gradient else None)):
        return None
    formula, names, name = found.formula, found.names, ""
    if symptom.is_gradient:
        slot = [k for k, each in enumerate(call.slots) if each.varies][symptom.index]
        if (name := names.get(slot, "")) not in (each.name for each in formula.formula.inputs):
            return None
    slots = call.float64_slots()
    given = {each: _array(slots[k].tensor) for k, each in names.items()}
    numbers = (leaf for leaf in call.arguments.leaves if type(leaf) in (int, float))
    return formula, [given[each.name] if each.name in given else next(numbers) for each in formula.arguments], name


def _array(tensor: Tensor) -> Any:
    return (wide(tensor) if is_inexact(tensor) else tensor).detach().cpu().numpy()


def _evaluated(symptom: Symptom, function: Callable[..., Any], arguments: Sequence[Any], position: int = 0) -> Tensor:
    """A function of the cotangents, if there are any, and the arguments, in the form of the symptom's tensors."""
    rows = []
    for cotangents in symptom.cotangents or [[]]:
        pairs = zip(cotangents, symptom.subject.outputs, strict=False)
        found = function(*(_array(torch.zeros_like(y) if v is None else v) for v, y in pairs), *arguments)
        rows.append(found[position] if isinstance(found, tuple) else found)
    return torch.from_numpy(np.stack(rows)).to(symptom.expected).reshape(symptom.expected.shape)


def confirmed_input(symptom: Symptom) -> str | None:
    """The name of the wrong gradient's input in the formula that was read, if that formula gives the true values."""
    if not (symptom.is_gradient and (applied := _formula_at(symptom))):
        return None
    formula, arguments, name = applied
    position = [each.name for each in formula.formula.inputs].index(name)
    error = (_evaluated(symptom, formula.backward, arguments, position) - symptom.expected).abs()
    return name if symptom.known.any() and (error <= CLEAR * symptom.allowance)[symptom.known].all() else None


def wrong_terms(counts: range, symptom: Symptom, finer: bool = False) -> Cause | None:
    """The fewest terms whose scaling explains the error; of equally few, those with round factors."""
    if not symptom.is_gradient or not (applied := _formula_at(symptom)):
        return None
    formula, arguments, name = applied
    derived, fewest = formula.terms(name, finer=finer), len(formula.terms(name)) + 1 if finer else 2
    if not fewest <= len(derived) <= min(MAX_TERM_VALUES // symptom.claimed.numel(), MAX_TERMS):
        return None
    terms: dict[str, Tensor] = {}
    for term in derived:
        if symptom.stands_out(values := _evaluated(symptom, term.evaluate, arguments)).any():
            terms[term.text] = values + terms.get(term.text, 0)
    budget = MAX_FITS
    for count in counts:
        groups = list(itertools.islice(itertools.combinations(terms, count), budget))
        budget -= len(groups)
        if fits := [found for texts in groups if (found := fit(symptom, [terms[text] for text in texts], texts))]:
            return Cause(scalings=min(fits, key=lambda found: sum(each.factor not in ROUND_FACTORS for each in found)))
    return None


def other_constant(symptom: Symptom) -> Cause | None:
    if symptom.evidence.kind == "tangent" or not (applied := _formula_at(symptom)):
        return None
    formula, arguments, name = applied
    function = formula.backward if symptom.is_gradient else formula.forward
    position = [each.name for each in formula.formula.inputs].index(name) if symptom.is_gradient else symptom.index

    for constant, default in formula.constants.items():
        misfits = {}
        for usual in USUAL_CONSTANTS if 0 < default < 1 else ():
            found = _evaluated(symptom, partial(function, **{constant: usual}), arguments, position)
            if symptom.is_explained_by(found):
                misfits[usual] = norm(finite((symptom.claimed - found) / symptom.allowance))
        if misfits:
            best = min(misfits, key=misfits.__getitem__)
            value = f"of {max(misfits):g} or less" if 0.0 in misfits else f"of about {best:.2g}"
            value = f"= {best:g}" if len(misfits) == 1 else value
            text = f"{symptom.label} is computed with {constant} {value}, where the formula has {default:g}"
            return Cause(text + f"; gp.derive(..., {constant}=...) sets it" * (not symptom.is_gradient))
    return None


def other_axis(symptom: Symptom) -> Cause | None:
    """A formula works along the last axis, after any number of others; many of torch's layers along another."""
    if symptom.evidence.kind != "forward" or not (applied := _formula_at(symptom)):
        return None
    formula, (first, *rest), _ = applied
    for axis in range(np.ndim(first) - 1):
        with suppress(ValueError):  # The other arguments may not fit.
            found = formula.forward(np.moveaxis(first, axis, -1), *rest)
            found = np.asarray(found[symptom.index] if isinstance(found, tuple) else found)
            found = np.moveaxis(found, -1, axis) if found.ndim == first.ndim else found
            if found.shape == symptom.claimed.shape[1:] and symptom.is_explained_by(
                torch.tensor(found).to(symptom.claimed)[None]
            ):
                name = formula.arguments[0].name
                return Cause(f"the layer works along axis {axis} of {name}, and the formula along the last")
    return None
