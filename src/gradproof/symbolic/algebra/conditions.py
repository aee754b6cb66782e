"""What must hold for an expression to be defined: denominators, roots and logarithms, under their branches."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace

import sympy
from sympy import Expr, S

from ..formula import as_written
from ..functions import RULES, Floor, Round
from ..indices import (
    free_indices,
    fresh_name,
    is_integral,
    nonzero_divisors,
    on_axes,
    renaming,
    substitute,
    symbol_names,
)
from ..nodes import (
    Compare,
    Det,
    Diff,
    Element,
    Expect,
    Index,
    Inverse,
    LogDet,
    Reduction,
    Sum,
    Surrogate,
    Where,
    compare,
    evaluated,
    names_in,
)
from ..notation import Arrays, show
from ..numerics.hoisting import operations
from ..reducers import reducer_of, ties
from .budget import spend
from .derivatives import Derivatives
from .linear import ANY, NONNEGATIVE, NONZERO, NULL, POSITIVE, SIGNS_OF, Signs

STEPS_PER_OPERATION = 4
"""What SymPy takes to put other indices into an expression."""

_OPERATORS = {signs: operator for operator, signs in SIGNS_OF.items()}
_OPPOSITES = {operator: _OPERATORS[ANY - signs] for operator, signs in SIGNS_OF.items()}


@dataclass(frozen=True)
class Condition:
    """For all values of `indices` at which the guards hold, `expr` has one of the signs."""

    expr: Expr
    signs: Signs
    guards: tuple[Compare, ...] = ()
    indices: frozenset[Index] = frozenset()
    known: bool = False
    """It always holds, or the formula assumes it."""
    averaged: bool = False
    """It is about the noise inside an `expect`, and must hold for every draw."""

    @property
    def is_general(self) -> bool:
        """Whether it says nothing of the claim's own indices."""
        return free_indices(sympy.Tuple(self.expr, *self.guards)) <= self.indices

    def text(self, arrays: Arrays) -> str:
        # Conditions that contradict each other leave no sign.
        operators = [_OPERATORS[self.signs]] if self.signs else ["<", ">="]
        shown = _determinant_text(self.expr, arrays) if isinstance(self.expr, Det) else show(self.expr, arrays)
        text = ", ".join(f"{shown} {operator} 0" for operator in operators)
        return f"{text} where {' and '.join(show(guard, arrays) for guard in self.guards)}" if self.guards else text


def _determinant_text(determinant: Det, arrays: Arrays) -> str:
    """With the same bound names wherever the matrix was met, so that it is listed once."""
    taken = {symbol.name for symbol in determinant.free_symbols}
    row, column = (Index(fresh_name(name, taken), determinant.indices[0].size) for name in "pq")
    renamed = substitute(determinant.body, dict(zip(determinant.indices, (row, column), strict=True)))
    return show(Det(renamed, row, column), arrays)


@dataclass(frozen=True)
class _Place:
    values: Mapping[Index, Expr]
    """What the indices of the statement being read stand for."""
    guards: tuple[Compare, ...] = ()
    averaged: bool = False
    """Inside `expect`, where a condition on the noise need not hold for the noise outside."""

    def of(self, expr: Expr) -> Expr:
        return substitute(evaluated(expr), self.values)


