"""Sets of sizes: those for which some code takes one path. Equations are solved, and other tests become assumptions."""

import operator
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import reduce
from itertools import chain, combinations, islice, product
from typing import Any

import sympy
from sympy import Expr, S

from ..algebra.identities import attempt
from ..algebra.theory import theory_of
from ..builder import Builder
from ..functions import Floor
from ..indices import fresh_name
from ..nodes import COMPARISONS, Compare, compare, size_symbol
from ..notation import show
from .entries import choose, floor, indicator, signs
from .numbers import translated, with_sizes
from .program import Symbolic, Unreadable

SIZE_NAMES = "NHMKTDCBLSPQRUVW"
PLAIN_SIZES = (3, 4, 5, 2, 6, 7, 8, 1)
MAX_RESIDUES = 4
"""A size that a test divides by a number up to this is split by its remainder."""
MAX_TRIED, MAX_LENGTH = 600, 2**16
EMPTINESS_STEPS = 30_000
OPPOSITES = {"==": "!=", "!=": "==", "<": ">=", ">=": "<", ">": "<=", "<=": ">"}
Sizes = Mapping[str, int]


def as_test(guard: Symbolic, symbols: Mapping[Symbolic, str]) -> Compare:
    def leaf(part: Any) -> Expr:
        if not isinstance(part, float) and part not in symbols:
            raise Unreadable("a branch depends on values")
        return sympy.Rational(part) if isinstance(part, float) else size_symbol(symbols[part])

    if guard.is_Relational:
        return compare(translated(guard.lhs, leaf), guard.rel_op, translated(guard.rhs, leaf))
    return compare(translated(guard, leaf), "!=", 0)


def size_test(name: str, operator: str, other: int | str) -> Compare:
    return compare(size_symbol(name), operator, size_symbol(other) if isinstance(other, str) else other)


def multiple_test(name: str, divisor: int) -> Compare:
    return compare(size_symbol(name), "==", divisor * floor(size_symbol(name) / divisor))


def opposite(test: Compare) -> Compare:
    return compare(test.left, OPPOSITES[test.operator], test.right)


def _polynomial(expr: Expr, sizes: Mapping[str, Any]) -> Any:
    if expr.is_Atom:
        return sizes[expr.name] if expr.is_Symbol else int(expr)
    args = [_polynomial(arg, sizes) for arg in ([expr.base] * expr.exp if expr.is_Pow else expr.args)]
    return reduce(operator.add if expr.is_Add else operator.mul, args)


