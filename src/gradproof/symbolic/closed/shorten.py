"""The search for a short form. It may guess: its callers prove what it finds."""

from collections.abc import Callable
from functools import lru_cache

import sympy
from sympy import Expr, S

from ..algebra.identities import value_among
from ..algebra.theory import Theory
from ..indices import canonical, free_indices, unshadowed
from ..nodes import Element, Sum, Where, names_in
from .indexing import without_idle_tests
from .rules import Rule, applied, divisions, exchanged, outline, outlines, rules_of
from .terms import Expander, Term, TooLong, every_bracket, factored, length, with_fractions

MAX_REWRITES = 60
"""Tried on one expression."""
MAX_LENGTH = 400
"""A longer expression is left as it is."""
FULL_EFFORT = 55
"""The greatest workload at which each line gets the full effort. More lines share it, which bounds a report's time."""
MAX_FACTS = 4
"""Looked for on behalf of one expression."""
STEPS_PER_FACT = 12_000

Identity = tuple[Expr, Expr]


def share_of(effort: int, theory: Theory) -> int:
    return effort * FULL_EFFORT // max(theory.workload, FULL_EFFORT)


class Shortener:
    def __init__(self, theory: Theory) -> None:
        self.theory = theory
        self.identities: dict[Expr, Expr] = {}
        """The sums that were replaced by their values."""
        gradients = theory.formula.arrays.keys() - theory.forward.arrays.keys()
        self.expander = Expander(gradients, [each.body for each in theory.forward.definitions], self._trimmed)
        self._rewrites = 0
        self._asked: set[Expr] = set()

    def forms(self, expr: Expr) -> list[Expr]:
        """Forms that are shorter than `expr`, the shortest first."""
        if length(expr) > MAX_LENGTH:
            return []
        try:
            terms = self.expander.terms(without_idle_tests(expr))
            path = self._descent(self._each_alone(terms) if self._has_rivals(_flat(terms)) else terms)
            flat = _flat(path[-1])
            if (other := exchanged(flat, _rules(self.theory))) != flat:
                path += self._descent(self.expander.terms(other))
            for opens in (with_fractions, every_bracket):
                path += self._opened(min(path, key=_cost), opens)
            forms = sorted(dict.fromkeys(map(factored, reversed(path))), key=length)
        except (TooLong, RecursionError):
            return []
        scope = {index.name for index in free_indices(expr)}
        return [unshadowed(form, scope) for form in forms if length(form) < length(expr)]

    def _has_rivals(self, flat: Expr) -> bool:
        """Whether two definitions name one part, as the softmaxes of the rows and of the columns name `exp(s)`."""
        named = {
            (rule.pattern, rule.value)
            for rule in _rules(self.theory)
            if rule.others and not isinstance(rule.pattern, Element)
        }
        found = [outline(pattern) for pattern, _ in named if outline(pattern) in outlines(flat)]
        return len(found) > len(set(found))

    def _each_alone(self, terms: list[Term]) -> list[Term]:
        return self.expander.terms(_flat([each for term in terms for each in self._descent([term])[-1]]))

    def _opened(self, terms: list[Term], opens: Callable[[Expr], bool]) -> list[list[Term]]:
        """The form with more brackets multiplied out, if enough cancels to make it shorter."""
        before, self.expander.opens, identities = self.expander.opens, opens, dict(self.identities)
        try:
            found = self.expander.terms(_flat(terms))
        except TooLong:
            found = terms
        self.expander.opens = before
        if len(found) <= len(terms) + 1 and _cost(found) < _cost(terms):
            return self._descent(found)
        self.identities = identities
        return []

    def _descent(self, terms: list[Term]) -> list[list[Term]]:
        """Apply the rule that gains most, for as long as one does."""
        path = [terms]
        while options := self._options(_flat(terms)):
            best = min(options, key=_cost)
            if _cost(best) >= _cost(terms):
                break
            path.append(terms := best)
        return path

    def _options(self, flat: Expr) -> list[list[Term]]:
        present = outlines(flat)
        fitting = (rule for rule in _rules(self.theory) if outline(rule.pattern) in present)
        return [found for rule in fitting if (found := self._rewritten(rule, flat)) is not None]

    def _rewritten(self, rule: Rule, flat: Expr) -> list[Term] | None:
        if self._rewrites >= share_of(MAX_REWRITES, self.theory) or (changed := applied(rule, flat)) == flat:
            return None
        self._rewrites += 1
        try:
            found = self.expander.terms(changed)
        except TooLong:
            return None
        return found if divisions(rule, _flat(found)) <= divisions(rule, flat) else None

    def _trimmed(self, term: Term) -> Term:
        """Without the sums whose values are known, and the tests that another factor makes idle."""
        for base, exponent in term.powers.items():
            if isinstance(base, Sum) and self._is_forward(base) and self._may_ask(canonical(base)):
                value = _value(self.theory, canonical(base))
                if value is not None and (value or exponent > 0):
                    self.identities.setdefault(base, value)
                    term = term._replace(factors=term.factors / base**exponent).times(Term.of(value**exponent))
        piecewise = [base for base, exponent in term.powers.items() if isinstance(base, Where) and exponent == 1]
        if term.guards or piecewise:
            named = (base**e for base, e in term.powers.items() if e > 0 and self._may_vanish(base))
            rest = sympy.Mul(*named)
            tests = Term(S.One, sympy.Mul(*piecewise), term.guards)
            tested = tests.times(Term(S.One, rest)).expr
            if rest is not S.One and self._may_ask(tested) and _holds(self.theory, tested, rest):
                return Term(term.number, term.factors / tests.factors)
        return term

    def _may_ask(self, subject: Expr) -> bool:
        if len(self._asked) < MAX_FACTS:
            self._asked.add(subject)
        return subject in self._asked

    def _is_forward(self, expr: Expr) -> bool:
        """Whether `expr` is free of gradients, and reads something that a definition or an assumption constrains."""
        forward = self.theory.forward
        constrained = set(forward.defined).union(*map(names_in, forward.assumptions))
        return not self.expander.carries(expr) and not constrained.isdisjoint(names_in(expr))

    def _may_vanish(self, base: Expr) -> bool:
        return isinstance(base, Element) and base.name in self.theory.forward.arrays


def _flat(terms: list[Term]) -> Expr:
    return sympy.Add(*(term.expr for term in terms))


def _cost(terms: list[Term]) -> int:
    return length(factored(terms))


@lru_cache(maxsize=16)
def _rules(theory: Theory) -> list[Rule]:
    return rules_of(theory.forward)


@lru_cache(maxsize=1024)
def _holds(theory: Theory, left: Expr, right: Expr) -> bool:
    return value_among(theory, left, [right], share_of(STEPS_PER_FACT, theory)) is not None


@lru_cache(maxsize=1024)
def _value(theory: Theory, summed: Sum) -> Expr | None:
    count = sympy.Mul(*(index.size for index in summed.indices))
    return value_among(theory, summed, [S.Zero, S.One, count], share_of(STEPS_PER_FACT, theory))
