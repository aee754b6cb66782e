"""Syntax trees to SymPy expressions: first as written, then evaluated. Nothing here runs the user's text."""

import math
from collections.abc import Iterable
from itertools import islice, pairwise

import sympy
from lark import Token
from sympy import Expr, S

from ..formula import Argument
from ..indices import free_indices, is_integral
from ..nodes import Compare, Delta, Diff, Element, Expect, Literal, Stop, Surrogate, Where, compare
from ..notation import show
from .scope import (
    CALLABLE,
    FUNCTIONS,
    REDUCTIONS,
    SPECIAL_FORMS,
    Scope,
    bare_name,
    flattened,
    leading_token,
    subtrees,
)
from .syntax import MAX_STATEMENT_TOKENS, SPLIT_HINT, Syntax

MAX_EXPONENT = 1000
MAX_NUMBER_BITS = 1200
"""Numbers are exact, so `9^9^9` would take hours; and generated code must hold each in a float."""
MAX_NUMBER_LENGTH = 100
MAX_FACTORS = 24
"""The second derivative of a product grows with the cube of its length."""


def written(node: Syntax, scope: Scope, *, subscript: bool = False) -> Expr:
    """The expression as its author arranged it, unevaluated."""

    def part(child: Syntax) -> Expr:
        return written(child, scope, subscript=subscript)

    parts = subtrees(node)
    operators = [child for child in node.children if isinstance(child, Token)]
    match node.data:
        case "number":
            return _number(operators[0], scope)
        case "name":
            return _name(operators[0], scope, subscript)
        case "entry":
            return _entry(node, scope)
        case "call":
            return _call(operators[0], parts, scope)
        case "signed":
            return _signed(operators[0], part(parts[0]))
        case "power":
            return sympy.Pow(*map(part, parts), evaluate=False)
        case "sum":
            return sympy.Add(part(parts[0]), *map(_signed, operators, map(part, parts[1:])), evaluate=False)
        case "product":
            return sympy.Mul(part(parts[0]), *map(_inverted, operators, map(part, parts[1:])), evaluate=False)
        case "comparison":
            raise scope.source.error(operators[0], "a comparison is not a value", "Write where(a < b, 1, 0).")
    raise scope.source.error(node, "expected an expression here")


def evaluated(expr: Expr, at: Syntax, scope: Scope) -> Expr:
    """The as-written expression in SymPy's normal form."""
    if isinstance(expr, Literal):
        return expr.value
    if not expr.args:
        return expr
    args = [evaluated(arg, at, scope) for arg in expr.args]
    if expr.is_Pow and args[1].is_Rational and max(abs(args[1].p), args[1].q) > MAX_EXPONENT**2:
        raise scope.source.error(at, "an exponent has too many digits")
    if expr.is_Pow and args[1].is_Rational and abs(args[1]) > MAX_EXPONENT:
        raise scope.source.error(at, f"an exponent is larger than {MAX_EXPONENT}")
    value = expr.func(*args)
    if any(map(_is_not_real, (value, *value.args))):
        raise scope.source.error(at, f"{show(expr, as_written=True)[:60]} is not a real number")
    if value.is_Mul and len(value.args) > MAX_FACTORS:
        raise scope.source.error(at, f"a product has more than {MAX_FACTORS} factors", SPLIT_HINT)
    for number in (value, *value.args):
        if number.is_Rational and not _fits_a_float(number):
            raise scope.source.error(at, "a number is too large, too small or too long for a float")
    return value


def _fits_a_float(number: Expr) -> bool:
    return max(number.p.bit_length(), number.q.bit_length()) <= MAX_NUMBER_BITS and bool(abs(number) < 2**1024)


def _is_not_real(part: Expr) -> bool:
    return bool(part.is_number and (part is S.NaN or part.is_real is False))


def value_of(node: Syntax, scope: Scope, *, subscript: bool = False) -> Expr:
    return evaluated(written(node, scope, subscript=subscript), node, scope)


def size_of(node: Syntax, scope: Scope) -> Expr:
    size = value_of(node, scope)
    if not is_integral(size) or size.has(Element) or free_indices(size) or size.is_nonpositive:
        raise scope.source.error(node, f"{show(size)} is not a size", "A size is a positive whole number.")
    return sympy.expand(size)


def tests(node: Syntax, scope: Scope) -> list[Compare]:
    """The comparisons of a test, as written: `a < x <= b` has two."""
    if node.data != "comparison":
        raise scope.source.error(node, "expected a comparison here, such as x[i] > 0")
    sides = pairwise(written(side, scope) for side in subtrees(node))
    return [compare(a, str(symbol), b) for symbol, (a, b) in zip(node.children[1::2], sides, strict=True)]


