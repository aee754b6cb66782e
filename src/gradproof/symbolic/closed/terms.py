"""An expression as a list of products, and such a list as a short expression."""

from collections.abc import Callable, Collection, Iterable, Sequence
from functools import lru_cache
from typing import NamedTuple

import sympy
from sympy import Expr, S

from ..functions import Sigmoid
from ..indices import canonical, free_indices, rebound, substitute
from ..nodes import Compare, Delta, Element, Index, Reduction, Stop, Sum, Surrogate, Where, compare
from ..sums import Guard, guarded, product, total, unguarded

MAX_TERMS = 32
"""Routes through a formula multiply with its depth. Past this many, no form is short."""


class TooLong(Exception):
    pass


class Term(NamedTuple):
    number: Expr
    factors: Expr
    guards: tuple[Guard, ...] = ()

    @classmethod
    def of(cls, expr: Expr) -> "Term":
        guards, value = unguarded(expr)
        number, factors = value.as_coeff_Mul()
        return cls(number, factors, tuple(guard for guard in guards if not _says_not_empty(guard)))

    @property
    def expr(self) -> Expr:
        return guarded(self.guards, product(self.number, self.factors))

    @property
    def powers(self) -> dict[Expr, Expr]:
        return dict(base_and_exponent(factor) for factor in sympy.Mul.make_args(self.factors) if factor is not S.One)

    def times(self, other: "Term") -> "Term":
        number, factors = product(self.factors, other.factors).as_coeff_Mul()
        return Term(self.number * other.number * number, factors, tuple(dict.fromkeys(self.guards + other.guards)))


def _says_not_empty(guard: Guard) -> bool:
    """Generated code allows an argument's axis to be empty. In a proof its size is at least 1."""
    gap = {">": 1, "<": -1}.get(guard.test.operator, 0) * (guard.test.left - guard.test.right)
    return guard.holds and not free_indices(guard.test) and bool(gap.is_positive)


def base_and_exponent(factor: Expr) -> tuple[Expr, Expr]:
    return (factor.base, factor.exp) if factor.is_Pow and factor.exp.is_Rational else (factor, S.One)


@lru_cache(maxsize=16384)
def length(expr: Expr) -> int:
    """About how many names, numbers and operations it takes to write. A sum over its count is a mean, at no cost."""
    if isinstance(expr, Element) or not expr.args:
        return 2
    if isinstance(expr, Reduction):
        return 3 + length(expr.body)
    if expr.is_Pow and expr.exp.is_Rational:
        return length(expr.base) + int(expr.exp.q > 1) + 2 * int(abs(expr.exp.p) > 1)
    if expr.is_Mul:
        counts = {1 / index.size for arg in expr.args if isinstance(arg, Sum) for index in arg.indices}
        return sum(length(arg) + 1 for arg in expr.args if arg is not S.NegativeOne and arg not in counts) - 1
    return sum(length(arg) + 1 for arg in expr.args) + (-1 if expr.is_Add else -2 if isinstance(expr, Compare) else 0)


_canonical = lru_cache(maxsize=4096)(canonical)


def no_bracket(bracket: Expr) -> bool:
    return False


def with_fractions(bracket: Expr) -> bool:
    return any(power.exp.is_negative and power.base.has(Element) for power in bracket.atoms(sympy.Pow))


def every_bracket(bracket: Expr) -> bool:
    return True


