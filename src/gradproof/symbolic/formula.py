"""A formula: arguments, definitions in order, and the names that it returns."""

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import islice
from typing import Literal, cast

from sympy import Expr, Rational, Symbol

from ..errors import Place
from .indices import Vacant, is_never_negative, substitute, symbol_names
from .nodes import Choices, Compare, Element, Index, compare, element, names_in
from .recurrence import Recurrence, recurrences

Kind = Literal["input", "data", "index", "noise"]


@dataclass(frozen=True)
class Argument:
    name: str
    kind: Kind
    sizes: tuple[Expr, ...]
    """One size per subscript."""
    axes: tuple[int, ...]
    """How many subscripts each axis of the caller's array holds: `x[N, (G, K)]` has `(1, 2)`."""
    choices: Choices | None = None
    """The range of an `index` argument."""

    def at(self, *subscripts: Expr) -> Element:
        return cast(Element, Element(self.choices or Symbol(self.name), *subscripts))


@dataclass(frozen=True)
class Constant:
    symbol: Symbol
    """Without assumptions, since a call may override the default; but whole if it is used as a size.

    Such a one is positive, unless the formula was read with a default of 0 for it.
    """
    default: Rational

    @property
    def name(self) -> str:
        return str(self.symbol.name)


@dataclass(frozen=True)
class Definition:
    """`name[indices] = body`."""

    name: str
    indices: tuple[Index, ...]
    body: Expr
    axes: tuple[int, ...] = ()
    """As for an argument; it matters for outputs alone."""
    written: Expr | None = field(default=None, compare=False)
    """The body as its author arranged it, unevaluated."""

    @cached_property
    def sizes(self) -> tuple[Expr, ...]:
        return tuple(index.size for index in self.indices)

    @property
    def head(self) -> Element:
        return self.at(*self.indices)

    def at(self, *subscripts: Expr) -> Element:
        return element(self.name, subscripts)

    def body_at(self, subscripts: tuple[Expr, ...]) -> Expr:
        return substitute(self.body, dict(zip(self.indices, subscripts, strict=True)))

    def with_body(self, body: Expr) -> "Definition":
        return self if body == self.body else replace(self, body=body, written=None)


@dataclass(frozen=True)
class Let(Definition):
    """A name for use in claims. It stands for its body, which may read gradients, and is no part of the layer."""


Array = Argument | Definition


def as_written(definition: Definition) -> Expr:
    return definition.body if definition.written is None else definition.written


def with_gradients(arrays: Mapping[str, Array]) -> dict[str, Array]:
    """The arrays, and the gradient of each that has one."""
    moving = [each for each in arrays.values() if isinstance(each, Definition) or each.kind == "input"]
    return {**arrays, **{f"d{each.name}": Argument(f"d{each.name}", "data", each.sizes, each.axes) for each in moving}}


def axis_sizes(array: Array) -> list[tuple[Expr, ...]]:
    """For each axis of the caller's array, the sizes of the subscripts that it holds."""
    sizes = iter(array.sizes)
    return [tuple(islice(sizes, count)) for count in array.axes]


def size_sources(arguments: Iterable[Argument], constants: Iterable[Constant]) -> dict[Expr, tuple[Expr, ...]]:
    """The sizes that follow from the shapes of the arguments, in order, each with the axis that gives it."""
    given = {constant.symbol for constant in constants}
    sources: dict[Expr, tuple[Expr, ...]] = {}

    def free(parts: tuple[Expr, ...]) -> list[Expr]:
        return [size for size in parts if not size.is_Integer and size not in given]

    # An axis that is split by a free size comes last, since that size may be zero.
    axes = [parts for argument in arguments for parts in axis_sizes(argument)]
    for parts in sorted(axes, key=lambda parts: (len(free(parts)) > 1, len(parts))):
        unknown = [size for size in free(parts) if size not in sources]
        if len(unknown) == 1 and all(size.is_Atom for size in parts):
            sources[unknown[0]] = parts
    return sources


@dataclass(frozen=True)
class Claim:
    """`left = right`, for all sizes, values and free indices. These are the ends of a chain, with lets written out."""

    left: Expr
    right: Expr
    indices: tuple[Index, ...]
    written: tuple[Expr, Expr]
    """Both sides unevaluated. Evaluation cancels `x / x`, so what a claim needs to be defined is read from these."""
    place: Place
    steps: "tuple[Claim, ...]" = ()
    """The links of `a = b = c`, each with the indices of the whole. A plain claim has none."""
    typed: tuple[Expr, ...] = ()
    lets: tuple[Let, ...] = ()
    """Those that it may name."""

    @property
    def sides(self) -> tuple[Expr, ...]:
        """All of them, as typed: a let is an entry."""
        return self.typed or self.written


