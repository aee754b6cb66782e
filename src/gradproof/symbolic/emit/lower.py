"""Index notation to array operations: each index becomes an axis, once, for both targets."""

import math
from collections.abc import Collection, Sequence
from typing import Literal

import sympy
from sympy import Expr, S

from ..formula import Definition, Formula
from ..functions import Abs, Floor, Max, Min, in_simpler_terms, rule_of
from ..indices import Vacant, entry_limits, free_indices, is_integral, is_never_negative, limits, substitute, within
from ..nodes import (
    Chain,
    Compare,
    Delta,
    Element,
    Index,
    Reduction,
    Stop,
    Sum,
    Surrogate,
    Where,
    compare,
)
from ..numerics.exact import INT64_LIMIT, LONGEST_AXIS, bound, fits_int64, needs_integers
from ..sums import (
    Guard,
    guarded,
    is_finite,
    is_scatter,
    not_empty,
    product,
    solve_for_an_index,
    total,
    unguarded,
)
from .affine import Padded, doubtful, filled_in, padded, peeled
from .contract import conjunction, contracted
from .magnitudes import OF_ARGUMENTS, OF_TANGENTS
from .naming import Names
from .program import Op, Program, Signed, Type, Value
from .ranges import narrowed, prefix_bound
from .reductions import reduced, running
from .spellings import SPELLINGS
from .subscripts import Subscripts, pinned
from .vacancy import vacant_sizes

MAX_UNROLLED_POWER = 4
"""Up to here, repeated multiplication is as accurate as `pow`, and many times faster."""


