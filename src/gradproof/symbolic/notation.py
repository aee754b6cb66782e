"""Expressions as text in the formula language."""

from collections.abc import Callable, Collection, Iterable, Mapping
from decimal import Decimal
from itertools import groupby, islice, pairwise
from typing import Any

import sympy
from sympy import Expr, S
from sympy.printing.str import StrPrinter

from .formula import Argument, Array, Claim, Definition, Formula
from .functions import RULES, Floor
from .indices import free_indices, is_integral
from .junctions import Junction, Test, merged
from .nodes import BATCH, Compare, Delta, Element, Index, Inverse, Node, Reduction, Where, compare
from .reducers import reducer_of
from .subscripts import unfloored

LONGEST_FRACTION = 100
"""A larger denominator reads better as a decimal, where there is an exact one."""

Arrays = Mapping[str, Array]


def show(expr: Expr, arrays: Arrays | None = None, *, as_written: bool = False) -> str:
    """`expr` in the formula language. An as-written expression keeps its author's order.

    A reduction states each range that does not follow from the axes of `arrays`.
    """
    return str(Notation(arrays or {}, as_written).doprint(expr))


def show_equation(left: Expr, right: Expr, arrays: Arrays, *, as_written: bool = False) -> str:
    """Text that reads back as this claim: a free index states its range unless an axis gives it."""
    return _show_sides((left, right), arrays, as_written)


def _show_sides(sides: tuple[Expr, ...], arrays: Arrays, as_written: bool) -> str:
    free = free_indices(whole := sympy.Tuple(*sides))
    on_no_axis = [index for index in free if not axes_under(index, whole, arrays)]
    return " = ".join(map(Notation(arrays, as_written, free, on_no_axis).doprint, sides))


def show_claim(formula: Formula, claim: Claim) -> str:
    """As typed, after a line for each let that the formula lacks."""
    arrays = {**formula.claimable, **{let.name: let for let in claim.lets}}
    lets = [f"let {_statement(let, arrays)}" for let in claim.lets if let not in formula.lets]
    return "\n".join([*lets, _show_sides(claim.sides, arrays, as_written=True)])


def show_definition(definition: Definition, arrays: Arrays) -> str:
    written = definition.written
    body = show(definition.body, arrays) if written is None else show(written, arrays, as_written=True)
    return f"{show(definition.head)} = {body}"


def show_formula(formula: Formula) -> str:
    """Text that reads back as this formula, without its prose."""
    arrays = {**formula.claimable, **formula.arrays}

    def declared(each: Argument) -> str:
        text = _head(each, (BATCH.name if size == BATCH else show(size) for size in each.sizes))
        if each.choices is None:
            return text
        return f"{text} in {show(each.choices.size)}" + f" or {each.choices.sentinel}" * (
            each.choices.sentinel is not None
        )

    def defined(each: Definition) -> str:
        recurrence = formula.recurrence_of(each.name)
        return "output " * (each.name in formula.outputs) + _statement(
            each, arrays, recurrence.axes if recurrence else ()
        )

    lines = [f"const {each.name} = {show(each.default)}" for each in formula.constants]
    lines += [
        f"{kind} {', '.join(map(declared, run))}" for kind, run in groupby(formula.arguments, lambda each: each.kind)
    ]
    lines += ["", *map(defined, formula.definitions), *(_assumption(test, arrays) for test in formula.assumptions)]
    lines += [f"let {_statement(each, arrays)}" for each in formula.lets]
    lines += [f"claim {show_claim(formula, each)}" for each in formula.claims]
    return "\n".join(lines) + "\n"


def _assumption(test: Compare, arrays: Arrays) -> str:
    """An index whose subscripts have cancelled out is bound by a term that is zero."""
    free = sorted(free_indices(test), key=Index.sort_key)
    lost = [index for index in free if not axes_under(index, test, arrays)]
    printer = Notation(arrays, False, free, lost)
    terms = [
        printer.doprint(test.right),
        *(f"0 * {printer.doprint(Delta(each, S.Zero, evaluate=False))}" for each in lost),
    ]
    return f"assume {printer.doprint(test.left)} {test.operator} {' + '.join(terms)}"


def _head(array: Array, words: Iterable[str]) -> str:
    words = iter(words)
    counts = array.axes or (1,) * len(array.sizes)
    axes = [", ".join(islice(words, count)).join("()" if count > 1 else ("", "")) for count in counts]
    return f"{array.name}[{', '.join(axes)}]" if axes else array.name


