"""Syntax trees to SymPy expressions, as written. Nothing here runs the user's text."""

import math
from collections.abc import Iterable
from itertools import islice, pairwise

import sympy
from lark import Token
from sympy import Expr, S

from ..builder.expressions import (
    CALLABLE,
    FORMS,
    FUNCTIONS,
    REDUCTIONS,
    SPLIT_HINT,
    as_size,
    as_subscript,
    require_arity,
    require_distinct,
    require_valid_form,
    value_of,
)
from ..nodes import BATCH, Compare, Element, Index, Literal, Where, compare
from .scope import Scope, bare_name, flattened, leading_token, subtrees
from .syntax import MAX_STATEMENT_TOKENS, Syntax

MAX_NUMBER_LENGTH = 100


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
        case "binder" if subscript and scope.in_claim:
            return _ranged(node, scope)
    raise scope.source.error(node, "expected an expression here")


def checked(node: Syntax, scope: Scope) -> Expr:
    """As `written`, once its numbers are found to be within the limits."""
    with scope.source.blaming(node):
        value_of(expr := written(node, scope))
    return expr


def size_of(node: Syntax, scope: Scope) -> Expr:
    with scope.source.blaming(node):
        return BATCH if bare_name(node) == BATCH.name else as_size(written(node, scope))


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
        with scope.source.blaming(name):
            require_distinct([*sizes, name])
        sizes[name] = size_of(subtrees(item)[0], scope) if item.data == "binder" else None
    return sizes


def _ranged(binder: Syntax, scope: Scope) -> Index:
    """A subscript of a claim that states its range: `x[i in N - 1]`."""
    name, size = leading_token(binder), size_of(subtrees(binder)[0], scope)
    if name not in scope.indices:
        raise scope.unbound(name, scope.indices)
    if scope.indices[name].size != size:
        raise scope.two_sizes(binder, f"index {name}", scope.indices[name].size, size)
    return scope.indices[name]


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
        with scope.source.blaming(item):
            subscript = as_subscript(written(item, scope, subscript=True))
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
    with scope.source.blaming(name):
        require_arity(name, len(parts))
    first = bare_name(parts[0])
    if name in ("max", "min") and first and first not in scope.indices and not scope.means_a_value(first):
        raise scope.source.error(name, f"{name} compares two values", f"To reduce over an index, use a{name}.")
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
    call = (FUNCTIONS | FORMS)[name](*args, evaluate=False)
    with scope.source.blaming(parts[1] if name == "diff" and scope.in_claim else name):
        require_valid_form(call, scope.arrays, in_claim=scope.in_claim)
    return call
