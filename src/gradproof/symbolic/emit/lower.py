"""Index notation to array operations: each index becomes an axis, once, for both targets."""

from collections.abc import Mapping, Sequence

import sympy
from sympy import Expr, S

from ..formula import Definition, Formula
from ..functions import RULES, Floor
from ..indices import free_indices, in_range, is_integral, substitute
from ..nodes import Amax, Chain, Compare, Delta, Element, Index, Reduction, Stop, Sum, Surrogate, Where, compare
from ..sums import Guard, guarded, is_match, product, solve_for_an_index, total, unguarded
from .contract import conjunction, contracted
from .program import Op, Program, Signed, Value

MAX_UNROLLED_POWER = 4
"""Up to here, repeated multiplication is as accurate as `pow`, and many times faster."""


class Lowering:
    def __init__(self, formula: Formula, names: Mapping[str, str]) -> None:
        """`names` gives the Python name of each argument, constant and size."""
        self.formula, self.names = formula, names
        self.program = Program(array.sizes for array in formula.arrays.values())
        self.defined: dict[str, Value] = {}
        self.known: dict[tuple[Expr, bool], Value] = {}
        for definition in formula.definitions:
            self.defined[definition.name] = self.real(definition.body)

    def result(self, definition: Definition, returned: Sequence[Op]) -> Op:
        """The definition as an array of its own, in full shape."""
        value = self.defined[definition.name]
        op = self.program.aligned(value, definition.indices)
        is_own = op.operands and op is value.op and op.type == "real" and op not in returned
        if is_own and value.axes == definition.indices:
            return op
        shape = [self.integer(size).op for size in definition.sizes]
        return self.program.op("copy", [op, *shape], "real", definition.sizes, of=definition.name)

    def real(self, expr: Expr) -> Value:
        """A real array, or a Python number."""
        # Integer arithmetic only where it is needed to be exact: it would wrap round where a float does not.
        value = self._lowered(expr, isinstance(expr, Floor) and is_integral(expr))
        return value if value.op.type == "number" else self.program.cast(value)

    def integer(self, expr: Expr) -> Value:
        return self._lowered(expr, True)

    def _array(self, expr: Expr, integral: bool = False) -> Value:
        return self.program.cast(self._operand(expr, integral), "integer" if integral else "real")

    def _operand(self, expr: Expr, integral: bool) -> Value:
        return self.integer(expr) if integral else self.real(expr)

    def _lowered(self, expr: Expr, integral: bool) -> Value:
        if (expr, integral) not in self.known:
            self.known[expr, integral] = self._lower(expr, integral)
        return self.known[expr, integral]

    def _lower(self, expr: Expr, integral: bool) -> Value:
        program = self.program
        if expr.is_number:
            return program.number(_digits(expr))
        if isinstance(expr, Index):
            return program.value("range", [self.integer(expr.size).op], "integer", [expr])
        if expr.is_Symbol:
            return program.number(self.names[expr.name])
        if isinstance(expr, Element):
            return self._element(expr)
        if isinstance(expr, (Stop, Surrogate)):
            return self.real(expr.args[0])
        if isinstance(expr, Sum):
            return self._sum(expr.indices, expr.body)
        if isinstance(expr, Reduction):
            return self._extreme(expr)
        if isinstance(expr, Chain):
            return program.chained([self._term(term) for term in expr.args])
        if expr.is_Add:
            return self._add(expr, integral)
        if isinstance(expr, Where) and S.Zero not in expr.args[1:]:
            return self._choice(*expr.args)
        if isinstance(expr, Where):
            guards, value = unguarded(expr)
            return program.kept(conjunction(program, self._masks(guards)), self.real(value))
        if any(isinstance(factor, Delta) for factor in sympy.Mul.make_args(expr)):
            return self._sum((), expr)
        if expr.is_Mul or expr.is_Pow:
            return program.folded("*", self._factors(expr, integral))
        if isinstance(expr, Floor) and integral:
            return program.arithmetic("//", *map(self.integer, expr.args[0].as_numer_denom()))
        arrays = [self._array(arg, integral) for arg in expr.args]
        return program.elementwise(RULES[type(expr)].name, "integer" if integral else "real", *arrays)

    def _add(self, add: Expr, integral: bool) -> Value:
        scattered = [term for term in add.args if _is_scatter(term)]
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
        factors = [Signed(self.real(1 / scale if divides else scale), divides)] if scale != 1 else []
        for factor in rest:
            base, exponent = factor.args if factor.is_Pow else (factor, S.One)
            inverted = bool(exponent.is_Rational and exponent < 0)
            if (2 * exponent).is_Integer and abs(exponent) <= MAX_UNROLLED_POWER:
                factors += [Signed(self._operand(base, integral), inverted)] * int(abs(exponent))
                if not exponent.is_Integer:
                    factors.append(Signed(self.program.elementwise("sqrt", "real", self._array(base)), inverted))
            else:
                power = self.program.arithmetic("**", self._array(base, integral), self._operand(exponent, integral))
                factors.append(Signed(power))
        return factors

    def _test(self, test: Compare) -> Value:
        integral = is_integral(test.left) and is_integral(test.right)
        left, right = self._operand(test.left, integral), self._operand(test.right, integral)
        if left.op.type == right.op.type == "number":
            left = self._array(test.left, integral)
        return self.program.elementwise(test.operator, "boolean", left, right)

    def _masks(self, guards: Sequence[Guard]) -> list[Value]:
        tests = [(self._test(test), holds) for test, holds in guards]
        return [test if holds else self.program.elementwise("not", "boolean", test) for test, holds in tests]

    def _choice(self, test: Compare, taken: Expr, otherwise: Expr) -> Value:
        if all(each.is_Rational and (64 * each).is_Integer and abs(each) <= 1024 for each in (taken, otherwise)):
            # Exact for such numbers, and free of the branches that make `where` slow.
            return self.real((taken - otherwise) * Where(test, 1, 0) + otherwise)
        return self.program.elementwise("where", "real", self._test(test), self._array(taken), self._array(otherwise))

    def _sum(self, indices: Sequence[Index], term: Expr, onto: Value | None = None) -> Value:
        """The sum of a guarded product over `indices`, added to `onto`."""
        program = self.program
        if term.is_Add and not any(free_indices(term) <= free_indices(entry) for entry in term.atoms(Element)):
            return self.real(sympy.Add(*(Sum(part, *indices) for part in term.args)))
        if solve_for_an_index(indices, term):
            return self._onto(onto, self.real(total(indices, term)))
        if isinstance(term, Sum) and not indices:
            return self._sum(term.indices, term.body, onto)
        guards, value = unguarded(term)
        deltas, factors = sympy.sift(sympy.Mul.make_args(value), lambda f: isinstance(f, Delta), binary=True)
        matches = [Guard(compare(delta.args[0], "==", delta.args[1]), True) for delta in deltas]
        targets, guards = _targets(indices, matches, guards)
        if targets:
            return self._scatter(Sum, targets, indices, substitute(guarded(guards, product(*factors)), targets), onto)
        masks, items = self._masks(guards), self._factors(product(*factors))
        present = {index for each in (*masks, *(item.value for item in items)) for index in each.axes}
        counts = [Signed(self.real(index.size)) for index in indices if index not in present]
        if not masks and not items and not counts:
            return self._onto(onto, program.number("1"))
        return self._onto(onto, contracted(program, [*items, *counts], present & set(indices), masks))

    def _onto(self, onto: Value | None, value: Value) -> Value:
        return value if onto is None else self.program.arithmetic("+", onto, value)

    def _extreme(self, extreme: Reduction) -> Value:
        body = extreme.body
        if isinstance(extreme, Amax) and isinstance(body, Where) and body.args[2] is S.NegativeInfinity:
            targets, _ = _targets(extreme.indices, [], [Guard(body.args[0], True)])
            if targets:
                return self._scatter(Amax, targets, extreme.indices, substitute(body.args[1], targets), None)
        return self.program.reduced(type(extreme).__name__.lower(), self._array(body), extreme.indices)

    def _scatter(
        self,
        how: type[Reduction],
        targets: Mapping[Index, Expr],
        summed: Sequence[Index],
        term: Expr,
        onto: Value | None,
    ) -> Value:
        """Reduce `term` into the entry that `targets` names, over every value of the summed indices."""
        program = self.program
        kind, empty = ("scatter", S.Zero) if how is Sum else ("scatter max", S.NegativeInfinity)
        subscripts = {target: self._array(source, True) for target, source in targets.items()}
        sources = program.joint_axes(list(subscripts.values()))
        values = self._array(how(term, *(index for index in summed if index not in sources)))
        subscripts |= {index: self.integer(index) for index in sources if index not in summed}
        rest = [index for index in values.axes if index not in sources]
        axes = [*program.laid_out(subscripts), *rest]
        if onto is not None and set(onto.axes) == set(axes):
            base, onto = program.aligned(onto, axes), None
        else:
            shape = [self.integer(index.size).op for index in axes]
            base = program.op("copy", [self.real(empty).op, *shape], "real", [index.size for index in axes])
        places = [program.aligned(subscripts[index], sources) for index in axes if index in subscripts]
        return self._onto(
            onto, program.value(kind, [base, program.aligned(values, [*sources, *rest]), *places], "real", axes)
        )

    def _element(self, entry: Element) -> Value:
        program, array = self.program, self.formula.arrays[entry.name]
        if isinstance(array, Definition):
            op, axes = self.defined[entry.name]
            subscripts = [entry.subscripts[array.indices.index(index)] for index in axes]
        else:
            op = program.op(
                "name", (), "integer" if array.choices else "real", array.sizes, text=self.names[entry.name]
            )
            subscripts = list(entry.subscripts)

        def is_plain(n: int) -> bool:
            own, others = subscripts[n], sympy.Tuple(*subscripts[:n], *subscripts[n + 1 :])
            return isinstance(own, Index) and own.size == op.sizes[n] and own not in free_indices(others)

        computed = [n for n in range(len(subscripts)) if not is_plain(n)]
        if not computed:
            return Value(op, tuple(subscripts))
        places = [self._array(subscripts[n], True) for n in computed]
        if len(computed) == 1 and in_range(subscripts[n := computed[0]], op.sizes[n]) and places[0].axes:
            taken = [*subscripts[:n], *places[0].axes, *subscripts[n + 1 :]]
            return program.value("take", [op, places[0].op], op.type, taken, axis=n, skipped=":, " * n)
        slots = [Index(f"#{n}", size) for n, size in enumerate(op.sizes)]
        plain = [n for n in range(len(subscripts)) if n not in computed]
        view = program.aligned(Value(op, tuple(slots)), [slots[n] for n in computed + plain])
        sources = program.joint_axes(places)
        operands = [view, *(program.aligned(place, sources) for place in places)]
        return program.value("gather", operands, op.type, [*sources, *(subscripts[n] for n in plain)])


