"""The definitions that are read before their own statement ends, as those of a recurrence are, and their sizes."""

from collections.abc import Sequence

from sympy import Expr
from sympy.utilities.iterables import strongly_connected_components

from .expressions import binders
from .scope import Scope, Shapes, bare_name, flattened, leading_token, subtrees, visible
from .syntax import Syntax


def read_ahead(definitions: Sequence[Syntax]) -> dict[str, Syntax]:
    """The head of each that is read on a circle, or at another step, before it is defined."""
    heads = {str(leading_token(subtrees(each)[0])): subtrees(each)[0] for each in definitions}
    names = list(heads)
    reads = [
        (names.index(leading_token(head)), names.index(leading_token(entry)), entry)
        for head, body in map(subtrees, definitions)
        for entry in body.find_data("entry")
        if leading_token(entry) in heads
    ]
    if not (early := [(reader, read, entry) for reader, read, entry in reads if read >= reader]):
        return {}
    circles = strongly_connected_components((list(range(len(names))), [(reader, read) for reader, read, _ in reads]))
    return {
        names[read]: heads[names[read]]
        for reader, read, entry in early
        if any({reader, read} <= set(circle) for circle in circles) or any(map(_stepped, flattened(entry.children)))
    }


def head_sizes(definitions: Sequence[Syntax], scope: Scope) -> dict[str, dict[str, Expr | None]]:
    """The size of each index of each head, as far as it follows. Here sizes also pass from a later definition."""
    parts = {str(leading_token(head)): (head, body) for head, body in map(subtrees, reversed(definitions))}
    found = {
        name: {str(index): size for index, size in binders(flattened(head.children), scope).items()}
        for name, (head, _) in reversed(parts.items())
    }

    def settle(*, by_steps: bool) -> bool:
        shapes: dict[str, Sequence[Expr | None]] = {name: array.sizes for name, array in scope.arrays.items()}
        shapes |= {name: list(sizes.values()) for name, sizes in found.items() if name not in shapes}
        is_changed = False
        for name, sizes in found.items():
            for index in [index for index, size in sizes.items() if size is None]:
                body = parts[name][1]
                if by_steps:
                    sizes[index] = _size_as_step(index, body, {each: shapes[each] for each in found})
                else:
                    sizes[index] = scope.size_as_subscript(index, [body], shapes)
                is_changed |= sizes[index] is not None
        return is_changed

    while settle(by_steps=False) or settle(by_steps=True):
        pass
    return found


def _size_as_step(index: str, body: Syntax, shapes: Shapes) -> Expr | None:
    """That of an axis along which the index steps."""
    for entry in (node for node in visible(index, [body]) if node.data == "entry"):
        for subscript, size in zip(flattened(entry.children), shapes.get(leading_token(entry), ()), strict=False):
            if _stepped(subscript) == index and size is not None:
                return size
    return None


def _stepped(subscript: Syntax) -> str | None:
    """The t of `t - 1` or `1 + t`."""
    parts = [part for part in subtrees(subscript) if part.data != "number"] if subscript.data == "sum" else []
    return bare_name(parts[0]) if len(parts) == 1 else None
