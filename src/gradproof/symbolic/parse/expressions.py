"""Syntax trees to SymPy expressions, as written. Nothing here runs the user's text."""

import math
from collections.abc import Iterable
from dataclasses import replace
from itertools import pairwise

import sympy
from lark import Token
from sympy import Expr, S

from ..builder.expressions import (
    CALLABLE,
    FORMS,
    FUNCTIONS,
    OF_MATRICES,
    REDUCTIONS,
    SPLIT_HINT,
    Invalid,
    as_size,
    as_subscript,
    is_too_large,
    require_arity,
    require_distinct,
    require_rank,
    require_square,
    require_valid_form,
    usage,
    value_of,
)
from ..indices import free_indices, is_subscript, renaming, symbol_names
from ..junctions import Junction, Test, nested
from ..nodes import BATCH, Element, Index, Inverse, Literal, Picked, compare
from ..subscripts import floored
from .scope import Scope, bare_name, flattened, leading_token, subscripts_of, subtrees, visible
from .syntax import Syntax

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
            return _call(node, scope)
        case "picked":
            return _inverse(parts[0], subscripts_of(node), scope)
        case "signed":
            return _signed(operators[0], part(parts[0]))
        case "power":
            return sympy.Pow(*map(part, parts), evaluate=False)
        case "sum":
            return sympy.Add(part(parts[0]), *map(_signed, operators, map(part, parts[1:])), evaluate=False)
        case "product":
            return sympy.Mul(part(parts[0]), *map(_inverted, operators, map(part, parts[1:])), evaluate=False)
        case "comparison" | "both" | "either":
            raise scope.source.error(
                operators[0] if operators else node, "a comparison is not a value", "Write where(a < b, 1, 0)."
            )
        case "binder" if subscript and scope.takes_ranges:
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


def test_of(node: Syntax, scope: Scope) -> Test:
    """As written. `a < x <= b` is two comparisons."""
    if node.data in ("both", "either"):
        return Junction("and" if node.data == "both" else "or", tuple(test_of(each, scope) for each in subtrees(node)))
    if node.data != "comparison":
        raise scope.source.error(node, "expected a comparison here, such as x[i] > 0")
    sides = pairwise(written(side, scope) for side in subtrees(node))
    links = zip(node.children[1::2], sides, strict=True)
    return Junction("and", tuple(compare(a, str(symbol), b) for symbol, (a, b) in links))


def choice(test: Test, taken: Expr, otherwise: Expr) -> Expr:
    """Each comparison after the first repeats a branch, and nests one deeper."""
    if is_too_large(value := nested(test, taken, otherwise)):
        raise Invalid("this where is too large", SPLIT_HINT)
    return value


def binders(items: Iterable[Syntax], scope: Scope) -> dict[Token, Expr | None]:
    """The indices that a reduction or a definition introduces, with their sizes where stated."""
    sizes: dict[Token, Expr | None] = {}
    for item in items:
        if item.data not in ("name", "binder"):
            hint = "A definition gives all its entries at once, as in h[t] = where(t > 0, h[t - 1], 0) + x[t]."
            raise scope.source.error(
                item, "expected the name of an index here", hint * (item.data in ("number", "sum"))
            )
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
    return array.at(*_subscripts(items, array.sizes, scope))


def _subscripts(items: Iterable[Syntax], sizes: Iterable[Expr], scope: Scope) -> list[Expr]:
    subscripts = []
    for item, size in zip(items, sizes, strict=True):
        with scope.source.blaming(item):
            subscript = as_subscript(floored(value_of(written(item, scope, subscript=True)), scope.arrays))
        ranged = subscript.choices if isinstance(subscript, Element) else subscript
        inferred = bare_name(item) in scope.indices.keys() - scope.stated
        if (inferred or isinstance(subscript, Element)) and ranged is not None and ranged.size != size:
            raise scope.two_sizes(item, f"index {bare_name(item) or ranged.name}", ranged.size, size)
        subscripts.append(subscript)
    return subscripts