class Expander:
    """Multiplies out the brackets that hold a delta or one of `linear`. Others, such as `x - mu`, stay whole."""

    def __init__(self, linear: Collection[str], known: Iterable[Expr], trim: Callable[[Term], Term]) -> None:
        self.linear, self.trim = linear, trim
        self.opens: Callable[[Expr], bool] = no_bracket
        """Which other brackets to multiply out."""
        self._spelling: dict[Expr, Expr] = {}
        """One spelling for each sum and bracket, so that equal ones cancel. The formula's own comes first."""
        for expr in known:
            for part in sympy.preorder_traversal(expr):
                if part.is_Add or isinstance(part, Reduction):
                    self._spelling.setdefault(_canonical(part), part)
        self._factors: dict[tuple[Expr, object], list[Term]] = {}

    def terms(self, expr: Expr) -> list[Term]:
        found = [self.trim(term) for part in sympy.Add.make_args(expr) for term in self._factor(part)]
        return _collected(_on_diagonal(term._replace(factors=_merged_exponentials(term.factors))) for term in found)

    def carries(self, expr: Expr) -> bool:
        return bool(expr.has(Delta)) or any(entry.name in self.linear for entry in expr.atoms(Element))

    def _factor(self, expr: Expr) -> list[Term]:
        if (expr, self.opens) not in self._factors:
            self._factors[expr, self.opens] = self._expanded(expr)
        return self._factors[expr, self.opens]

    def _expanded(self, expr: Expr) -> list[Term]:
        if isinstance(expr, Stop | Surrogate):
            return self._factor(expr.args[0])
        if expr.is_Add:
            terms = self.terms(expr)
            return terms if len(terms) < 2 or self.opens(expr) or self.carries(expr) else [self._bracket(terms)]
        if expr.is_Mul:
            terms = [Term(S.One, S.One)]
            for arg in expr.args:
                terms = _collected(term.times(other) for term in terms for other in self._factor(arg))
            return terms
        if isinstance(expr, Where) and (S.Zero in expr.args[1:] or self.carries(expr)):
            guards = [Term(S.One, S.One, (Guard(_solved(expr.args[0]), holds),)) for holds in (True, False)]
            pairs = zip(guards, expr.args[1:], strict=True)
            return _collected(guard.times(term) for guard, branch in pairs for term in self._factor(branch))
        if isinstance(expr, Delta) and S.Zero in expr.args and getattr(expr.args[0], "size", None) == 1:
            return [Term(S.One, S.One)]
        if isinstance(expr, Sum):
            body = [self.trim(term) for term in self._factor(expr.body)]
            summed = [Term.of(total(expr.indices, term._replace(number=S.One).expr)) for term in body]
            return _collected(
                self._respelled(each)._replace(number=each.number * term.number)
                for each, term in zip(summed, body, strict=True)
            )
        return [self._respelled(Term(*expr.as_coeff_Mul()))] if expr is not S.Zero else []

    def _respelled(self, term: Term) -> Term:
        powers = [
            self._spelling.setdefault(_canonical(base), base) ** e if isinstance(base, Reduction) else base**e
            for base, e in term.powers.items()
        ]
        return Term(term.number, S.One, term.guards).times(Term(S.One, product(*powers)))

    def _bracket(self, terms: list[Term]) -> Term:
        whole = Term.of(factored(terms))
        for base, exponent in whole.powers.items():
            if base.is_Add and exponent == 1 and _canonical(base) not in self._spelling:
                if _canonical(-base) in self._spelling:
                    return Term(-whole.number, whole.factors / base, whole.guards).times(Term(S.One, -base))
                self._spelling[_canonical(base)] = base
        return whole


def _collected(terms: Iterable[Term]) -> list[Term]:
    found: dict[tuple[Expr, frozenset[Guard]], Term] = {}
    for term in terms:
        if not any(Guard(test, not holds) in term.guards for test, holds in term.guards):
            key = term.factors, frozenset(term.guards)
            found[key] = found[key]._replace(number=found[key].number + term.number) if key in found else term
    if len(found) > MAX_TERMS:
        raise TooLong
    return [term for term in found.values() if term.number]


def _on_diagonal(term: Term) -> Term:
    """`delta(c, t) * p[c] / p[t]` as `delta(c, t)`."""
    for delta in (base for base in term.powers if isinstance(base, Delta) and isinstance(base.args[0], Index)):
        rest = term.factors / delta
        moved = substitute(rest, {delta.args[0]: delta.args[1]})
        if length(moved) < length(rest):
            term = Term(term.number, delta, term.guards).times(Term.of(moved))
    return term


def _merged_exponentials(factors: Expr) -> Expr:
    parts = list(sympy.Mul.make_args(factors))
    for grows in [part for part in parts if isinstance(part, sympy.exp)]:
        if 1 / (1 + grows) in parts:
            parts = [*(part for part in parts if part not in (grows, 1 / (1 + grows))), Sigmoid(grows.args[0])]
    exponents = [part.args[0] for part in parts if isinstance(part, sympy.exp)]
    if len(exponents) > 1 and any(t.as_coeff_Mul()[0] < 0 for each in exponents for t in sympy.Add.make_args(each)):
        parts = [*(part for part in parts if not isinstance(part, sympy.exp)), sympy.exp(sympy.Add(*exponents))]
    return product(*parts)


def _solved(test: Compare) -> Compare:
    """`x / 2 + 1 / 2 >= 0` as `x >= -1`."""
    offset, rest = (test.left - test.right).as_coeff_Add()
    slope, entry = rest.as_coeff_Mul()
    if isinstance(entry, Element) and slope > 0 and test.right.is_Rational:
        return compare(entry, test.operator, -offset / slope)
    return test


