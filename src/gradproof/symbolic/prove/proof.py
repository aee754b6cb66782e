"""The verdict on a claim."""

from dataclasses import dataclass
from fractions import Fraction
from typing import Literal

import sympy

from ..notation import show

MAX_SHOWN_VALUES = 24


@dataclass(frozen=True)
class Counterexample:
    """A point at which the assumptions hold and the two sides differ. Numbers are exact, but for the two sides."""

    sizes: dict[str, int]
    indices: dict[str, int]
    constants: dict[str, Fraction]
    values: dict[tuple[str, tuple[int, ...]], Fraction]
    """By array and subscripts: the entries that the claim reads."""
    left: str
    right: str

    @property
    def point(self) -> str:
        sizes = {"the size of ..." if name == "..." else name: size for name, size in self.sizes.items()}
        entries = {f"{name}{list(where) if where else ''}": value for (name, where), value in self.values.items()}
        groups = [[f"{name} = {value}" for name, value in group.items()] for group in (sizes, self.indices)]
        for group in (self.constants, entries):
            shown = [f"{name} = {show(sympy.Rational(value))}" for name, value in group.items()]
            more = len(shown) - MAX_SHOWN_VALUES
            groups.append(shown[:MAX_SHOWN_VALUES] + [f"and {more} more"] * (more > 0))
        return "; ".join(", ".join(group) for group in groups if group)

    def __str__(self) -> str:
        return f"the left side is {self.left} and the right side is {self.right} at {self.point}"


@dataclass(frozen=True, repr=False)
class Proof:
    """True only when the claim is proved."""

    status: Literal["proved", "refuted", "undecided"]
    claim: str
    assumes: tuple[str, ...] = ()
    """What a proof needs beyond the formula's own assumptions, such as a denominator that is not zero."""
    counterexample: Counterexample | None = None
    difference: str | None = None
    """Left minus right, where that is short."""
    reason: str | None = None
    """Why the claim is undecided."""
    step: str | None = None
    """For a chain, the step that the other fields are about: "step 2 is wrong: b = c"."""
    exception: str | None = None
    """For a claim that is proved but for its kinks: "holds except where x[i] = 0"."""

    def __bool__(self) -> bool:
        return self.status == "proved"

    def __str__(self) -> str:
        details = [
            self.step,
            self.exception,
            self.assumes and f"assuming {', '.join(self.assumes)}",
            self.difference and f"left - right = {self.difference}",
            self.counterexample,
            self.reason,
        ]
        return "\n  ".join([f"{self.status}: {self.claim}", *(str(detail) for detail in details if detail)])

    __repr__ = __str__
