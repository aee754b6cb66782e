"""What the names in a statement mean, and the size that each index takes."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

from lark import Token, Tree
from sympy import Expr

from ...errors import FormulaError
from ..builder.expressions import CALLABLE, OF_MATRICES, REDUCTIONS, require_rank, usage
from ..builder.formulas import RESERVED
from ..formula import Argument, Array
from ..nodes import BATCH, Index
from ..notation import show
from .hints import RECIPES, for_function, suggestion
from .syntax import Source, Syntax

Shapes = Mapping[str, Sequence[Expr | None]]


@dataclass(frozen=True)
class Scope:
    source: Source
    arrays: Mapping[str, Array]
    symbols: Mapping[str, Expr]
    """Sizes and constants."""
    size_of: "Callable[[Syntax, Scope], Expr]"
    """Reads a stated size."""
    elsewhere: Mapping[str, str] = field(default_factory=dict)
    """For names that the file has, why they may be unknown here."""
    indices: Mapping[str, Index] = field(default_factory=dict)
    stated: frozenset[str] = frozenset()
    """The indices whose size was stated. These alone may cover part of an axis."""
    entries: Mapping[str, Expr] = field(default_factory=dict)
    """In an assumption: the entry that the bare name of an array stands for."""
    in_claim: bool = False
    takes_ranges: bool = False
    """Whether a subscript may state its range, as in a claim, a let or an assumption."""

    def means_a_value(self, name: str) -> bool:
        """Whether the bare name is taken. An index may share the name of an array, which never stands bare."""
        array = self.arrays.get(name)
        return name in self.symbols or name in RESERVED or (array is not None and not array.sizes)

    def bind(
        self,
        sizes: Mapping[Token, Expr | None],
        bodies: Iterable[Syntax],
        stepped: Mapping[str, Expr | None] | None = None,
    ) -> "Scope":
        """Add indices. One without a stated size takes it from where it is a subscript in the bodies, or `stepped`."""
        bodies = list(bodies)
        indices = {name: index for name, index in self.indices.items() if name not in sizes}
        unsized = []
        for name, stated in sizes.items():
            if self.means_a_value(name):
                raise self.source.error(name, f"{name} is taken, and cannot be an index")
            size = stated if stated is not None else self._subscript_size(name, bodies)
            size = (stepped or {}).get(name) if size is None else size
            if size is None:
                unsized.append(name)
            else:
                indices[str(name)] = Index(str(name), size)
        for name in unsized:
            size = replace(self, indices=indices)._partner_size(name, bodies)
            if size is None:
                self._explain_entries(name, bodies, {*sizes, *indices})
                raise self.unsized(name)
            indices[str(name)] = Index(str(name), size)
        explicit = {str(name) for name, size in sizes.items() if size is not None}
        return replace(self, indices=indices, stated=self.stated.difference(sizes) | explicit)

    def _explain_entries(self, name: str, bodies: list[Syntax], bound: set[str]) -> None:
        """An index usually lacks a size because of a slip in the body, which is the better thing to report."""
        nodes = list(visible(name, bodies))
        bound = bound | {str(part.children[0]) for node in nodes if is_reduction(node) for part in subtrees(node)[:-1]}
        for node in filter(is_reduction, nodes):
            self.require_binders(node, bound)
        for node in nodes:
            if node.data == "call" and node.children[0] not in CALLABLE:
                raise self.unknown_function(leading_token(node))
            if (word := bare_name(node)) and word not in bound and self._run_together(word):
                raise self.unknown(word)
            if node.data == "name" and node.children[0] in self.arrays and node.children[0] not in bound:
                self.require_rank(leading_token(node), 0)
            if node.data == "entry":
                subscripts = flattened(node.children)
                self.require_rank(leading_token(node), len(subscripts))
                for subscript in filter(None, map(bare_name, subscripts)):
                    if subscript not in bound and not self.means_a_value(subscript):
                        raise self.unbound(subscript, [*self.indices, name])

    def require_binders(self, call: Syntax, indices: Collection[str]) -> None:
        """That a reduction starts with indices, whose ranges do not depend on these."""
        name, heads = leading_token(call), subtrees(call)[:-1]
        is_matrix = REDUCTIONS[name] in OF_MATRICES
        if not heads or (is_matrix and len(heads) != 2) or heads[0].data == "entry":
            takes = "the indices of a row and a column, then the entry" if is_matrix else "its indices, then its body"
            raise self.source.error(name, f"{name} takes {takes}", f"Write {usage(name)}.")
        for head in (each for each in heads if each.data in ("binder", "comparison")):
            names = {leading_token(each) for each in head.find_data("name")} - self.symbols.keys()
            if head.data == "comparison" or not names.isdisjoint(indices):
                hint = f"Put the test in the body: {RECIPES['cumprod' if name == 'prod' else 'cumsum']}."
                raise self.source.error(head, "a range takes no test, and cannot depend on an index", hint)

    def require_rank(self, name: Token, given: int) -> None:
        if name not in self.arrays and name not in self.symbols and name not in self.indices:
            raise self.unknown(name)
        with self.source.blaming(name):
            require_rank(name, len(self.arrays[name].sizes) if name in self.arrays else 0, given)

    def _subscript_size(self, name: str, bodies: list[Syntax]) -> Expr | None:
        if name == BATCH.name and any(BATCH in array.sizes for array in self.arrays.values()):
            return BATCH
        return self.size_as_subscript(name, bodies, {label: array.sizes for label, array in self.arrays.items()})

    def size_as_subscript(self, name: str, bodies: Iterable[Syntax], shapes: Shapes) -> Expr | None:
        """That of the first axis of known size on which the index is a whole subscript."""
        for node in filter(is_read, visible(name, bodies)):
            for axis, subscript in enumerate(subscripts_of(node)):
                if bare_name(subscript) != name:
                    continue
                is_entry = node.data == "entry"
                sizes = shapes.get(leading_token(node), ()) if is_entry else [self.side(subtrees(node)[0], shapes)] * 2
                if axis < len(sizes) and sizes[axis] is not None:
                    return sizes[axis]
        return None

    def side(self, call: Syntax, shapes: Shapes | None = None) -> Expr | None:
        """The size of the square matrix in a `logdet` or an `inv`, if either of its indices shows it."""
        *binders, body = subtrees(call)
        for binder in binders:
            if binder.data == "binder":
                return self.size_of(subtrees(binder)[0], self)
            name = str(binder.children[0])
            size = (
                self._subscript_size(name, [body]) if shapes is None else self.size_as_subscript(name, [body], shapes)
            )
            if size is not None:
                return size
        return None

    def _partner_size(self, name: str, bodies: list[Syntax]) -> Expr | None:
        """The size of what the index is compared with, where that leaves no doubt.

        The c of `delta(c, target[n])` runs over the classes, and the i of `where(j <= i, ...)` as far as j.
        """
        nodes = list(visible(name, bodies))
        subscripts = [part for node in filter(is_read, nodes) for part in subscripts_of(node)]
        if any(bare_name(inner) == name for inner in visible(name, subscripts)):
            return None
        sizes = set()
        for node in nodes:
            is_delta = node.data == "call" and node.children[0] == "delta"
            sides = subtrees(node) if is_delta or node.data == "comparison" else []
            if any(bare_name(side) == name for side in sides):
                sizes |= {self._range_of(side, node, nodes) for side in sides if bare_name(side) != name}
        sizes.discard(None)
        return sizes.pop() if len(sizes) == 1 else None

    def _range_of(self, side: Syntax, within: Syntax, nodes: list[Syntax]) -> Expr | None:
        name = str(side.children[0])
        if side.data == "name":
            for reduction in filter(is_reduction, reversed(nodes)):
                *binders, body = subtrees(reduction)
                binds = any(binder.children[0] == name for binder in binders)
                if binds and any(node is within for node in body.iter_subtrees()):
                    return self._subscript_size(name, [body])
            if name in self.indices:
                return self.indices[name].size
        array = self.arrays.get(name) if side.data in ("entry", "name") else None
        return array.choices.size if isinstance(array, Argument) and array.choices is not None else None

    def unsized(self, name: Token) -> FormulaError:
        hint = f"Use it as a whole subscript, or state its size where it is introduced: {name} in N."
        return self.source.error(name, f"index {name} has no size", hint)

    def unbound(self, name: Token, known: Iterable[str]) -> FormulaError:
        known = list(dict.fromkeys(known))
        hint = f"Indices in scope: {', '.join(known)}." if known else "No index is in scope."
        return self.source.error(name, f"index {name} is not bound", f"{hint} {suggestion(name, known)}".strip())

    def unknown_function(self, name: Token) -> FormulaError:
        hint = f"Subscripts go in square brackets: {name}[i]." if name in self.arrays else for_function(name)
        return self.source.error(name, f"unknown function {name}", hint)

    def unknown(self, name: Token) -> FormulaError:
        if name in self.elsewhere:
            return self.source.error(name, f"unknown name {name}: {self.elsewhere[name]}")
        if name in CALLABLE:
            return self.source.error(name, f"{name} is a function", f"Call it: {name}(...).")
        if entry := self._run_together(name):
            return self.source.error(name, f"unknown name {name}", f"Subscripts go in square brackets: {entry}.")
        if name == "e":
            return self.source.error(name, "unknown name e", "A power of Euler's number is written exp(x).")
        if name in ("inf", "oo"):
            hint = "To mask a softmax, write where(test, exp(s[i]), 0), or use a number such as -1e30."
            return self.source.error(name, "a formula has no infinity", hint)
        if name.startswith("d") and name[1:] in self.arrays:
            why = f"{name[1:]} has no gradient" if self.in_claim else "a gradient can be named only in a claim"
            return self.source.error(name, f"unknown name {name}: {why}")
        hint = suggestion(name, [*self.arrays, *self.symbols, *self.indices, "pi"])
        return self.source.error(name, f"unknown name {name}", hint or "A name must be declared before it is used.")

    def _run_together(self, name: str) -> str | None:
        """The entry that an unknown `x_ij` stands for."""
        label, _, letters = name.rpartition("_")
        is_entry = label in self.arrays and 0 < len(letters) == len(self.arrays[label].sizes)
        is_known = name in self.arrays or name in self.symbols or name in self.elsewhere
        return f"{label}[{', '.join(letters)}]" if is_entry and not is_known else None

    def two_sizes(self, at: Syntax, what: str, first: Expr, second: Expr) -> FormulaError:
        hint = "If it is meant to cover a part of this axis, state its size where it is introduced: i in N."
        sizes = ["..." if size == BATCH else show(size) for size in (first, second)]
        return self.source.error(at, f"{what} has two sizes: {sizes[0]}, and here {sizes[1]}", hint)


def subtrees(node: Syntax) -> list[Syntax]:
    return [child for child in node.children if isinstance(child, Tree)]


def leading_token(node: Syntax) -> Token:
    token = node.children[0]
    assert isinstance(token, Token)
    return token


def bare_name(node: Syntax) -> Token | None:
    return leading_token(node) if node.data == "name" else None


def flattened(items: Iterable[Syntax | Token]) -> list[Syntax]:
    """Subscripts or sizes, with the brackets of split axes removed."""
    trees = [item for item in items if isinstance(item, Tree)]
    return [part for item in trees for part in (flattened(item.children) if item.data == "group" else [item])]


def is_read(node: Syntax) -> bool:
    """Whether it is an entry of an array or of an inverse."""
    return node.data in ("entry", "picked")


def subscripts_of(read: Syntax) -> list[Syntax]:
    return flattened(read.children[1:])


def is_reduction(node: Syntax) -> bool:
    return node.data == "call" and node.children[0] in REDUCTIONS


def visible(name: str, nodes: Iterable[Syntax]) -> Iterator[Syntax]:
    """Every node in which `name` is not bound anew."""
    for node in nodes:
        children = subtrees(node)
        if not (is_reduction(node) and any(binder.children[0] == name for binder in children[:-1])):
            yield node
            yield from visible(name, children)