class Conditions:
    """Collects conditions, each after those that its own expression needs.

    Where an expression has a kink, a condition that allows any sign is noted too: what is evident of that sign is
    worth knowing before the expression is multiplied out.
    """

    def __init__(
        self, derivatives: Derivatives, fixed: Iterable[Index], sizes: Iterable[Compare], *, exact: bool = False
    ) -> None:
        """`sizes` are the tests on sizes to count among the conditions."""
        self.exact = exact
        """Whether to ask of a point only what it needs. A proof also assumes away a negative base to a whole power."""
        self.derivatives, self.theory = derivatives, derivatives.theory
        self.fixed = frozenset(fixed)
        """The free indices of the claim. A condition is about their values alone, not about all."""
        self._found: dict[tuple[Expr, tuple[Compare, ...], bool, bool], Condition] = {}
        self._visited: set[tuple[Expr, tuple[Compare, ...], bool]] = set()
        for index in sorted(self.fixed, key=Index.sort_key):
            self._need(index.size, POSITIVE, _Place({}), known=True)
        for test in sizes:
            self._require(test, _Place({}))
        for test in self.theory.formula.assumptions:
            self._assume(test)

    @property
    def found(self) -> list[Condition]:
        return list(self._found.values())

    def of_claim(self, *sides: Expr) -> list[Condition]:
        for side in sides:
            self._visit(side, _Place({}))
        return self.found

    def of_outputs(self) -> list[Condition]:
        forward = self.theory.forward
        for output in (forward.defined[name] for name in forward.outputs):
            self._visit(output.head, self._binding(output.indices, _Place({}), output.head))
        return self.found

    def _assume(self, test: Compare) -> None:
        place = self._binding(sorted(free_indices(test), key=Index.sort_key), _Place({}), test)
        # `x[i + 1] > x[i]` speaks only of the entries that exist.
        limits = on_axes(test, lambda name: self.theory.formula.arrays[name].sizes)
        place = replace(place, guards=(*place.guards, *map(place.of, limits)))
        for side in (test.left, test.right):
            self._visit(side, place)
        # Nor does it speak where a definition in it reads off an axis, and is NaN.
        defined = self.theory.forward.defined
        for side in () if self.exact else (test.left, test.right):
            if any(self.theory.may_stray(defined[name].head) for name in names_in(side) & defined.keys()):
                place = replace(place, guards=(*place.guards, place.of(compare(side, "==", side))))
        self._require(test, place, known=True)

    def _require(self, test: Compare, place: _Place, known: bool = False) -> None:
        self._need(test.left if test.right is S.Zero else test.left - test.right, SIGNS_OF[test.operator], place, known)

    def _binding(self, indices: Iterable[Index], place: _Place, body: Expr) -> _Place:
        around = free_indices(sympy.Tuple(*place.values.values(), *place.guards)) | self.fixed
        indices = list(indices)
        renamed = renaming(indices, {index.name for index in around}, symbol_names(body) | self.theory.formula.names)
        filled = [compare(index.size, ">", 0) for index in indices if not index.size.is_positive]
        values = {**place.values, **{index: renamed.get(index, index) for index in indices}}
        return replace(place, values=values, guards=(*place.guards, *filled))

    def _need(self, expr: Expr, signs: Signs, place: _Place, known: bool = False) -> None:
        self._record(place.of(self.derivatives.expanded(expr)), signs, place, known)

    def _record(self, expr: Expr, signs: Signs, place: _Place, known: bool) -> None:
        if signs == NONZERO and (expr.is_Mul or (expr.is_Pow and expr.exp.is_Rational)):
            for factor in expr.args if expr.is_Mul else [expr.base]:
                self._record(factor, signs, place, known)
            return
        place = replace(place, guards=self._without_partners(expr, place.guards))
        whole = sympy.Tuple(expr, *place.guards)
        averaged = place.averaged and self.theory.is_noisy(whole)
        if (expr.is_Rational and sympy.sign(expr) in signs) or (averaged and (known or signs == ANY)):
            return
        spend(20 + STEPS_PER_OPERATION * operations(whole))
        key = expr, place.guards, known, averaged
        earlier = self._found.get(key)
        signs = signs if earlier is None else signs & earlier.signs
        self._found[key] = Condition(expr, signs, place.guards, free_indices(whole) - self.fixed, known, averaged)

    def _without_partners(self, expr: Expr, guards: tuple[Compare, ...]) -> tuple[Compare, ...]:
        """If nothing else reads j, then `i != j` for some j says only that the axis has two entries."""
        for guard in guards:
            i, j, others = guard.left, guard.right, [each for each in guards if each != guard]
            is_pair = guard.operator == "!=" and isinstance(i, Index) and isinstance(j, Index) and i != j
            if is_pair and i.size == j.size and {i, j} - self.fixed - free_indices(sympy.Tuple(expr, *others)):
                return self._without_partners(expr, tuple(dict.fromkeys([compare(i.size, ">", 1), *others])))
        return guards

    def _visit(self, expr: Expr, place: _Place) -> None:
        spend(1)
        if isinstance(expr, Element):
            self._visit_entry(expr, place)
        elif isinstance(expr, Where):
            self._visit(expr.args[0], place)
            test = place.of(self.derivatives.expanded(expr.args[0]))
            opposite = compare(test.left, _OPPOSITES[test.operator], test.right)
            for branch, guard in zip(expr.args[1:], (test, opposite), strict=True):
                self._visit(branch, replace(place, guards=tuple(dict.fromkeys([*place.guards, guard]))))
        elif isinstance(expr, Reduction):
            self._visit_reduction(expr, place)
        elif isinstance(expr, Expect):
            guards = tuple(guard for guard in place.guards if not self.theory.is_noisy(guard))  # another draw
            self._visit(expr.args[0], replace(place, guards=guards, averaged=True))
        else:
            for arg in expr.args[:1] if isinstance(expr, Surrogate | Diff) else expr.args:
                self._visit(arg, place)
            self._visit_operation(expr, place)

    def _visit_entry(self, entry: Element, place: _Place) -> None:
        for test in nonzero_divisors(*entry.subscripts):
            self._require(test, place)
        for subscript in entry.subscripts:
            if not is_integral(subscript) or subscript.has(Element):
                self._visit(subscript, place)
        definition = self.theory.formula.defined.get(entry.name)
        if definition is None:
            return
        if entry.name in self.theory.states:  # A step rests on the earlier ones, so the conditions are of every step.
            entry = definition.head
            place = self._binding(definition.indices, _Place({}, averaged=place.averaged), definition.body)
            if entry.name in self.theory.forward.defined:
                self._need(entry, ANY, place)
        entry = place.of(entry)
        if (entry, place.guards, place.averaged) not in self._visited:
            spend(20)
            self._visited.add((entry, place.guards, place.averaged))
            values = dict(zip(definition.indices, entry.subscripts, strict=True))
            self._visit(as_written(definition), replace(place, values=values))

    def _visit_reduction(self, reduction: Reduction, place: _Place) -> None:
        reducer = reducer_of(reduction)
        for index in reduction.indices:
            for test in nonzero_divisors(index.size):
                self._require(test, place)
            if not index.size.is_positive and reducer.empty is None:
                self._need(index.size, POSITIVE, place)
        self._visit(reduction.body, self._binding(reduction.indices, place, reduction))
        if isinstance(reduction, LogDet | Inverse):
            self._need(Det.of(reduction), NONZERO, place)
        # These hold in every branch, since the algebra's atoms have values everywhere. A point need not meet them.
        if reducer.side and not self.exact:
            extreme = evaluated(self.derivatives.expanded(reduction))
            if type(extreme) is type(reduction):
                place = replace(place, guards=())
                gap = (extreme - extreme.body) * reducer.side
                self._need(gap, NONNEGATIVE, self._binding(extreme.indices, place, extreme), known=True)
                if all(index.size.is_positive for index in extreme.indices):
                    # No term attains an extreme that is NaN.
                    is_number = (place.of(compare(extreme, "==", extreme)),) if self.theory.may_stray(extreme) else ()
                    self._need(ties(extreme), POSITIVE, replace(place, guards=is_number), known=True)

    def _visit_operation(self, expr: Expr, place: _Place) -> None:
        if isinstance(expr, Diff):
            self._visit(self.derivatives.expanded(expr), place)
        elif expr.is_Pow:
            self._visit_power(expr.base, evaluated(self.derivatives.expanded(expr.exp)), place)
        elif isinstance(expr, Compare):
            self._note_signs([evaluated(expr.left) - evaluated(expr.right)], place)
        elif rule := RULES.get(type(expr)):
            for test in rule.domain(*expr.args):
                self._require(test, place)
            # A staircase has too many steps to know a sign at each.
            kinks = rule.kinks(*map(evaluated, expr.args))
            self._note_signs(kinks if len(kinks) <= len(expr.args) else (), place)

    def _note_signs(self, gaps: Iterable[Expr], place: _Place) -> None:
        for gap in gaps:
            if gap.has(sympy.Pow, Reduction) or self.theory.sources(gap) & self.theory.formula.defined.keys():
                for part in (*self._sums_in(gap), gap):
                    self._need(part, ANY, replace(place, guards=()))

    def _sums_in(self, expr: Expr) -> list[Expr]:
        """The sums that `expr` is made of, where they may have an evident sign."""
        spend(1)
        if isinstance(expr, Sum):
            return [expr] if expr.has(sympy.Pow, Where, *RULES) else []
        if isinstance(expr, Element) and (definition := self.theory.formula.defined.get(expr.name)):
            return [] if expr.name in self.theory.states else self._sums_in(definition.body_at(expr.subscripts))
        return [part for arg in expr.args for part in self._sums_in(arg)] if expr.is_Add or expr.is_Mul else []

    def _visit_power(self, base: Expr, exponent: Expr, place: _Place) -> None:
        if not is_integral(exponent):
            fractional = [compare(place.of(exponent), "!=", Floor(place.of(exponent)))] * (
                self.exact and not exponent.is_Rational
            )
            self._need(base, NONNEGATIVE, replace(place, guards=(*place.guards, *fractional)))
        if exponent.is_Rational:
            if exponent < 0:
                self._need(base, NONZERO, place)
        elif not evaluated(base).is_Rational or evaluated(base) is S.Zero:
            self._need(base, NONZERO, replace(place, guards=(*place.guards, compare(place.of(exponent), "<", 0))))


