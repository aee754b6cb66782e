"""As-written expressions as LaTeX."""

import re
from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise

import sympy
from sympy import Expr, S

from ..functions import RULES, Floor
from ..junctions import Junction, Test, merged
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
    Mean,
    Reduction,
    Where,
    compare,
    element,
    evaluated,
)
from ..notation import is_chain
from ..reducers import reducer_of
from .arrange import Partial, chained, is_divisor, times, unsigned
from .boxes import (
    LETTER_EM,
    OPERATOR_EM,
    SCRIPT_SCALE,
    THIN_EM,
    Binding,
    Box,
    Height,
    commas,
    fenced,
    fraction,
    row,
    scripted,
    tight,
)
from .symbols import Symbols, upright
from .vocabulary import Vocabulary

WIDEST_EM = 28
"""A fraction, root, exponent or list of cases cannot be broken, so a wider one is written in a way that can."""

RELATIONS = {"<": "<", "<=": r"\le", ">": ">", ">=": r"\ge", "==": "=", "!=": r"\ne"}
_OPPOSITE = {"<": ">=", "<=": ">", ">": "<=", ">=": "<", "==": "!=", "!=": "=="}
_JUNCTIONS = {"and": r"\land", "or": r"\lor"}
_ONE_LETTER = re.compile(r"[A-Za-z]'*")


def relation(left: Box, sign: str, right: Box) -> Box:
    return row([left, right.after(sign, OPERATOR_EM)], Binding.TERMS)


