"""The value of an expression at one point, in high precision. It shares nothing with the algebra but `diff`."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from fractions import Fraction
from functools import reduce
from itertools import product
from math import prod
from typing import Any, NamedTuple

import sympy
from sympy import Expr, S

from ..algebra.budget import Unsupported, spend
from ..algebra.derivatives import Derivatives
from ..algebra.linear import ANY, NONZERO, POSITIVE, SIGNS_OF, Signs
from ..formula import as_written
from ..functions import RULES, Floor, in_simpler_terms
from ..nodes import (
    Compare,
    Delta,
    Det,
    Diff,
    Element,
    Expect,
    Index,
    Inverse,
    Literal,
    LogDet,
    Reduction,
    Stop,
    Surrogate,
    Where,
    evaluated,
)
from ..notation import show
from ..reducers import reducer_of
from .numbers import Arithmetic, Cell, Noisy, Real, Solved, solved

MAX_ARGUMENT = 300
"""Of exp and the like. Beyond it, a tail that decides a comparison could be lost even in the confirming precision."""
MAX_NESTED_STEPS = 6
CONTINUED = ("log", "log1p")

At = Mapping[Index, int]


@dataclass
class Point:
    """Sizes, constants and array entries. An entry is drawn when it is first read."""

    symbols: dict[Expr, Fraction]
    draw: Callable[[Element, "Evaluator"], Fraction]
    cells: dict[Cell, Fraction] = field(default_factory=dict)


class Gap(NamedTuple):
    """`left - right` at some indices, and the signs that it should have."""

    left: Expr
    right: Expr
    at: At
    wanted: Signs = ANY


class Undefined(Exception):
    """`gap` is what another choice of values could put right."""

    def __init__(self, cause: str, gap: Gap | None = None) -> None:
        super().__init__(cause)
        self.gap = gap


class OffAxis(Undefined):
    pass


class _Split(Exception):
    """A test changes its outcome inside the box of noise values."""

    def __init__(self, cell: Cell, root: Real) -> None:
        self.cell, self.root = cell, root


class _FarBack(Exception):
    def __init__(self, cell: Cell) -> None:
        self.cell = cell


class Evaluator:
    def __init__(self, derivatives: Derivatives, point: Point, arithmetic: Arithmetic) -> None:
        self.derivatives, self.theory = derivatives, derivatives.theory
        self.point = point
        self.arithmetic: Arithmetic = arithmetic
        self.mp: Any = arithmetic.mp
        self.read: dict[Cell | Expr, None] = {}
        """The entries and constants used so far."""
        self.kinks: list[Gap] = []
        self.touched: set[object] = set()
        """The kinks that the point lies on."""
        self.continued = False
        """Whether a root or logarithm of a negative number, outside every definition, takes its principal value."""
        self._known: dict[Cell | Expr, Real] = {}
        self._box: dict[Cell, tuple[Real, Real]] | None = None
        self._depth = 0
        self._matrices: dict[tuple[Real, ...], Solved] = {}

    def size(self, size: Expr) -> int:
        return int(self.point.symbols[size] if size.is_Symbol else self.value(size, {}))

    def all_values(self, indices: tuple[Index, ...], at: At) -> Iterator[At]:
        for values in product(*(range(self.size(index.size)) for index in indices)):
            yield {**at, **dict(zip(indices, values, strict=True))}

    def gap(self, gap: Gap) -> Real:
        return self.arithmetic.minus(self.value(gap.left, gap.at), self.value(gap.right, gap.at))

    def holds(self, test: Compare, at: At) -> bool:
        return self._side(test.left, test.right, at) in SIGNS_OF[test.operator]

    def value(self, expr: Expr, at: At) -> Real:
        spend(1)
        if not expr.args:
            return self.mp.mpf(at[expr]) if isinstance(expr, Index) else self._leaf(expr)
        if isinstance(expr, Element):
            return self._entry(expr, at)
        if expr.is_Add:
            return self.arithmetic.sum(self.value(arg, at) for arg in expr.args)
        if expr.is_Mul:
            return reduce(self.arithmetic.product, (self.value(arg, at) for arg in expr.args))
        if expr.is_Pow:
            return self._power(expr, at)
        if isinstance(expr, Det | LogDet | Inverse):
            return self._of_matrix(expr, at)
        if isinstance(expr, Reduction):
            return self._reduction(expr, at)
        if isinstance(expr, Where):
            return self.value(expr.args[1 if self.holds(expr.args[0], at) else 2], at)
        if isinstance(expr, Stop | Surrogate):
            return self.value(expr.args[0], at)
        if isinstance(expr, Diff):
            # What has no value has no derivative, though the rules may give it one.
            self.value(expr.args[0], at)
            self._cell(expr.args[1], at)
            return self.value(self.derivatives.expanded(expr), at)
        if isinstance(expr, Expect):
            return self._expectation(expr.args[0], at)
        return self._function(expr, at)

    def _leaf(self, expr: Expr) -> Real:
        if expr not in self._known:
            number = evaluated(expr) if isinstance(expr, Literal) else expr
            if number.is_Rational:
                self._known[expr] = self.arithmetic.of(Fraction(number.p, number.q))
            elif expr in (S.Pi, S.Exp1):
                self._known[expr] = +self.mp.pi if expr is S.Pi else +self.mp.e
            elif expr in self.point.symbols:
                self.read |= {} if expr.is_integer else {expr: None}
                self._known[expr] = self.arithmetic.of(self.point.symbols[expr])
            else:
                raise Undefined("a part of the claim is not a real number")
        return self._known[expr]

    def _cell(self, entry: Element, at: At) -> Cell:
        name = entry.name
        where = tuple(at[each] if isinstance(each, Index) else int(self.value(each, at)) for each in entry.subscripts)
        cell, sizes = (name, where), self.theory.formula.arrays[name].sizes
        if cell not in self._known and not all(0 <= n < self.size(size) for n, size in zip(where, sizes, strict=True)):
            raise OffAxis(f"{show(entry)} is out of range")
        return cell

    def _entry(self, entry: Element, at: At) -> Real:
        name, cell = entry.name, self._cell(entry, at)
        if cell in self._known:
            return self._known[cell]
        if name in self.theory.states:
            value = self._state(cell)
        elif name in self.theory.formula.defined:
            value = self._defined(cell)
        elif self._box is not None and name in self.theory.noise:
            value = Noisy({((cell, 1),): self.mp.one})
        else:
            if cell not in self.point.cells:
                self.point.cells[cell] = self.point.draw(entry, self)
            self.read[cell] = None
            value = self.arithmetic.of(self.point.cells[cell])
        self._known[cell] = value
        return value

    def _defined(self, cell: Cell) -> Real:
        definition = self.theory.formula.defined[cell[0]]
        continued, self.continued = self.continued, False
        try:
            return self.value(as_written(definition), dict(zip(definition.indices, cell[1], strict=True)))
        finally:
            self.continued = continued

    def _state(self, cell: Cell) -> Real:
        """Steps that are far back are put first, so that the length of a sequence is not that of Python's stack."""
        if self._depth >= MAX_NESTED_STEPS:
            raise _FarBack(cell)
        waiting = [cell]
        self._depth += 1
        try:
            while waiting:
                try:
                    self._known[waiting[-1]] = self._defined(waiting[-1])
                    waiting.pop()
                except _FarBack as far:
                    if self._depth > 1:
                        raise
                    waiting.append(far.cell)
        finally:
            self._depth -= 1
        return self._known[cell]

    def _side(self, left: Expr, right: Expr, at: At) -> int:
        """The sign of a difference at which the expression has a kink."""
        gap = Gap(left, right, at)
        self.kinks.append(gap)
        if not (side := self.sign(self.gap(gap))):
            self.touched.add((left, right, *at.items()))
        return side

    def sign(self, value: Real) -> int:
        if isinstance(value, Noisy):
            cell, slope, offset, low, high = self._line(value)
            root = -offset / slope
            if self.arithmetic.minus(root, low) > 0 and self.arithmetic.minus(high, root) > 0:
                raise _Split(cell, root)
            value = slope * (low + high) / 2 + offset
        if isinstance(value, self.mp.mpc):
            raise Undefined("a number that is not real has no sign")
        return int(self.mp.sign(value))

    def _line(self, value: Noisy) -> tuple[Cell, Real, Real, Real, Real]:
        if (line := value.line()) is None:
            raise Unsupported("a test that is not linear in one noise entry")
        return *line, *(self._box or {}).get(line[0], (self.mp.zero, self.mp.one))

    def _plain(self, expr: Expr, at: At) -> Real:
        value = self.value(expr, at)
        if isinstance(value, Noisy):
            raise Unsupported("a function of the noise that is not piecewise polynomial")
        return value

    def _power(self, power: Expr, at: At) -> Real:
        exponent = self._plain(power.exp, at)
        if abs(exponent) > MAX_ARGUMENT**2:
            raise Unsupported("a number too large to trust")
        nearest = self.mp.nint(exponent)
        whole = not self.arithmetic.minus(exponent, nearest) and not isinstance(exponent, self.mp.mpc)
        if whole and nearest >= 0 and isinstance(base := self.value(power.base, at), Noisy):
            return reduce(self.arithmetic.product, [base] * int(nearest), self.mp.one)
        base = base if whole and nearest >= 0 else self._plain(power.base, at)
        if not base and self.sign(exponent) < 0:
            raise Undefined(f"{show(evaluated(power.base))} is zero", Gap(power.base, S.Zero, at, NONZERO))
        if whole:
            return base ** int(nearest)
        if not self.continued and base < 0:
            raise Undefined(f"{show(evaluated(power.base))} is negative", Gap(power.base, S.Zero, at, POSITIVE))
        spend(5)
        self.arithmetic.require_visible(exponent**2, self.mp.one)  # as for exp
        self.kinks.append(Gap(power.base, S.Zero, at))
        return base**exponent

    def _reduction(self, reduction: Reduction, at: At) -> Real:
        reducer = reducer_of(reduction)
        count = prod(max(self.size(index.size), 0) for index in reduction.indices)
        spend(count)
        if not count and reducer.empty is None:
            raise Undefined(f"{reducer.name} is over no entries")
        places = list(self.all_values(reduction.indices, at))
        values = [self.value(reduction.body, place) for place in places]
        self.kinks += [Gap(reduction.body, reduction, place) for place in places[:2] if reducer.side]
        whole = reducer.value(self, values)
        for place, value in zip(places, values, strict=True) if reducer.side else ():
            if not self.arithmetic.minus(value, whole):
                self.touched.add((reduction, *place.items()))
        return whole

    def _of_matrix(self, node: Det | LogDet | Inverse, at: At) -> Real:
        determinant = node if isinstance(node, Det) else Det.of(node)
        size = max(self.size(node.indices[0].size), 0)
        spend(size**2)
        entries = tuple(self._plain(determinant.body, place) for place in self.all_values(node.indices, at))
        if entries not in self._matrices:
            self._matrices[entries] = solved(self.arithmetic, [entries[n * size : (n + 1) * size] for n in range(size)])
        matrix = self._matrices[entries]
        if not matrix.determinant and not isinstance(node, Det):
            raise Undefined("a matrix is singular", Gap(determinant, S.Zero, at, NONZERO))
        subscripts = [int(self.value(each, at)) for each in node.subscripts] if isinstance(node, Inverse) else []
        if not all(0 <= subscript < size for subscript in subscripts):
            raise OffAxis("a subscript of an inverse is out of range")
        return reducer_of(node).value(self, matrix, *subscripts)

    def logarithm(self, value: Real) -> Real:
        return self.mp.log(value) if self.arithmetic.minus(value, self.mp.one) else self.mp.zero

    def extreme(self, values: list[Real], side: int) -> Real:
        return reduce(lambda a, b: b if self.sign(self.arithmetic.minus(b, a)) == side else a, values)

    def _function(self, expr: Expr, at: At) -> Real:
        mp, u = self.mp, expr.args[0]
        if isinstance(expr, Delta):
            return mp.mpf(not self._side(u, expr.args[1], at))
        if isinstance(expr, Floor):
            return self._floor(u, at)
        if (rule := RULES.get(type(expr))) is None:
            raise Unsupported(f"there is no rule for {type(expr).__name__}")
        if callable(rule.value):
            return self.value(in_simpler_terms(expr), at)
        spend(8)
        value, *others = (self._plain(arg, at) for arg in expr.args)
        for test in rule.domain(*expr.args):
            gap = Gap(test.left, test.right, at, SIGNS_OF[test.operator])
            margin = self.gap(gap)
            if not (self.continued and margin and rule.value in CONTINUED) and self.sign(margin) not in gap.wanted:
                raise Undefined(f"{show(evaluated(test), self.theory.formula.arrays)} does not hold", gap)
        if isinstance(expr, sympy.log):  # no argument is too large for it
            return self.logarithm(value)
        if others and any(isinstance(arg, mp.mpc) for arg in (value, *others)):
            raise Undefined("a function of a number that is not real")
        for arg in (value, *others):
            if abs(arg) ** (2 if isinstance(expr, sympy.erf) else 1) > MAX_ARGUMENT:
                raise Unsupported("a number too large to trust")
            self.arithmetic.require_visible(arg**2, mp.one)  # cos(t) is 1 - t^2 / 2
        if rule.value in ("asin", "acos") and not self.arithmetic.minus(abs(value), mp.one):
            value = mp.sign(value)  # Their slope is infinite there, so rounding error would grow.
        result = getattr(mp, rule.value)(value, *others)
        # sin(pi) is zero, though pi is rounded.
        is_lost = 0 in rule.signs(*[NONZERO] * rule.arity) and not self.arithmetic.minus(value + result, value)
        return mp.zero if is_lost else result

    def _floor(self, u: Expr, at: At) -> Real:
        value = middle = self.value(u, at)
        if isinstance(value, Noisy):
            _, slope, offset, low, high = self._line(value)
            middle = slope * (low + high) / 2 + offset
        self.sign(middle)
        if abs(middle) > 10**15:
            raise Unsupported("a number too large to trust")
        step = int(self.mp.nint(middle))
        step -= self._side(u, sympy.Integer(step), at) < 0
        for edge in (step, step + 1):
            self.sign(self.arithmetic.minus(value, self.mp.mpf(edge)))  # splits a box that spans several steps
        return self.mp.mpf(step)

    def _expectation(self, expr: Expr, at: At) -> Real:
        """Exact: the noise is cut into boxes, in each of which `expr` is a polynomial."""
        boxes: list[dict[Cell, tuple[Real, Real]]] = [{}]
        parts = []
        while boxes:
            inner = Evaluator(self.derivatives, self.point, self.arithmetic)
            inner._box = box = boxes.pop()
            try:
                parts.append(self.arithmetic.integral(inner.value(expr, at), box))
            except _Split as split:
                low, high = box.get(split.cell, (self.mp.zero, self.mp.one))
                boxes += [box | {split.cell: part} for part in ((low, split.root), (split.root, high))]
            self.read |= inner.read
            self.touched |= inner.touched
            self.kinks += [gap for gap in inner.kinks if not self.theory.is_noisy(sympy.Tuple(*gap[:2]))]
        return self.arithmetic.sum(parts)
