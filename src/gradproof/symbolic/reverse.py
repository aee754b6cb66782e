"""Reverse mode: differentiating a formula gives a formula. Forward mode and second order compose it."""

from collections import defaultdict
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace

import sympy
from sympy import Expr, S

from .formula import Argument, Definition, Formula
from .functions import RULES
from .indices import (
    Vacant,
    free_indices,
    fresh_index,
    fresh_name,
    renaming,
    substitute,
    symbol_names,
    unshadowed,
    within,
)
from .nodes import Element, Index, Reduction, compare, element, names_in, parts_of
from .recurrence import Recurrence, in_order
from .slopes import Path, paths
from .steps import moved, only_step
from .sums import Guard, guarded, is_finite, not_empty, total, unguarded

MAX_INHERITED_GUARDS = 4
"""More are folded into one named mask, or a chain of branches would repeat every test at every step."""


@dataclass(frozen=True)
class Step:
    """One use of the chain rule: how the gradient of `result` reaches `source`."""

    result: Element
    """A defined entry, such as `y[k, l]`."""
    source: Element
    """An entry of an array that it reads, such as `xhat[i, j]`."""
    cotangent: Element
    """The gradient of the loss for `result`."""
    paths: tuple[Path, ...]
    contribution: Expr
    """What the gradient for `source` gains: the cotangent times the paths, summed, with deltas contracted."""


@dataclass(frozen=True)
class Gradient:
    formula: Formula
    """Takes the cotangents, then the arguments; returns the gradient of each input. Defines every gradient."""
    names: Mapping[str, str]
    """For each input and definition, the name of its gradient. For an output, that of the cotangent passed in."""
    steps: tuple[Step, ...]


def reverse(formula: Formula, naming: Callable[[str], str] = "d{}".format, *, contain: bool = False) -> Gradient:
    """Differentiate `formula`.

    With `contain`, an entry that no branch taken reads passes back exactly zero, even where its own slope is
    NaN, and so does a sum over an empty axis. That changes nothing where all values are finite and all named sizes
    positive, so proofs and reports do without it.
    """
    spans: dict[str, set[Index]] = {}
    while True:
        sweep = _Sweep(formula, naming, contain, spans)
        gradient = sweep.run()
        if not sweep.is_too_narrow:
            return gradient
        spans = sweep.spans


def second_order(gradient: Gradient) -> Formula:
    """The backward of a backward: returns a gradient for each cotangent, then one for each input."""
    first = set(gradient.names.values())
    return reverse(
        gradient.formula.pruned(), lambda name: f"d{name}" if name in first else f"d2{name}", contain=True
    ).formula


def forward_mode(formula: Formula, gradient: Gradient) -> Formula:
    """The Jacobian-vector product. A backward is linear in its cotangents, so this is its gradient in them."""
    primal = {name: of for of, name in gradient.names.items()}
    cotangents = gradient.formula.arguments[: len(formula.outputs)]
    fixed = tuple(replace(each, kind="data") if each.kind == "input" else each for each in formula.arguments)
    linear = replace(gradient.formula.pruned(), arguments=cotangents + fixed)
    transposed = reverse(
        linear, lambda name: f"t{primal[name]}" if name in primal else f"g{name}", contain=True
    ).formula
    return replace(transposed, arguments=transposed.arguments[: len(formula.inputs)] + formula.arguments).pruned()


def _reuses(body: Expr, result: Element) -> dict[Expr, Expr]:
    """Parts of a slope that the result already holds: the slope of `t = tanh(u)` is `1 - t^2`."""
    if body.is_Pow and body.exp.is_Rational and (times := (body.exp - 1) / body.exp).is_Integer:
        return {body.base ** (body.exp - 1): result**times}
    return {body: result} if type(body) in RULES else {}


def _reads_all(entry: Element, head: Element, summed: tuple[Expr, ...], vacant: Vacant) -> bool:
    """Whether `entry` goes through its whole array as the summed indices go through their values."""
    sizes = {index: index.size for index in entry.subscripts if isinstance(index, Index)}
    is_whole = list(sizes.values()) == [index.size for index in head.subscripts]
    return is_whole and not not_empty(set(summed) - sizes.keys(), vacant)


def _matched(body: Expr, indices: Collection[Index], source: Element) -> dict[Index, Index]:
    """Those of the indices that are the subscript of one axis of the source wherever it is read, with that axis's."""
    entries = [entry.subscripts for entry in parts_of(body, Element) if entry.name == source.name]
    bound = {index for reduction in parts_of(body, Reduction) for index in reduction.indices}
    return {
        used[0]: own
        for own, *used in zip(source.subscripts, *entries, strict=True)
        if len(set(used)) == 1 and used[0] in indices and used[0] not in bound and used[0].size == own.size
    }