class Lowering:
    def __init__(self, formula: Formula, names: Names, forward: Collection[str], tangents: Collection[str]) -> None:
        """`names` gives the Python name of each argument, constant and size. `forward` names the author's arrays."""
        self.formula, self.names = formula, names
        self.sources = dict.fromkeys(forward, OF_ARGUMENTS) | dict.fromkeys(tangents, OF_TANGENTS)
        self.program = Program((x.sizes for x in formula.arrays.values()), (x.sizes for x in formula.interface))
        self.subscripts = Subscripts(self)
        self.defined: dict[str, Value] = {}
        self.lengths: dict[Expr, Value] = {}
        self.known: dict[tuple[Expr, bool, Vacant], Value] = {}
        self.requirements: dict[Compare, None] = {}
        """Tests on sizes without which whole-number arithmetic would overflow, or a size would divide by zero."""
        vacancies = vacant_sizes(formula)
        for definition in formula.definitions:
            self.vacant, self.program.head = vacancies[definition.name], definition.indices
            self.defined[definition.name] = self.real(definition.body)

    def result(self, definition: Definition, returned: Sequence[Op]) -> Op:
        """The definition as an array of its own, in full shape."""
        value = self.defined[definition.name]
        op = self.program.aligned(value, definition.indices)
        is_shared = SPELLINGS[op.kind].is_view or SPELLINGS[op.kind].is_borrowed or op in returned
        is_own = op is value.op and op.type == "real" and not is_shared
        if is_own and value.axes == definition.indices:
            return op
        return self.filled(op, definition.indices, of=definition.name)

    def real(self, expr: Expr) -> Value:
        """A real array, or a Python number."""
        if expr.is_number or not needs_integers(expr, LONGEST_AXIS):
            value = self._lowered(expr, False)
        else:
            value = self.or_else(self.defined_if(expr), self.integer(expr), S.NaN)
        return value if value.op.type == "number" else self.program.cast(value)

    def integer(self, expr: Expr) -> Value:
        """Arbitrary wherever a test of `defined_if` fails."""
        if not fits_int64(expr, LONGEST_AXIS):
            self.requirements[compare(bound(expr), "<", INT64_LIMIT)] = None
        return self._lowered(expr, True)

    def defined_if(self, *exprs: Expr) -> list[Compare]:
        """Integers have no NaN. These tests fail where one was read off its axis, or divided by zero."""
        parts = [part for expr in exprs for part in _whole_parts(expr)]
        entries = [part for part in parts if isinstance(part, Element)]
        divisors = [part.args[0].as_numer_denom()[1] for part in parts if isinstance(part, Floor)]
        tests = [test for entry in entries for test in entry_limits(entry, self.formula.arrays[entry.name].sizes)]
        return [*tests, *(compare(divisor, "!=", 0) for divisor in divisors if not divisor.is_number)]

    def or_else(self, tests: Sequence[Compare], value: Value, filler: Expr, *, is_real: bool = True) -> Value:
        """The value where all the tests hold."""
        if not tests:
            return value
        program, mask = self.program, conjunction(self.program, list(map(self._test, dict.fromkeys(tests))))
        type: Literal["real", "integer"] = "real" if is_real else "integer"
        branches = program.beside([program.cast(value, type), self.real(filler)], type)
        return program.elementwise("where", type, mask, *branches)

    def subscript(self, expr: Expr) -> Value:
        """An array of integers. An undefined one is off every axis."""
        if is_integral(expr):
            place = self.program.cast(self.integer(expr), "integer")
        else:
            place = self.program.elementwise("whole", "integer", self._lowered(expr, True))
        return self.or_else(self.defined_if(expr), place, S.NegativeOne, is_real=False)

    def count(self, size: Expr) -> Expr:
        """How many values an index of this size has."""
        self.requirements |= dict.fromkeys(self.defined_if(size))
        return size if is_never_negative(size) else Max(size, 0)

    def length(self, index: Index) -> Value:
        """The same as a number. A long expression gets a variable."""
        if index.size not in self.lengths:
            length = self.integer(self.count(index.size))
            is_long = index.size.count_ops() > 2
            named = self.program.value("length", [length.op], "number", (), index=index.name)
            self.lengths[index.size] = named if is_long else length
        return self.lengths[index.size]

    def filled(self, value: Op, axes: Sequence[Index], **details: object) -> Op:
        return self.program.filled(value, list(map(self.length, axes)), [index.size for index in axes], **details)

    def array(self, expr: Expr, integral: bool = False) -> Value:
        return self.program.cast(self._operand(expr, integral), "integer" if integral else "real")

    def _operand(self, expr: Expr, integral: bool) -> Value:
        return self._lowered(expr, True) if integral else self.real(expr)

    def _lowered(self, expr: Expr, integral: bool) -> Value:
        if (key := (expr, integral, self.vacant)) not in self.known:
            self.known[key] = self._lower(expr, integral)
        return self.known[key]

    def _lower(self, expr: Expr, integral: bool) -> Value:
        program = self.program
        if expr.is_number:
            return program.number(str(expr) if integral else _digits(expr))
        if isinstance(expr, Index):
            return program.value("range", [self.length(expr).op], "integer", [expr])
        if integral and isinstance(expr, Floor) and not is_integral(expr):
            return program.elementwise("wide", "integer", self.array(expr))
        if expr.is_Symbol or (integral and is_integral(expr) and not expr.has(Index, Element)):
            return program.number(self.names.of_sizes(expr))
        if isinstance(expr, Element):
            return self._element(expr)
        if isinstance(expr, Padded):
            return self._element(*expr.args)
        if isinstance(expr, (Stop, Surrogate)):
            return self.real(expr.args[0])
        if isinstance(expr, Sum):
            return self._sum(expr.indices, expr.body)
        if isinstance(expr, Reduction):
            return reduced(self, expr)
        if isinstance(expr, Chain):
            return program.chained([self._term(term) for term in expr.args])
        if expr.is_Add:
            return self._add(expr, integral)
        if isinstance(expr, Where):
            return self._where(expr)
        if any(isinstance(factor, Delta) for factor in sympy.Mul.make_args(expr)):
            return self._sum((), expr)
        if expr.is_Mul or expr.is_Pow:
            return program.folded("*", self._factors(expr, integral))
        if isinstance(expr, Floor) and integral:
            return self._quotient(*expr.args[0].as_numer_denom())
        if not (rule := rule_of(expr)).numpy:
            return self.real(in_simpler_terms(expr))
        type: Literal["real", "integer"] = "integer" if integral else "real"
        # np.clip would widen a number that comes first to float64.
        operands = [self.array(expr.args[0], integral), *(self._operand(arg, integral) for arg in expr.args[1:])]
        return program.elementwise(rule.name, type, *program.beside(operands, type))

    def _quotient(self, top: Expr, bottom: Expr) -> Value:
        # torch raises at a division by zero, also in a branch not taken. An undefined divisor fails `> 0`, unlike `!=`.
        is_usable = [compare(Abs(bottom), ">", 0)] * (not bottom.is_number)
        divisor = self.or_else(is_usable, self._lowered(bottom, True), S.One, is_real=False)
        return self.program.arithmetic("//", self._lowered(top, True), divisor)

    def _add(self, add: Expr, integral: bool) -> Value:
        scattered = [term for term in add.args if is_scatter(term)]
        terms = [self._term(term, integral) for term in add.args if term not in scattered]
        value = self.program.folded("+", terms) if terms else None
        for term in scattered:
            value = self._sum((), term, onto=value)
        assert value is not None
        return value

    def _term(self, term: Expr, integral: bool = False) -> Signed:
        coefficient, rest = term.as_coeff_Mul()
        return Signed(self._operand(product(abs(coefficient), rest), integral), bool(coefficient < 0))

    def _factors(self, term: Expr, integral: bool = False) -> list[Signed]:
        number, rest = sympy.sift(sympy.Mul.make_args(term), lambda factor: bool(factor.is_number), binary=True)
        scale = sympy.Mul(*number)
        divides = scale.is_Rational and scale.p == 1
        factors = [Signed(self._operand(1 / scale if divides else scale, integral), divides)] if scale != 1 else []
        for factor in rest:
            base, exponent = factor.args if factor.is_Pow else (factor, S.One)
            inverted = bool(exponent.is_Rational and exponent < 0)
            if (2 * exponent).is_Integer and abs(exponent) <= MAX_UNROLLED_POWER:
                factors += [Signed(self._operand(base, integral), inverted)] * int(abs(exponent))
                if not exponent.is_Integer:
                    factors.append(Signed(self.program.elementwise("sqrt", "real", self.array(base)), inverted))
            else:
                times = self._operand(-exponent if inverted else exponent, integral)
                factors.append(Signed(self.program.arithmetic("**", self.array(base, integral), times), inverted))
        return factors

    def _test(self, test: Compare) -> Value:
        """As with NaN, only `!=` holds of an undefined integer."""
        program, sides = self.program, (test.left, test.right)
        integral = all(map(needs_integers, sides))
        left, right = map(self.integer if integral else self.real, sides)
        if left.op.type == right.op.type == "number":
            if not integral:  # In float32, a tiny constant would be zero.
                return program.elementwise(
                    "truth", "boolean", program.elementwise(test.operator, "number", left, right)
                )
            left = program.cast(left, "integer")
        if not (tests := self.defined_if(*sides) if integral else []):
            return program.elementwise(test.operator, "boolean", left, right)
        if test.operator == "!=":
            return program.elementwise("not", "boolean", self._test(compare(test.left, "==", test.right)))
        masks = [program.elementwise(test.operator, "boolean", left, right), *map(self._test, dict.fromkeys(tests))]
        return conjunction(program, masks)

    def _masks(self, guards: Sequence[Guard]) -> list[Value]:
        tests = [(self._test(test), holds) for test, holds in guards]
        return [test if holds else self.program.elementwise("not", "boolean", test) for test, holds in tests]

    def _where(self, where: Where) -> Value:
        test, taken, otherwise = where.args
        if (test.right, test.left) == (taken, otherwise) and test.operator[0] in "<>" and taken.is_number:
            return self.real((Max if test.operator[0] == "<" else Min)(otherwise, taken))  # A NaN passes through both.
        filler = S.Zero if S.Zero in where.args[1:] else next((x for x in where.args[:0:-1] if x.is_number), None)
        if filler is None:
            return self._choice(*where.args)
        given, value = unguarded(where) if filler is S.Zero else peeled(where, filler)
        guards, padded_value, edges = padded(doubtful(given), value, filler, self.formula.arrays, self.vacant)
        guards, value = (doubtful(given), value) if any(edges.values()) else (guards, padded_value)
        if filler is S.Zero and guards:
            return self.program.kept(conjunction(self.program, self._masks(guards)), self.real(value))
        return self._choice(*where.args) if guards == given else self.real(filled_in(guards, value, filler))

    def _choice(self, test: Compare, taken: Expr, otherwise: Expr) -> Value:
        program, mask = self.program, self._test(test)
        if mask.axes and all(each.is_Integer and abs(each) <= 1024 for each in (taken, otherwise)):
            # Exact for such numbers, and several times faster than `where` on an irregular mask.
            return self.real((taken - otherwise) * Where(test, 1, 0) + otherwise)
        return program.elementwise(
            "where", "real", mask, *program.beside([self.real(taken), self.real(otherwise)], "real")
        )

    def _sum(self, indices: Sequence[Index], term: Expr, onto: Value | None = None) -> Value:
        """The sum of a guarded product over `indices`, added to `onto`."""
        program = self.program
        if term.is_Add and not any(free_indices(term) <= free_indices(entry) for entry in term.atoms(Element)):
            return self.real(sympy.Add(*(Sum(part, *indices) for part in term.args)))
        if solve_for_an_index(indices, term):
            return program.added(onto, self.real(total(indices, term, self.vacant)))
        if isinstance(term, Sum) and not indices:
            return self._sum(term.indices, term.body, onto)
        guards, value = unguarded(term)
        deltas, factors = sympy.sift(sympy.Mul.make_args(value), lambda f: isinstance(f, Delta), binary=True)
        matches = [Guard(compare(delta.args[0], "==", delta.args[1]), True) for delta in deltas]
        targets, guards = pinned(indices, matches, guards)
        if targets:
            return self.subscripts.scattered(
                Sum, targets, indices, substitute(guarded(guards, product(*factors)), targets), onto
            )
        guards, value = doubtful(guards), product(*factors)
        if (simpler := narrowed(indices, guards, value, self.vacant)) is not None:
            return program.added(onto, self.real(simpler))
        if prefix := prefix_bound(indices, guards, factors):
            return program.added(onto, running(self, Sum, indices, prefix, guards, value))
        guards, value, edges = padded(guards, value, S.Zero, self.formula.arrays, within(self.vacant, indices))
        masks, items, factors = self._masks(guards), self._factors(value), sympy.Mul.make_args(value)
        present = {index for each in (*masks, *(item.value for item in items)) for index in each.axes}
        counts = [Signed(self.real(index.size)) for index in indices if index not in present]
        # A factor that lacks an index is multiplied by the sum over it, which must not be done if that has no terms.
        risky = self._factors(product(*(factor for factor in factors if not is_finite(factor, self.vacant))))
        exposed = [i for i in indices if i not in present or any(i not in each.value.axes for each in risky)]
        masks += self._masks(not_empty(exposed, self.vacant))
        paddings = [self.subscripts.inside(edge) for edge, may_leak in edges.items() if may_leak]
        return program.added(onto, contracted(program, [*items, *counts], present & set(indices), masks, paddings))

    def _element(self, entry: Element, filler: Expr = S.NaN) -> Value:
        array = self.formula.arrays[entry.name]
        if not isinstance(array, Definition):
            type: Type = "integer" if array.choices else "real"
            op = self.program.argument(self.names[entry.name], type, array.sizes, self.sources.get(entry.name, ()))
            return self.subscripts.read(op, entry.subscripts, filler)
        op, axes = self.defined[entry.name]
        subscripts = dict(zip(array.indices, entry.subscripts, strict=True))
        # A definition is not stored along an axis on which it is constant, but that axis too has its ends.
        tests = [test for i, subscript in subscripts.items() if i not in axes for test in limits(subscript, i.size)]
        return self.or_else(tests, self.subscripts.read(op, [subscripts[index] for index in axes], filler), filler)


def _whole_parts(expr: Expr) -> list[Expr]:
    """All of it but the floors of real values, which are NaN by themselves where they are undefined."""
    if isinstance(expr, Floor) and not is_integral(expr):
        return []
    return [expr, *(part for arg in expr.args for part in _whole_parts(arg))]


def _digits(number: Expr) -> str:
    """SymPy may have met a pole or a complex number in a term that is undefined."""
    value = float(number.evalf(30)) if number.is_extended_real else math.nan
    if not math.isfinite(value):
        return str(value).replace("inf", "math.inf").replace("nan", "math.nan")
    return str(number) if number.is_Integer and abs(number) < 2**31 else repr(value)
