"""What reports and refutations ask for. Nothing is returned in place of an expression unless proved equal to it."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass, replace
from functools import lru_cache

from sympy import Expr, Tuple

from ..algebra.budget import OutOfSteps, Unsupported, budget
from ..algebra.derivatives import Derivatives
from ..algebra.identities import attempt, conditions_of_each
from ..algebra.knowledge import Contradiction
from ..algebra.theory import Theory, theory_of
from ..builder.formulas import NOWHERE
from ..formula import Claim, Definition, Formula
from ..indices import unshadowed
from ..nodes import Element, Expect, names_in, rebuilt
from .indexing import in_own_names, with_windows, without_idle_tests
from .means import clips_scaled, without_expect
from .shorten import Identity, Shortener, share_of
from .terms import every_bracket, length

STEPS_PER_FORM = 150_000
FULL_FORMS = 3
"""The most inputs whose gradients each get those steps. More share them."""
STEPS_PER_LINE = 30_000
"""For a form that only shortens a line, of which a report has many."""
MAX_FORMS_TRIED = 3
MAX_WRITTEN_OUT = 1500
"""The `length` past which a gradient is not written out in terms of the cotangents."""
MAX_STEP = 70
"""The `length` past which a gradient names the parts of a backward step, and does not write them out."""
MAX_DIFFERENCE = 45
"""The `length` past which a difference says less than the counterexample."""


@dataclass(frozen=True)
class ClosedForm:
    definition: Definition
    proved: bool
    """False if no form was proved, and the definition is the chain rule's own."""
    assumes: tuple[str, ...] = ()
    identities: tuple[Identity, ...] = ()
    """The sums that were replaced by their values."""


def closed_gradient(formula: Formula, name: str) -> ClosedForm:
    """The gradient for an input or a definition, in terms of the forward names, the cotangents and any recurrence."""
    theory = theory_of(formula)
    found = _closed_gradient(theory, theory.gradient.names[name])
    return replace(found, definition=in_own_names(theory, name, found.definition))


def supporting_forms(formula: Formula, forms: Iterable[ClosedForm]) -> list[ClosedForm]:
    """The other gradients that some closed forms name, such as a backward recurrence, in the order of the sweep."""
    theory, found = theory_of(formula), dict[str, ClosedForm]()
    gradients = theory.formula.defined.keys() - formula.defined.keys()
    waiting = [(form.proved, name) for form in forms for name in sorted(names_in(form.definition.body) & gradients)]
    for is_tidied, name in waiting:  # The list grows.
        if name not in found:
            raw = theory.formula.defined[name]
            found[name] = form = _closed_gradient(theory, name) if is_tidied else ClosedForm(raw, False)
            waiting += [(form.proved, each) for each in sorted(names_in(form.definition.body) & gradients)]
    return [found[name] for name in theory.formula.defined if name in found]


@lru_cache(maxsize=256)
def _closed_gradient(theory: Theory, name: str) -> ClosedForm:
    raw = theory.formula.defined[name]
    whole = _written_out(theory, raw.body)
    if (whole is None or length(whole) > MAX_STEP) and (members := _gathering(theory)):
        whole = _written_out(theory, raw.body, members)
    if whole is not None:
        shortener, scope = Shortener(theory), [index.name for index in raw.indices]
        whole = unshadowed(without_idle_tests(whole), scope)
        forms = [*shortener.forms(whole)[: MAX_FORMS_TRIED - 1], whole]
        if (windowed := with_windows(forms[0], shortener.expander.linear)) != forms[0]:
            forms = [windowed, forms[0], whole]
        if (found := _first_proof(theory, raw.head, forms)) and not (found[1] and _is_vacuous(theory, raw, found[0])):
            form, assumes = found
            return ClosedForm(raw.with_body(form), True, assumes, _used(shortener, form))
    return ClosedForm(raw, False)


def _gathering(theory: Theory) -> set[str]:
    """The gradients in or after a backward recurrence that gather several terms, as that of an LSTM's gates does."""
    states = theory.states.keys() - theory.forward.defined.keys()
    return {each.name for each in theory.formula.definitions if each.body.is_Add and theory.sources(each.body) & states}


def _is_vacuous(theory: Theory, raw: Definition, form: Expr) -> bool:
    """The chain rule needs the slope of a masked entry too, and a condition for that may hold nowhere."""
    from ..prove.search import Search
    from ..prove.verdict import FULL_SEARCH, PROOF_STEPS, SECOND_LOOK

    try:
        with budget(PROOF_STEPS):
            search = Search(Derivatives(theory), Claim(raw.head, form, raw.indices, (raw.head, form), NOWHERE))
    except (OutOfSteps, Unsupported):
        return True
    return all(search.run(*look) is None and search.nowhere_defined for look in (SECOND_LOOK, FULL_SEARCH))


