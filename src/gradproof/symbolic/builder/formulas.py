"""A formula, declaration by declaration."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from itertools import pairwise

import sympy
from sympy import Expr

from ...errors import Place
from ..domains import without_determinants
from ..formula import (
    Argument,
    Array,
    Claim,
    Constant,
    Definition,
    Formula,
    Item,
    Kind,
    Let,
    Passage,
    as_written,
    axis_sizes,
    size_sources,
    with_gradients,
)
from ..indices import free_indices
from ..nodes import BATCH, Choices, Compare, Index, Reduction, size_symbol
from ..notation import show
from ..recurrence import Circle, in_order
from .assumptions import assumption_of
from .expressions import Invalid, as_size, require_indices, require_valid, sides_of, value_of
from .lets import written_out
from .ranges import requirements

MAX_RANK = 12
MAX_READS_SHOWN = 8
KEYWORDS = frozenset(["input", "data", "index", "noise", "const", "assume", "output", "claim", "in", "or"])
RESERVED = KEYWORDS | {
    *("pi", "sum", "mean", "amax", "amin", "where", "delta", "stop", "surrogate", "diff", "expect"),
    *("exp", "log", "sqrt", "tanh", "sigmoid", "erf", "sin", "cos", "abs", "sign", "floor", "round", "max", "min"),
    "clip",
}
"""This never grows, or a stored formula would stop reading. Any other function is known by its round bracket."""
NOWHERE = Place("<claim>", 1, 1, "")


class Builder:
    """Each method adds one part and returns it, or raises `Invalid`. Expressions may be evaluated or as written.

    >>> builder = Builder("square")
    >>> i = Index("i", builder.size("N"))
    >>> x = builder.argument("x", [i.size])
    >>> y = builder.define("y", [i], x.at(i) ** 2, output=True)
    >>> builder.formula().outputs
    ('y',)
    """

    def __init__(self, name: str = "formula") -> None:
        self.name = name
        self.arrays: dict[str, Array] = {}
        self.symbols: dict[str, Expr] = {}
        """Sizes and constants."""
        self.lets: dict[str, Let] = {}
        self._meanings: dict[str, Let] = {}
        """The lets, each with the earlier ones written out."""
        self._awaited: set[str] = set()
        self._outputs: list[str] = []
        self._constants: list[Constant] = []
        self._assumptions: list[Compare] = []
        self._claims: list[Claim] = []

    @classmethod
    def about(cls, formula: Formula) -> "Builder":
        """For further lets and claims about a finished formula."""
        builder = cls(formula.name)
        builder.arrays |= formula.arrays
        sizes = [size for array in formula.arrays.values() for size in array.sizes]
        builder.symbols |= {symbol.name: symbol for size in sizes for symbol in size.free_symbols if symbol != BATCH}
        builder.symbols |= {constant.name: constant.symbol for constant in formula.constants}
        for let in formula.lets:
            builder._add_let(let)
        return builder

    @property
    def claimable(self) -> dict[str, Array]:
        return with_gradients(self.arrays) | self.lets

    def size(self, name: str) -> Expr:
        """The size of this name, which is declared if it is new. For `...`, use `BATCH`."""
        if name not in self.symbols:
            self.require_new(name)
            self.symbols[name] = size_symbol(name)
        return self.symbols[name]

    def constant(self, name: str, default: Expr | int, *, is_size: bool = False) -> Constant:
        self.require_new(name)
        default = value_of(sympy.sympify(default, strict=True))
        if not default.is_Rational:
            hint = f"Make it a definition instead: {name} = ..."
            raise Invalid("the default of a constant must be a plain number", hint)
        if is_size and not (default.is_Integer and default >= 0):
            raise Invalid(f"{name} is used in a size or a subscript, so it must be a whole number, 0 or more")
        self.symbols[name] = size_symbol(name, may_be_zero=default == 0) if is_size else sympy.Symbol(name)
        self._constants.append(Constant(self.symbols[name], default))
        return self._constants[-1]

    def argument(
        self,
        name: str,
        sizes: Sequence[Expr | int],
        kind: Kind = "input",
        *,
        axes: Sequence[int] | None = None,
        limit: Expr | int | None = None,
        sentinel: int | None = None,
    ) -> Argument:
        """An `index` argument has values in `range(limit)`, or the sentinel. `axes` are as in `Argument`."""
        self.require_new(name)
        if (kind == "index") != (limit is not None):
            raise Invalid(f"{name} must have a range of values if it is an index, and only then")
        shape = tuple(map(self._size, sizes))
        choices = None if limit is None else Choices(name, self._size(limit), sentinel, shape)
        argument = Argument(name, kind, shape, _axes(axes, sizes), choices)
        _require_one_batch(argument)
        self._add(argument)
        return argument

    def announce(self, name: str, indices: Sequence[Index]) -> Definition:
        """Let a definition be read before `define` gives its body, as a recurrence needs."""
        self.require_new(name)
        self._add(announced := Definition(name, tuple(indices), sympy.S.Zero, _axes(None, indices)))
        self._awaited.add(name)
        return announced

    def define(
        self,
        name: str,
        indices: Sequence[Index],
        body: Expr,
        *,
        axes: Sequence[int] | None = None,
        output: bool = False,
    ) -> Definition:
        if name not in self._awaited:
            self.require_new(name)
        elif self.arrays[name].sizes != tuple(index.size for index in indices):
            raise Invalid(f"{name} is read with other sizes than it has", "State them in its head: t in T.")
        self._require_closed(indices, body, in_claim=False)
        definition = Definition(name, tuple(indices), value_of(body), _axes(axes, indices), body)
        if output:
            _require_one_batch(definition)
        self._awaited.discard(name)
        self.arrays.pop(name, None)
        self._add(definition)
        self._outputs += [name] * output
        return definition

    def assume(self, test: Compare) -> Compare:
        """It holds for all values of its free indices."""
        for side in sides_of(without_determinants(test)):
            require_valid(side, self.arrays, self._known)
        _require_unmistakable(test, free_indices(test), self._bare)
        self._assumptions.append(assumption_of(test, self.arrays))
        return self._assumptions[-1]

    def claim(self, left: Expr, right: Expr, place: Place = NOWHERE) -> Claim:
        """The gradient for `x` is `element("dx", subscripts)`."""
        return self.chain([left, right], place)

    def chain(self, sides: Sequence[Expr], place: Place = NOWHERE) -> Claim:
        """A claim that each side equals the next."""
        if len(sides) < 2:
            raise Invalid("a claim has two sides", "Write claim left = right.")
        whole = sympy.Tuple(*sides)
        for side in sides:
            require_valid(side, self.claimable, self._known, in_claim=True)
        free = tuple(dict.fromkeys(part for part in sympy.preorder_traversal(whole) if part in free_indices(whole)))
        require_indices(free)
        _require_unmistakable(whole, free, self._bare)

        def between(typed: Sequence[Expr], steps: tuple[Claim, ...] = ()) -> Claim:
            left, right = (written_out(side, self._meanings) for side in (typed[0], typed[-1]))
            lets = tuple(self.lets.values())
            return Claim(value_of(left), value_of(right), free, (left, right), place, steps, tuple(typed), lets)

        self._claims.append(between(sides, tuple(map(between, pairwise(sides))) if sides[2:] else ()))
        return self._claims[-1]

    def let(self, name: str, indices: Sequence[Index], body: Expr) -> Let:
        """A name that later lets and claims may read."""
        self.require_new(name)
        self._require_closed(indices, body, in_claim=True)
        return self._add_let(Let(name, tuple(indices), value_of(body), _axes(None, indices), body))

    def formula(self, passages: Sequence[Passage] | None = None) -> Formula:
        """Without `passages`, reports show the parts in order, with no prose."""
        arguments = tuple(each for each in self.arrays.values() if isinstance(each, Argument))
        definitions = self._definitions()
        constants, assumptions, claims = tuple(self._constants), tuple(self._assumptions), tuple(self._claims)
        if passages is None:
            items: list[Item] = [*arguments, *constants, *definitions, *assumptions, *self.lets.values(), *claims]
            passages = [Passage("", (item,)) for item in items]
        formula = Formula(self.name, arguments, definitions, tuple(self._outputs), constants, assumptions, (), claims)
        if not formula.outputs:
            raise Invalid("the formula has no output", "Put the word output before a definition.")
        if not formula.inputs:
            raise Invalid("the formula has no input", "Declare an argument with a gradient: input x[N].")
        known = {constant.symbol for constant in constants} | size_sources(arguments, constants).keys()
        for name, symbol in self.symbols.items():
            if symbol not in known:
                hint = f"Make it the size of an argument's axis, or a constant: const {name} = 4."
                raise Invalid(f"the size {name} does not follow from the arguments", hint, name)
        zeros = {constant.symbol for constant in constants if constant.default == 0}
        for size, parts in size_sources(arguments, constants).items():
            for zero in (part for part in parts if part in zeros):
                cause = f"{zero} splits an axis, so it must be a positive whole number"
                raise Invalid(cause, f"At 0 the size {size} would not follow from the arguments.", zero.name)
        return replace(formula, requirements=requirements(formula), passages=tuple(passages))

    def require_new(self, name: str) -> None:
        declared = self.arrays.keys() | self.symbols.keys() | self.lets.keys()
        if not name.isidentifier():
            raise Invalid(f"{name!r} cannot be a name")
        if name in RESERVED:
            raise Invalid(f"{name} is reserved, and cannot be declared")
        if name in declared:
            raise Invalid(f"{name} is defined twice")
        for value, gradient in (name, f"d{name}"), (name[1:], name):
            if gradient == f"d{value}" and {value, gradient} & declared:
                raise Invalid(f"{value} and {gradient} are both declared", f"{gradient} names the gradient of {value}.")

    def _require_closed(self, indices: Sequence[Index], body: Expr, *, in_claim: bool) -> None:
        require_indices(indices)
        for expr in (*indices, body):
            require_valid(expr, self.claimable if in_claim else self.arrays, self._known, in_claim=in_claim)
        if unbound := sorted(index.name for index in free_indices(body) - set(indices)):
            raise Invalid(f"index {unbound[0]} is not bound")
        _require_unmistakable(body, indices, self._bare)

    def _add_let(self, let: Let) -> Let:
        self._meanings[let.name] = replace(let, written=written_out(as_written(let), self._meanings))
        self.lets[let.name] = let
        return let

    def _definitions(self) -> tuple[Definition, ...]:
        for name in sorted(self._awaited):
            raise Invalid(f"{name} is never defined")
        try:
            return in_order([each for each in self.arrays.values() if isinstance(each, Definition)])
        except Circle as circle:
            reads = [f"{show(reader.head)} reads {show(entry)}" for reader, entry in circle.reads]
            shown = ", ".join(reads[:MAX_READS_SHOWN] + ["..."] * (len(reads) > MAX_READS_SHOWN))
            cause = "a circle within one step" if circle.is_same_step else "no one index steps through this recurrence"
            hint = (
                "A recurrence steps by numerals along one index, all to one side: h[t - 1] and h[t - 2], or h[t + 1]."
            )
            raise Invalid(f"{cause}: {shown}", hint, circle.reads[0][0].name) from None

    @property
    def _known(self) -> set[Expr]:
        return {*self.symbols.values(), *(BATCH for array in self.arrays.values() if BATCH in array.sizes)}

    @property
    def _bare(self) -> set[str]:
        scalars = (name for name, array in (self.arrays | self.lets).items() if not array.sizes)
        return {*RESERVED, *scalars, *self.symbols}

    def _size(self, size: Expr | int) -> Expr:
        size = as_size(sympy.sympify(size, strict=True))
        require_valid(size, {}, {BATCH, *self.symbols.values()})
        return size

    def _add(self, array: Array) -> None:
        if len(array.sizes) > MAX_RANK:
            raise Invalid(f"{array.name} has more than {MAX_RANK} subscripts")
        if sum(array.axes) != len(array.sizes) or min(array.axes, default=1) < 1:
            raise Invalid(f"the axes of {array.name} do not hold its {len(array.sizes)} subscripts")
        if any(BATCH in parts and len(parts) > 1 for parts in axis_sizes(array)):
            raise Invalid("... cannot be part of a split axis")
        self.arrays[array.name] = array


def _axes(given: Sequence[int] | None, subscripts: Sequence[object]) -> tuple[int, ...]:
    return (1,) * len(subscripts) if given is None else tuple(given)


def _require_one_batch(array: Array) -> None:
    """For an array that the caller passes, or passes a cotangent for. Its shape must tell where `...` ends."""
    if array.sizes.count(BATCH) > 1:
        raise Invalid(f"{array.name} has ... twice")


def _require_unmistakable(expr: Expr, free: Collection[Index], taken: Collection[str]) -> None:
    """Each index has a name that means nothing else where it stands, so that the formula prints as what it is."""
    for index in (*free, *expr.atoms(Index)):
        if index.name in taken or not (index.name.isidentifier() or index.name == BATCH.name):
            raise Invalid(f"{index.name} is taken, and cannot be an index")
    for reduction in expr.atoms(Reduction):
        require_indices([*reduction.indices, *free_indices(reduction)])
