"""Tests joined by `and` and `or`. An expression holds them as nested `Where`s, from which they can be read back."""

from dataclasses import dataclass
from functools import lru_cache
from typing import Literal

from sympy import Expr

from .nodes import Compare, Where

Word = Literal["and", "or"]


@dataclass(frozen=True)
class Junction:
    word: Word
    parts: "tuple[Test, ...]"


Test = Compare | Junction
Choice = tuple[Test, Expr, Expr]
"""A test, the value where it holds, and the value elsewhere."""


def parts_joined_by(word: Word, *tests: Test) -> tuple[Test, ...]:
    return tuple(
        part
        for test in tests
        for part in (parts_joined_by(word, *test.parts) if isinstance(test, Junction) and test.word == word else [test])
    )


def nested(test: Test, taken: Expr, otherwise: Expr) -> Expr:
    """As written. A comparison is made only where those before it leave the outcome open."""
    if not isinstance(test, Junction):
        return Where(test, taken, otherwise, evaluate=False)
    for part in reversed(test.parts):
        if test.word == "and":
            taken = nested(part, taken, otherwise)
        else:
            otherwise = nested(part, taken, otherwise)
    return taken if test.word == "and" else otherwise


def merged(where: Where) -> Choice:
    """The longest test of which `where` is the nesting."""
    return _readings(where)[-1]


@lru_cache(maxsize=1024)
def _readings(expr: Expr) -> tuple[Choice, ...]:
    """Ever longer tests of which `expr` is the nesting."""
    if not isinstance(expr, Where):
        return ()
    found: list[Choice] = [expr.args]
    for test, taken, otherwise in found:
        both = [(_joined("and", test, more), *rest) for more, *rest in _readings(taken) if rest[1] == otherwise]
        either = [(_joined("or", test, more), *rest) for more, *rest in _readings(otherwise) if rest[0] == taken]
        found += [(longer, first, second) for longer, first, second in (both or either)[-1:]]
    return tuple(found)


def _joined(word: Word, *tests: Test) -> Junction:
    return Junction(word, parts_joined_by(word, *tests))
