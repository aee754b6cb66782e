"""Going through a program's steps with the table. Nothing is read until an entry of it is asked for."""

import inspect
import re
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import cache, lru_cache, partial
from typing import Any, TypeVar

import sympy
from sympy import Expr, S

from ..algebra.budget import OutOfSteps, budget, spend
from ..builder import Invalid
from ..formula import Kind
from ..nodes import size_symbol
from .draft import Draft, Findings, StartAgain
from .entries import Array, Entry, Shape, choose, flat, indicator
from .numbers import translated
from .operators import ROWS, Operation
from .operators.elementwise import BORDER, DEPENDS_ON_NAN
from .operators.indexing import may_clash, overwritten
from .program import Program, Source, Step, Symbolic, Unreadable, Value, values_in
from .sizes import Region

Site = tuple[int, str]
"""A kink: the number of its step, and its name there."""
Conventions = Mapping[Site, int]
T = TypeVar("T")

READING_STEPS = 200_000
"""A step is one operation in an entry that is written out."""
REDUCING = frozenset(
    ["sum", "mean", "var", "mm", "bmm", "amax", "amin", "max", "min", "logsumexp", "cumsum", "convolution"]
)
SELECTING = re.compile(r"where|masked_fill|cat|constant_pad_nd|.*index_put|scatter.*|(a|arg)?(max|min)|topk|sort")
"""Operators whose result need not be NaN where an entry that they read is."""
WIDE = ("float64", "float32", "int64", "bool")
NAMES = {"mean": "mu", "var": "var"}


def settled(
    region: Region,
    programs: Sequence[Program],
    read: Callable[[Draft], T],
    *,
    for_proof: bool,
    steps: int = READING_STEPS,
) -> T:
    """`read` on a draft, again until it finds out nothing new about the arguments."""
    findings = Findings()
    variables = {name for each in programs for name in (*each.names.values(), *(s.name for s in each.sources.values()))}
    try:
        with budget(steps):
            while True:
                with suppress(StartAgain):
                    return read(Draft(region, findings, variables, for_proof=for_proof))
    except Invalid as error:
        raise Unreadable(error.cause) from None
    except (OutOfSteps, RecursionError):
        raise Unreadable("it is too large to write out") from None


