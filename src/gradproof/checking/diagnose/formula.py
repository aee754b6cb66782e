"""The explanations that a formula adds: a term that is missing or mis-scaled, and a constant that differs."""

import itertools
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gradproof.checking.diagnose.causes import Cause
from gradproof.checking.diagnose.scaling import ROUND_FACTORS, fit
from gradproof.checking.diagnose.symptom import Symptom
from gradproof.checking.numerics.tensors import Cotangents, is_inexact, wide

MAX_FITS = 400
USUAL_CONSTANTS = (0.0, *(10.0**-k for k in range(1, 13)), 2.0**-23, 2.0**-52)
"""What a small constant such as eps is usually set to."""


def _arguments(symptom: Symptom) -> list[Any] | None:
    """The formula's arguments as arrays; None if the failure is not one of its own functions."""
    reference = symptom.report.reference
    if not reference or not reference.formula or reference.draws_noise or symptom.call is not symptom.report.call:
        return None
    given = {name: reference.given[k] for k, name in reference.formula_names.items()}
    numbers = iter(leaf for leaf in symptom.report.call.arguments.leaves if type(leaf) in (int, float))
    return [_array(given[each.name]) if each.name in given else next(numbers) for each in reference.formula.arguments]


def _array(tensor: Tensor) -> Any:
    return (wide(tensor) if is_inexact(tensor) else tensor).detach().cpu().numpy()


def _cotangents(symptom: Symptom, cotangents: Cotangents) -> list[Any]:
    pairs = zip(cotangents, symptom.subject.outputs, strict=True)
    return [_array(torch.zeros_like(y) if v is None else v) for v, y in pairs]


def _input_name(symptom: Symptom) -> str | None:
    """The formula's name for the variable, if it is one of its inputs."""
    reference, call = symptom.report.reference, symptom.report.call
    assert reference and reference.formula
    slot = [k for k, each in enumerate(call.slots) if each.varies][symptom.evidence.index]
    name = reference.formula_names.get(slot)
    return name if any(each.name == name for each in reference.formula.formula.inputs) else None


def _stacked(symptom: Symptom, rows: list[Any]) -> Tensor:
    return torch.from_numpy(np.stack(rows)).to(symptom.expected).reshape(symptom.expected.shape)


def wrong_terms(counts: range, symptom: Symptom) -> Cause | None:
    """The fewest terms whose scaling explains the error; of equally few, those with round factors."""
    if not symptom.is_gradient or (arguments := _arguments(symptom)) is None or not (name := _input_name(symptom)):
        return None
    assert symptom.report.reference and symptom.report.reference.formula
    if len(derived := symptom.report.reference.formula.terms(name)) < 2:
        return None
    terms: dict[str, Tensor] = {}
    for term in derived:
        values = _stacked(symptom, [term.evaluate(*_cotangents(symptom, v), *arguments) for v in symptom.cotangents])
        if symptom.stands_out(values).any():
            terms[term.text] = values + terms.get(term.text, 0)
    budget = MAX_FITS
    for count in counts:
        groups = list(itertools.islice(itertools.combinations(terms, count), budget))
        budget -= len(groups)
        if fits := [found for texts in groups if (found := fit(symptom, [terms[text] for text in texts], texts))]:
            return Cause(scalings=min(fits, key=lambda found: sum(each.factor not in ROUND_FACTORS for each in found)))
    return None


def other_constant(symptom: Symptom) -> Cause | None:
    if symptom.evidence.kind == "tangent" or (arguments := _arguments(symptom)) is None:
        return None
    assert symptom.report.reference and symptom.report.reference.formula
    formula, position = symptom.report.reference.formula, symptom.evidence.index
    if symptom.is_gradient:
        if not (name := _input_name(symptom)):
            return None
        position = [each.name for each in formula.formula.inputs].index(name)

    def computed(constants: dict[str, float]) -> Tensor:
        if symptom.is_gradient:
            found = [formula.backward(*_cotangents(symptom, v), *arguments, **constants) for v in symptom.cotangents]
        else:
            found = [formula.forward(*arguments, **constants)]
        return _stacked(symptom, [each[position] if isinstance(each, tuple) else each for each in found])

    for constant, default in formula.constants.items():
        values = USUAL_CONSTANTS if 0 < default < 1 else ()
        fitting = [value for value in values if symptom.is_explained_by(computed({constant: value}))]
        if len(fitting) == 1 or 0.0 in fitting:
            value = f"= {fitting[0]:g}" if len(fitting) == 1 else f"of {max(fitting):g} or less"
            text = f"{symptom.label} is computed with {constant} {value}, where the formula has {default:g}"
            return Cause(text + f"; gp.derive(..., {constant}=...) sets it" * (not symptom.is_gradient))
    return None