def binders(items: Iterable[Syntax], scope: Scope) -> dict[Token, Expr | None]:
    """The indices that a reduction or a definition introduces, with their sizes where stated."""
    sizes: dict[Token, Expr | None] = {}
    for item in items:
        if item.data not in ("name", "binder"):
            raise scope.source.error(item, "expected the name of an index here")
        name = leading_token(item)
        if name in sizes:
            raise scope.source.error(name, f"index {name} is listed twice")
        sizes[name] = size_of(subtrees(item)[0], scope) if item.data == "binder" else None
    return sizes


def _number(digits: Token, scope: Scope) -> Expr:
    exponent = digits.lower().partition("e")[2]
    if len(digits) > MAX_NUMBER_LENGTH or abs(int(exponent or 0)) > 308 or math.isinf(float(digits)):
        raise scope.source.error(digits, "this number is too large, too small or too long for a float")
    return Literal(str(digits))


def _signed(sign: Token, term: Expr) -> Expr:
    return sympy.Mul(S.NegativeOne, term, evaluate=False) if sign == "-" else term


def _inverted(operator: Token, factor: Expr) -> Expr:
    return sympy.Pow(factor, S.NegativeOne, evaluate=False) if operator == "/" else factor


def _name(name: Token, scope: Scope, subscript: bool) -> Expr:
    for known in (scope.indices, scope.symbols, scope.entries, {"pi": sympy.pi}):
        if name in known:
            return known[name]
    if name == "..." or (subscript and not scope.means_a_value(name)):
        raise scope.unbound(name, scope.indices)
    scope.require_rank(name, 0)
    return scope.arrays[name].at()


def _entry(node: Syntax, scope: Scope) -> Expr:
    name, items = leading_token(node), flattened(node.children)
    scope.require_rank(name, len(items))
    array = scope.arrays[name]
    subscripts = []
    for item, size in zip(items, array.sizes, strict=True):
        subscript = value_of(item, scope, subscript=True)
        if not is_integral(subscript):
            hint = "A subscript is built from indices, sizes, whole numbers and arguments declared with index."
            raise scope.source.error(item, f"{show(subscript)} cannot be a subscript", hint)
        ranged = subscript.choices if isinstance(subscript, Element) else subscript
        inferred = bare_name(item) in scope.indices.keys() - scope.stated
        if (inferred or isinstance(subscript, Element)) and ranged is not None and ranged.size != size:
            raise scope.two_sizes(item, f"index {ranged.name}", ranged.size, size)
        subscripts.append(subscript)
    return array.at(*subscripts)


def _call(name: Token, parts: list[Syntax], scope: Scope) -> Expr:
    if name in REDUCTIONS:
        if len(parts) < 2:
            raise scope.source.error(name, f"{name} takes its indices, then its body", f"Write {name}(i, x[i]).")
        sizes = binders(parts[:-1], scope)
        inner = scope.bind(sizes, parts[-1:])
        return REDUCTIONS[name](written(parts[-1], inner), *(inner.indices[each] for each in sizes), evaluate=False)
    if name not in CALLABLE:
        raise scope.unknown_function(name)
    arity = FUNCTIONS[name][1] if name in FUNCTIONS else SPECIAL_FORMS[name]
    if len(parts) != arity:
        hint = f"To reduce over an index, use a{name}." if name in ("max", "min") else ""
        raise scope.source.error(name, f"{name} takes {arity} argument{'s' * (arity > 1)}, not {len(parts)}", hint)
    first = bare_name(parts[0])
    if name in ("max", "min") and first and first not in scope.indices and not scope.means_a_value(first):
        raise scope.source.error(name, f"{name} compares two values", f"To reduce over an index, use a{name}.")
    if name in ("diff", "expect") and not scope.in_claim:
        raise scope.source.error(name, f"{name} can be used only in a claim")
    if name == "where":
        value, otherwise = written(parts[1], scope), written(parts[2], scope)
        for test in reversed(tests(parts[0], scope)):
            value = Where(test, value, otherwise, evaluate=False)
            # Each link of a chained test repeats the other branch.
            if next(islice(sympy.preorder_traversal(value), 2 * MAX_STATEMENT_TOKENS, None), None) is not None:
                raise scope.source.error(name, "this where is too large", SPLIT_HINT)
        return value
    args = [written(part, scope, subscript=name == "delta") for part in parts]
    if name == "sqrt":
        return sympy.Pow(args[0], S.Half, evaluate=False)
    if name == "delta" and not all(is_integral(evaluated(arg, parts[0], scope)) for arg in args):
        raise scope.source.error(name, "delta compares indices", "For values, write where(a == b, 1, 0).")
    if name == "diff":
        target = scope.arrays[args[1].name] if isinstance(args[1], Element) else None
        if target is None or (isinstance(target, Argument) and target.kind != "input"):
            raise scope.source.error(parts[1], "diff needs an entry of an input or of a definition here")
    special = {"delta": Delta, "stop": Stop, "surrogate": Surrogate, "diff": Diff, "expect": Expect}
    return (special[name] if name in special else FUNCTIONS[name][0])(*args, evaluate=False)