class Reader:
    def __init__(
        self,
        program: Program,
        draft: Draft,
        shared: dict[str, Array],
        conventions: Conventions | None = None,
        reads_positions: bool = False,
    ) -> None:
        """`shared` holds the call's tensors by name, for all readers of one draft."""
        self.program, self.draft, self.conventions = program, draft, conventions or {}
        self.sites: dict[Site, int] = {}
        """The kinks met, with the number of ways to take each."""
        self.borders: dict[Site, Expr] = {}
        """For each, what is zero on it."""
        self._shared = shared
        self._arrays: dict[Value, Callable[[], Array]] = {}
        self._views: dict[Value, Step] = {}
        steps = [*program.forward, *program.backward]
        reads = [value for step in steps for value in values_in(*step.operands, *step.options.values())]
        self._reads = Counter([*reads, *program.outputs, *values_in(*program.gradients.values())])
        self._has_stops = any(step.operator in ("stop", "surrogate") for step in steps)
        self._backward = {value for step in program.backward for value in step.results}
        self._names = dict(program.names)
        for step in (step for step in reversed(steps) if step.is_view):
            self._reads[step.operands[0]] += self._reads[step.results[0]] - 1
            if step.results[0] in self._names:
                self._names.setdefault(step.operands[0], self._names[step.results[0]])
        positions = [
            step.results[-1]
            for step in steps
            if step.operator in ("argmax", "argmin") or (step.operator in ("max", "min") and step.results[1:])
        ]
        self.reads_positions = reads_positions or (draft.for_proof and any(self._reads[each] for each in positions))
        for value, source in program.sources.items():
            self._arrays[value] = cache(partial(self._source, value, source))

    def arguments(self) -> dict[str, Array]:
        """The call's own tensors, declared in its order."""
        return {
            each.name: self.array(value)
            for value, each in self.program.sources.items()
            if each.role in ("input", "data")
        }

    def run(self, steps: Sequence[Step]) -> None:
        for step in steps:
            if step.operator == "copy_":
                with _placed(step):
                    self._require_apart(step)
                self._write(step.operands[0], self._later(step.options["src"]))
            elif step.is_view:
                self._views[step.results[0]] = step
            else:
                known = {value: self._later(value) for value in values_in(*step.operands, *step.options.values())}
                results = cache(partial(self._results, step, known))
                for position, value in enumerate(step.results):
                    self._arrays[value] = cache(partial(self._result, step, position, results))

    def array(self, value: Value) -> Array:
        """As it is now."""
        return self._later(value)()

    def shape(self, value: Value) -> Shape:
        return tuple(sympy.expand(self.number(size)) for size in self.program.tensors[value].shape)

    def output_names(self) -> list[str]:
        """To be asked before anything is read: those who define the outputs get their names."""
        usual = ["y"] if len(self.program.outputs) == 1 else [f"y{n}" for n in range(len(self.program.outputs))]
        return [self._names.pop(value, name) for value, name in zip(self.program.outputs, usual, strict=True)]

    def number(self, number: Symbolic, *, is_operand: bool = False) -> Expr:
        def whole(part: Expr) -> Expr:
            return self.draft.kept_whole(self.draft.region.of(part)) if is_operand else part

        def leaf(part: Any) -> Expr:
            if isinstance(part, float):
                return self.draft.constants.exact(part)
            if part in self.program.scalars:
                return (scalar := self.array(self.program.scalars[part])).at(*[S.Zero] * len(scalar.shape))
            if part not in self.program.symbols:
                raise Unreadable("a size depends on values")
            return size_symbol(self.program.symbols[part])

        return self.draft.region.of(translated(number, leaf, whole))

    def _later(self, value: Value) -> Callable[[], Array]:
        """The array as it is now, whatever is written to it before that is asked for."""
        if value not in self._views:
            return self._arrays[value]
        held = self._later((step := self._views[value]).operands[0])
        return lambda: self._viewed(step, held())

    def _steps_to(self, value: Value) -> list[Step]:
        """The views that lead to it from the tensor that owns the memory."""
        return [*self._steps_to(step.operands[0]), step] if (step := self._views.get(value)) else []

    def _places(self, value: Value) -> Array:
        """For each entry, its subscripts in that tensor."""
        if (step := self._views.get(value)) is None:
            return Array(self.shape(value), sympy.Tuple)
        return self._viewed(step, self._places(step.operands[0]))

    def _require_apart(self, write: Step) -> None:
        """Otherwise the result depends on the order in which torch goes through the entries."""
        (target,) = write.operands
        if any(map(self._may_repeat, self._steps_to(target))):
            raise Unreadable("it may write to one place twice")
        for alias in write.options["aliases"]:
            if may_clash(self.draft, self._places(target), self._places(alias), write.options["is_entrywise"]):
                raise Unreadable("it may read entries that it overwrites")

    def _may_repeat(self, view: Step) -> bool:
        if view.operator == "unfold":
            return bool(indicator(self.number(view.options["size"]), ">", self.number(view.options["step"])) != 0)
        counts = (sympy.Mul(*self.shape(each)) for each in (view.operands[0], *view.results))
        return view.operator == "expand" and len(set(counts)) > 1

    def _write(self, value: Value, new: Callable[[], Array]) -> None:
        old = self._later(value)
        if value not in self._views:
            self._arrays[value] = cache(lambda: self._finished(value, new(), is_shared=True))
            return
        held = self._later(base := (step := self._views[value]).operands[0])

        def changed() -> Array:
            places = self._viewed(step, held()._replace(at=sympy.Tuple))
            entry = overwritten(self.draft, held(), old().shape, places.at, new().at, is_view=True)
            return held()._replace(at=entry)

        self._write(base, changed)

    def _source(self, value: Value, source: Source) -> Array:
        draft, shape, layout = self.draft, self.shape(value), self.program.tensors[value]
        if layout.kind == "other":
            raise Unreadable(f"{source.name} is {layout.dtype}")
        if source.values is not None:
            return Array(shape, partial(self._listed, source, shape), layout.kind)
        key = f"{id(self.program)} {value}" if source.role in ("local", "cotangent") else source.name
        if key in self._shared:
            return self._shared[key]
        name = draft.fresh(source.name)
        limit = 2 if layout.kind == "boolean" else draft.findings.ranges.get(name)
        if layout.kind == "integer":
            draft.integers.add(name)
            draft.findings.sentinels |= dict.fromkeys([name] * bool(source.negatives), *source.negatives[:1])
        role: Kind = "index" if limit is not None else "input" if source.role == "input" else "data"
        array = draft.argument(name, shape, role, limit)._replace(kind=layout.kind)
        draft.origins[name] = source
        return self._shared.setdefault(key, array)

    def _listed(self, source: Source, shape: Shape, *at: Expr) -> Expr:
        *others, value = (self.draft.constants.exact(each, source.eps) for each in source.values or [0])
        for position, other in reversed(list(enumerate(others))):
            value = choose(indicator(flat(at, shape), "<=", position), other, value) if other != value else value
        return value

    def _viewed(self, step: Step, base: Array) -> Array:
        (entry,) = self._results(step, {step.operands[0]: lambda: base})
        return Array(self.shape(step.results[0]), entry, base.kind)

    def _results(self, step: Step, known: Mapping[Value, Callable[[], Array]]) -> Sequence[Entry]:
        read, numbers = list[Expr](), list[Expr]()
        kind = self.program.tensors[step.results[0]].kind
        spreads_nan = not (step.is_view or kind == "boolean" or SELECTING.fullmatch(step.operator))

        def noted(entry: Entry, *at: Expr) -> Expr:
            read.append(found := entry(*at))
            return found

        def checked(entry: Entry, *at: Expr) -> Expr:
            """In exact arithmetic `0 * log(x)` is 0, but the code gives NaN for a negative x."""
            read.clear()
            found = entry(*at)
            if self.draft.partial_in(*read, *numbers) - self.draft.partial_in(found):
                raise Unreadable(DEPENDS_ON_NAN)
            return found

        def given(argument: Any) -> Any:
            if isinstance(argument, list | tuple):
                return list(map(given, argument))
            if isinstance(argument, Value):
                array = known[argument]()
                return array._replace(at=partial(noted, array.at)) if spreads_nan else array
            if isinstance(argument, str | None):
                return argument
            numbers.append(self.number(argument, is_operand=True))
            return numbers[-1]

        with _placed(step):
            layouts = [self.program.tensors[value] for value in step.results]
            if step.operator not in ROWS:
                raise Unreadable("it has no rule")
            if other := next((each.dtype for each in layouts if each.kind == "other"), None):
                raise Unreadable(f"it gives {other}")
            if layouts[0].dtype not in WIDE:
                self.draft.assumed[f"{layouts[0].dtype} holds its values exactly"] = None
            convention = partial(self._convention, step.results[0])
            shapes = list(map(self.shape, step.results))
            is_forward = step.results[0] not in self._backward
            op = Operation(self.draft, shapes, kind, convention, self.reads_positions, step.part_of, is_forward)
            try:
                inspect.signature(ROWS[step.operator]).bind(op, *step.operands, **step.options)
            except TypeError:
                raise Unreadable(f"it has no rule with {', '.join(step.options)}") from None
            found = ROWS[step.operator](op, *given(step.operands), **{k: given(v) for k, v in step.options.items()})
        entries = [found] if callable(found) else found
        return [partial(checked, each) for each in entries] if spreads_nan else entries

    def _result(self, step: Step, position: int, results: Callable[[], Sequence[Entry]]) -> Array:
        value, entry = step.results[position], results()[position]

        def placed(*at: Expr) -> Expr:
            with _placed(step):
                spend(_length(found := entry(*at)))
                return found

        array = Array(self.shape(value), placed, self.program.tensors[value].kind)
        is_shared = self._reads[value] > 1 or (self.draft.for_proof and step.operator in REDUCING)
        if step.operator in NAMES and value not in self.program.outputs:
            self._names.setdefault(value, NAMES[step.operator])
        return self._finished(value, array, is_shared)

    def _finished(self, value: Value, array: Array, is_shared: bool) -> Array:
        if S.Zero in array.shape:
            return array._replace(at=lambda *at: S.Zero)
        name = self._names.get(value)
        array = array._replace(at=cache(array.at))
        return self.draft.named(array, name or "t") if name or is_shared else array

    def _convention(self, value: Value, name: str, ways: int, gap: Expr) -> int:
        self.borders.setdefault((value, name), gap)
        if name == BORDER and self._has_stops:  # The value may stay the same while the window of a stand-in moves.
            return 0
        self.sites |= {(value, name): ways} if ways > 1 else {}
        return self.conventions.get((value, name), 0)


@lru_cache(maxsize=4096)
def _length(expr: Expr) -> int:
    return 1 + sum(map(_length, expr.args))


@contextmanager
def _placed(step: Step) -> Iterator[None]:
    """Gives an error the operator and the line at which it arose."""
    try:
        yield
    except (Invalid, Unreadable) as error:
        if isinstance(error, Unreadable) and error.place:
            raise
        raise Unreadable(f"{step.operator}: {error.cause}", step.place or "a line of torch's") from None
