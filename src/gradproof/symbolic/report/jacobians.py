"""The other way to a gradient: where routes from an array fork and meet again, work out the whole Jacobian first."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

import sympy
from sympy import Expr

from ..closed import length
from ..formula import Definition, Formula
from ..indices import ordered_indices, substitute, symbol_names, unshadowed
from ..nodes import Diff, Element, Index, Reduction, Stop, Surrogate, element, names_in, rebuilt
from ..reverse import Gradient, Step
from ..slopes import Path, paths
from ..sums import guarded, product, total
from .arrange import Kept
from .backward import chain_rule, whole_gradient
from .working import Desk, Working, primed

MAX_DEFINITIONS = 6
"""Between a fork and its join. A Jacobian through more is too long to learn from."""
MAX_LENGTH = 200
"""Of one Jacobian: about four lines."""


@dataclass(frozen=True)
class Fork:
    source: Element
    between: tuple[Definition, ...]
    """In order. Every route from the source to an output passes the last."""


@dataclass(frozen=True)
class Route:
    fork: Fork
    derivatives: tuple[tuple[Expr, Working], ...]
    """Of each definition, by its name, and of each bracket that several of them share."""
    chain: Working


def forks(formula: Formula, steps: Mapping[str, list[Step]]) -> Iterator[Fork]:
    """The outermost forks with a sum, without which the Jacobian is diagonal, and with no branch to clutter it.

    None leads into a recurrence, whose Jacobian has a factor for each step.
    """
    places = {name: place for place, name in enumerate(formula.arrays)}
    inside = set(formula.outputs)
    stepped = {name for each in formula.recurrences for name in each.axes}
    for name in sorted(steps, key=places.__getitem__):
        if name in inside or len(steps[name]) < 2:
            continue
        frontier, between = {step.result.name for step in steps[name]}, []
        while len(frontier) > 1 and stepped.isdisjoint(frontier):
            between.append(first := min(frontier, key=places.__getitem__))
            frontier = frontier - {first} | {step.result.name for step in steps.get(first, ())}
        if not stepped.isdisjoint(frontier):
            continue
        found = [path for each in (name, *between) for step in steps.get(each, ()) for path in step.paths]
        is_instructive = any(path.bound for path in found) and not any(path.guards for path in found)
        if is_instructive and len(between) < MAX_DEFINITIONS and set(formula.outputs).isdisjoint(between):
            inside.update(between)
            yield Fork(steps[name][0].source, tuple(formula.defined[each] for each in (*between, *frontier)))


def route(desk: Desk, gradient: Gradient, fork: Fork) -> Route | None:
    """None if a Jacobian grows too long."""
    source, moving = fork.source, {fork.source.name, *(each.name for each in fork.between)}
    brackets = _Brackets(fork.between, moving)
    known: dict[str, Definition] = {}

    def derivative(entry: Element) -> Expr:
        return Path(entry).deltas(source) if entry.name == source.name else known[entry.name].body_at(entry.subscripts)

    derivatives = []
    for definition in brackets.definitions:
        definition = primed(definition, source)
        scope = symbol_names(*source.subscripts, *definition.indices)
        found = paths(definition.body, {source.name, *known}, scope | desk.formula.names)
        found.sort(key=lambda path: path.slope.could_extract_minus_sign())
        working = Working(Diff(desk.arranged(brackets.opened(definition.head)), source))
        factors = {
            "chain rule": [Diff(path.entry, source) for path in found],
            "substitute": [Kept(derivative(path.entry)) for path in found],
        }
        for note, inner in factors.items():
            terms = (total(path.bound, _weighted(path, factor)) for path, factor in zip(found, inner, strict=True))
            working.add(desk.terms(unshadowed(brackets.opened(term), scope) for term in terms), note)
        desk.finish(working, [(path.bound, brackets.opened(_weighted(path, derivative(path.entry)))) for path in found])
        if length(working.lines[-1][0]) > MAX_LENGTH:
            return None
        known[definition.name] = replace(definition, body=sympy.Add(*working.terms))
        original = brackets.named.get(definition.name)
        derivatives.append((original.body if original else element(definition.name), working))

    join = whole_gradient(gradient, fork.between[-1].name)
    chain = chain_rule(desk, element(gradient.names[source.name], source.subscripts), [(join, derivatives[-1][1])])
    return Route(fork, tuple(derivatives), chain)


def _weighted(path: Path, factor: Expr) -> Expr:
    return guarded(path.guards, product(path.slope, factor))


class _Brackets:
    """Gives a definition to each bracket, such as x - mu, that has several moving terms and is used more than once."""

    def __init__(self, definitions: tuple[Definition, ...], moving: set[str]) -> None:
        uses = defaultdict(list)
        for definition in definitions:
            for part in sympy.preorder_traversal(definition.body):
                moves = [term for term in part.args if names_in(term) & moving] if part.is_Add else []
                if len(moves) > 1 and not part.has(Reduction, Stop, Surrogate) and part != definition.body:
                    uses[_pattern(part)].append(part)
        # Its last use is the least likely to be within a sum, so its indices have the author's usual names.
        self._shared = {
            pattern: Definition(f"#{n}", ordered_indices(found[-1]), found[-1])
            for n, (pattern, found) in enumerate(uses.items())
            if len(found) > 1
        }
        self.named = {each.name: each for each in self._shared.values()}
        self.definitions: list[Definition] = []
        for definition in definitions:
            body = self._closed(definition.body)
            wanted = names_in(body) - {each.name for each in self.definitions}
            self.definitions += [each for name, each in self.named.items() if name in wanted]
            self.definitions.append(definition.with_body(body))

    def _closed(self, expr: Expr) -> Expr:
        if expr.is_Add and (shared := self._shared.get(_pattern(expr))):
            return shared.at(*ordered_indices(expr))
        return rebuilt(expr, self._closed)

    def opened(self, expr: Expr) -> Expr:
        if isinstance(expr, Element) and expr.name in self.named:
            return self.named[expr.name].body_at(expr.subscripts)
        return product(*map(self.opened, expr.args)) if expr.is_Mul else rebuilt(expr, self.opened)


def _pattern(expr: Expr) -> Expr:
    return substitute(expr, {index: Index(f"#{n}", index.size) for n, index in enumerate(ordered_indices(expr))})