class Kinks(Conditions):
    """Collects instead what keeps a point off each kink and tie."""

    def _assume(self, test: Compare) -> None:
        pass

    def _need(self, expr: Expr, signs: Signs, place: _Place, known: bool = False) -> None:
        pass

    def _avoid(self, gap: Expr, signs: Signs, place: _Place) -> None:
        if not is_integral(gap) and not gap.is_number and not place.averaged:
            guards = tuple(guard for guard in place.guards if is_integral(guard.left) and is_integral(guard.right))
            self._record(place.of(self.derivatives.expanded(gap)), signs, replace(place, guards=guards), known=True)

    def _visit_operation(self, expr: Expr, place: _Place) -> None:
        super()._visit_operation(expr, place)
        args = [evaluated(arg) for arg in expr.args]
        if isinstance(expr, Floor | Round) and not is_integral(evaluated(expr)):
            moved = args[0] + (S.Half if isinstance(expr, Round) else 0)
            gaps: Iterable[Expr] = [moved - Floor(moved)]
        elif isinstance(expr, Compare):
            gaps = [args[1] - args[2]]
        else:
            gaps = RULES[type(expr)].kinks(*args) if type(expr) in RULES and not isinstance(expr, Floor) else ()
        for gap in gaps:
            self._avoid(gap, NONZERO, place)

    def _visit_reduction(self, reduction: Reduction, place: _Place) -> None:
        super()._visit_reduction(reduction, place)
        if reducer_of(reduction).side and type(extreme := evaluated(reduction)) is type(reduction):
            self._avoid(ties(extreme) - 1, NULL, place)
