"""An expression as sums of products, each over a region of whole numbers.

The normal form multiplies tests out, and a window in two dimensions has too many. Here they stay a list.
"""

from collections.abc import Collection
from typing import NamedTuple

from sympy import Expr, S

from ..formula import Definition, as_written
from ..indices import free_indices, is_subscript
from ..nodes import Compare, Delta, Diff, Element, Mean, Stop, Sum, Surrogate, Where, compare, evaluated, names_in
from .budget import Unsupported, spend
from .linear import NEGATIVE, NONNEGATIVE, SIGNS_OF, Fact
from .polynomials import ONE, Atom, Kind, Poly
from .regions import Region, fact_of, opposites
from .translate import Translator, Values

MAX_PIECES = 48


class Factor(NamedTuple):
    expr: Expr
    values: Values


class Piece(NamedTuple):
    """The sum of the product of the factors, over the values of `bound` in the region."""

    factors: tuple[Factor, ...] = ()
    region: Region = ()
    bound: tuple[Atom, ...] = ()
    is_off_axis: bool = False
    """Then its value is unknown, and nothing follows unless its region is empty."""


class Cutter:
    def __init__(self, translator: Translator, opened: Collection[str]) -> None:
        """`opened` are the definitions to write out."""
        self.translator, self.theory, self.opened = translator, translator.theory, opened

    def pieces(self, expr: Expr, values: Values) -> list[Piece]:
        spend(3)
        if expr.is_Atom and evaluated(expr) is S.Zero:
            return []
        if isinstance(expr, Stop | Surrogate):
            return self.pieces(expr.args[0], values)
        if isinstance(expr, Diff):
            return self.pieces(self.translator.derivatives.expanded(expr), values)
        if expr.is_Add and not self._is_plain(expr):
            return [piece for arg in expr.args for piece in self.pieces(arg, values)]
        if expr.is_Mul:
            found = [Piece()]
            for arg in expr.args:
                found = times(found, self.pieces(arg, values))
            return found
        if isinstance(expr, Delta) and (fact := self._fact(compare(expr.args[0], "==", expr.args[1]), values)):
            return [Piece(region=(fact,))]
        if isinstance(expr, Where):
            return self._branches(expr, values)
        if isinstance(expr, Sum | Mean):
            return self._summed(expr, values)
        if isinstance(expr, Element) and expr.name in self.opened:
            return self._written_out(self.theory.formula.defined[expr.name], expr, values)
        return [Piece((_factor(expr, values),))]

    def _is_plain(self, bracket: Expr) -> bool:
        """Whether nothing is gained by multiplying it out, as with `1 - y[t]^2`."""
        linear = self.theory.formula.arrays.keys() - self.theory.forward.arrays.keys()
        return not bracket.has(Sum, Mean, Where, Delta, Diff) and names_in(bracket).isdisjoint([*linear, *self.opened])

    def _fact(self, test: Compare, values: Values) -> Fact | None:
        """If it compares whole numbers, neither of which can be NaN."""
        translator, sides = self.translator, (test.left, test.right)
        if all(is_subscript(evaluated(side)) and translator.on_axes(side, values) == ONE for side in sides):
            gap = translator.poly(test.left, values) - translator.poly(test.right, values)
            return fact_of(gap, SIGNS_OF[test.operator]) if gap.whole else None
        return None

    def _branches(self, where: Expr, values: Values) -> list[Piece]:
        test, taken, otherwise = where.args
        if fact := self._fact(test, values):
            holds, fails = [Piece(region=(fact,))], [Piece(region=(each,)) for each in opposites(fact)]
        else:
            holds, fails = ([Piece((_factor(Where(test, n, 1 - n, evaluate=False), values),))] for n in (1, 0))
        return times(holds, self.pieces(taken, values)) + times(fails, self.pieces(otherwise, values))

    def _summed(self, reduction: Sum | Mean, values: Values) -> list[Piece]:
        table = self.translator.algebra.table
        sizes = [self.translator.poly(index.size, {}) for index in reduction.indices]
        bound = tuple(table.atom(Kind.INDEX, size, name=f"${len(table)}") for size in sizes)
        inner = {**values, **{old: new.poly for old, new in zip(reduction.indices, bound, strict=True)}}
        counts = tuple(Factor(1 / index.size, {}) for index in reduction.indices if isinstance(reduction, Mean))
        return times([Piece(counts, bound=bound)], self.pieces(reduction.body, inner))

    def _written_out(self, definition: Definition, entry: Element, values: Values) -> list[Piece]:
        translator = self.translator
        subscripts = [translator.poly(subscript, values) for subscript in entry.subscripts]
        sizes = [translator.poly(size, {}) for size in definition.sizes]
        if not all(each.whole for each in (*subscripts, *sizes)):
            raise Unsupported("a subscript may not be whole")
        pairs = [pair for pair in zip(subscripts, sizes, strict=True) if not translator.algebra.is_within(*pair)]
        inside = tuple(fact for pair in pairs for fact in in_range(*pair))
        outside = [Piece(region=(each,), is_off_axis=True) for fact in inside for each in opposites(fact)]
        body = self.pieces(as_written(definition), dict(zip(definition.indices, subscripts, strict=True)))
        return times([Piece(region=inside)], body) + outside


def in_range(value: Poly, size: Poly) -> Region:
    return Fact(value, NONNEGATIVE), fact_of(value - size, NEGATIVE)


def times(left: list[Piece], right: list[Piece]) -> list[Piece]:
    """No index is bound on both sides."""
    spend(len(left) * len(right))
    if len(left) * len(right) > MAX_PIECES:
        raise Unsupported("too many pieces")
    return [
        Piece(a.factors + b.factors, a.region + b.region, a.bound + b.bound, a.is_off_axis or b.is_off_axis)
        for a in left
        for b in right
    ]


def _factor(expr: Expr, values: Values) -> Factor:
    return Factor(expr, {index: values[index] for index in free_indices(expr)})
