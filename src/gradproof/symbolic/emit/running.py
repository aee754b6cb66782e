"""Products and extremes over a prefix, with a recurrence to carry their gradient in linear time."""

from collections.abc import Callable

from sympy import Expr, S

from ..formula import Definition, Formula
from ..functions import Max, Min
from ..indices import free_indices, fresh_index, limits, ordered_indices, substitute, symbol_names
from ..nodes import (
    Amax,
    Amin,
    Chain,
    Element,
    Index,
    Prod,
    Reduction,
    Stop,
    Surrogate,
    Where,
    compare,
    element,
    rebuilt,
)
from ..numerics.hoisting import Rewriter
from ..sums import Guard
from .affine import filled_in, peeled
from .ranges import Bound, prefix_bound


def with_running_reductions(formula: Formula) -> Formula:
    return _Running(formula).run().pruned()


class _Running(Rewriter):
    def rewritten(self, definition: Definition) -> Definition:
        is_stepped = self.formula.recurrence_of(definition.name)
        return definition if is_stepped else definition.with_body(self._rewrite(definition.body))

    def _rewrite(self, expr: Expr) -> Expr:
        expr = rebuilt(expr, self._rewrite)
        if not isinstance(expr, (Prod, Amax, Amin)) or len(expr.indices) > 1:
            return expr
        body = self._unfolded(expr.body)
        fillers = [each for each in body.args[:0:-1] if each.is_number] if isinstance(body, Where) else []
        if not fillers or not fillers[0].is_real or (isinstance(expr, Prod) and fillers[0] is not S.One):
            return expr
        guards, value = peeled(body, fillers[0])
        if (bound := prefix_bound(expr.indices, guards, [value])) is None:
            return expr
        term = filled_in([each for each in guards if each != bound.guard], value, fillers[0])
        if bound.index not in free_indices(term):
            return expr
        term = term if isinstance(term, Element) else self.hoist("terms", term)
        if isinstance(expr, Prod):
            factors = self._carried("product", term, bound, lambda last: last(S.One) * term)
            return Surrogate(
                Prod(filled_in([bound.guard], term, S.One), bound.index), _at_the_end(factors, bound, S.One)
            )
        return self._extreme(type(expr), term, bound, fillers[0])

    def _unfolded(self, entry: Expr) -> Expr:
        """The candidates of an extreme have been given a name."""
        array = self.array(entry.name) if isinstance(entry, Element) else None
        if not isinstance(array, Definition) or self.formula.recurrence_of(array.name):
            return entry
        is_whole = tuple(each.size for each in entry.subscripts if isinstance(each, Index)) == array.sizes
        return array.body_at(entry.subscripts) if is_whole else entry

    def _extreme(self, how: type[Reduction], term: Expr, bound: Bound, filler: Expr) -> Expr:
        """Its gradient is that of the mean of the candidates that tie for it, the hidden ones among them."""
        s, none = bound.index, S.NegativeInfinity if how is Amax else S.Infinity
        r = fresh_index(s.size, symbol_names(term, s))
        so_far = Where(compare(r, ">=" if bound.is_lower else "<=", s), substitute(term, {s: r}), none)
        best = self.hoist("best", Stop(how(so_far, r)))
        is_kept = compare(best, "==", substitute(best, {s: _step_before(bound)}))

        def tied(role: str, gain: Expr) -> Expr:
            own = Where(compare(term, "==", best), gain, 0)
            return _at_the_end(
                self._carried(role, best, bound, lambda last: last(S.Zero, is_kept) + own), bound, S.Zero
            )

        seen = _at_the_end(best, bound, none)
        hidden = Min(bound.end if bound.is_lower else s.size - 1 - bound.end, s.size)
        has_hidden = compare(hidden, ">", 0)
        value = self.hoist("value", Where(has_hidden, (Max if how is Amax else Min)(seen, filler), seen))
        ties = tied("ties", S.One) + Where(has_hidden, Where(compare(value, "==", filler), Chain(hidden), 0), 0)
        mean = tied("tied", term) / self.hoist("count", Stop(ties))
        return Surrogate(value, Where(compare(seen, "==", value), mean, 0))

    def _carried(self, role: str, like: Expr, bound: Bound, step: Callable[[Callable[..., Expr]], Expr]) -> Expr:
        """An entry of a new recurrence. `step` is given a function for the step before, or a start if there is none."""
        name, s, before = self.fresh(f"{self._owner}_{role}"), bound.index, _step_before(bound)
        indices = tuple(dict.fromkeys([*ordered_indices(like), s]))

        def last(start: Expr, *tests: Expr) -> Expr:
            guards = [Guard(test, True) for test in (*limits(before, s.size), *tests)]
            return filled_in(guards, substitute(element(name, indices), {s: before}), start)

        self.place(Definition(name, indices, step(last)))
        return element(name, indices)


def _step_before(bound: Bound) -> Expr:
    return bound.index + (1 if bound.is_lower else -1)


def _at_the_end(running: Expr, bound: Bound, empty: Expr) -> Expr:
    """The running value after the last term within the bound."""
    guards = [Guard(test, True) for test in limits(bound.last, bound.index.size)]
    return filled_in(guards, substitute(running, {bound.index: bound.last}), empty)
