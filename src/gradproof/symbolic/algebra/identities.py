"""Whether two expressions are equal wherever both are defined."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

from sympy import Expr

from ..indices import free_indices
from ..nodes import Index
from .conditions import Condition, Conditions
from .decide import STEPS_PER_LEMMA, Case
from .knowledge import Contradiction, Law
from .linear import ANY, NONZERO, NULL, POSITIVE, Fact, Signs
from .polynomials import TESTS, Kind, Poly, Table, multiply
from .reductions import Algebra
from .theory import Derivatives
from .translate import Translator, Values


class Setting:
    """The conditions under which one identity is to be shown. Raises `Contradiction` if they cannot all hold."""

    def __init__(self, derivatives: Derivatives, indices: Iterable[Index]) -> None:
        self.derivatives = derivatives
        self.case = Case(Algebra(Table()))
        self.translator = Translator(derivatives, self.case.algebra)
        self.assumed: list[Condition] = []
        """Those that are neither evident nor stated in the formula."""
        self._taken: set[Condition] = set()
        self._fixed = self._variables(indices, "")
        for constant in derivatives.theory.formula.constants:
            if constant.default > 0 and not constant.symbol.is_integer:
                self._learn(Fact(self.translator.poly(constant.symbol, {}), POSITIVE))

    def equal(self, left: Expr, right: Expr) -> bool:
        values = {index: self.case.algebra.rebuild(value) for index, value in self._fixed.items()}
        return self.case.vanishes(self.translator.poly(left, values) - self.translator.poly(right, values))

    def take(self, conditions: Iterable[Condition]) -> None:
        for condition in conditions:
            if condition not in self._taken:
                self._taken.add(condition)
                self._take(condition)

    def _variables(self, indices: Iterable[Index], prefix: str) -> Values:
        table = self.case.algebra.table
        return {
            index: table.atom(Kind.INDEX, self.translator.poly(index.size, {}), name=prefix + index.name).poly
            for index in sorted(indices, key=Index.sort_key)
        }

    def _take(self, condition: Condition) -> None:
        values = {index: self.case.algebra.rebuild(value) for index, value in self._fixed.items()}
        values |= self._variables(condition.indices, "@")
        evident = self.translator.evident_signs(condition.expr, values)
        if evident != ANY:
            self._exclude(self._failure(Condition(condition.expr, evident), values))
        if evident <= condition.signs:
            return
        failure = self._failure(condition, values)
        if not condition.known and failure and not self.case.within(STEPS_PER_LEMMA, failure):
            self.assumed.append(replace(condition, signs=condition.signs & evident))
        self._exclude(failure)

    def _failure(self, condition: Condition, values: Values) -> Poly:
        """One where the condition fails."""
        fails = self.case.algebra.test(self.translator.poly(condition.expr, values), ANY - condition.signs)
        return fails and multiply([fails, *(self.translator.poly(guard, values) for guard in condition.guards)])

    def _exclude(self, failure: Poly) -> None:
        """Note that `failure` is zero: as signs of what it tests where that says it all, else as it stands."""
        for tested in dict.fromkeys(atom.arg for atom in sorted(failure.atoms) if atom.kind in TESTS):
            algebra = self.case.algebra
            tested = algebra.rebuild(tested)
            signs = algebra.signs(tested)
            allowed = Signs(sign for sign in signs if self._allows(failure, Fact(tested, Signs([sign]))))
            if allowed != signs:
                self._learn(Fact(tested, allowed))
        if failure := self.case.algebra.rebuild(failure):
            if self.case.algebra.signs(failure) <= NONZERO:
                raise Contradiction
            self.case = replace(self.case, excluded=(*self.case.excluded, _law(Fact(failure, NULL))))

    def _allows(self, failure: Poly, fact: Fact) -> bool:
        tests = [atom for atom in failure.atoms if atom.kind in TESTS and atom.arg == fact.poly]
        rest = failure.fixing({atom: fact.signs == (NULL if atom.kind is Kind.ZERO else POSITIVE) for atom in tests})
        try:
            return not (self.case.algebra.given(fact).rebuild(rest) if rest.atoms else rest).number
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


def conditions_for(derivatives: Derivatives, left: Expr, right: Expr) -> Sequence[Condition] | None:
    """What it takes to assume for `left` to equal `right`, or None if that was not shown.

    Besides what the two sides need to be defined, what the outputs need is assumed, if it does not go without.
    """
    indices = free_indices(left) | free_indices(right)
    conditions, setting = Conditions(derivatives, indices), Setting(derivatives, indices)
    setting.take(conditions.of_claim(left, right))
    if setting.equal(left, right):
        return setting.assumed
    before = setting.case
    setting.take(conditions.of_outputs())
    return setting.assumed if setting.case is not before and setting.equal(left, right) else None