def _is_count(expr: Expr) -> bool:
    """Whether it is positive, given that `total` guards each count that could be zero."""
    return is_finite(expr, frozenset()) and bool(expr.is_positive)


class _Sweep:
    def __init__(
        self, formula: Formula, naming: Callable[[str], str], contain: bool, spans: Mapping[str, set[Index]]
    ) -> None:
        self.formula, self.contain = formula, contain
        self.spans = dict(spans)
        """Within a recurrence, the indices on which it depends whether an entry is read. A sweep may find more."""
        self.is_too_narrow = False
        self.vacant: Vacant = formula.vacant if contain else frozenset()
        self.taken = set(formula.names)
        self.names = {array.name: self._fresh(naming(array.name)) for array in formula.differentiable}
        self.heads = {array.name: self._head(array) for array in formula.differentiable}
        self.subscripted = {name for name, array in formula.arrays.items() if array.sizes}
        self.gains: dict[str, list[Expr]] = defaultdict(list)
        # For each array, terms that are positive at the entries which some branch taken reads.
        self.reach: dict[str, list[Expr]] = defaultdict(list)
        self.definitions: list[Definition] = []
        self.steps: list[Step] = []

    def run(self) -> Gradient:
        formula = self.formula
        cotangents = []
        for name in formula.outputs:
            output = formula.defined[name]
            cotangents.append(Argument(self.names[name], "input", output.sizes, output.axes))
            self.reach[name].append(S.One)
        for definition in reversed(formula.definitions):
            if (recurrence := formula.recurrence_of(definition.name)) is None:
                gradient = self._collect(definition)
                if self.reach[definition.name]:
                    self._pull_back(definition, gradient, self._live(definition))
            elif definition is recurrence.definitions[-1]:
                self._pull_back_steps(recurrence)
        for argument in formula.inputs:
            self._collect(argument)
        derived = replace(
            formula,
            arguments=(*cotangents, *formula.arguments),
            definitions=in_order([*formula.definitions, *self.definitions]),
            outputs=tuple(self.names[argument.name] for argument in formula.inputs),
            claims=(),
            passages=(),
        )
        return Gradient(derived, self.names, tuple(self.steps))

    def _fresh(self, wanted: str) -> str:
        name = fresh_name(wanted, self.taken)
        self.taken.add(name)
        return name

    def _head(self, array: Argument | Definition) -> Element:
        """The array under the index names that its author gave it."""
        if isinstance(array, Definition):
            return array.head
        for definition in reversed(self.formula.definitions):
            for entry in sympy.preorder_traversal(definition.body):
                if isinstance(entry, Element) and entry.name == array.name:
                    sizes = {index.name: index.size for index in entry.subscripts if isinstance(index, Index)}
                    if tuple(sizes.values()) == array.sizes:
                        return entry
        indices: list[Index] = []
        for size in array.sizes:
            indices.append(fresh_index(size, self.taken | symbol_names(*indices)))
        return array.at(*indices)

    def _whole(self, name: str) -> str:
        """What to call the whole gradient. That of an output is more than the cotangent passed in."""
        return self._fresh(f"{self.names[name]}_total") if name in self.formula.outputs else self.names[name]

    def _collect(self, array: Argument | Definition, whole: str = "") -> str:
        """Define the whole gradient of an array, once all its readers have added to it, and return its name."""
        indices, gains = self.heads[array.name].subscripts, self.gains[array.name]
        if array.name in self.formula.outputs:
            if not gains and not whole:
                return self.names[array.name]
            gains = [element(self.names[array.name], indices), *gains]
        whole = whole or self._whole(array.name)
        self.definitions.append(Definition(whole, indices, sympy.Add(*gains), array.axes))
        return whole

    def _pull_back_steps(self, recurrence: Recurrence) -> None:
        """What a later step reads gets its gradient from that step, so it is named first and defined last.

        The same goes for the count of its reads.
        """
        is_reached, carried = any(self.reach[name] for name in recurrence.axes), recurrence.carried
        wholes = {name: self._whole(name) for name in sorted(carried)}
        counts: dict[str, Definition] = {}
        for definition in reversed(recurrence.definitions):
            name = definition.name
            gradient = wholes[name] if name in carried else self._collect(definition)
            if name not in carried:
                if self.reach[name]:
                    self._pull_back(definition, gradient, self._live(definition))
            elif is_reached and self._reads(definition) is S.One:
                self._pull_back(definition, gradient, S.One)
            elif is_reached:
                span = self.spans.setdefault(
                    name, {recurrence.step_of(definition)} | free_indices(self._reads(definition))
                )
                counts[name] = self._count(definition, span, S.Zero)
                self._pull_back(definition, gradient, _positive(counts[name]))
        for definition in reversed(recurrence.definitions):
            if definition.name in carried:
                self._collect(definition, wholes[definition.name])
            if definition.name in counts:
                self.definitions.append(counts[definition.name].with_body(counted := self._reads(definition)))
                self.is_too_narrow |= not free_indices(counted) <= self.spans[definition.name]
                self.spans[definition.name] |= free_indices(counted)

    def _pull_back(self, definition: Definition, gradient: str, live: Expr) -> None:
        recurrence = self.formula.recurrence_of(definition.name)
        axes = recurrence.axes if recurrence else {}
        for name in sorted(names_in(definition.body) & self.names.keys()):
            source = self.heads[name]
            clashes = {index.name for index in source.subscripts}
            # Only the terms that read the source, or a long sum would be renamed once for each of its terms.
            body = sympy.Add(*(term for term in sympy.Add.make_args(definition.body) if name in names_in(term)))
            is_whole = body == definition.body
            # Reports show each delta. Code is spared those that would only rename an index and then name it back.
            steps = [definition.indices[axes[definition.name]]] if name in axes else []
            matched = _matched(body, {*definition.indices} - {*steps}, source) if self.contain else {}
            unmatched = [index for index in definition.indices if index not in matched]
            is_clash = any(index.name in clashes for index in unmatched)
            renamed = renaming(unmatched, clashes, self.taken | symbol_names(definition.head, body)) if is_clash else {}
            renamed |= matched
            result, body = substitute(definition.head, renamed), substitute(body, renamed)
            found = paths(body, [name], clashes | symbol_names(result) | self._scalars)
            if is_whole and (reuses := _reuses(body, result)):
                found = [replace(path, slope=path.slope.xreplace(reuses)) for path in found]
            cotangent = element(gradient, result.subscripts)
            inherited = unguarded(substitute(live, renamed))[0]
            terms, vacant = [], within(self.vacant, source.subscripts)
            for path in found:
                summed = (*(index for index in result.subscripts if index not in matched.values()), *path.bound)
                contained = replace(path, guards=(*inherited, *path.guards))
                term = (path if is_finite(path.slope, within(vacant, summed)) else contained).term(source, cotangent)
                # A sum over the steps would hide that the gradient is a recurrence too.
                stepped = {
                    step: step + source.subscripts[axes[name]] - path.entry.subscripts[axes[name]]
                    for step in (renamed.get(each, each) for each in steps)
                }
                rest, term = [index for index in summed if index not in stepped], moved(term, stepped)
                step = result.subscripts[axes[definition.name]] if axes else None
                if step in rest and (first := only_step(term, step)) is not None:
                    term = guarded(
                        not_empty([step], vacant), total([each for each in rest if each != step], first, vacant)
                    )
                else:
                    term = total(rest, term, vacant)
                terms.append(unshadowed(term, clashes))
                if self.contain and (contained.guards or not _reads_all(path.entry, source, summed, vacant)):
                    # With the same guards, a count gives way in `_live` to a read that is certain.
                    filled = not_empty((index for index in summed if index.size in vacant), vacant)
                    counted = replace(contained, slope=S.One, guards=(*filled, *contained.guards))
                    self.reach[name].append(total(rest, moved(counted.term(source), stepped), vacant))
                else:
                    self.reach[name].append(S.One)
            if found:
                self.gains[name] += terms
                self.steps.append(Step(result, source, cotangent, tuple(found), sympy.Add(*terms)))

    @property
    def _scalars(self) -> set[str]:
        """Names that stand bare in an expression, and so would be confused with an index."""
        return self.taken - self.subscripted

    def _reads(self, definition: Definition) -> Expr:
        """Positive at the entries of a definition that some branch taken reads."""
        if not self.contain:
            return S.One
        # A positive count says as much as a one, and a read under more guards adds nothing to it.
        terms = [unguarded(term) for term in dict.fromkeys(self.reach[definition.name])]
        terms = [(guards, S.One if _is_count(count) else count) for guards, count in terms]
        certain = [set(guards) for guards, count in terms if count is S.One]
        if set() in certain:
            return S.One
        reads = dict.fromkeys(
            guarded(guards, count)
            for guards, count in terms
            if not any(each < set(guards) or (each == set(guards) and count is not S.One) for each in certain)
        )
        return sympy.Add(*reads)

    def _live(self, definition: Definition) -> Expr:
        """A guarded one: where the entries of a definition are read by some branch taken."""
        guards, count = unguarded(counted := self._reads(definition))
        if count is S.One and len(guards) <= MAX_INHERITED_GUARDS:
            return counted
        self.definitions.append(self._count(definition, free_indices(counted), counted))
        return _positive(self.definitions[-1])

    def _count(self, definition: Definition, span: Collection[Index], counted: Expr) -> Definition:
        indices = tuple(index for index in definition.indices if index in span)
        return Definition(self._fresh(f"{definition.name}_reads"), indices, counted)


def _positive(count: Definition) -> Expr:
    return guarded([Guard(compare(count.head, ">", 0), True)], S.One)
