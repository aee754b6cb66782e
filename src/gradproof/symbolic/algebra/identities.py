"""Whether two expressions are equal wherever both are defined."""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from copy import copy
from dataclasses import replace
from typing import NamedTuple

import sympy
from sympy import Expr

from ..indices import canonical, free_indices, substitute
from ..nodes import Compare, Index
from ..notation import Arrays
from .budget import OutOfSteps, Unsupported, budget, steps_left
from .conditions import Condition, Conditions
from .decide import MAX_DEPTH, STEPS_PER_LEMMA, Case
from .derivatives import Derivatives
from .factors import without_content
from .induction import Steps, has_running_totals
from .knowledge import Contradiction, Law
from .linear import ANY, NONZERO, NULL, POSITIVE, Fact, Signs
from .polynomials import TESTS, Kind, Poly, Table, monomial, multiply
from .reductions import Algebra
from .theory import NEAR_LEVELS, Theory
from .translate import Translator, Values
from .windows import Windows

MAX_RELATED_TESTS = 3
"""With no more other tests than this in a condition, it is worth asking whether one test settles them."""
MAX_SPARED_SIZES = 6


class Setting:
    """The conditions under which one identity is to be shown. Raises `Contradiction` if they cannot all hold."""

    def __init__(self, derivatives: Derivatives, indices: Iterable[Index], table: Table | None = None) -> None:
        self.derivatives = derivatives
        self.case = Case(Algebra(Table() if table is None else table))
        self.translator = Translator(derivatives, self.case.algebra)
        self.assumed: list[Condition] = []
        """Those that are neither evident nor stated in the formula."""
        self._taken: dict[Condition, None] = {}
        self._fixed = self.translator.variables(indices, "")
        for constant in derivatives.theory.formula.constants:
            if constant.default > 0 and not constant.symbol.is_integer:
                self._learn(Fact(self.translator.poly(constant.symbol, {}), POSITIVE))

    def equal(self, left: Expr, right: Expr) -> bool:
        is_windowed = self.case.depth < MAX_DEPTH and self.derivatives.theory.has_windows(sympy.Tuple(left, right))
        if is_windowed and Windows(self.case, self.translator).equal(left, right, self._values):
            return True
        return Steps(self.case, self.translator).vanishes(self._gap(left, right))

    def is_evident_by_steps(self, left: Expr, right: Expr) -> bool:
        """Most claims about a recurrence need no tactic, and tactics would spend the steps that induction needs."""
        theory = self.derivatives.theory
        if theory.sources(sympy.Tuple(left, right)).isdisjoint(theory.states):
            return False
        plain = copy(self)
        plain.case = replace(self.case, depth=MAX_DEPTH)
        ways = [plain.equal, plain.equal_by_induction]
        if has_running_totals(self._gap(left, right)):
            ways.reverse()
        for way in ways:
            with suppress(OutOfSteps), budget(steps_left() // 3):
                if way(left, right):
                    return True
        return False

    def equal_by_induction(self, left: Expr, right: Expr) -> bool:
        """The claim is used at other values of its indices, where a condition on its own values need not hold."""
        gap = self._gap(left, right)
        if not Steps(self.case, self.translator).may_need_induction(gap):
            return False
        general = self
        if not all(each.is_general for each in self._taken):
            general = Setting(self.derivatives, self._fixed, self.case.algebra.table)
            general.take(each for each in self._taken if each.is_general)
            content, rest = without_content(gap)  # A denominator may be zero at other steps.
            gap = general.case.algebra.rebuild(rest * monomial({atom: n for atom, n in content.items() if n > 0}))
        return Steps(replace(general.case, depth=self.case.depth), general.translator).by_induction(gap)

    @property
    def _values(self) -> Values:
        return {index: self.case.algebra.rebuild(value) for index, value in self._fixed.items()}

    def _gap(self, left: Expr, right: Expr) -> Poly:
        return self.translator.poly(left, self._values) - self.translator.poly(right, self._values)

    def take(self, conditions: Iterable[Condition]) -> None:
        for condition in conditions:
            if condition not in self._taken:
                self._taken[condition] = None
                self._take(condition)

    def _take(self, condition: Condition) -> None:
        bound = self.translator.variables(condition.indices, "@")
        values = {**self._values, **bound}
        if condition.averaged:
            self._take_averaged(condition, values)
            return
        evident = self.translator.evident_signs(condition.expr, values)
        if evident != ANY:
            self._exclude(self._failure(Condition(condition.expr, evident), values), bound)
        if evident <= condition.signs:
            return
        failure = self._failure(condition, values)
        if not condition.known and failure and not self.case.within(STEPS_PER_LEMMA, failure):
            self.assumed.append(replace(condition, signs=condition.signs & evident))
        self._exclude(failure, bound)

    def _take_averaged(self, condition: Condition, values: Values) -> None:
        """Show the condition for every draw. Nothing can be assumed of the noise, since it is drawn uniformly."""
        theory, drawn = self.derivatives.theory, Translator(self.derivatives, self.case.algebra, draw=1)
        if drawn.evident_signs(condition.expr, values) <= condition.signs:
            return
        if self.case.within(STEPS_PER_LEMMA, self._failure(condition, values, drawn)):
            return
        if theory.is_noisy(condition.expr):
            raise Unsupported(
                f"the expectation needs {condition.text(theory.formula.arrays)} for every draw, which was not shown"
            )
        guards = tuple(guard for guard in condition.guards if not theory.is_noisy(guard))
        self._take(replace(condition, guards=guards, averaged=False))

    def _failure(self, condition: Condition, values: Values, translator: Translator | None = None) -> Poly:
        """One where the condition fails."""
        translator = translator or self.translator
        fails = self.case.algebra.test(translator.poly(condition.expr, values), ANY - condition.signs)
        return fails and multiply([fails, *(translator.poly(guard, values) for guard in condition.guards)])

    def _exclude(self, failure: Poly, bound: Values) -> None:
        """Note that `failure` is zero for all values of the bound indices.

        That is kept as signs of what it tests where those say it all, else as it stands.
        """
        for tested in dict.fromkeys(atom.arg for atom in sorted(failure.atoms) if atom.kind in TESTS):
            algebra = self.case.algebra
            tested = algebra.rebuild(tested)
            signs = algebra.signs(tested)
            guarded = failure * self._filled(bound, tested)
            allowed = Signs(sign for sign in signs if self._allows(guarded, Fact(tested, Signs([sign]))))
            if allowed != signs:
                self._learn(Fact(tested, allowed))
        failure = self.case.algebra.rebuild(failure)
        if failure := failure and failure * self._filled(bound, failure):
            if self.case.algebra.signs(failure) <= NONZERO:
                raise Contradiction
            self.case = replace(self.case, excluded=(*self.case.excluded, _law(Fact(failure, NULL))))

    def _filled(self, bound: Values, law: Poly) -> Poly:
        """One where each bound index that `law` lacks has a value. A normal form may rest on that, and not show it."""
        algebra = self.case.algebra
        lacking = [atom for value in bound.values() for atom in value.atoms - law.free]
        return multiply(algebra.test(algebra.rebuild(index.arg), POSITIVE) for index in lacking)

    def _allows(self, failure: Poly, fact: Fact) -> bool:
        tests = [atom for atom in failure.atoms if atom.kind in TESTS and atom.arg == fact.poly]
        rest = failure.fixing({atom: fact.signs == (NULL if atom.kind is Kind.ZERO else POSITIVE) for atom in tests})
        if not 0 < len(rest.atoms) <= MAX_RELATED_TESTS:
            return not rest.number
        try:
            return not self.case.algebra.given(fact).rebuild(rest).number
        except Contradiction:
            return False

    def _learn(self, fact: Fact) -> None:
        if not fact.signs:
            raise Contradiction
        algebra, law = self.case.algebra, _law(fact)
        algebra = replace(algebra, laws=(*algebra.laws, law)) if law.indices else algebra.given(fact)
        self.case, self.translator = replace(self.case, algebra=algebra), Translator(self.derivatives, algebra)


def _law(fact: Fact) -> Law:
    return Law(tuple(index for index in sorted(fact.poly.free) if index.name.startswith("@")), *fact)


class Outcome(NamedTuple):
    proved: bool
    assumes: tuple[str, ...] = ()
    reason: str = ""
    """Why there is no proof."""


def attempt(theory: Theory, left: Expr, right: Expr, steps: int, *, locally: bool = False) -> Outcome:
    """Try to show that `left` equals `right` wherever both are defined.

    What the outputs need to be defined is assumed too, but only if the proof does not go without. With `locally`,
    a deep formula is never written out in full.
    """
    if locally and (nearest := theory.near(sympy.Tuple(left, right), levels=1, deep=NEAR_LEVELS)) is not None:
        # Most steps of a derivation use no definition but those that they name.
        outcome = _attempt(nearest, left, right, steps // 16, outputs=False)
        if outcome.proved:
            return outcome
    if (near := theory.near(sympy.Tuple(left, right))) is not None:
        outcome = _attempt(near, left, right, steps // 4, outputs=False)
        if outcome.proved or locally:
            return outcome
    return _attempt(theory, left, right, steps, outputs=True)


def attempt_given(theory: Theory, left: Expr, right: Expr, steps: int, given: Sequence[Condition]) -> Outcome:
    """As `attempt`, but only where some further conditions hold."""
    return _given_sizes(theory, left, right, steps, False, theory.forward.size_tests, given)


def _attempt(theory: Theory, left: Expr, right: Expr, steps: int, outputs: bool) -> Outcome:
    """With none of what the formula demands of its sizes; or with all, and then without each that can be spared."""
    sizes = theory.forward.size_tests
    if sizes and (free := _given_sizes(theory, left, right, steps // 2, outputs, ())).proved:
        return free
    outcome = _given_sizes(theory, left, right, steps, outputs, sizes)
    for test in sizes[:MAX_SPARED_SIZES]:
        fewer = tuple(each for each in sizes if each != test)
        if outcome.assumes and (spared := _given_sizes(theory, left, right, steps // 4, outputs, fewer)).proved:
            outcome, sizes = spared, fewer
    return outcome


def _given_sizes(
    theory: Theory,
    left: Expr,
    right: Expr,
    steps: int,
    outputs: bool,
    sizes: Sequence[Compare],
    given: Sequence[Condition] = (),
) -> Outcome:
    try:
        with budget(steps):
            conditions, setting = _prepared(theory, sizes, left, right)
            setting.take(given)
            if not (setting.is_evident_by_steps(left, right) or setting.equal(left, right)):
                before = setting.case
                setting.take(conditions.of_outputs() if outputs else ())
                is_equal = setting.case is not before and setting.equal(left, right)
                if not is_equal and not setting.equal_by_induction(left, right):
                    return Outcome(False, reason="the two sides were not brought to the same form")
            return Outcome(True, listed(setting.assumed, theory.formula.arrays))
    except (OutOfSteps, RecursionError):
        return Outcome(False, reason=f"the proof was given up after {steps:,} steps")
    except Contradiction:
        return Outcome(False, reason="the assumptions and the conditions for the claim to be defined cannot all hold")
    except Unsupported as error:
        return Outcome(False, reason=str(error))


def conditions_of_each(theory: Theory, left: Expr, right: Expr, steps: int) -> tuple[list[Condition], list[Condition]]:
    """What the outputs and `left` need to be defined, and what of that for `right` was not shown to follow."""
    with budget(steps):
        indices = free_indices(left) | free_indices(right)
        conditions, setting = _prepared(theory, theory.forward.size_tests, sympy.Tuple(*indices))
        setting.take(conditions.of_outputs())
        setting.take(conditions.of_claim(left))
        count = len(setting.assumed)
        setting.take(conditions.of_claim(right))
        return setting.assumed[:count], setting.assumed[count:]


def value_among(theory: Theory, expr: Expr, values: Sequence[Expr], steps: int) -> Expr | None:
    """The first of the values that `expr` is shown to equal. They have no indices or conditions that it lacks."""
    try:
        with budget(steps):
            setting = _prepared(theory.near(expr) or theory, theory.forward.size_tests, expr)[1]
            setting.case = replace(setting.case, depth=MAX_DEPTH)  # most guesses are wrong, and tactics are slow
            return next((value for value in values if setting.equal(expr, value)), None)
    except (OutOfSteps, RecursionError, Contradiction, Unsupported):
        return None


def _prepared(theory: Theory, sizes: Sequence[Compare], *sides: Expr) -> tuple[Conditions, Setting]:
    derivatives, indices = Derivatives(theory), frozenset[Index]().union(*map(free_indices, sides))
    conditions, setting = Conditions(derivatives, indices, sizes), Setting(derivatives, indices)
    setting.take(conditions.of_claim(*sides))
    return conditions, setting


def listed(assumed: Sequence[Condition], arrays: Arrays) -> tuple[str, ...]:
    """Without a condition that another states for all indices, or in every branch."""

    def pattern(condition: Condition) -> object:
        free = free_indices(condition.expr)
        order = dict.fromkeys(part for part in sympy.preorder_traversal(condition.expr) if part in free)
        blank = {index: Index(f"@{n}", index.size) for n, index in enumerate(order)}
        return canonical(substitute(condition.expr, blank)), len(blank)

    def covers(a: Condition, b: Condition) -> bool:
        general = free_indices(a.expr) <= a.indices and pattern(a) == pattern(b)
        return not a.guards and a.signs <= b.signs and (general or a.expr == b.expr)

    kept: list[Condition] = []
    for condition in assumed:
        if not any(covers(each, condition) for each in kept):
            kept = [each for each in kept if not covers(condition, each)] + [condition]
    return tuple(dict.fromkeys(each.text(arrays) for each in kept))