def _targets(
    summed: Sequence[Index], deltas: list[Guard], guards: list[Guard]
) -> tuple[dict[Index, Expr], list[Guard]]:
    """The free indices that the matches pin to one value each, and the guards that are left."""
    targets: dict[Index, Expr] = {}
    left = []
    for guard in [*deltas, *guards]:
        sides = guard.test.left, guard.test.right
        # Outside a sum, a test is cheaper as the mask that it was written as.
        can_pin = guard in deltas or (is_match(guard) and not free_indices(guard.test).isdisjoint(summed))
        used = free_indices(sympy.Tuple(*targets, *targets.values()))
        for target, source in (sides, sides[::-1]) if can_pin else ():
            is_free = isinstance(target, Index) and target not in (*summed, *used, *free_indices(source))
            if is_free and free_indices(source).isdisjoint(targets):
                targets[target] = source
                break
        else:
            left.append(guard)
    return targets, left


def _is_scatter(term: Expr) -> bool:
    body = term.body if isinstance(term, Sum) else term
    return any(isinstance(factor, Delta) for factor in sympy.Mul.make_args(body))


def _digits(number: Expr) -> str:
    if number.is_infinite:
        return "math.inf" if number > 0 else "-math.inf"
    return str(number) if number.is_Integer and abs(number) < 2**31 else repr(float(number.evalf(30)))
