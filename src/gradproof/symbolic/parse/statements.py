"""Statements to calls of the builder."""

from collections.abc import Collection
from dataclasses import replace
from typing import cast

from lark import Token
from sympy import Expr, S

from ...errors import FormulaError
from ..builder import Builder, Invalid
from ..builder.expressions import value_of
from ..formula import Argument, Constant, Definition, Formula, Item, Kind, Passage
from ..indices import fresh_index, symbol_names
from ..junctions import parts_joined_by
from ..nodes import BATCH, Compare, Index, compare
from .ahead import head_sizes, read_ahead
from .claims import bind_free_indices, read_claim, read_let
from .counts import size_names
from .expressions import binders, checked, choice, size_of, test_of
from .scope import Scope, flattened, leading_token, subtrees
from .syntax import Source, Syntax, statements


def parse(text: str, name: str = "formula", file: str = "<formula>", zeros: Collection[str] = ()) -> Formula:
    """Read a formula, or raise `FormulaError`. The size constants named in `zeros` are read with a default of 0."""
    return _Reader(Source(file, text), name, zeros).read()


def _axes(head: Syntax) -> tuple[int, ...]:
    return tuple(len(flattened([item])) for item in subtrees(head))


class _Reader:
    def __init__(self, source: Source, name: str, zeros: Collection[str]) -> None:
        self.source, self.zeros = source, zeros
        self.statements = statements(source)
        self.builder = Builder(name)
        self.declared: dict[str, Token] = {}
        self.scope = Scope(source, self.builder.arrays, self.builder.symbols, size_of, self._elsewhere())
        self.size_names, self.floored_names = size_names(self.statements)
        self.definitions = [each for each in self.statements if each.data == "definition"]
        self.ahead = read_ahead(self.definitions)
        self.head_sizes: dict[str, dict[str, Expr | None]] = {}

    def read(self) -> Formula:
        # Constants come first, since one may be a size, and claims last, since they may name anything.
        stages = {"constants": 0, "declaration": 1, "index_list": 1, "definition": 1}
        stages |= {"assumptions": 3, "let": 4, "claim": 5}
        stages["definition"] += bool(self.ahead)  # Its sizes may come from any argument.
        read = {}
        for n, statement in sorted(enumerate(self.statements), key=lambda each: stages[each[1].data]):
            with self.source.blaming(statement):
                read[n] = tuple(self._statement(statement))
        try:
            return self.builder.formula(self._passages(read))
        except Invalid as invalid:
            end = self.source.place(self.statements[-1].meta.end_line if self.statements else 1, 1)
            place = self.source.place_of(self.declared[invalid.about]) if invalid.about else end
            raise FormulaError(invalid.cause, place, invalid.hint) from None

    def _statement(self, node: Syntax) -> list[Item]:
        parts = subtrees(node)
        match node.data:
            case "constants":
                return [self._constant(part) for part in parts]
            case "declaration":
                return [self._argument(head, cast(Kind, str(node.children[0]))) for head in parts]
            case "index_list":
                return [argument for part in parts for argument in self._index_arguments(subtrees(part))]
            case "assumptions":
                return [test for part in parts for test in self._assumption(part)]
            case "definition":
                return [self._definition(parts[0], parts[1], is_output=node.children[0] is not None)]
            case "let":
                self._declare(leading_token(parts[0]))
                return [read_let(node, self.scope, self.builder)]
        return [read_claim(node, self.scope, self.builder)]

    def _elsewhere(self) -> dict[str, str]:
        found = {}
        for statement in reversed(self.statements):
            for name in map(leading_token, statement.find_data("head")):
                is_let = statement.data == "let"
                what = "a let, which only claims and later lets can read" if is_let else "not defined before this"
                found[str(name)] = f"it is {what}; see line {name.line}"
        return found

    def _declare(self, name: Token) -> str:
        if name in self.declared:
            hint = f"The first is on line {self.declared[name].line}."
            raise self.source.error(name, f"{name} is defined twice", hint)
        with self.source.blaming(name):
            if name not in self.ahead or name not in self.head_sizes:
                self.builder.require_new(name)
        self.declared[str(name)] = name
        return str(name)

    def _constant(self, node: Syntax) -> Constant:
        name = self._declare(leading_token(node))
        with self.source.blaming(node):
            default = S.Zero if name in self.zeros else value_of(checked(subtrees(node)[0], self.scope))
            is_count = name in self.floored_names and default.is_Integer and default >= 0
            return self.builder.constant(name, default, is_size=name in self.size_names or bool(is_count))

    def _size(self, node: Syntax) -> Expr:
        """A size in a declaration, which introduces the names that are new."""
        for name in map(leading_token, node.find_data("name")):
            if name not in self.builder.symbols and name != BATCH.name:
                self.builder.size(self._declare(name))
        return size_of(node, self.scope)

    def _argument(self, head: Syntax, kind: Kind, limit: Expr | None = None, sentinel: int | None = None) -> Argument:
        name = self._declare(leading_token(head))
        sizes = [self._size(size) for size in flattened(head.children)]
        with self.source.blaming(head):
            return self.builder.argument(name, sizes, kind, axes=_axes(head), limit=limit, sentinel=sentinel)

    def _index_arguments(self, parts: list[Syntax]) -> list[Argument]:
        heads = [part for part in parts if part.data == "head"]
        limit, *rest = parts[len(heads) :]
        size, sentinel = self._size(limit), value_of(checked(rest[0], self.scope)) if rest else None
        if sentinel is not None and not sentinel.is_Integer:
            raise self.source.error(rest[0], "the sentinel must be a whole number")
        return [self._argument(head, "index", size, None if sentinel is None else int(sentinel)) for head in heads]

    def _assumption(self, node: Syntax) -> list[Compare]:
        whole = [leading_token(name) for name in node.find_data("name")]
        scope = bind_free_indices([node], self.scope)
        # `assume x > 0` speaks of every entry of x. Arrays of one shape are compared entry by entry.
        entries: dict[str, Expr] = {}
        indices: dict[tuple[int, Expr], Expr] = {}
        for name in whole:
            if (array := scope.arrays.get(name)) and name not in scope.indices:
                for axis, size in enumerate(array.sizes):
                    taken = {*self.declared, *whole, *symbol_names(*indices.values())}
                    indices.setdefault((axis, size), fresh_index(size, taken))
                entries[name] = array.at(*(indices[each] for each in enumerate(array.sizes)))
        with self.source.blaming(node):
            tests = parts_joined_by("and", test_of(node, replace(scope, entries=entries)))
            return [
                self.builder.assume(test if isinstance(test, Compare) else compare(choice(test, S.One, S.Zero), ">", 0))
                for test in tests
            ]

    def _definition(self, head: Syntax, body: Syntax, is_output: bool) -> Definition:
        if self.ahead and not self.head_sizes:
            self._announce()
        name = self._declare(leading_token(head))
        sizes = binders(flattened(head.children), self.scope)
        scope = self.scope.bind(sizes, [body], self.head_sizes.get(name, {}))
        indices, as_written = [scope.indices[index] for index in sizes], checked(body, scope)
        with self.source.blaming(head):
            return self.builder.define(name, indices, as_written, axes=_axes(head), output=is_output)

    def _announce(self) -> None:
        self.head_sizes = head_sizes(self.definitions, self.scope)
        for name, head in self.ahead.items():
            indices = []
            for index in binders(flattened(head.children), self.scope):
                if (size := self.head_sizes[name][index]) is None:
                    raise self.scope.unsized(index)
                indices.append(Index(str(index), size))
            with self.source.blaming(head):
                self.builder.announce(name, indices)

    def _passages(self, read: dict[int, tuple[Item, ...]]) -> tuple[Passage, ...]:
        """A comment belongs to the statement right below or beside it. After a blank line it stands alone."""
        comments, passages, line = self.source.comments, [], 1
        spans = [(each.meta.line, each.meta.end_line, read[n]) for n, each in enumerate(self.statements)]
        beyond = self.source.text.count("\n") + 3
        for first, last, items in (*spans, (beyond, beyond, ())):
            prose: list[str] = []
            for number in range(line, last + 1):
                if number in comments:
                    prose.append(comments[number])
                elif number < first and prose:
                    passages.append(Passage("\n".join(prose), ()))
                    prose = []
            if items:
                passages.append(Passage("\n".join(prose), items))
            line = last + 1
        return tuple(passages)
