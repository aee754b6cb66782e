"""Statements to a validated `Formula`."""

from dataclasses import replace
from typing import cast

import sympy
from lark import Token
from sympy import Expr

from ...errors import FormulaError
from ..formula import Argument, Claim, Constant, Definition, Formula, Kind, Passage
from ..indices import fresh_index, symbol_names
from ..nodes import BATCH, Choices, Compare, size_symbol
from .expressions import binders, evaluated, size_of, tests, value_of, written
from .ranges import requirements
from .scope import RESERVED, Scope, bare_name, flattened, is_reduction, leading_token, subtrees
from .syntax import Source, Syntax, statements

MAX_RANK = 12
Item = Argument | Constant | Compare | Definition | Claim


def parse(text: str, name: str = "formula", file: str = "<formula>") -> Formula:
    """Read a formula, or raise `FormulaError`."""
    return _Reader(Source(file, text)).read(name)


def parse_claim(text: str, formula: Formula) -> Claim:
    """Read `left = right` about a formula, with or without the word `claim`."""
    source = Source("<claim>", text.strip())
    found = statements(source, prefix="" if source.text.split()[:1] == ["claim"] else "claim")
    if len(found) != 1:
        raise source.error(found[1], "expected a single claim")
    sizes = [size for array in formula.arrays.values() for size in array.sizes]
    symbols = {symbol.name: symbol for size in sizes for symbol in size.free_symbols if symbol != BATCH}
    symbols |= {constant.name: constant.symbol for constant in formula.constants}
    return _claim(found[0], Scope(source, formula.arrays, symbols))


def _claim(node: Syntax, scope: Scope) -> Claim:
    gradients = {
        f"d{name}": Argument(f"d{name}", "data", array.sizes, array.axes)
        for name, array in scope.arrays.items()
        if isinstance(array, Definition) or array.kind == "input"
    }
    sides = subtrees(node)
    scope = _bind_free_indices(sides, replace(scope, arrays={**scope.arrays, **gradients}, in_claim=True))
    left, right = (written(side, scope) for side in sides)
    values = evaluated(left, sides[0], scope), evaluated(right, sides[1], scope)
    return Claim(*values, tuple(scope.indices.values()), (left, right), scope.source.place_of(node))


def _bind_free_indices(nodes: list[Syntax], scope: Scope) -> Scope:
    """In claims and assumptions, a subscript that nothing binds stands for all its values."""
    free: dict[Token, Expr | None] = {}

    def visit(node: Syntax, bound: set[str]) -> None:
        parts = subtrees(node)
        if is_reduction(node):
            bound = bound | {str(part.children[0]) for part in parts[:-1]}
        if node.data == "entry" or (node.data == "call" and node.children[0] == "delta"):
            for name in filter(None, map(bare_name, flattened(parts))):
                if name not in bound and not scope.means_a_value(name):
                    free.setdefault(name, None)
        for part in parts:
            visit(part, bound)

    for node in nodes:
        visit(node, set())
    return scope.bind(free, nodes)


def _axes(head: Syntax) -> tuple[int, ...]:
    return tuple(len(flattened([item])) for item in subtrees(head))