def _statement(definition: Definition, arrays: Arrays, circle: Collection[str] = ()) -> str:
    """With the range of each index that follows from no array, but for those on a circle with the definition."""
    body, printer = definition.body if definition.written is None else definition.written, Notation(arrays, False)
    outside = {name: array for name, array in arrays.items() if name not in circle}
    words = (
        printer.binder(index, body if index.size in axes_under(index, body, outside) else S.Zero)
        for index in definition.indices
    )
    # When the parser reads the body, those on the circle may be known by their sizes alone.
    announced = {
        name: Definition(name, each.indices, S.Zero) for name in circle if isinstance(each := arrays[name], Definition)
    }
    return f"{_head(definition, words)} = {show_definition(definition, {**arrays, **announced}).partition(' = ')[2]}"


def axes_under(index: Index, body: Expr, arrays: Arrays) -> set[Expr | None]:
    """The size of each axis on which the index is a whole subscript; None for that of an unknown array."""
    if isinstance(body, Reduction) and any(each.name == index.name for each in body.indices):
        return set()
    sizes = set[Expr | None]().union(*(axes_under(index, arg, arrays) for arg in body.args))
    if isinstance(body, Element):
        array = arrays.get(body.name)
        sizes |= {array and array.sizes[n] for n, subscript in enumerate(body.subscripts) if subscript == index}
    if isinstance(body, Inverse):
        sizes |= {own.size for own, subscript in zip(body.indices, body.subscripts, strict=True) if subscript == index}
    return sizes


def decimal(number: sympy.Rational) -> str | None:
    """The number's digits, if they end and are easier to read than its fraction."""
    if number.q <= LONGEST_FRACTION:
        return None
    digits = repr(float(number))
    return digits if Decimal(digits).as_integer_ratio() == (number.p, number.q) else None


