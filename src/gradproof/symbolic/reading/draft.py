"""The formula that a reading grows: its arguments, the arrays that get a name, and the indices."""

from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache, partial
from itertools import chain, compress, count, islice

import sympy
from sympy import Expr, S

from ..builder import Builder, Invalid
from ..formula import Argument, Definition, Kind
from ..functions import Function, Max, rule_of
from ..indices import INDEX_NAMES, canonical, free_indices, limits, ordered_indices, substitute
from ..nodes import Element, Index, Reduction, Stop, Surrogate, Where, names_in, parts_of, rebuilt, size_symbol
from ..sums import total
from .constants import Constants
from .entries import Array, Entry, Shape, by_branch, flat, is_infinite, unflat
from .program import Source, Unreadable
from .sizes import Region, declare

MAX_DEFINITIONS = 400
ANY_LENGTH = size_symbol("any_length")
"""The range of an integer argument from which a position is only computed."""
MAX_HALVES = 4
"""An axis of `c * K` entries is taken as `c` blocks up to this, and as `K` blocks beyond."""


@dataclass
class Findings:
    """What reading finds out about the arguments, too late to declare them so. It then starts again."""

    splits: dict[Expr, Shape] = field(default_factory=dict)
    """The lengths that the code sees as several axes."""
    ranges: dict[str, Expr] = field(default_factory=dict)
    """For integer arguments, the length of the axis on which they are positions."""
    sentinels: dict[str, int] = field(default_factory=dict)


class StartAgain(Exception):
    """There are new `Findings`."""