def simplify(formula: Formula, expr: Expr) -> tuple[Expr, tuple[Identity, ...]]:
    """A shorter form of `expr`, or `expr` itself, and the identities that removed terms. Gradients keep their names."""
    theory = theory_of(formula)
    shortener = Shortener(theory)
    form = _first_proved(theory, expr, shortener.forms(expr))
    return (expr, ()) if form is None else (form, _used(shortener, form))


def total_derivative(formula: Formula, expr: Expr, element: Element) -> Expr:
    """What `diff(expr, element)` stands for: the declared derivative through every definition, in forward names."""
    derivatives = Derivatives(theory_of(formula))
    with budget(STEPS_PER_FORM):
        return _without_new_names(formula, derivatives.total(derivatives.expanded(expr), element))


def _without_new_names(formula: Formula, derivative: Expr) -> Expr:
    if not names_in(derivative) <= theory_of(formula).formula.arrays.keys():
        raise Unsupported("a derivative through a recurrence is a recurrence")
    return derivative


def expectation(formula: Formula, expr: Expr) -> Expr | None:
    """The mean of `expr` over the noise, or None if no form was found. `expr` may hold `expect` itself."""
    theory = theory_of(formula)
    mean = without_expect(theory, Expect(expr))
    if mean.has(Expect):
        return None
    forms = [clips_scaled(theory, each) for each in (*Shortener(theory).forms(mean)[:1], mean)]
    return _first_proved(theory, Expect(expr), forms)


def difference(formula: Formula, left: Expr, right: Expr) -> Expr | None:
    """`left - right`, if it has a form that is short and says more than the two sides do."""
    theory = theory_of(formula)
    try:
        with budget(STEPS_PER_FORM):
            gap = without_expect(theory, _without_new_names(formula, Derivatives(theory).expanded(left - right)))
    except (OutOfSteps, Unsupported):
        return None
    # A gradient that the right side names may be best left as it is.
    starts = dict.fromkeys(_written_out(theory, gap, kept) for kept in (names_in(right), ()))
    forms = []
    for start in (each for each in starts if each is not None):
        shortener = Shortener(theory)
        forms += [start, *shortener.forms(start)[:1]]
        shortener.expander.opens = every_bracket
        forms += shortener.forms(start)[:1]
    forms = [form for form in sorted(forms, key=length) if length(form) <= MAX_DIFFERENCE and form != left - right]
    return _first_proved(theory, left - right, forms)


def _first_proof(
    theory: Theory, expr: Expr, forms: list[Expr], locally: bool = False
) -> tuple[Expr, tuple[str, ...]] | None:
    """The first form that is proved equal to `expr`, and what the proof assumes.

    A form that is found `locally` is shown without conditions, so it must be defined wherever `expr` is.
    """
    shared = STEPS_PER_FORM * FULL_FORMS // max(len(theory.forward.inputs), FULL_FORMS)
    with budget(share_of(STEPS_PER_LINE, theory) if locally else shared):
        for form in list(dict.fromkeys(forms))[:MAX_FORMS_TRIED]:
            outcome = attempt(theory, expr, form, STEPS_PER_FORM, locally=locally)
            if outcome.proved and (not locally or not outcome.assumes or _needs_no_more(theory, expr, form)):
                return form, outcome.assumes
    return None


def _needs_no_more(theory: Theory, expr: Expr, form: Expr) -> bool:
    """With `u = sqrt(x)`, `u^2` is proved equal to `x`. But it must not stand for it in a branch in which `x < 0`."""
    try:
        return not conditions_of_each(theory.near(Tuple(expr, form)) or theory, expr, form, STEPS_PER_FORM)[1]
    except (OutOfSteps, RecursionError, Contradiction, Unsupported):
        return False


def _first_proved(theory: Theory, expr: Expr, forms: list[Expr]) -> Expr | None:
    found = _first_proof(theory, expr, forms, locally=True)
    return None if found is None else found[0]


def _used(shortener: Shortener, form: Expr) -> tuple[Identity, ...]:
    return tuple((summed, value) for summed, value in shortener.identities.items() if not form.has(summed))


def _written_out(theory: Theory, expr: Expr, kept: Collection[str] = ()) -> Expr | None:
    """With the gradients of intermediates replaced by their definitions, or None if that is too long."""
    gradients = theory.formula.definitions[len(theory.forward.definitions) :]
    opened = [each for each in reversed(gradients) if each.name not in kept and each.name not in theory.states]
    while definition := next((each for each in opened if each.name in names_in(expr)), None):
        expr = _replaced(expr, definition)
        if length(expr) > MAX_WRITTEN_OUT:
            return None
    return expr


def _replaced(expr: Expr, definition: Definition) -> Expr:
    if isinstance(expr, Element):
        return definition.body_at(expr.subscripts) if expr.name == definition.name else expr
    return rebuilt(expr, lambda child: _replaced(child, definition))