class Notation(StrPrinter):
    printmethod = "_notation"

    def __init__(
        self, arrays: Arrays, as_written: bool, free: Collection[Index] = (), on_no_axis: Collection[Index] = ()
    ) -> None:
        super().__init__({"order": "none" if as_written else None})
        self._arrays, self._free, self._on_no_axis = arrays, free, on_no_axis

    def _print(self, expr: Expr, **options: Any) -> str:
        # SymPy finds a method by class name, and has its own for some of these.
        if isinstance(expr, Reduction):
            binders = [self.binder(index, expr.body) for index in expr.indices]
            body = expr.entry if isinstance(expr, Inverse) else expr.body
            call = f"{reducer_of(expr).name}({', '.join(binders)}, {self._print(body)})"
            if isinstance(expr, Inverse):
                return call + self._subscripts(expr.subscripts, lambda n: expr.indices[n].size)
            return call
        if isinstance(expr, Floor) and self.order != "none" and is_integral(expr):
            return self._quotient(*expr.args[0].as_numer_denom())
        if type(expr) in RULES:
            return self._call(RULES[type(expr)].name, *expr.args)
        return str(super()._print(expr, **options))

    def _call(self, name: str, *args: Expr) -> str:
        return f"{name}({', '.join(map(self._print, args))})"

    def _quotient(self, top: Expr, bottom: Expr) -> str:
        """As one fraction, where a size holds it multiplied out."""
        return self._call("floor", top) if bottom == 1 else f"floor({self._term(top)} / {self._tight(bottom, 'Div')})"

    def _print_Node(self, node: Node) -> str:
        return self._call(type(node).__name__.lower(), *node.args)

    def _evaluated(self, expr: Expr) -> str:
        """A subscript or a size, which keeps no order of its author's."""
        return str(Notation(self._arrays, False, self._free, self._on_no_axis).doprint(expr))

    def binder(self, index: Index, body: Expr) -> str:
        is_evident = index.name == BATCH.name or axes_under(index, body, self._arrays) == {index.size}
        return self._print(index) if is_evident else self._with_range(index)

    def _with_range(self, index: Index) -> str:
        return f"{self._print(index)} in {BATCH.name if index.size == BATCH else self._evaluated(index.size)}"

    def _print_Element(self, entry: Element) -> str:
        return entry.name + self._subscripts(entry.subscripts, lambda n: self._arrays[entry.name].sizes[n])

    def _subscripts(self, subscripts: tuple[Expr, ...], size_of_axis: Callable[[int], Expr]) -> str:
        texts = [
            self._with_range(each)
            if each in self._free and each.size != size_of_axis(n)
            else self._evaluated(unfloored(each, self._arrays))
            for n, each in enumerate(subscripts)
        ]
        return f"[{', '.join(texts)}]" if texts else ""

    def _print_Delta(self, delta: Node) -> str:
        def text(side: Expr) -> str:
            if side in self._on_no_axis:
                return self._with_range(side)
            return self._print(side) if (bare := unfloored(side, self._arrays)) == side else self._evaluated(bare)

        return f"delta({', '.join(map(text, delta.args))})"

    def _print_Compare(self, test: Compare) -> str:
        return f"{self._print(test.left)} {test.operator} {self._print(test.right)}"

    def _print_Where(self, where: Where) -> str:
        test, taken, otherwise = merged(where)
        return f"where({self._test(test)}, {self._print(taken)}, {self._print(otherwise)})"

    def _test(self, test: Test) -> str:
        if not isinstance(test, Junction):
            return self._print(test)
        text, parts = "", list(test.parts)
        if test.word == "and" and self.order != "none":
            parts[:-1] = map(lower_bound_first, parts, parts[1:])
        for before, part in pairwise([None, *parts]):
            if test.word == "and" and isinstance(part, Compare) and is_chain(before, part):
                text += f" {part.operator} {self._print(part.right)}"
            else:
                own = f"({self._test(part)})" if isinstance(part, Junction) else self._print(part)
                text += f" {test.word} {own}" if text else own
        return text

    def _print_Symbol(self, symbol: sympy.Symbol) -> str:
        return "sum(..., 1)" if symbol == BATCH else str(symbol.name)

    def _print_Exp1(self, _: Expr) -> str:
        return "exp(1)"

    def _print_NegativeInfinity(self, _: Expr) -> str:
        return "-inf"

    def _print_Rational(self, number: sympy.Rational) -> str:
        return decimal(number) or str(super()._print_Rational(number))

    def _tight(self, expr: Expr, level: str) -> str:
        text = str(self._print(expr))
        loose = expr.is_Add or text.startswith("-") or (expr.is_Rational and "/" in text)
        loose |= level != "Mul" and (expr.is_Mul or (expr.is_Pow and text.startswith("1 /")))
        loose |= level == "Pow" and expr.is_Pow and expr.exp != S.Half
        return f"({text})" if loose else text

    def _print_Add(self, add: Expr, order: Any = None) -> str:
        terms = [self._term(term) for term in self._as_ordered_terms(add)]
        if self.order != "none":
            terms.sort(key=lambda term: term.startswith("-"))
        return _joined(terms)

    def _print_Chain(self, chain: Node) -> str:
        if len(chain.args) == 1:
            return self._tight(chain.args[0], "Pow")
        return f"({_joined([self._term(term) for term in chain.args])})"

    def _term(self, term: Expr) -> str:
        return f"({self._print(term)})" if term.is_Add else str(self._print(term))

    def _print_Mul(self, product: Expr) -> str:
        if self.order == "none":
            return self._written_product(product.args)
        coefficient, rest = product.as_coeff_Mul()
        factors = sorted(rest.as_ordered_factors(), key=lambda factor: not factor.is_number)
        over = [factor for factor in factors if not _is_reciprocal(factor)]
        under = [factor.base**-factor.exp for factor in factors if _is_reciprocal(factor)]
        size = abs(coefficient)
        top, bottom = (size, S.One) if not size.is_Rational or decimal(size) else size.as_numer_denom()
        over = [top] * (top != 1 or not over) + over
        under = [bottom] * (bottom != 1) + under
        text = "-" * bool(coefficient < 0) + " * ".join(self._tight(factor, "Mul") for factor in over)
        if len(under) > 1:
            return f"{text} / ({' * '.join(self._tight(factor, 'Mul') for factor in under)})"
        return f"{text} / {self._tight(under[0], 'Div')}" if under else text

    def _written_product(self, factors: tuple[Expr, ...]) -> str:
        first, *rest = factors
        if first is S.NegativeOne:
            return f"-{self._written_product(tuple(rest)) if rest[1:] else self._tight(rest[0], 'Mul')}"
        text = self._print(first) if first.is_Mul else self._tight(first, "Mul")
        for factor in rest:
            divides = factor.is_Pow and factor.exp is S.NegativeOne
            text += f" / {self._tight(factor.base, 'Div')}" if divides else f" * {self._tight(factor, 'Div')}"
        return str(text)

    def _print_Pow(self, power: Expr, rational: bool = False) -> str:
        if power.exp is S.Half:
            return self._call("sqrt", power.base)
        if _is_reciprocal(power):
            return f"1 / {self._tight(power.base**-power.exp, 'Div')}"
        return f"{self._tight(power.base, 'Pow')}^{self._tight(power.exp, 'Pow')}"


def is_chain(first: Test | None, second: Compare) -> bool:
    """Whether they read as `a <= x < b`."""
    return isinstance(first, Compare) and first.right == second.left and first.operator[0] == second.operator[0] != "!"


def lower_bound_first(test: Test, following: Test) -> Test:
    """`x >= a` before `x < b` is turned round, so that the two make a chain."""
    if isinstance(test, Compare) and test.operator[0] == ">" and isinstance(following, Compare):
        turned = compare(test.right, test.operator.replace(">", "<"), test.left)
        return turned if is_chain(turned, following) else test
    return test


def _joined(terms: list[str]) -> str:
    return terms[0] + "".join(f" - {term[1:]}" if term[0] == "-" else f" + {term}" for term in terms[1:])


def _is_reciprocal(factor: Expr) -> bool:
    return bool(factor.is_Pow and factor.exp.is_Rational and factor.exp < 0)