class Draft:
    def __init__(self, region: Region, findings: Findings, variables: Collection[str], *, for_proof: bool) -> None:
        """`variables` are the code's own names, which no index may take."""
        self.region, self.findings, self.for_proof = region, findings, for_proof
        self.builder, self.constants = Builder(), Constants()
        for name in region.free:
            self.builder.size(name)
        self.integers: set[str] = set()
        """The arguments that hold whole numbers."""
        self.origins: dict[str, Source] = {}
        """The tensor behind each argument."""
        self.rankings: set[str] = set()
        """The arguments whose entries all differ along the last axis."""
        self.assumed: dict[str, None] = {}
        self.variables = {*variables, *region.names}
        self._moving: set[str] = set()
        self.subscripts_of: dict[bool, dict[tuple[object, bool], tuple[Expr, Expr]]] = {True: {}, False: {}}
        """For the forward pass and the backward one, those that may leave their axis, with its length.

        A key ends with whether the operator counts a negative one from the end.
        """
        self._partial: dict[str, set[str]] = {}
        self._stopped: set[str] = set()
        self._defined: dict[object, Definition] = {}
        self._positions: dict[object, Argument] = {}
        self._counter = count()

    @property
    def notes(self) -> list[str]:
        """What the reading takes for granted."""
        return [*self.assumed, *self.constants.assumed]

    def parts(self, size: Expr) -> Shape:
        """The sizes of the subscripts that an axis of this length gets."""
        if size in self.findings.splits:
            return tuple(chain.from_iterable(map(self.parts, self.findings.splits[size])))
        times, rest = size.as_coeff_Mul()
        if times == 1 or rest == 1:
            return (size,)
        return (times, *self.parts(rest)) if times <= MAX_HALVES else (*self.parts(rest), times)

    def split(self, size: Expr, parts: Shape) -> None:
        parts = tuple(part for part in parts if part != 1)
        if len(parts) > 1 and size not in self.findings.splits and self.parts(size) != parts:
            self.findings.splits[size] = parts
            if any(size == each for array in self.builder.arrays.values() for each in _lengths(array)):
                raise StartAgain

    def subscripts(self, shape: Shape) -> tuple[list[Index], list[Expr]]:
        """New indices that go through all entries, and the subscript that they make for each axis."""
        parts = [self.parts(size) if size != 1 else () for size in shape]
        indices = [[Index(f"_{next(self._counter)}", part) for part in each] for each in parts]
        return list(chain(*indices)), [flat(*each) for each in zip(indices, parts, strict=True)]

    def summed(self, shape: Shape, term: Entry) -> Expr:
        if S.Zero in shape:
            return S.Zero
        indices, subscripts = self.subscripts(shape)
        return total(indices, finite(term(*subscripts)))

    def apart(self, subscripts: Sequence[Expr], shape: Shape) -> list[Expr]:
        """One for each part of each axis."""
        return [each for at, size in zip(subscripts, shape, strict=True) for each in unflat(at, self.parts(size))]

    def argument(self, wanted: str, shape: Shape, kind: Kind, limit: Expr | int | None = None) -> Array:
        """`limit` is the range of an `index` argument."""
        parts = [self.parts(size) for size in shape]
        if limit == ANY_LENGTH and ANY_LENGTH.name not in self.builder.symbols:
            if not self.for_proof:
                raise Unreadable(f"a position is computed from {wanted}, whose range is not known")
            declare(self.builder, [ANY_LENGTH.name])
        sentinel = self.findings.sentinels.get(wanted) if wanted in self.findings.ranges else None
        argument = self.builder.argument(
            self.fresh(wanted), list(chain(*parts)), kind, axes=list(map(len, parts)), limit=limit, sentinel=sentinel
        )
        self._moving |= {argument.name} if kind == "input" else set()
        return Array(shape, lambda *at: by_branch(lambda *at: argument.at(*self.apart(at, shape)), at))

    def positions(self, extreme: Expr, size: Expr, ranks: Shape = ()) -> Entry:
        """Where on an axis an extreme lies, or each of the `ranks` next to it.

        A proof then holds for any positions, so long as the same extreme has the same ones.
        """
        if not self.for_proof:
            raise Unreadable("the position of an extreme is not in the formula language")
        indices = ordered_indices(extreme)
        if (key := (ranks, _key(indices, extreme))) not in self._positions:
            sizes = [*(index.size for index in indices), *ranks]
            self._positions[key] = self.builder.argument(self.fresh("at"), sizes, "index", limit=size)
            self.rankings |= {self._positions[key].name} if ranks else set()
        return partial(self._positions[key].at, *indices)

    def named(self, array: Array, wanted: str) -> Array:
        """The same array. It is defined when it is first read, unless that would hide what it is."""

        @cache
        def reading() -> Entry:
            indices, subscripts = self.subscripts(array.shape)
            body = array.at(*subscripts)
            is_discrete = array.kind == "boolean" or (array.kind == "integer" and not body.has(Reduction))
            if is_discrete or isinstance(body, Element) or not body.has(Element) or is_infinite(body):
                return array.at
            used = [index for index in indices if index in free_indices(body)]
            definition = self.define(wanted, used, body)
            kept = [each in used for each in self.apart(subscripts, array.shape)]
            return lambda *at: by_branch(lambda *at: definition.at(*compress(self.apart(at, array.shape), kept)), at)

        return array._replace(at=lambda *at: reading()(*at))

    def kept_whole(self, expr: Expr) -> Expr:
        """For a value that is not defined everywhere. In a proof it gets a name, or SymPy would cancel `x / x`."""
        if not self.for_proof or expr.is_positive or expr.is_number or is_infinite(expr):
            return expr
        indices = ordered_indices(expr)
        return self.define("t", indices, expr).at(*indices)

    def define(self, wanted: str, indices: Sequence[Index], body: Expr) -> Definition:
        """A body that was defined before keeps its name, so code that computes a thing again reads as one."""
        if (key := _key(indices, body)) not in self._defined:
            self._defined[key] = self._added(wanted, indices, body)
        return self._defined[key]

    def output(self, wanted: str, array: Array) -> Definition:
        parts = [self.parts(size) for size in array.shape]
        indices = [[Index(f"_{next(self._counter)}", part) for part in each] for each in parts]
        at = [flat(*each) for each in zip(indices, parts, strict=True)]
        return self._added(wanted, list(chain(*indices)), array.at(*at), list(map(len, parts)))

    def _added(self, wanted: str, indices: Sequence[Index], body: Expr, axes: list[int] | None = None) -> Definition:
        if len(self.builder.arrays) > MAX_DEFINITIONS:
            raise Unreadable(f"it needs over {MAX_DEFINITIONS} definitions")
        indices, body = self.lettered(indices, finite(body))
        definition = self.builder.define(self.fresh(wanted), indices, body, axes=axes, output=axes is not None)
        self._moving |= {definition.name} if self.moves(body) else set()
        if partial := self.partial_in(body) | ({definition.name} if _has_domain(body) else set()):
            self._partial[definition.name] = partial
        self._stopped |= {definition.name} if self.is_stopped(body) else set()
        return definition

    def lettered(self, indices: Sequence[Index], body: Expr, scope: Collection[str] = ()) -> tuple[list[Index], Expr]:
        """With each index named after its size where that letter is free."""
        taken, renamed = {*scope}, {}
        for index in indices:
            own = [str(index.size).lower()] if index.size.is_Symbol else []
            letters = chain(own, INDEX_NAMES, "abcefguvw", (f"i{n}" for n in count(1)))
            name = next(each for each in letters if each not in taken and self._is_free(each))
            renamed[index] = Index(name, index.size)
            taken.add(name)

        def inside(expr: Expr) -> Expr:
            if not isinstance(expr, Reduction):
                return rebuilt(expr, inside) if expr.has(Reduction) else expr
            bound, term = self.lettered(expr.indices, expr.body, taken)
            return expr.func(term, *bound)

        return list(renamed.values()), inside(substitute(body, renamed))

    def _is_free(self, name: str) -> bool:
        return name not in self.variables and name not in self.builder.arrays and name.isidentifier()

    def fresh(self, wanted: str) -> str:
        stem = "_".join("".join(c if c.isalnum() else " " for c in wanted).split()) or "t"
        stem = stem if stem.isidentifier() else f"t{stem}"
        for name in chain([stem], (f"{stem}_{n}" for n in count(2))):
            with suppress(Invalid):
                self.builder.require_new(name)
                return name
        raise AssertionError

    def moves(self, expr: Expr) -> bool:
        """Whether a gradient can pass through it to an input."""
        if isinstance(expr, Element):
            return expr.name in self._moving
        children = expr.args[1:] if isinstance(expr, Where | Surrogate) else expr.args
        return not isinstance(expr, Stop) and any(map(self.moves, children))

    def is_stopped(self, expr: Expr) -> bool:
        """Whether its declared gradient may differ from its true one."""
        return bool(expr.has(Stop, Surrogate)) or not self._stopped.isdisjoint(names_in(expr))

    def is_partial(self, expr: Expr) -> bool:
        """Whether it may be NaN or infinite, though all arguments are finite."""
        return _has_domain(expr) or bool(self.partial_in(expr))

    def partial_in(self, *exprs: Expr) -> set[str]:
        """The definitions behind these at which a NaN or an infinity may arise."""
        names = (name for expr in exprs for name in names_in(expr)) if self._partial else ()
        return {each for name in names for each in self._partial.get(name, ())}

    def as_position(self, subscript: Expr, size: Expr, *, is_forward: bool, wraps: bool = False) -> Expr:
        """The forward pass accepts only values that are on the axis. The backward pass has to keep to it."""
        for leaf in _leaves(subscript):
            bare = leaf.args[not leaf.args[0].has(Element)] if isinstance(leaf, Max) and S.Zero in leaf.args else leaf
            for name in sorted(names_in(leaf) & self.integers):
                known, is_bare = self.findings.ranges.get(name), isinstance(bare, Element) and bare.name == name
                if len(self.origins[name].negatives) > 1:
                    raise Unreadable(f"{name} holds positions that count from the end")
                if known is None or (is_forward and is_bare and known == ANY_LENGTH):
                    self.findings.ranges[name] = size if is_forward and is_bare else ANY_LENGTH
                    raise StartAgain
        indices = ordered_indices(subscript)
        if limits(subscript, size):
            self.subscripts_of[is_forward].setdefault(((size, _key(indices, subscript)), wraps), (subscript, size))
        return subscript

    def compared(self, a: Expr, b: Expr) -> None:
        """A number that the code looks for among an argument's integers is a sentinel."""
        for argument, other in ((a, b), (b, a)):
            is_label = isinstance(argument, Element) and argument.name in self.integers - self.findings.sentinels.keys()
            if is_label and other.is_Integer and other:
                self.findings.sentinels[argument.name] = int(other)
                raise StartAgain


def _has_domain(expr: Expr) -> bool:
    powers = (each for each in parts_of(expr, sympy.Pow) if not (each.exp.is_integer and each.exp.is_nonnegative))
    bases = [*(each.base for each in powers), *(each.args[0] for each in parts_of(expr, sympy.log))]
    has_limits = any(rule_of(each).domain(*each.args) for each in parts_of(expr, Function))
    return has_limits or not all(each.is_positive for each in bases)


def _leaves(expr: Expr) -> list[Expr]:
    return [leaf for branch in expr.args[1:] for leaf in _leaves(branch)] if isinstance(expr, Where) else [expr]


def finite(expr: Expr) -> Expr:
    if is_infinite(expr):
        raise Unreadable("an infinity is not masked out")
    return expr


def _lengths(array: Argument | Definition) -> list[Expr]:
    sizes = iter(array.sizes)
    return [sympy.Mul(*islice(sizes, parts)) for parts in array.axes]


def _key(indices: Sequence[Index], body: Expr) -> tuple[Shape, Expr]:
    blanks: Mapping[Index, Expr] = {index: Index(f"@{n}", index.size) for n, index in enumerate(indices)}
    return tuple(index.size for index in indices), canonical(substitute(body, blanks))
