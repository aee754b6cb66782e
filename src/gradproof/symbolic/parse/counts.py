"""Which constants are whole numbers. That must be known before the statements that use them are read."""

from collections.abc import Iterator, Sequence

from ..functions import RULES
from .scope import bare_name, is_read, leading_token, subscripts_of, subtrees
from .syntax import Syntax

_KEEP_WHOLE = {rule.name for rule in RULES.values() if rule.scales}


def size_names(statements: Sequence[Syntax]) -> tuple[set[str], set[str]]:
    """The names in sizes and subscripts; and apart from those, the ones under a floor of indices in a subscript.

    Under such a floor a constant may be a real number too. Beside a value it always is one.
    """
    heads = [head for each in statements if each.data != "index_list" for head in each.find_data("head")]
    arrays = {str(leading_token(head)) for head in heads if subtrees(head)}
    scalars = {name: name.line or 0 for name in map(leading_token, heads) if name not in arrays}
    whole: set[str] = set()
    floored: set[str] = set()

    def reads_values(node: Syntax, statement: Syntax) -> bool:
        # In a definition, an index may have the name of a scalar further down.
        below = {name for name, line in scalars.items() if statement.data == "definition" and line > node.meta.line}
        entries = (leading_token(entry) for entry in node.find_data("entry"))
        return not arrays.isdisjoint(entries) or not (scalars.keys() - below).isdisjoint(_names(node))

    def visit(part: Syntax, statement: Syntax) -> None:
        if part.data == "call" and part.children[0] not in _KEEP_WHOLE:
            floored.update(() if reads_values(part, statement) else _names(part))
        elif name := bare_name(part):
            whole.add(str(name))
        else:
            for child in subtrees(part):
                visit(child, statement)

    for statement in statements:
        if statement.data in ("declaration", "index_list"):
            whole.update(_names(statement))
        for node in statement.iter_subtrees():
            if node.data == "binder":
                whole.update(_names(node))
            for subscript in subscripts_of(node) if is_read(node) else ():
                visit(subscript, statement)
    return whole, floored


def _names(node: Syntax) -> Iterator[str]:
    return (str(leading_token(name)) for name in node.find_data("name"))
