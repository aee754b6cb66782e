"""How a value scales with the values that it is made from, to choose an order of multiplication that cannot overflow.

A magnitude gives an exponent for each argument, and for each result of a function such as `exp`: that of
`sum(a * b) / sqrt(sum(a^2))` is 1 for `b`, and 0 for `a`. Arguments are often large or small together, so it also
gives the exponent for that.
"""

from collections.abc import Sequence

from .spellings import Scaling

Magnitude = dict[int, float]

TOGETHER = -1
"""The source that all the formula's own arguments share."""
WITH_TANGENTS = -2
"""The source that they share with their tangents, which may be of their size as well as of size one."""
WHEN_SMALL = -3
"""The same near zero, where a function such as `tanh` follows its argument."""
PRODUCTS = -4
"""The source that products over an axis share, since a gradient divides those of all terms but one by the whole."""
OF_TANGENTS: tuple[int, ...] = WITH_TANGENTS, WHEN_SMALL
OF_ARGUMENTS = TOGETHER, *OF_TANGENTS
MAX_SOURCES = 14
"""A value made from more counts as a source itself, or magnitudes would grow with the depth of a formula."""


def of_product(factors: Sequence[Magnitude], power: float = 1) -> Magnitude:
    total: Magnitude = {}
    for factor in factors:
        for source, exponent in factor.items():
            total[source] = total.get(source, 0) + exponent * power
    return {source: exponent for source, exponent in total.items() if exponent}


def magnitude_of(scaling: Scaling, operands: Sequence[Magnitude], own: int) -> Magnitude:
    """That of an operation's result. `own` names it as a source."""
    match scaling:
        case "own":
            return {own: 1}
        case "many":
            return {PRODUCTS: 1}
        case "reciprocal":
            return of_product(operands, -1)
        case "odd":
            return {own: 1, WHEN_SMALL: max(operands[0].get(WHEN_SMALL, 0), 0)}
        case "same":
            return max(operands, key=lambda operand: sum(map(abs, operand.values())))
        case "quotient":
            found = of_product([operands[0], of_product(operands[1:], -1)])
        case "product" | "root":
            found = of_product(operands, 1 if scaling == "product" else 0.5)
    return found if len(found) <= MAX_SOURCES else {own: 1}


def reach(factors: Sequence[Magnitude]) -> Magnitude:
    """The most extreme exponents among the factors and their product: floats must hold these anyway."""
    found: Magnitude = {}
    for each in (*factors, of_product(factors)):
        found |= {source: max(abs(exponent), found.get(source, 0)) for source, exponent in each.items()}
    return found


def excess(factors: Sequence[Magnitude], allowed: Magnitude) -> float:
    """By how much a partial product is more extreme than that."""
    return sum(max(abs(exponent) - allowed.get(source, 1), 0) for source, exponent in of_product(factors).items())