Item = Argument | Constant | Compare | Definition | Claim


@dataclass(frozen=True)
class Passage:
    """One statement or free-standing comment of the file, for reports."""

    prose: str
    """The comment lines above the statement and on its own lines, without their `#`."""
    items: tuple[Item, ...]
    """What the statement declares; nothing for a comment that stands alone."""


@dataclass(frozen=True)
class Formula:
    name: str
    arguments: tuple[Argument, ...]
    definitions: tuple[Definition, ...]
    """As `recurrence.in_order` leaves them."""
    outputs: tuple[str, ...]
    constants: tuple[Constant, ...] = ()
    assumptions: tuple[Compare, ...] = ()
    """Each holds for all its free indices."""
    requirements: tuple[Compare, ...] = ()
    """Tests on sizes without which a subscript would leave its axis."""
    claims: tuple[Claim, ...] = ()
    passages: tuple[Passage, ...] = ()
    contains: bool = False
    """Whether the gradient in its claims is defined, too, where an entry that no branch taken reads is not."""

    @cached_property
    def arrays(self) -> Mapping[str, Array]:
        return {**{argument.name: argument for argument in self.arguments}, **self.defined}

    @cached_property
    def defined(self) -> Mapping[str, Definition]:
        return {definition.name: definition for definition in self.definitions}

    @cached_property
    def lets(self) -> tuple[Let, ...]:
        return tuple(item for passage in self.passages for item in passage.items if isinstance(item, Let))

    @cached_property
    def claimable(self) -> Mapping[str, Array]:
        """What a claim may read."""
        return with_gradients(self.arrays) | {let.name: let for let in self.lets}

    @cached_property
    def recurrences(self) -> tuple[Recurrence, ...]:
        return recurrences(self.definitions)

    def recurrence_of(self, name: str) -> Recurrence | None:
        return next((each for each in self.recurrences if name in each.axes), None)

    @property
    def inputs(self) -> tuple[Argument, ...]:
        return tuple(argument for argument in self.arguments if argument.kind == "input")

    @property
    def differentiable(self) -> list[Array]:
        """The arrays that have a gradient."""
        return [*self.inputs, *self.definitions]

    @property
    def interface(self) -> list[Array]:
        """The arguments, then the outputs."""
        return [*self.arguments, *(self.defined[name] for name in self.outputs)]

    @cached_property
    def size_tests(self) -> tuple[Compare, ...]:
        """All that generated code demands of the sizes: no axis of an argument or output is negative, nor left."""
        sizes = [size for array in self.interface for size in array.sizes]
        sizes += [each.choices.size for each in self.arguments if each.choices]
        computed = (size for size in dict.fromkeys(sizes) if not is_never_negative(size))
        return (*(compare(size, ">=", 0) for size in computed), *self.requirements)

    @cached_property
    def vacant(self) -> Vacant:
        """The sizes that a caller can make zero."""
        return frozenset(size_sources(self.arguments, self.constants))

    @cached_property
    def names(self) -> frozenset[str]:
        """Every array, let, constant and size: what a new name must avoid."""
        sizes = [size for array in self.arrays.values() for size in array.sizes]
        others = [*(let.name for let in self.lets), *(constant.name for constant in self.constants)]
        return frozenset([*self.arrays, *others, *symbol_names(*sizes)])

    def is_large(self, sizes: Iterable[Expr]) -> bool:
        """Whether an array of these sizes is as large as any: no array has the same axes and more."""
        own = Counter(sizes)
        return bool(own) and not any(own < shape for shape in self._shapes)

    @cached_property
    def _shapes(self) -> list[Counter[Expr]]:
        return [Counter(sizes) for sizes in dict.fromkeys(array.sizes for array in self.arrays.values())]

    def needed_by(self, names: Iterable[str]) -> set[str]:
        """`names` and every array that they are computed from."""
        needed, waiting = set[str](), list(names)
        while waiting:
            if (name := waiting.pop()) not in needed:
                needed.add(name)
                waiting += names_in(self.defined[name].body) if name in self.defined else ()
        return needed

    def pruned(self) -> "Formula":
        """Without the definitions that no output needs."""
        needed = self.needed_by(set(self.outputs))
        return replace(self, definitions=tuple(each for each in self.definitions if each.name in needed))
