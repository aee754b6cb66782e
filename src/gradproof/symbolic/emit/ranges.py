"""Sums whose guards bound an index: over a shorter range, a band or a prefix. None of them needs a mask."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import sympy
from sympy import Expr, S

from ..functions import Max, Min
from ..indices import Vacant, extent, free_indices, limits, substitute
from ..nodes import Chain, Element, Index, Sum, compare, parts_of
from ..numerics import exact
from ..sums import Guard, guarded, not_empty, product
from .affine import line, slack
from .naming import Ceiling


class Bound(NamedTuple):
    """A guard that says `index <= end`, or `index >= end` if it is a lower one."""

    guard: Guard
    index: Index
    end: Expr
    is_lower: bool

    @property
    def last(self) -> Expr:
        """The end, or that of the axis if the bound is past all the terms."""
        if not any((test.operator == ">=") == self.is_lower for test in limits(self.end, self.index.size)):
            return self.end
        return Max(self.end, 0) if self.is_lower else Min(self.end, self.index.size - 1)


def bounds(indices: Sequence[Index], guards: Sequence[Guard]) -> Iterator[Bound]:
    for guard in guards:
        gap = slack(guard)
        for index in indices:
            if gap is not None and abs(sign := gap.coeff(index)) == 1:
                yield Bound(guard, index, sympy.expand(index - sign * gap), sign == 1)


def prefix_bound(indices: Sequence[Index], guards: Sequence[Guard], parts: Sequence[Expr]) -> Bound | None:
    """A bound that moves with indices which no term that it bounds depends on."""
    for bound in bounds(indices, guards):
        others = [*parts, *(guard.test for guard in guards if guard != bound.guard)]
        inside = free_indices(sympy.Tuple(*(part for part in others if bound.index in free_indices(part))))
        if (moving := free_indices(bound.end)) and moving.isdisjoint(inside):
            return bound
    return None


def narrowed(indices: Sequence[Index], guards: Sequence[Guard], value: Expr, vacant: Vacant) -> Expr | None:
    """The same sum over fewer terms, or with a bare prefix sum inside it. None if there is no such form."""
    found = list(bounds(indices, guards))
    for bound in found:
        if (trimmed := _trimmed(bound, indices, guards, value)) is not None:
            return trimmed
    found += bounds(indices, [each for each in map(_implied, guards) if each])
    for low, high in ((a, b) for a in found for b in found if a.index == b.index and a.is_lower > b.is_lower):
        if (band := _band(low, high, indices, guards, value)) is not None:
            return band
    if prefix := prefix_bound(indices, guards, sympy.Mul.make_args(value)):
        return _around_prefix(prefix, indices, guards, value, vacant)
    return None


def _implied(guard: Guard) -> Guard | None:
    """A test of whole numbers that follows from one with a real constant, such as `s > t - width`."""
    test = guard.test
    gap = (test.left - test.right).replace(Chain, sympy.Add) * (1 if test.operator[0] == ">" else -1)
    constants = [each for each in gap.free_symbols if not each.is_integer]
    if not guard.holds or test.operator[0] not in "<>" or len(constants) != 1 or abs(gap.coeff(constants[0])) != 1:
        return None
    whole = gap.xreplace({constants[0]: S.Zero})
    return (
        Guard(compare(whole + Ceiling(constants[0].name, exact.bound(whole)), ">=", 0), True) if line(whole) else None
    )


def _moved(indices: Sequence[Index], guards: Sequence[Guard], value: Expr, old: Index, size: Expr, start: Expr) -> Expr:
    """The sum, with `old` running over `size` values from `start`."""
    new = Index(old.name, size)
    return Sum(substitute(guarded(guards, value), {old: start + new}), *(new if i == old else i for i in indices))


def _trimmed(bound: Bound, indices: Sequence[Index], guards: Sequence[Guard], value: Expr) -> Expr | None:
    """Without its first or last few terms. Only where entries are multiplied: anything else would be computed anew."""
    index = bound.index
    cut = bound.end if bound.is_lower else sympy.expand(index.size - 1 - bound.end)
    reading = [factor for factor in sympy.Mul.make_args(value) if index in free_indices(factor)]
    if not (cut.is_Integer and cut > 0 and all(isinstance(factor, Element) for factor in reading)):
        return None
    rest = [guard for guard in guards if guard != bound.guard]
    return _moved(indices, rest, value, index, index.size - cut, cut if bound.is_lower else S.Zero)


def _band(low: Bound, high: Bound, indices: Sequence[Index], guards: Sequence[Guard], value: Expr) -> Expr | None:
    """Over the width of a band that slides. A difference of prefix sums would lose digits, and spread a NaN."""
    index, moving, width = low.index, free_indices(high.end), sympy.expand(high.end - low.end + 1)
    rest = [guard for guard in guards if guard not in (low.guard, high.guard)]
    is_exact = low.guard in guards and high.guard in guards
    if index not in free_indices(guarded(rest, value)):
        count = Min(high.end, index.size - 1) - Max(low.end, 0) + 1
        term = guarded([Guard(compare(count, ">", 0), True), *rest], product(Chain(count), value))
        return Sum(term, *(each for each in indices if each != index))
    read = [each for each in map(free_indices, parts_of(guarded(rest, value), Element)) if index in each]
    reach = extent(high.end)
    if not (moving and reach and (read or not is_exact)) or free_indices(width) or any(moving & each for each in read):
        return None
    width = width if width.is_Integer and width <= 64 else Min(width, reach[1] + 1)
    start = high.end - width + 1
    inside = [compare(index, test.operator, test.right) for test in limits(start + Index("#", width), index.size)]
    return _moved(indices, [*(Guard(test, True) for test in inside), *rest], value, index, width, start)


def _around_prefix(
    bound: Bound, indices: Sequence[Index], guards: Sequence[Guard], value: Expr, vacant: Vacant
) -> Expr | None:
    """With all that lacks the bounded index outside the sum over it. None if nothing is left to move."""
    index = bound.index
    inside, outside = sympy.sift(sympy.Mul.make_args(value), lambda each: index in free_indices(each), binary=True)
    inner, outer = sympy.sift(guards, lambda guard: index in free_indices(guard.test), binary=True)
    needed = free_indices(sympy.Tuple(bound.end, *outside, *(guard.test for guard in outer)))
    late, early = sympy.sift(indices, lambda each: each in needed, binary=True)
    if product(*outside) is S.One and not (outer or late):
        return None
    if any(not factor.is_number for factor in outside):  # It may be infinite where the prefix has no terms.
        tests = [compare(bound.end, "<", index.size) if bound.is_lower else compare(bound.end, ">=", 0)]
        tests = [compare(Sum(guarded(inner, S.One), *early), ">", 0)] if inner[1:] else tests
        outer += [*(Guard(test, True) for test in tests), *not_empty(early, vacant)]
    return Sum(guarded(outer, product(*outside, Sum(guarded(inner, product(*inside)), *early))), *late)