def _bound(call: Syntax, scope: Scope) -> tuple[list[Token], Scope]:
    """The indices of a reduction, and the scope of its body."""
    name, (*heads, body) = leading_token(call), subtrees(call)
    is_matrix = REDUCTIONS[name] in OF_MATRICES
    scope.require_binders(call, scope.indices)
    sizes = binders(heads, scope)
    inner = scope.bind(sizes, [body], dict.fromkeys(sizes, scope.side(call)) if is_matrix else None)
    if is_matrix:
        with scope.source.blaming(name):
            require_square(name, [inner.indices[each] for each in sizes])
    return list(sizes), inner


def _inverse(call: Syntax, items: list[Syntax], scope: Scope) -> Expr:
    name = leading_token(call)
    if name not in CALLABLE:
        raise scope.unknown_function(name)
    if REDUCTIONS.get(name) is not Inverse:
        raise scope.source.error(name, f"{name}(...) is one number, and takes no subscripts", "Put them inside it.")
    names, inner = _bound(call, scope)
    with scope.source.blaming(name):
        require_rank("inv(...)", 2, len(items))
    indices = [inner.indices[each] for each in names]
    subscripts = _subscripts(items, [index.size for index in indices], scope)
    # In inv(i, j, A[i, j])[i, j], the subscripts are not the bound indices.
    taken = [*scope.arrays, *scope.symbols, *scope.elsewhere, *symbol_names(*inner.indices.values())]
    taken += map(str, call.scan_values(lambda token: True))
    renamed = renaming(indices, {index.name for index in free_indices(sympy.Tuple(*subscripts))}, taken)
    inner = replace(
        inner, indices={word: renamed.get(i, i) if word in names else i for word, i in inner.indices.items()}
    )
    return Inverse(Picked(written(subtrees(call)[-1], inner), *subscripts), *(inner.indices[each] for each in names))


def _call(node: Syntax, scope: Scope) -> Expr:
    name, parts = leading_token(node), subtrees(node)
    if name in REDUCTIONS:
        names, inner = _bound(node, scope)
        if REDUCTIONS[name] is Inverse:
            raise scope.source.error(name, "inv gives a matrix, which needs subscripts", f"Write {usage(name)}.")
        return REDUCTIONS[name](written(parts[-1], inner), *(inner.indices[each] for each in names), evaluate=False)
    if name not in CALLABLE:
        raise scope.unknown_function(name)
    with scope.source.blaming(name):
        require_arity(name, len(parts))
    if name in ("max", "min"):
        _doubt_reduction(name, parts, scope)
    if name == "where":
        taken, otherwise = written(parts[1], scope), written(parts[2], scope)
        with scope.source.blaming(name):
            return choice(test_of(parts[0], scope), taken, otherwise)
    args = [written(part, scope, subscript=name == "delta") for part in parts]
    if name == "sqrt":
        return sympy.Pow(args[0], S.Half, evaluate=False)
    with scope.source.blaming(parts[1] if name == "diff" and scope.in_claim else name):
        if name == "delta":
            args = [arg if is_subscript(value_of(arg)) else floored(value_of(arg), scope.arrays) for arg in args]
        call = (FUNCTIONS | FORMS)[name](*args, evaluate=False)
        require_valid_form(call, scope.arrays, in_claim=scope.in_claim)
    return call


def _doubt_reduction(name: Token, parts: list[Syntax], scope: Scope) -> None:
    """`max(i, x[i])` looks like `sum(i, x[i])`, but compares the number i with a value."""
    index, hint = bare_name(parts[0]), f"To reduce over an index, use a{name}."
    if index is None or scope.means_a_value(index):
        return
    if index not in scope.indices:
        raise scope.source.error(name, f"{name} compares two values", hint)
    reads_values = any(
        index in map(bare_name, subscripts_of(node))
        and not getattr(scope.arrays.get(leading_token(node)), "choices", None)
        for node in visible(index, parts[1:])
        if node.data == "entry"
    )
    if reads_values:
        doubt = f"{name} compares the number {index} with a value. {hint} If this is meant, put {index} second."
        scope.source.warn(name, doubt)
