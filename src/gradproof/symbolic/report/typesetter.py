"""Expressions as the document's mathematics: typeset, and as text in the formula language."""

from collections.abc import Sequence
from fractions import Fraction

import sympy
from sympy import Expr

from ...document.model import Math
from ..formula import Argument, Definition, Formula
from ..indices import symbol_names
from ..junctions import Test
from ..nodes import Element, Index, Literal, element
from ..notation import Notation
from ..reverse import Gradient
from .arrange import Partial, chained, minus
from .boxes import LETTER_EM, OPERATOR_EM, Binding, Box, fenced, row, scripted, tight
from .symbols import Symbols
from .tex import WIDEST_EM, TexPrinter, relation
from .vocabulary import Vocabulary


class _Text(Notation):
    def __init__(self, words: Vocabulary) -> None:
        super().__init__(words.arrays, as_written=True)
        self._words = words

    def _print_Symbol(self, symbol: sympy.Symbol) -> str:
        return self._words.name(symbol)

    def _evaluated(self, expr: Expr) -> str:
        return self._print(self._words.arranged(expr))

    def _print_Partial(self, partial: Partial) -> str:
        return "/".join(f"∂{self._print(entry)}" for entry in partial.args)

    def _test(self, test: Test) -> str:
        return super()._test(chained(test))

    def binder(self, index: Index, body: Expr) -> str:
        size = "" if self._words.is_evident(index, body) else f" in {self._evaluated(index.size)}"
        return self._print(index) + size


class Typesetter:
    def __init__(self, formula: Formula, gradient: Gradient) -> None:
        self.words = Vocabulary(formula, gradient)
        self.arranged = self.words.arranged
        names = [*formula.arrays, *sorted(formula.names | symbol_names(*(each.head for each in formula.definitions)))]
        arrays = [each.name for each in (*formula.arrays.values(), *formula.lets) if each.sizes]
        self._tex = TexPrinter(self.words, Symbols(names, arrays, has_pi=self.words.has_pi))
        self._text = _Text(self.words)

    def written(self, expr: Expr) -> Math:
        """An as-written expression, in its own order."""
        return Math(self._tex(expr), self._text.doprint(expr))

    def __call__(self, expr: Expr) -> Math:
        return self.written(self.arranged(expr))

    def name(self, name: str) -> Math:
        return self.written(element(name))

    def bare(self, expr: Expr) -> Math:
        """Without subscripts, for a heading."""
        return self(expr.xreplace({entry: element(entry.name) for entry in expr.atoms(Element)}))

    def number(self, value: float | sympy.Rational) -> Math:
        """As a decimal, where it has one."""
        digits = repr(abs(float(value))).removesuffix(".0").replace("e-0", "e-")
        if Fraction(digits) != abs(Fraction(str(value))):
            return self(sympy.Rational(value))
        return self.written(minus(Literal(digits)) if value < 0 else Literal(digits))

    def equality(self, left: Math, right: Math) -> Math:
        return Math(relation(_box(left), "=", _box(right)), f"{left.text} = {right.text}")

    def declared(self, array: Argument | Definition) -> Math:
        """The array with its shape, and for an `index` argument its range."""
        remaining = iter(array.sizes)
        axes = [[self(next(remaining)) for _ in range(count)] for count in array.axes or (1,) * len(array.sizes)]
        text = ", ".join(f"({', '.join(size.text for size in axis)})" if axis[1:] else axis[0].text for axis in axes)
        text = f"{array.name}[{text}]" if axes else array.name
        space = Box(r"\mathbb R", LETTER_EM)
        if isinstance(array, Argument) and array.choices is not None:
            last, sentinel = self(array.choices.size - 1).tex, array.choices.sentinel
            members = rf"{f'{sentinel}, ' * (sentinel is not None)}0, \dots, {last.source}"
            space = Box(rf"\lbrace {members} \rbrace", last.width + 8 * LETTER_EM)
            text += f" in {self(array.choices.size).text}" + f" or {sentinel}" * (sentinel is not None)
        name, shape = self._tex(element(array.name)), _crossed(list(map(_axis, axes))) if axes else None
        if shape and shape.width > WIDEST_EM and isinstance(array, Definition):  # An exponent cannot be broken.
            return Math(row([name, shape.after(r"\text{ of shape }", 10 * LETTER_EM)], Binding.TERMS), text)
        return Math(relation(name, r"\in", scripted(space, "^", shape) if shape else space), text)


def _box(math: Math) -> Box:
    assert isinstance(math.tex, Box)
    return math.tex


def _axis(sizes: Sequence[Math]) -> Box:
    return fenced(_crossed(list(map(_box, sizes)))) if sizes[1:] else _box(sizes[0])


def _crossed(sizes: Sequence[Box]) -> Box:
    first, *rest = (tight(size, Binding.PRODUCT) for size in sizes) if sizes[1:] else sizes
    return row([first, *(size.after(r"\times", OPERATOR_EM) for size in rest)], Binding.PRODUCT)
