"""Expressions to normal form, with every definition written out."""

from collections.abc import Iterable, Mapping, Sequence
from fractions import Fraction

from sympy import Expr, S

from ..formula import Array, Definition, as_written
from ..functions import RULES, in_simpler_terms
from ..indices import free_indices
from ..nodes import (
    Choices,
    Compare,
    Delta,
    Diff,
    Element,
    Expect,
    Index,
    Inverse,
    Literal,
    Reduction,
    Stop,
    Sum,
    Surrogate,
    Where,
    evaluated,
)
from ..reducers import REDUCERS, reducer_of
from .budget import Unsupported, spend
from .decide import STEPS_PER_LEMMA, Case
from .derivatives import Derivatives
from .linear import ANY, NONNEGATIVE, NULL, POSITIVE, SIGNS_OF, Signs, sign_of, sign_power, sign_product, sign_sum
from .noise import expected
from .polynomials import ONE, Kind, Poly, Table, add, constant, multiply, plain
from .reductions import Algebra, Indices

Values = Mapping[Index, Poly]


class Translator:
    def __init__(self, derivatives: Derivatives, algebra: Algebra, draw: int = 0) -> None:
        self.derivatives, self.theory, self.algebra = derivatives, derivatives.theory, algebra
        self.draw = draw
        """Each `expect` draws the noise anew, so that what is known of the noise outside it does not apply."""
        self._polys: dict[tuple[Expr, frozenset[tuple[Index, Poly]]], Poly] = {}
        self._signs: dict[tuple[Expr, frozenset[tuple[Index, Poly]]], Signs] = {}
        self._stays: dict[tuple[Expr, frozenset[tuple[Index, Poly]]], Poly] = {}
        self._kept: dict[str, Signs] = {}
        self._supposed: Mapping[str, Signs] = {}

    def poly(self, expr: Expr, values: Values) -> Poly:
        values = {index: values[index] for index in free_indices(expr)}
        key = expr, frozenset(values.items())
        if key not in self._polys:
            spend(3)
            self._polys[key] = self._translated(expr, values)
        return self._polys[key]

    def _translated(self, expr: Expr, values: Values) -> Poly:
        algebra = self.algebra
        if expr.is_Atom:
            return values[expr] if isinstance(expr, Index) else self._leaf(expr)
        if isinstance(expr, Element):
            return self._entry(expr, values)
        if isinstance(expr, Reduction):
            return self._reduction(expr, values)
        if isinstance(expr, Compare):
            return self._test(expr, expr.left, expr.operator, expr.right, values)
        if isinstance(expr, Delta):
            return self._test(expr, expr.args[0], "==", expr.args[1], values)
        if isinstance(expr, Where):
            test = self.poly(expr.args[0], values)
            branches = zip((test, 1 - test), expr.args[1:], strict=True)
            return add(weight * self.poly(branch, values) for weight, branch in branches if weight)
        if isinstance(expr, Stop | Surrogate):
            return self.poly(expr.args[0], values)
        if isinstance(expr, Diff):
            return self.poly(self.derivatives.expanded(expr), values)
        if isinstance(expr, Expect):
            inner = Translator(self.derivatives, algebra, self.draw + 1)
            return expected(algebra, inner.poly(expr.args[0], values), [inner._drawn(n) for n in self.theory.noise])
        if type(expr) in RULES and RULES[type(expr)].law is None:
            return self.poly(in_simpler_terms(expr), values)
        args = [self.poly(arg, values) for arg in expr.args]
        if expr.is_Add or expr.is_Mul:
            return add(args) if expr.is_Add else multiply(args)
        if expr.is_Pow:
            return algebra.raised(*args)
        if type(expr) not in RULES or (law := RULES[type(expr)].law) is None:
            raise Unsupported(f"there is no rule for {type(expr).__name__}")
        return law(algebra, *args)

    def _test(self, test: Expr, left: Expr, operator: str, right: Expr, values: Values) -> Poly:
        """Generated code reads NaN off an axis, and only `!=` holds of that, unlike any real number."""
        algebra = self.algebra
        holds = algebra.test(self.poly(left, values) - self.poly(right, values), SIGNS_OF[operator])
        strays = 1 - self.on_axes(left, values) * self.on_axes(right, values)
        if not strays:
            return holds
        # The read may cancel before code is generated, so whether the NaN reaches this test is an unknown of its own.
        return holds + strays * algebra.test(self._unknown(test, values), NULL) * (int(operator == "!=") - holds)

    def _unknown(self, expr: Expr, values: Values) -> Poly:
        """An entry of an array that belongs to `expr` alone."""
        name = f"?{self.algebra.table.number_of(expr)}"
        return self.algebra.entry(name, [values[index] for index in sorted(values, key=Index.sort_key)])

    def on_axes(self, expr: Expr, values: Values) -> Poly:
        """One where no read off an axis can make `expr` NaN, else zero."""
        values = {index: values[index] for index in free_indices(expr)}
        key = expr, frozenset(values.items())
        if key not in self._stays:
            self._stays[key] = self._reads_on_axes(expr, values) if self.theory.may_stray(expr) else ONE
        return self._stays[key]

    def _reads_on_axes(self, expr: Expr, values: Values) -> Poly:
        spend(3)
        algebra = self.algebra
        if isinstance(expr, Element):
            subscripts = [self.poly(subscript, values) for subscript in expr.subscripts]
            parts = [self.on_axes(subscript, values) for subscript in expr.subscripts]
            # A definition that the theory takes as an unknown array may hold a NaN all the same.
            if expr.name in self.theory.states:
                if not self._stays_on_axes(expr.name):
                    parts.append(algebra.test(algebra.entry(f"{expr.name}?", subscripts), NULL))
            elif definition := self.theory.definitions.get(expr.name):
                inner = dict(zip(definition.indices, subscripts, strict=True))
                parts.append(self.on_axes(as_written(definition), inner))
            return multiply([self._in_range(self.theory.formula.arrays[expr.name], subscripts), *parts])
        if isinstance(expr, Where):
            taken, otherwise = (self.on_axes(branch, values) for branch in expr.args[1:])
            return taken if taken == otherwise else otherwise + self.poly(expr.args[0], values) * (taken - otherwise)
        if isinstance(expr, Reduction):
            indices, values = self._bind(expr, values)
            inside = self._picked(expr, values) if isinstance(expr, Inverse) else ONE
            if not (strays := 1 - inside * self.on_axes(expr.body, values)):
                return ONE
            # A factor that is NaN spoils even a sum of no terms.
            filled = [algebra.test(index.arg, POSITIVE) for index in indices]
            return multiply([algebra.test(REDUCERS[Sum].law(algebra, indices, strays), NULL), *filled])
        if isinstance(expr, Expect):
            drawn = Translator(self.derivatives, algebra, self.draw + 1)
            strays = 1 - drawn.on_axes(expr.args[0], values)
            return algebra.test(expected(algebra, strays, [drawn._drawn(n) for n in self.theory.noise]), NULL)
        if isinstance(expr, Diff):
            return self.on_axes(self.derivatives.expanded(expr), values)
        return multiply(self.on_axes(arg, values) for arg in expr.args[: 1 if isinstance(expr, Surrogate) else None])

    def _stays_on_axes(self, state: str) -> bool:
        """Whether no step of a recurrence reads off an axis. By induction: each may take that of the earlier ones."""
        known, recurrence = self.derivatives.stays, self.theory.states[state]
        if state not in known:
            bare, stays = Translator(self.derivatives, Algebra(Table())), False
            states = [each for each in recurrence.definitions if each.name in self.theory.states]
            known |= dict.fromkeys(recurrence.axes, True)
            try:
                strays = (1 - bare.on_axes(as_written(each), bare.variables(each.indices, "")) for each in states)
                stays = all(Case(bare.algebra).within(STEPS_PER_LEMMA, each) for each in strays)
            finally:
                known |= dict.fromkeys(recurrence.axes, stays)
        return known[state]

    def variables(self, indices: Iterable[Index], prefix: str) -> Values:
        return {
            index: self.algebra.table.atom(Kind.INDEX, self.poly(index.size, {}), name=prefix + index.name).poly
            for index in sorted(indices, key=Index.sort_key)
        }

    def _leaf(self, expr: Expr) -> Poly:
        expr = evaluated(expr) if isinstance(expr, Literal) else expr
        if expr.is_Rational:
            return constant(Fraction(expr.p, expr.q))
        if expr is S.Exp1:
            return self.algebra.exp(ONE)
        if expr is not S.Pi and not expr.is_Symbol:
            raise Unsupported("a part of the claim is not a real number")
        whole = Kind.SIZE if expr.is_positive else Kind.COUNT if expr.is_nonnegative else Kind.INTEGER
        return self.algebra.atom(whole if expr.is_integer else Kind.REAL, name=str(expr))

    def _drawn(self, name: str) -> str:
        self.algebra.table.noise.add(name + "'" * self.draw)
        return name + "'" * self.draw

    def _entry(self, entry: Element, values: Values) -> Poly:
        algebra, subscripts = self.algebra, [self.poly(subscript, values) for subscript in entry.subscripts]
        formula = self.theory.formula
        if entry.name in self.theory.states:
            if self.draw and self.theory.is_noisy(entry):
                raise Unsupported("there is no rule for expect through a recurrence")
            return algebra.entry(entry.name, subscripts)
        if definition := formula.defined.get(entry.name):
            return self.unfolded(definition, subscripts)
        if entry.choices:
            value = self._choice(entry.choices, subscripts)
            algebra.table.ranges[f"{entry.name}!"] = None
        elif entry.name in self.theory.noise:
            value = algebra.entry(self._drawn(entry.name), subscripts)
        else:
            return algebra.entry(entry.name, subscripts)
        return self._or_arbitrary(formula.arrays[entry.name], subscripts, value)

    def unfolded(self, definition: Definition, subscripts: Sequence[Poly]) -> Poly:
        """An entry in terms of what its definition reads."""
        value = self.poly(as_written(definition), dict(zip(definition.indices, subscripts, strict=True)))
        return self._or_arbitrary(definition, subscripts, value)

    def _or_arbitrary(self, array: Array, subscripts: Sequence[Poly], value: Poly) -> Poly:
        inside = self._in_range(array, subscripts)
        return (
            value if inside == ONE else inside * value + (1 - inside) * self.algebra.entry(f"{array.name}!", subscripts)
        )

    def _choice(self, choices: Choices, subscripts: list[Poly]) -> Poly:
        """An entry of an `index` argument, on its axes."""
        algebra, name = self.algebra, choices.name
        if name not in algebra.table.ranges:
            bare = Translator(self.derivatives, Algebra(algebra.table))
            size = bare.poly(choices.size, {})
            # A value in the range shows that it is not empty, but there need be no such value.
            exists = choices.sentinel is None and all(n.is_positive for n in self.theory.formula.arrays[name].sizes)
            algebra.table.ranges[name] = size if exists else size + (1 - size) * bare.algebra.test(-size, NONNEGATIVE)
        value = algebra.entry(name, subscripts)
        if choices.sentinel in (None, 0):
            return value
        # An entry with a sentinel is a choice between that and a value in range, made by an array of its own.
        is_chosen = 1 - algebra.test(algebra.entry(f"{name}?", subscripts), NULL)
        is_sentinel = 1 - is_chosen * algebra.test(self.poly(choices.size, {}), POSITIVE)
        return value + is_sentinel * (constant(choices.sentinel or 0) - value)

    def _in_range(self, array: Array, subscripts: Sequence[Poly]) -> Poly:
        """Elsewhere the entry is arbitrary, whatever its body or its declaration says."""
        pairs = zip(subscripts, (self.poly(size, {}) for size in array.sizes), strict=True)
        return multiply(self.algebra.within(at, size) for at, size in pairs if not self.algebra.is_within(at, size))

    def _bind(self, reduction: Reduction, values: Values) -> tuple[Indices, Values]:
        sizes = [self.poly(index.size, {}) for index in reduction.indices]
        indices = self.algebra.spare(sizes, [index for value in values.values() for index in value.free])
        return indices, {**values, **{old: new.poly for old, new in zip(reduction.indices, indices, strict=True)}}

    def _reduction(self, reduction: Reduction, values: Values) -> Poly:
        algebra, (indices, inner) = self.algebra, self._bind(reduction, values)
        law = reducer_of(reduction).law
        if not isinstance(reduction, Inverse):
            return law(algebra, indices, self.poly(reduction.body, inner))
        value = law(algebra, indices, *(self.poly(part, inner) for part in reduction.body.args))
        outside = 1 - self._picked(reduction, values)
        return value + outside * self._unknown(reduction, values) if outside else value

    def _picked(self, inverse: Inverse, values: Values) -> Poly:
        """One where the subscripts of an inverse are on its axes."""
        size = self.poly(inverse.indices[0].size, {})
        return multiply(self.algebra.within(self.poly(subscript, values), size) for subscript in inverse.subscripts)

    def evident_signs(self, expr: Expr, values: Values) -> Signs:
        """The signs that the way `expr` is written allows. Multiplied out, a variance is not evidently positive."""
        values = {index: values[index] for index in free_indices(expr)}
        key = expr, frozenset(values.items())
        if key not in self._signs:
            spend(3)
            self._signs[key] = self._written_signs(expr, values)
        return self._signs[key]

    def _signs_of_state(self, state: str) -> Signs:
        """By induction: the fewest signs that a step keeps to if the earlier ones do, and it reads none off an axis."""
        recurrence = self.theory.states[state]
        if state not in self._kept:
            signs, before = dict.fromkeys(recurrence.axes, Signs()), dict[str, Signs]()
            while signs != before:
                before = dict(signs)
                for each in recurrence.definitions:
                    step = Translator(self.derivatives, self.algebra, self.draw)
                    step._supposed, step._kept = signs, self._kept
                    signs[each.name] |= step.evident_signs(as_written(each), step.variables(each.indices, "@step "))
            is_sure = any(each != ANY for each in signs.values()) and self._stays_on_axes(state)
            self._kept |= {name: each if is_sure and each else ANY for name, each in signs.items()}
        return self._kept[state]

    def _written_signs(self, expr: Expr, values: Values) -> Signs:
        def each(args: Iterable[Expr]) -> list[Signs]:
            return [self.evident_signs(arg, values) for arg in args]

        if isinstance(expr, Element) and expr.name in self._supposed:
            return self._supposed[expr.name]
        if isinstance(expr, Element) and (definition := self.theory.formula.defined.get(expr.name)):
            subscripts = [self.poly(subscript, values) for subscript in expr.subscripts]
            if self._in_range(definition, subscripts) != ONE:
                return ANY
            if expr.name in self.theory.states:
                return self._signs_of_state(expr.name)
            return self.evident_signs(as_written(definition), dict(zip(definition.indices, subscripts, strict=True)))
        if expr.is_Atom or isinstance(expr, Element):
            return self.algebra.signs(self.poly(expr, values))
        if expr.is_Add or expr.is_Mul:
            return sign_sum(each(expr.args)) if expr.is_Add else sign_product(each(expr.args))
        if expr.is_Pow:
            base, exponent = self.evident_signs(expr.base, values), evaluated(expr.exp)
            if exponent.is_Rational and exponent:
                return sign_power(base, plain(Fraction(exponent.p, exponent.q)))
            return base | POSITIVE if base <= NONNEGATIVE else ANY
        if isinstance(expr, Reduction):
            reducer = reducer_of(expr)
            signs = reducer.signs(self.evident_signs(expr.body, self._bind(expr, values)[1]))
            if all(index.size.is_positive for index in expr.indices):
                return signs
            return ANY if reducer.empty is None else signs | sign_of(reducer.empty)
        if isinstance(expr, Where):
            return Signs().union(*each(expr.args[1:]))
        if isinstance(expr, Stop | Surrogate):
            return self.evident_signs(expr.args[0], values)
        return RULES[type(expr)].signs(*each(expr.args)) if type(expr) in RULES else ANY
