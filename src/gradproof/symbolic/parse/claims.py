"""Claims and lets, in a formula's text or on their own."""

from dataclasses import replace

from lark import Token
from sympy import Expr

from ..builder import Builder
from ..formula import Claim, Formula, Let
from .expressions import binders, checked, size_of
from .scope import Scope, bare_name, flattened, is_read, is_reduction, leading_token, subscripts_of, subtrees
from .syntax import Source, Syntax, statements


def parse_claim(text: str, formula: Formula) -> Claim:
    """Read `left = right` about a formula, with or without the word `claim`. Lines with lets may come first."""
    source, builder = Source("<claim>", text.strip()), Builder.about(formula)
    found, scope = statements(source, claims_only=True), Scope(source, builder.arrays, builder.symbols, size_of)
    claims = [each for each in found if each.data == "claim"]
    if len(claims) != 1:
        raise source.error(claims[1] if claims else Token("NAME", ""), "expected a single claim")
    for let in (each for each in found if each.data == "let"):
        read_let(let, scope, builder)
    return read_claim(claims[0], scope, builder)


def read_let(node: Syntax, scope: Scope, builder: Builder) -> Let:
    head, body = subtrees(node)
    scope = replace(scope, arrays=builder.claimable, in_claim=True, takes_ranges=True)
    sizes = binders(flattened(head.children), scope)
    scope = scope.bind(sizes, [body])
    with scope.source.blaming(head):
        return builder.let(str(leading_token(head)), [scope.indices[each] for each in sizes], checked(body, scope))


def read_claim(node: Syntax, scope: Scope, builder: Builder) -> Claim:
    sides = subtrees(node)
    for side in sides:
        _require_value(side, scope.source)
    scope = bind_free_indices(sides, replace(scope, arrays=builder.claimable, in_claim=True))
    with scope.source.blaming(node):
        return builder.chain([checked(side, scope) for side in sides], scope.source.place_of(node))


def _require_value(side: Syntax, source: Source) -> None:
    if side.data in ("both", "either"):
        raise source.error(side, "a claim is one equation", "Give each its own claim line.")
    if side.data == "comparison":
        symbol = side.children[1]
        if symbol == "==":
            raise source.error(symbol, "a claim takes a single =")
        hint = f"To claim that a test always holds, write where(a {symbol} b, 1, 0) = 1."
        raise source.error(symbol, "a claim is an equation, and cannot be an inequality", hint)


def bind_free_indices(nodes: list[Syntax], scope: Scope) -> Scope:
    """In claims and assumptions, a subscript that nothing binds stands for all its values."""
    free: dict[Token, Expr | None] = {}

    def visit(node: Syntax, bound: set[str]) -> None:
        parts = subtrees(node)
        if is_reduction(node):
            bound = bound | {str(part.children[0]) for part in parts[:-1]}
        if is_read(node) or (node.data == "call" and node.children[0] == "delta"):
            for item in subscripts_of(node):
                name = leading_token(item) if item.data == "binder" else bare_name(item)
                if name and name not in bound and not scope.means_a_value(name) and free.get(name) is None:
                    free.update(binders([item], scope))
        for part in parts:
            visit(part, bound)

    for node in nodes:
        visit(node, set())
    return replace(scope.bind(free, nodes), takes_ranges=True)
