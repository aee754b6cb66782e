"""A calculation line by line, and the moves that lead from one line to the next."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import islice

import sympy
from sympy import Expr

from ..closed import length, simplify
from ..formula import Definition, Formula
from ..indices import free_indices, substitute, symbol_names, unshadowed
from ..nodes import Delta, Element, Index, evaluated
from ..sums import guarded, product, total, unguarded
from .arrange import Arranger, plus

MAX_TERMS = 12
"""A product is not multiplied out into more."""
WORTH_A_LINE = 0.8
"""A form that is not this much shorter only hides where the terms came from."""


@dataclass
class Working:
    """`left` equals each line. All of these are as-written expressions."""

    left: Expr
    lines: list[tuple[Expr, str]] = field(default_factory=list)
    """Each with a word on how it follows."""
    identities: list[tuple[Expr, Expr]] = field(default_factory=list)
    """What the last line relies on."""
    terms: Sequence[Expr] = ()
    """Those of the last line, evaluated."""

    def add(self, line: Expr, note: str = "") -> None:
        if not self.lines or line != self.lines[-1][0]:
            self.lines.append((line, note))


@dataclass(frozen=True)
class Desk:
    """What every calculation about one formula needs."""

    formula: Formula
    arranged: Arranger

    def terms(self, terms: Iterable[Expr]) -> Expr:
        """One line, which keeps the terms apart and in the order of the line above."""
        return plus(map(self.arranged, terms))

    def finish(
        self, working: Working, sums: Iterable[tuple[Sequence[Index], Expr]], note: str = "rearrange"
    ) -> Working:
        """Carry out each sum over its indices, add them up and simplify. `note` is for when no delta goes."""
        scope = {index.name for index in free_indices(working.left)}
        split = [(indices, term) for indices, whole in sums for term in _split(indices, whole)]
        terms = [unshadowed(total(indices, term), scope) for indices, term in split]
        line = self.terms(terms)
        contracted = sum(_deltas(term) for _, term in split) > sum(map(_deltas, terms))
        collected = sympy.Add(*terms)
        if not working.lines:
            working.add(line)
        elif _parts(working.lines[-1][0]) != _parts(line) or evaluated(working.lines[-1][0]) != collected:
            working.add(line, "contract deltas" if contracted else note)
        simpler, identities = simplify(self.formula, collected)
        working.terms = [term for term in terms if term != 0]
        if identities or length(simpler) <= WORTH_A_LINE * length(sympy.Add(*working.terms, evaluate=False)):
            result = unshadowed(simpler, scope)
            working.add(self.arranged(result), "simplify")
            working.terms, working.identities = self.arranged.terms(result), list(identities)
        return working


def primed(definition: Definition, target: Element) -> Definition:
    """The definition with a prime on each index that is named like one of `target`."""
    clashes = symbol_names(*target.subscripts)
    renamed = {index: Index(f"{index.name}'", index.size) for index in definition.indices if index.name in clashes}
    indices = tuple(renamed.get(index, index) for index in definition.indices)
    body = unshadowed(substitute(definition.body, renamed), clashes | symbol_names(*indices))
    return replace(definition, indices=indices, body=body, written=None)


def _parts(line: Expr) -> Counter[Expr]:
    """The same for lines that differ only in order."""
    return Counter(part for part in sympy.preorder_traversal(line) if not part.args)


def _deltas(line: Expr) -> int:
    return sum(isinstance(part, Delta) for part in sympy.preorder_traversal(line))


def _split(indices: Sequence[Index], term: Expr) -> list[Expr]:
    """`term` multiplied out just far enough to free the deltas that can fix one of the indices."""

    def parts(term: Expr) -> Iterator[Expr]:
        guards, value = unguarded(term)
        factors = sympy.Mul.make_args(value)
        for position, factor in enumerate(factors):
            if factor.is_Add and any(not free_indices(delta).isdisjoint(indices) for delta in factor.atoms(Delta)):
                for part in sorted(factor.args, key=lambda part: (-_deltas(part), part.sort_key())):
                    yield from parts(guarded(guards, product(*factors[:position], part, *factors[position + 1 :])))
                return
        yield term

    found = list(islice(parts(term), MAX_TERMS + 1))
    return found if len(found) <= MAX_TERMS else [term]
