"""Sizes that a formula takes, such as those at which its kernel fits into its image."""

from collections.abc import Mapping, Sequence
from functools import cache

from sympy import Expr, Integer

from .formula import Formula
from .indices import free_indices
from .nodes import COMPARISONS, Element, Reduction

MAX_CHANGE = 32
"""How many options away from a size another is looked for."""


class SizeTests:
    """What a formula requires and assumes of its sizes alone."""

    def __init__(self, formula: Formula) -> None:
        defaults = {each.symbol: each.default for each in formula.constants}
        gaps = [
            (test.operator, (test.left - test.right).xreplace(defaults))
            for test in (*formula.size_tests, *formula.assumptions)
            if not free_indices(test) and not test.has(Element, Reduction)
        ]
        self._tests = [(operator, gap, gap.free_symbols) for operator, gap in gaps]
        self._fails = cache(_fails)

    def failing(self, sizes: Mapping[str, int]) -> list[Expr]:
        """Of the tests that these sizes decide, the difference of the sides of each that fails."""
        return [
            gap
            for operator, gap, symbols in self._tests
            if self._fails(operator, gap, frozenset((each, sizes.get(each.name)) for each in symbols))
        ]

    def fitted(self, sizes: Mapping[str, int], options: Mapping[str, Sequence[int]]) -> Mapping[str, int]:
        """Sizes near these that meet the tests, or these if none are found. Longer axes are tried first."""
        found = dict(sizes)
        while failing := self.failing(found):
            names = sorted({each.name for gap in failing for each in gap.free_symbols} & options.keys())
            changes = [
                (name, size)
                for step in (*range(1, MAX_CHANGE), *range(-1, -MAX_CHANGE, -1))
                for name in names
                if found[name] in options[name] and (place := options[name].index(found[name]) + step) >= 0
                for size in options[name][place : place + 1]
            ]
            trials = (found | {name: size} for name, size in changes)
            if (better := next((each for each in trials if len(self.failing(each)) < len(failing)), None)) is None:
                return sizes
            found = better
        return found


def _fails(operator: str, gap: Expr, values: frozenset[tuple[Expr, int | None]]) -> bool:
    value = gap.xreplace({symbol: Integer(size) for symbol, size in values if size is not None})
    return bool(value.is_comparable and not COMPARISONS[operator](value, 0))
