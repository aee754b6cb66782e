"""Regions of whole numbers, each the set at which some facts hold. Strides may be symbols."""

from collections.abc import Iterator

from .budget import spend
from .knowledge import Knowledge
from .linear import ANY, NEGATIVE, NONNEGATIVE, NONPOSITIVE, NONZERO, NULL, POSITIVE, Fact, Signs, satisfiable
from .polynomials import Atom, Kind, Monomial, Poly, single

Region = tuple[Fact, ...]

_SIZES = (Kind.SIZE, Kind.COUNT)


def fact_of(poly: Poly, signs: Signs) -> Fact:
    """About a whole number. A bound is written as one that is not negative."""
    if signs in (NEGATIVE, NONPOSITIVE):
        return fact_of(-poly, Signs(-sign for sign in signs))
    return Fact(poly - 1, NONNEGATIVE) if signs == POSITIVE else Fact(poly, signs)


def opposites(fact: Fact) -> list[Fact]:
    """Disjoint facts, of which one holds wherever this one does not."""
    rest = ANY - fact.signs
    return [fact_of(fact.poly, signs) for signs in ([POSITIVE, NEGATIVE] if rest == NONZERO else [rest])]


class Regions:
    def __init__(self, knowledge: Knowledge) -> None:
        self.knowledge = knowledge
        self._known = [fact_of(*fact) for fact in (*knowledge.facts, *knowledge.implied) if fact.poly.whole]
        self._excluded: dict[frozenset[Fact], bool] = {}

    def implies(self, region: Region, fact: Fact) -> bool:
        return fact in region or all(self.excludes(region, each) for each in opposites(fact))

    def is_empty(self, region: Region) -> bool:
        return any(self.excludes(region, fact) for fact in region)

    def excludes(self, region: Region, fact: Fact) -> bool:
        """True only if the fact holds nowhere in the region. The axes of an image are taken one at a time."""
        near, linked = {fact: None}, _variables(fact.poly)
        while more := [each for each in region if each not in near and linked & _variables(each.poly)]:
            near |= dict.fromkeys(more)
            linked = linked.union(*(_variables(each.poly) for each in more))
        near |= dict.fromkeys(each for each in (*region, *self._known) if _variables(each.poly) <= linked)
        if (key := frozenset(near)) not in self._excluded:
            facts = self._with_bounds(list(near))
            self._excluded[key] = not satisfiable([*facts, *_scaled(facts)])
        return self._excluded[key]

    def _with_bounds(self, facts: list[Fact]) -> list[Fact]:
        seen: set[Atom] = set()
        for fact in facts:  # The list grows.
            spend(2)
            for atom in sorted(fact.poly.atoms - seen):
                seen.add(atom)
                bounds = [Fact(atom.poly, self.knowledge.signs(atom.poly)), *self.knowledge.bounds(atom)]
                facts += [fact_of(*each) for each in bounds if each.poly.whole and each.signs != ANY]
        return list(dict.fromkeys(facts))


def _variables(poly: Poly) -> frozenset[Atom]:
    return poly.free | {atom for atom in poly.atoms if atom.kind is Kind.ENTRY}


def _scaled(facts: list[Fact]) -> Iterator[Fact]:
    """Each product is an unknown of its own. So `t >= 0` must be told that `s * t >= 0`, where that product occurs."""
    terms = dict.fromkeys(term for fact in facts for term in fact.poly.terms if len(term) > 1)
    for size in sorted({atom for term in terms for atom, _ in term if atom.kind in _SIZES}):
        for fact in (fact for fact in facts if fact.signs in (NULL, NONNEGATIVE)):
            spend(1)
            moving = [term for term in fact.poly.terms if term and not _is_size(term)] or filter(None, fact.poly.terms)
            if all(terms.keys() >= (single(term) * size.poly).terms.keys() for term in moving):
                yield Fact(fact.poly * size.poly, fact.signs)


def _is_size(term: Monomial) -> bool:
    return all(not atom.free and atom.kind is not Kind.ENTRY for atom, _ in term)