class TexPrinter:
    def __init__(self, words: Vocabulary, symbols: Symbols, *, small: bool = False) -> None:
        """A `small` printer writes on one level, for subscripts and exponents."""
        self.words, self.symbols, self.small = words, symbols, small
        self.script = self if small else TexPrinter(words, symbols, small=True)
        self._boxes: dict[Expr, Box] = {}

    def __call__(self, expr: Expr) -> Box:
        if expr not in self._boxes:
            box = self._box(expr)
            self._boxes[expr] = replace(box, height=Height.plain) if self.small else box
        return self._boxes[expr]

    def _box(self, expr: Expr) -> Box:
        negative, rest = unsigned(expr)
        if negative:
            return tight(self(rest), Binding.OPEN).between("-", "", (LETTER_EM, 0)).bound(Binding.TERMS)
        match expr:
            case Literal():
                return _number(expr.name)
            case sympy.Integer():
                return _number(str(expr)).bound(Binding.TERMS if expr < 0 else Binding.ATOM)
            case sympy.Rational():
                return self._quotient([sympy.Integer(expr.p)], [sympy.Integer(expr.q)])
            case sympy.Symbol():
                name = self.words.name(expr)
                bare = name.rstrip("'")
                return self.symbols[bare].between("", name[len(bare) :], (0, THIN_EM * (name != bare)))
            case sympy.Add():
                return self._terms(expr.args)
            case sympy.Mul():
                return self._product(expr.args)
            case sympy.Pow():
                return self._product([expr]) if is_divisor(expr) else self._power(*expr.args)
            case Element():
                return self._entry(expr)
            case Delta():
                return self._subscripted(
                    Box(r"\delta", LETTER_EM),
                    [self.words.subscript(evaluated(side)) if side.has(Floor) else side for side in expr.args],
                )
            case Det() | LogDet():
                determinant = tight(self._matrix(expr.body, expr), Binding.POWER).after(r"\det", 3 * LETTER_EM)
                if isinstance(expr, Det):
                    return determinant.bound(Binding.PRODUCT)
                return fenced(determinant, r"\lvert", r"\rvert").after(r"\log", 3 * LETTER_EM).bound(Binding.PRODUCT)
            case Inverse():
                matrix = self._matrix(expr.entry, expr)
                inverse = scripted(tight(matrix, Binding.ATOM), "^", _number("-1"))
                return self._subscripted(fenced(inverse), list(map(self.words.subscript, expr.subscripts))).bound(
                    Binding.POWER
                )
            case Reduction():
                return self._reduction(expr)
            case Compare():
                return relation(self(expr.left), RELATIONS[expr.operator], self(expr.right))
            case Where():
                return self._where(expr)
            case Partial() | Diff():
                return self._derivative(self(expr.args[0]), self(expr.args[1]), total=isinstance(expr, Diff))
            case Expect():
                return fenced(self(expr.args[0]), "[", "]").after(r"\mathbb E", LETTER_EM)
        if expr is sympy.pi:
            return Box(r"\pi", LETTER_EM)
        if expr is S.Exp1:
            return self(sympy.exp(S.One, evaluate=False))
        rule = RULES.get(type(expr))
        name, command = (rule.name, rule.tex) if rule else (type(expr).__name__.lower(), "")
        if isinstance(command, tuple):
            return fenced(self(expr.args[0]), *command)
        return self._call(name, [self(arg) for arg in expr.args], command) if expr.args else upright(name)

    def _call(self, name: str, args: Sequence[Box], command: str = "") -> Box:
        word = command or upright(name).source
        return fenced(args[0] if len(args) == 1 else commas(args)).between(word, "", (LETTER_EM * len(name), 0))

    def _terms(self, terms: Sequence[Expr]) -> Box:
        parts = [tight(self(terms[0]), Binding.OPEN) if terms[0].is_Add else self(terms[0])]
        for negative, term in map(unsigned, terms[1:]):
            parts.append(tight(self(term), Binding.OPEN).after("-" if negative else "+", OPERATOR_EM))
        return row(parts, Binding.TERMS)

    def _product(self, factors: Sequence[Expr]) -> Box:
        """Each division makes a fraction of the factors since the last one."""
        groups: list[tuple[list[Expr], list[Expr]]] = [([], [])]
        for factor in factors:
            if is_divisor(factor):
                groups[-1][1].append(factor.base)
            elif groups[-1][1]:
                groups.append(([factor], []))
            else:
                groups[-1][0].append(factor)
        boxes = [
            self._quotient(over, under) if under else self._beside(list(map(self, over))) for over, under in groups
        ]
        return self._beside(boxes, dotted=self.small)

    def _quotient(self, over: Sequence[Expr], under: Sequence[Expr]) -> Box:
        """What is tall, or is a delta, stands after the fraction rather than on it."""
        boxes = [(self(factor), factor.has(Delta)) for factor in over if factor not in (S.One, Literal("1"))]
        after = [box for box, has_delta in boxes if has_delta or box.height > Height.big]
        top, bottom = self._beside([box for box, _ in boxes if box not in after]), self(times(under))
        if self.small or max(top.width, bottom.width) > WIDEST_EM:
            top = self._beside([box for box, _ in boxes])
            slashed = [tight(top, Binding.PRODUCT), tight(bottom, Binding.POWER).between("/", "", (LETTER_EM, 0))]
            return row(slashed, Binding.OPEN)
        return self._beside([fraction(top, bottom), *after])

    def _beside(self, boxes: Sequence[Box], *, dotted: bool = False) -> Box:
        if len(boxes) < 2:
            return boxes[0] if boxes else _number("1")
        parts = [*(tight(box, Binding.PRODUCT) for box in boxes[:-1]), tight(boxes[-1], Binding.OPEN)]
        joined = parts[:1]
        for before, part in pairwise(parts):
            # Side by side, 2 and 3 would be 23, and 2 and 1/2 two and a half.
            numeric = part.source[0].isdigit() or (_is_number(before) and part.source.startswith(r"\frac"))
            # In a subscript, a thin space would not part a letter from a word.
            is_dotted = numeric or dotted or (self.small and r"\mathrm" in before.source + part.source)
            joined.append(part.after(r"\cdot", OPERATOR_EM) if is_dotted else part.after(r"\,", THIN_EM))
        # A product within a product is no better a place to break than any other.
        flat = [inner for part in joined for inner in (part.binding == Binding.PRODUCT and part.parts) or [part]]
        return row(flat, min(parts[-1].binding, Binding.PRODUCT))

    def _power(self, base: Expr, exponent: Expr) -> Box:
        below, above = self(base), self.script(exponent)
        if exponent is S.Half and below.width <= WIDEST_EM:
            return Box(rf"\sqrt{{{below.source}}}", below.width + 1, (), Binding.POWER, max(below.height, Height.big))
        if above.width > WIDEST_EM:
            return self._call("pow", [below, self(exponent)])
        return scripted(tight(below, Binding.ATOM), "^", above).bound(Binding.POWER)

    def _subscripts(self, boxes: Sequence[Box]) -> Box:
        separator = "" if all(_ONE_LETTER.fullmatch(box.source) for box in boxes) else ","
        width = sum(box.width for box in boxes) + len(separator) * (len(boxes) - 1) * LETTER_EM / 2
        return Box(separator.join(box.source for box in boxes), width)

    def _subscripted(self, base: Box, subscripts: Sequence[Expr]) -> Box:
        script = self._subscripts([self.script(each) for each in subscripts])
        if script.width > WIDEST_EM:
            return row([base, fenced(commas([self(each) for each in subscripts]), "[", "]")], base.binding)
        return scripted(base, "_", script) if subscripts else base

    def _entry(self, entry: Element) -> Box:
        total = self.words.totals.get(entry.name)
        of = total or self.words.gradients.get(entry.name)
        box = self._subscripted(self.symbols[of or entry.name], list(map(self.words.subscript, entry.subscripts)))
        loss = Box(rf"\mathcal {self.words.loss}", 1.2 * LETTER_EM)
        return self._derivative(loss, box, total=bool(total)) if of else box

    def _derivative(self, of: Box, by: Box, *, total: bool) -> Box:
        mark = Box(r"\mathrm d" if total else r"\partial", LETTER_EM)

        def marked(box: Box) -> Box:
            # Without a gap, d and var would read as the name dvar.
            return box.after(mark.source + r"\," * box.source.startswith(r"\mathrm"), mark.width)

        if of.binding >= Binding.POWER and of.height <= Height.big and of.width < WIDEST_EM:
            return fraction(marked(of), marked(by))
        return row([fraction(mark, marked(by)), fenced(of)], Binding.PRODUCT)

    def _reduction(self, reduction: Reduction) -> Box:
        limits = self._subscripts([self._range(index, reduction.body) for index in reduction.indices])
        operator = scripted(Box(reducer_of(reduction).tex, 0), "_", limits)
        body = tight(self(reduction.body), Binding.OPEN)
        body = body.after(operator.source, max(3 * LETTER_EM, SCRIPT_SCALE * limits.width) + THIN_EM)
        whole = replace(body, binding=Binding.OPEN, height=max(body.height, Height.Big))
        if isinstance(reduction, Mean):
            return self._beside(
                [self._quotient([], [self.words.arranged(index.size) for index in reduction.indices]), whole]
            )
        return whole

    def _matrix(self, entry: Expr, of: Reduction) -> Box:
        """An array whose last two axes are the matrix goes by its name. Any other is its entry in square brackets."""
        if (
            isinstance(entry, Element)
            and entry.subscripts[-2:] == of.indices
            and entry.name in self.words.formula.arrays
        ):
            stack = element(entry.name, entry.subscripts[:-2])
            if not stack.has(*of.indices) and all(self.words.is_evident(index, entry) for index in of.indices):
                return self(stack)
        limits = self._subscripts([self._range(index, entry) for index in of.indices])
        return scripted(fenced(self(entry), "[", "]"), "_", limits)

    def _range(self, index: Index, body: Expr) -> Box:
        evident = self.words.is_evident(index, body)
        return self(index) if evident else relation(self(index), "<", self.script(self.words.arranged(index.size)))

    def _where(self, where: Where) -> Box:
        test, taken, otherwise = merged(where)
        if taken is S.Zero and isinstance(test, Compare):
            test, taken, otherwise = compare(test.left, _OPPOSITE[test.operator], test.right), otherwise, taken
        if otherwise is S.Zero:
            indicator = fenced(self._test(test), "[", "]").after(r"\mathbb I", LETTER_EM)
            return indicator if taken is S.One else self._beside([indicator, self(taken)])
        cases = [(self(taken), self._test(test))]
        while isinstance(otherwise, Where) and len(cases) < 3:
            test, taken, otherwise = merged(otherwise)
            cases.append((self(taken), self._test(test)))
        last = self(otherwise)
        width = max(last.width, *(value.width for value, _ in cases)) + max(4, *(test.width for _, test in cases)) + 3.5
        if self.small or width > WIDEST_EM:
            test, *branches = merged(where)
            return self._call("where", [self._test(test), *map(self, branches)])
        rows = "".join(rf"{value.source} & \text{{if }} {test.source} \\ " for value, test in cases)
        source = rf"\begin{{cases}} {rows}{last.source} & \text{{otherwise}} \end{{cases}}"
        return Box(source, width, (), Binding.OPEN, Height.Bigg)

    def _test(self, test: Test) -> Box:
        """Two comparisons that must both hold, and that share a side, form a chain."""
        if not isinstance(test := chained(test), Junction):
            return self(test)
        parts: list[Box] = []
        for before, part in pairwise([None, *test.parts]):
            if test.word == "and" and isinstance(part, Compare) and is_chain(before, part):
                parts.append(self(part.right).after(RELATIONS[part.operator], OPERATOR_EM))
            else:
                own = fenced(self._test(part)) if isinstance(part, Junction) else self(part)
                parts.append(own.after(_JUNCTIONS[test.word], OPERATOR_EM) if parts else own)
        return row(parts, Binding.TERMS)


def _number(digits: str) -> Box:
    mantissa, _, exponent = digits.lower().partition("e")
    box = Box(re.sub(r"^\.", "0.", mantissa).removesuffix("."), LETTER_EM * len(mantissa))
    if not exponent:
        return box
    power = scripted(_number("10"), "^", _number(str(int(exponent)))).bound(Binding.POWER)
    return power if mantissa == "1" else row([box, power.after(r"\cdot", OPERATOR_EM)], Binding.PRODUCT)


def _is_number(box: Box) -> bool:
    return box.source.split()[-1].replace(".", "").isdigit()