class _Reader:
    def __init__(self, source: Source) -> None:
        self.source = source
        self.statements = statements(source)
        self.arrays: dict[str, Argument | Definition] = {}
        self.symbols: dict[str, Expr] = {}
        self.declared: dict[str, Token] = {}
        self.outputs: list[str] = []
        self.scope = Scope(source, self.arrays, self.symbols)
        self.size_names = self._size_names()

    def read(self, name: str) -> Formula:
        # Constants come first, since one may be a size, and claims last, since they may name anything.
        stages = {"constants": 0, "declaration": 1, "index_list": 1, "definition": 1, "assumptions": 2, "claim": 2}
        order = sorted(range(len(self.statements)), key=lambda n: stages[self.statements[n].data])
        read = {n: tuple(self._statement(self.statements[n])) for n in order}
        items = [item for n in sorted(read) for item in read[n]]
        end = self.source.place(self.statements[-1].meta.end_line if self.statements else 1, 1)
        if not self.outputs:
            raise FormulaError("the formula has no output", end, "Put the word output before a definition.")
        formula = Formula(
            name,
            arguments=tuple(item for item in items if isinstance(item, Argument)),
            definitions=tuple(item for item in items if isinstance(item, Definition)),
            outputs=tuple(self.outputs),
            constants=tuple(item for item in items if isinstance(item, Constant)),
            assumptions=tuple(item for item in items if isinstance(item, Compare)),
            claims=tuple(item for item in items if isinstance(item, Claim)),
            passages=self._passages(read),
        )
        if not formula.inputs:
            raise FormulaError("the formula has no input", end, "Declare an argument with a gradient: input x[N].")
        self._require_known_sizes(formula)
        needed = requirements(formula, lambda name, cause, hint: self.source.error(self.declared[name], cause, hint))
        return replace(formula, requirements=needed)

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
        return [_claim(node, self.scope)]

    def _size_names(self) -> set[str]:
        """The names that stand in a size, where a constant must be a positive whole number."""
        sizes = []
        for statement in self.statements:
            if statement.data in ("declaration", "index_list"):
                sizes += subtrees(statement)
            sizes += [subtrees(binder)[0] for binder in statement.find_data("binder")]
            sizes += [part for entry in statement.find_data("entry") for part in subtrees(entry)]
        return {str(name.children[0]) for size in sizes for name in size.find_data("name")}

    def _declare(self, name: Token) -> str:
        if name in RESERVED:
            raise self.source.error(name, f"{name} is reserved, and cannot be declared")
        if name in self.declared:
            raise self.source.error(
                name, f"{name} is defined twice", f"The first is on line {self.declared[name].line}."
            )
        for value, gradient in (name, f"d{name}"), (name[1:], name):
            if gradient == f"d{value}" and {value, gradient} & self.declared.keys():
                raise self.source.error(
                    name, f"{value} and {gradient} are both declared", f"{gradient} names the gradient of {value}."
                )
        self.declared[str(name)] = name
        return str(name)

    def _constant(self, node: Syntax) -> Constant:
        name = self._declare(leading_token(node))
        default = value_of(subtrees(node)[0], self.scope)
        if not default.is_Rational:
            hint = f"Make it a definition instead: {name} = ..."
            raise self.source.error(subtrees(node)[0], "the default of a constant must be a plain number", hint)
        is_size = name in self.size_names
        if is_size and not (default.is_Integer and default > 0):
            raise self.source.error(
                node, f"{name} is used in a size or a subscript, so it must be a positive whole number"
            )
        self.symbols[name] = size_symbol(name) if is_size else sympy.Symbol(name)
        return Constant(self.symbols[name], default)

    def _size(self, node: Syntax) -> Expr:
        """A size in a declaration, which introduces the names that are new."""
        if bare_name(node) == BATCH.name:
            return BATCH
        for name in map(leading_token, node.find_data("name")):
            if name not in self.symbols and name != BATCH.name:
                self.symbols[self._declare(name)] = size_symbol(str(name))
        return size_of(node, self.scope)

    def _argument(self, head: Syntax, kind: Kind, choices: Choices | None = None) -> Argument:
        name = self._declare(leading_token(head))
        sizes = tuple(map(self._size, flattened(head.children)))
        self._require_shape(head, sizes)
        if sizes.count(BATCH) > 1:
            raise self.source.error(head, f"{name} has ... twice")
        argument = self.arrays[name] = Argument(name, kind, sizes, _axes(head), choices)
        return argument

    def _require_shape(self, head: Syntax, sizes: tuple[Expr, ...]) -> None:
        if len(sizes) > MAX_RANK:
            raise self.source.error(head, f"{head.children[0]} has more than {MAX_RANK} subscripts")
        remaining = iter(sizes)
        for count in _axes(head):
            if BATCH in [next(remaining) for _ in range(count)] and count > 1:
                raise self.source.error(head, "... cannot be part of a split axis")

    def _index_arguments(self, parts: list[Syntax]) -> list[Argument]:
        heads = [part for part in parts if part.data == "head"]
        limit, *rest = parts[len(heads) :]
        size, sentinel = self._size(limit), value_of(rest[0], self.scope) if rest else None
        if sentinel is not None and not sentinel.is_Integer:
            raise self.source.error(rest[0], "the sentinel must be a whole number")
        sentinel = None if sentinel is None else int(sentinel)
        return [self._argument(head, "index", Choices(str(head.children[0]), size, sentinel)) for head in heads]

    def _assumption(self, node: Syntax) -> list[Compare]:
        whole = [leading_token(name) for name in node.find_data("name")]
        scope = _bind_free_indices([node], self.scope)
        # `assume x > 0` speaks of every entry of x. Arrays of one shape are compared entry by entry.
        entries: dict[str, Expr] = {}
        indices: dict[tuple[int, Expr], Expr] = {}
        for name in whole:
            if name in self.arrays and name not in scope.indices:
                for axis, size in enumerate(self.arrays[name].sizes):
                    taken = {*self.declared, *whole, *symbol_names(*indices.values())}
                    indices.setdefault((axis, size), fresh_index(size, taken))
                entries[name] = self.arrays[name].at(*(indices[each] for each in enumerate(self.arrays[name].sizes)))
        scope = replace(scope, entries=entries)
        return [evaluated(test, node, scope) for test in tests(node, scope)]

    def _definition(self, head: Syntax, body: Syntax, is_output: bool) -> Definition:
        name = self._declare(leading_token(head))
        sizes = binders(flattened(head.children), self.scope)
        scope = self.scope.bind(sizes, [body])
        as_written = written(body, scope)
        indices = tuple(scope.indices[index] for index in sizes)
        definition = Definition(name, indices, evaluated(as_written, body, scope), _axes(head), as_written)
        self._require_shape(head, definition.sizes)
        self.arrays[name] = definition
        if is_output:
            self.outputs.append(name)
        return definition

    def _require_known_sizes(self, formula: Formula) -> None:
        """Every size must follow from the shapes of the arguments, taken in order."""
        known = {constant.symbol for constant in formula.constants}
        splits = []
        for argument in formula.arguments:
            remaining = iter(argument.sizes)
            splits += [[next(remaining) for _ in range(count)] for count in argument.axes]
        for parts in sorted(splits, key=len):
            unknown = [size for size in parts if not size.is_Integer and size not in known]
            if len(unknown) == 1 and (len(parts) == 1 or all(size.is_Atom for size in parts)):
                known.add(unknown[0])
        for name, symbol in self.symbols.items():
            if symbol not in known:
                hint = f"Make it the size of an argument's axis, or a constant: const {name} = 4."
                raise self.source.error(
                    self.declared[name], f"the size {name} does not follow from the arguments", hint
                )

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
