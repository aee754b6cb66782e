"""Products and remainders of polynomials."""

from collections import Counter
from fractions import Fraction
from math import gcd, lcm

from sympy import ZZ, ring

from .budget import spend
from .polynomials import ZERO, Atom, Kind, Monomial, Number, Poly, Table, add, constant, monomial, plain, ratio

MAX_FACTORED_TERMS = 24
MAX_FACTORED_DEGREE = 24
"""Of all atoms together. SymPy's factoring cannot be stopped, so it gets only what it finishes at once."""

Factors = list[tuple[Poly, Number]]


def without_content(poly: Poly) -> tuple[dict[Atom, Number], Poly]:
    """Powers and a polynomial whose product is `poly`. The latter has no denominator and no common atom."""
    content: dict[Atom, Number] = {}
    while True:
        terms = [(dict(term), c) for term, c in poly.terms.items()]
        least = {atom: min(powers.get(atom, 0) for powers, _ in terms) for atom in sorted(poly.atoms)}
        least = {atom: exponent for atom, exponent in least.items() if exponent}
        if not least:
            return content, poly
        for atom, exponent in least.items():
            content[atom] = plain(content.get(atom, 0) + exponent)
        poly = add(
            monomial(powers | {atom: powers.get(atom, 0) - exponent for atom, exponent in least.items()}) * c
            for powers, c in terms
        )


def primitive(poly: Poly) -> tuple[Number, Poly]:
    """A number and a polynomial with coprime whole coefficients, of which the leading one is positive."""
    values = poly.terms.values()
    scale = ratio(gcd(*(c.numerator for c in values)), lcm(*(c.denominator for c in values)))
    scale = scale if poly.terms[poly.leading()] > 0 else -scale
    return scale, poly * ratio(1, scale)


def factored(table: Table, poly: Poly) -> tuple[Number, Factors]:
    """A number, and atoms or primitive polynomials with their exponents, whose product is `poly`."""
    if poly not in table.factored:
        content, rest = without_content(poly)
        factors = [(atom.poly, exponent) for atom, exponent in content.items() if exponent]
        number = rest.number
        if number is None:
            number, rest = primitive(rest)
            for factor, exponent in _irreducibles(rest):
                scale, factor = primitive(factor)
                number *= scale**exponent
                factors += [(factor, exponent)] * bool(factor.atoms)
        table.factored[poly] = _with_cosines(table, number, factors) if number else (0, [])
    return table.factored[poly]


def _with_cosines(table: Table, number: Number, factors: Factors) -> tuple[Number, Factors]:
    """The normal form writes a squared cosine as `-(sin - 1) * (sin + 1)`."""
    powers: dict[Poly, Number] = {}
    for factor, exponent in factors:
        powers[factor] = powers.get(factor, 0) + exponent
    for sine in sorted({atom for factor in powers for atom in factor.atoms if atom.kind is Kind.SIN}):
        sides = sine.poly - 1, sine.poly + 1
        if pairs := int(min(powers.get(side, 0) for side in sides)):
            cosine = table.atom(Kind.COS, sine.arg).poly
            powers |= {side: powers[side] - pairs for side in sides} | {cosine: powers.get(cosine, 0) + 2 * pairs}
            number *= (-1) ** pairs
    return number, [(factor, exponent) for factor, exponent in powers.items() if exponent]


def _irreducibles(poly: Poly) -> list[tuple[Poly, int]]:
    atoms = sorted(poly.atoms)
    terms = [dict(term) for term in poly.terms]
    steps = [lcm(*(term.get(atom, 0).denominator for term in terms)) for atom in atoms]
    rows = [tuple(int(term.get(atom, 0) * step) for atom, step in zip(atoms, steps, strict=True)) for term in terms]
    columns = list(zip(*rows, strict=True))
    degree = sum(map(max, columns))
    if any(sum(column) == 1 for column in columns) or len(rows) > MAX_FACTORED_TERMS or degree > MAX_FACTORED_DEGREE:
        return [(poly, 1)]
    spend(20 * len(rows) * degree)
    unit, found = ring(f"x:{len(atoms)}", ZZ)[0](dict(zip(rows, poly.terms.values(), strict=True))).factor_list()

    def restored(row: tuple[int, ...]) -> Poly:
        return monomial({atom: Fraction(n, step) for atom, n, step in zip(atoms, row, steps, strict=True)})

    ordered = sorted((sorted(factor.items()), exponent) for factor, exponent in found)
    factors = [(add(restored(row) * int(c) for row, c in factor), exponent) for factor, exponent in ordered]
    return [*factors, (constant(int(unit)), 1)]


def quotient(term: Monomial, divisor: Monomial) -> dict[Atom, Number] | None:
    powers = dict(term)
    if any(powers.get(atom, 0) < exponent for atom, exponent in divisor):
        return None
    return powers | {atom: powers.get(atom, 0) - exponent for atom, exponent in divisor}


def _lowered(term: Monomial, poly: Poly, value: Poly, prefer: frozenset[Atom]) -> Poly | None:
    """`term` with the leading term of `poly` replaced, given that `poly` equals `value`."""
    lead = poly.leading(prefer)
    # Sizes are never zero, so the term need not contain them.
    cores = Counter(tuple(f for f in each if f[0].kind is not Kind.SIZE) for each in poly.terms)
    core = tuple(factor for factor in lead if factor[0].kind is not Kind.SIZE)
    core = core if core and cores[core] == 1 else lead
    powers = quotient(term, core) if core else None
    if powers is None:
        return None
    for atom, exponent in lead:
        if (atom, exponent) not in core:
            powers[atom] = powers.get(atom, 0) - exponent
    rest = value - Poly({each: c for each, c in poly.terms.items() if each != lead})
    return monomial(powers) * rest * ratio(1, poly.terms[lead])


def reduced(poly: Poly, prefer: frozenset[Atom] = frozenset(), zeros: tuple[Poly, ...] = ()) -> Poly:
    """Divide each term by its denominators, by what its tests say is zero, and by `zeros`: `x / (x + 1)` becomes
    `1 - 1 / (x + 1)`, and `x * [x == 0]` becomes zero."""
    done = []
    while poly:
        changed = []
        for term, c in poly.terms.items():
            divisors = [(a.arg, a.poly) for a, e in term if a.kind is Kind.GROUP and e < 0]
            divisors += [(zero, ZERO) for zero in (*zeros, *(a.arg for a, _ in term if a.kind is Kind.ZERO))]
            spend(2 * len(divisors))
            lowered = (_lowered(term, divisor, value, prefer) for divisor, value in divisors)
            found = next((each for each in lowered if each is not None), None)
            if found is None:
                done.append(Poly({term: c}))
            else:
                changed.append(found * c)
        poly = add(changed)
    return add(done)