def factored(terms: Sequence[Term]) -> Expr:
    """The sum of the terms, with brackets wherever they make it shorter."""
    return _factored(tuple(terms))


@lru_cache(maxsize=4096)
def _factored(terms: tuple[Term, ...]) -> Expr:
    if len(terms) < 2:
        return terms[0].expr if terms else S.Zero
    for guard in terms[0].guards:
        if all(any(test == guard.test for test, _ in term.guards) for term in terms):
            taken, otherwise = (
                [_unguarded(t, guard.test) for t in terms if (guard.test, holds) in t.guards] for holds in (True, False)
            )
            joined = Where(guard.test, factored(taken), factored(otherwise))
            if not (taken and otherwise) or (common := _common(terms)) == Term(S.One, S.One):
                return joined
            return min(joined, _pulled(common, terms), key=length)
    if (common := _common(terms)) != Term(S.One, S.One):
        return _pulled(common, terms)
    options = [sympy.Add(*(term.expr for term in terms))]
    for group in _groups(terms):
        options.append(factored(group) + factored([term for term in terms if term not in group]))
    if (merged := _under_one_sum(terms)) is not None:
        options.append(merged)
    return min(options, key=length)


def _unguarded(term: Term, test: Compare) -> Term:
    return term._replace(guards=tuple(guard for guard in term.guards if guard.test != test))


def _common(terms: Sequence[Term]) -> Term:
    """What every term holds. A denominator stays under the tests that keep it from being zero."""
    powers, factors = [term.powers for term in terms], []
    for base in powers[0]:
        exponents = [each.get(base, S.Zero) for each in powers]
        if min(exponents) > 0 or (max(exponents) < 0 and (base.is_Atom or not all(t.guards for t in terms))):
            factors.append(base ** min(exponents, key=abs))
    sizes = {abs(term.number) for term in terms}
    number = sizes.pop() if len(sizes) == 1 else S.One
    return Term(-number if all(term.number < 0 for term in terms) else number, sympy.Mul(*factors))


def _pulled(common: Term, terms: Sequence[Term]) -> Expr:
    # Power by power: SymPy does not cancel exp(a - b) against exp(b - a).
    pulled = common.powers
    rests = [product(*(base ** (e - pulled.get(base, 0)) for base, e in term.powers.items())) for term in terms]
    inside = [
        Term(t.number / common.number, S.One, t.guards).times(Term(S.One, r)) for t, r in zip(terms, rests, strict=True)
    ]
    return product(common.number, common.factors, factored(inside))


def _groups(terms: tuple[Term, ...]) -> list[tuple[Term, ...]]:
    """The few sets of terms with the most to gain from what they share."""
    sharing: dict[Expr, list[Term]] = {}
    for term in terms:
        for part in (*term.powers, *(guard.test for guard in term.guards)):
            sharing.setdefault(part, []).append(term)
    ranked = sorted(sharing.items(), key=lambda item: -(len(item[1]) - 1) * length(item[0]))
    groups = dict.fromkeys(tuple(group) for _, group in ranked if 1 < len(group) < len(terms))
    return list(groups)[: 2 if len(terms) < 8 else 1]


def _under_one_sum(terms: Sequence[Term]) -> Expr | None:
    """`a * sum(i, b) + sum(j, c)` as `sum(i, a * b + c)`, if every term has a sum of the same sizes."""
    sums = [[base for base, e in term.powers.items() if isinstance(base, Sum) and e == 1] for term in terms]
    for first in sums[0]:
        sizes = [index.size for index in first.indices]
        alike = [[each for each in found if [index.size for index in each.indices] == sizes] for found in sums]
        chosen = [found[0] for found in alike if found]
        if len(chosen) < len(terms) or any(term.guards for term in terms):
            continue
        # A factor with an index that the sum lacks stays outside, or the sum would have to be taken for each value.
        if any(free_indices(term.factors) != free_indices(each) for term, each in zip(terms, chosen, strict=True)):
            continue
        taken = {index.name for term in terms for index in free_indices(term.factors)}
        indices = rebound(first, taken).indices
        inner = []
        for term, each in zip(terms, chosen, strict=True):
            body = substitute(each.body, dict(zip(each.indices, indices, strict=True)))
            inner.append(Term(term.number, term.factors / each).times(Term.of(body)))
        return Sum(factored(inner), *indices)
    return None
