"""Where the declared gradient is not the true one, and where the value is random."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from sympy import Add, Expr

from ..algebra.budget import OutOfSteps, Unsupported
from ..closed import expectation, simplify, total_derivative
from ..formula import Definition, Formula
from ..indices import symbol_names
from ..nodes import Diff, Element, Expect, Stop, Surrogate, names_in, rebuilt
from ..reverse import Gradient
from ..slopes import paths
from ..sums import total
from .arrange import Partial
from .working import primed


@dataclass(frozen=True)
class Estimator:
    derivative: Diff | Partial
    """Local in or after a recurrence, where the total derivative would go through every step."""
    true: Expr
    declared: Expr


@dataclass(frozen=True)
class Moments:
    """Over the noise. None where no closed form was found."""

    of: Element
    mean: Expr | None
    variance: Expr | None


def truthful(formula: Formula) -> Formula:
    """The same values, with their true derivatives."""

    def value(expr: Expr) -> Expr:
        return value(expr.args[0]) if isinstance(expr, Stop | Surrogate) else rebuilt(expr, value)

    return replace(formula, definitions=tuple(each.with_body(value(each.body)) for each in formula.definitions))


def estimators(formula: Formula, gradient: Gradient, moving: set[str]) -> Iterator[Estimator]:
    """One for each array that a stand-in or a stop reads."""
    true = truthful(formula)
    for step in reversed(gradient.steps):
        definition, source = formula.defined[step.result.name], step.source
        stand_ins = (names_in(each.args[-1]) for each in definition.body.atoms(Stop, Surrogate))
        if source.name in moving and any(source.name in names for names in stand_ins):
            head = primed(definition, source).head
            is_local = any(map(formula.recurrence_of, formula.needed_by({definition.name})))
            try:
                slopes = [_slope(each, head, source, is_local) for each in (true, formula)]
            except (OutOfSteps, Unsupported):
                continue
            if slopes[0] != slopes[1]:
                yield Estimator((Partial if is_local else Diff)(head, source), *slopes)


def _slope(formula: Formula, head: Element, source: Element, is_local: bool) -> Expr:
    if not is_local:
        return simplify(formula, total_derivative(formula, head, source))[0]
    body = formula.defined[head.name].body_at(head.subscripts)
    found = paths(body, [source.name], symbol_names(head, source) | formula.names)
    return simplify(formula, Add(*(total(path.bound, path.term(source)) for path in found)))[0]


def is_random(formula: Formula, name: str) -> bool:
    needed = formula.needed_by({name})
    return any(each.kind == "noise" and each.name in needed for each in formula.arguments)


def variance(expr: Expr) -> Expr:
    return Expect(expr**2) - Expect(expr) ** 2


def moments(formula: Formula, definition: Definition) -> Moments:
    head = definition.head
    return Moments(head, expectation(formula, head), expectation(formula, variance(head)))