@dataclass(frozen=True)
class Region:
    names: tuple[str, ...]
    """Every size so far. Of two that are equal, the earlier keeps its name."""
    solved: Mapping[Expr, Expr] = field(default_factory=dict)
    """The sizes that follow from the others."""
    tests: tuple[Compare, ...] = ()
    by_remainder: bool = True
    """Whether a size may become `2 * K + 1`. That helps a proof, but no formula can declare it."""

    @property
    def free(self) -> list[str]:
        return [name for name in self.names if size_symbol(name) not in self.solved]

    def of(self, expr: Expr) -> Expr:
        return with_sizes(expr, self.solved)

    def length(self, name: str, sizes: Mapping[str, Any]) -> Any:
        """The value of any size from those of the free ones, which need only add and multiply."""
        return _polynomial(self.of(size_symbol(name)), sizes)

    def text(self, factor: int, name: str) -> str:
        return show(factor * self.of(size_symbol(name))) if name else str(factor)

    @property
    def conditions(self) -> list[str]:
        """Without those that follow from the others."""
        kept = list(self.tests)
        for test in self.tests:
            others = [each for each in kept if each != test]
            kept = others if others and replace(self, tests=tuple(others)).implies(test) else kept
        return list(map(show, kept))

    def sizes_in(self, test: Compare) -> list[str]:
        return sorted(size.name for size in self.of(test).free_symbols)

    def divisions(self, test: Compare) -> Iterator[tuple[str, int]]:
        """Each size that the test divides by a number, with that."""
        for stair in sorted(test.atoms(Floor), key=Floor.sort_key):
            top, divisor = stair.args[0].as_numer_denom()
            yield from (
                (name, int(divisor)) for name in self.names if divisor.is_Integer and top.has(size_symbol(name))
            )

    def at(self, sizes: Sizes) -> Sizes | None:
        """The free sizes that give these, or None if they are not in the region."""
        known = {size_symbol(name): sympy.Integer(size) for name, size in sizes.items()}
        gaps = [(size - value).xreplace(known) for size, value in self.solved.items() if size in known]
        new = [size_symbol(name) for name in self.free if name not in sizes]
        known |= next(iter(sympy.solve([gap for gap in gaps if gap.free_symbols], new, dict=True)), {}) if new else {}
        free = {name: known.get(size_symbol(name), S.Zero) for name in self.free}
        if any(gap.xreplace(known) for gap in gaps) or not all(each.is_Integer and each > 0 for each in free.values()):
            return None
        return found if self.holds_at(found := {name: int(size) for name, size in free.items()}) else None

    def within(self, name: str, allowed: Sequence[int]) -> list["Region"]:
        """Where the size is one of those allowed."""
        size = size_symbol(name)
        if not isinstance(allowed, range):
            return [region for each in allowed for region in self.given(compare(size, "==", each))]
        regions = self._with_remainders(size, allowed.step, [allowed[0] % allowed.step]) if allowed.step > 1 else [self]
        return _all_given(regions, [compare(size, ">=", allowed[0]), compare(size, "<=", allowed[-1])])

    def given(self, test: Compare) -> list["Region"]:
        """The part in which the test holds: none, one, or one for each remainder."""
        if (gap := _without_positive_factors(self.of(test.left - test.right))).is_number:
            return [self] * bool(COMPARISONS[test.operator](gap, 0))
        below = [term for term in sympy.Add.make_args(gap) if term.is_number or term.could_extract_minus_sign()]
        test = compare(gap - sympy.Add(*below), test.operator, -sympy.Add(*below))
        outcomes = {COMPARISONS[test.operator](sign, 0) for sign in signs(gap, self._least)}
        if outcomes == {False} or opposite(test) in self.tests:
            return []
        if outcomes == {True} or test in self.tests:
            return [self]
        for stair in sorted(gap.atoms(Floor), key=Floor.sort_key):
            top, divisor = stair.args[0].as_numer_denom()
            is_remainder = top.is_Symbol and sympy.expand(top - divisor * stair) in (gap, -gap)
            if is_remainder and test.operator == "==":
                return self._with_remainders(top, divisor, [0])
            size = top.as_coeff_Add()[1].as_coeff_Mul()[1]
            if self.by_remainder and size.is_Symbol and divisor in range(MAX_RESIDUES + 1):
                return _all_given(self._with_remainders(size, divisor, range(divisor)), [test])
        if test.operator == "==" and (solution := self._solution(gap)):
            return self._solving(*solution)
        return [replace(self, tests=(*self.tests, test))]

    @property
    def _least(self) -> dict[Expr, Expr]:
        bounds = (test for test in self.tests if test.left.is_Symbol and test.right.is_Integer)
        strict = (
            each for each in bounds if each.operator in (">", ">=") or (each.operator == "!=" and each.right == 1)
        )
        return {each.left: each.right + (each.operator != ">=") for each in strict}

    def _solution(self, gap: Expr) -> tuple[Expr, Expr] | None:
        for size in map(size_symbol, reversed(self.free)):
            if (slope := gap.coeff(size)).is_Integer and slope:
                value = sympy.expand(size - gap / slope)
                if value.is_Rational or (value.is_integer and value.is_polynomial() and not value.has(size, Floor)):
                    return size, value
        return None

    def _solving(self, size: Expr, value: Expr) -> list["Region"]:
        if not value.is_integer:
            return []
        solved = {each: sympy.expand(known.xreplace({size: value})) for each, known in self.solved.items()}
        return _all_given(
            [replace(self, solved={**solved, size: value}, tests=())], [compare(value, ">=", 1), *self.tests]
        )

    def _with_remainders(self, size: Expr, divisor: Expr | int, remainders: Sequence[int]) -> list["Region"]:
        wider = replace(self, names=(*self.names, name := fresh_size(self.names)))
        values = (size_symbol(name) * divisor + each for each in remainders)
        small = (region for each in remainders if each for region in self._solving(size, sympy.Integer(each)))
        return [*(region for value in values for region in wider._solving(size, value)), *small]

    def holds_at(self, sizes: Sizes) -> bool:
        values = {size_symbol(name): sympy.Integer(size) for name, size in sizes.items()}
        gaps = ((test, (test.left - test.right).xreplace(values)) for test in self.tests)
        return all(gap.is_comparable and COMPARISONS[test.operator](gap, 0) for test, gap in gaps)

    def example(self) -> Sizes | None:
        """Small free sizes in the region, above 1 where they can be. None if none were found."""
        return next((each for each in islice(self._candidates(), MAX_TRIED) if self.holds_at(each)), None)

    def _candidates(self) -> Iterator[Sizes]:
        plain = {name: 3 + position % 5 for position, name in enumerate(self.free)}
        tests = sympy.Tuple(*self.tests)
        tested = [name for name in self.free if size_symbol(name) in tests.free_symbols]
        numbers = sorted({abs(part) for number in tests.atoms(sympy.Rational) for part in (number.p, number.q)})
        near = [times * number + step for times in (1, 2) for number in numbers for step in (0, 1, -1)]
        options = [size for size in dict.fromkeys([*PLAIN_SIZES[:-1], *near]) if 1 < size <= MAX_LENGTH] + [1]
        yield plain
        for changed in chain.from_iterable(combinations(tested, count + 1) for count in range(len(tested))):
            yield from (plain | dict(zip(changed, each, strict=True)) for each in product(options, repeat=len(changed)))

    def implies(self, test: Compare) -> bool:
        return all(part.is_empty() for part in self.given(opposite(test)))

    def is_empty(self) -> bool:
        """True only if that is proved."""
        builder = Builder()
        x = builder.argument(fresh_name("x", self.names), [])
        builder.define(fresh_name("y", self.names), [], x.at(), output=True)
        declare(builder, self.free)
        inside = reduce(
            lambda rest, test: choose(indicator(test.left, test.operator, test.right), rest, 0), self.tests, S.One
        )
        outcome = attempt(theory_of(builder.formula()), inside, S.Zero, EMPTINESS_STEPS)
        return outcome.proved and not outcome.assumes


def declare(builder: Builder, names: Sequence[str]) -> None:
    """A formula takes its sizes from its arguments, so each gets one that nothing reads."""
    for name in names:
        builder.argument(fresh_name(f"axis_{name}", builder.arrays), [builder.size(name)], "data")


def fresh_size(taken: Sequence[str]) -> str:
    return next((name for name in SIZE_NAMES if name not in taken), None) or fresh_name(SIZE_NAMES[0], taken)


def _all_given(regions: list[Region], tests: Sequence[Compare]) -> list[Region]:
    for test in tests:
        regions = [part for region in regions for part in region.given(test)]
    return regions


def _without_positive_factors(gap: Expr) -> Expr:
    factors = sympy.Mul.make_args(sympy.factor_terms(sympy.expand(gap)))
    return sympy.expand(sympy.Mul(*(each for each in factors if not each.is_positive)))
