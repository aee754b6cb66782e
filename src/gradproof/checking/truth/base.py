"""What every source of truth offers."""

from collections.abc import Sequence
from typing import Protocol

from torch import Tensor

from gradproof.checking.evidence import Estimate, Reading
from gradproof.checking.tensors import Cotangents


class Truth(Protocol):
    """Made for one `Bench`, and used within `Report.resumed`."""

    def judge(self) -> list[Reading]:
        """A reading for each variable, after one for the forward value where there is something to compare it with."""

    def gradient(self, index: int, cotangents: Cotangents, entries: Sequence[int] | None = None) -> Estimate:
        """The true gradient of a variable, in its shape.

        `entries` are the flat positions that are needed. Finite differences pay for each, and give NaN elsewhere.
        """

    def slope(self, index: int, cotangents: Cotangents, direction: Tensor) -> tuple[float, float]:
        """The true gradient of a variable dotted with a float64 direction, and a bound on its error."""

    def locate(self, reading: Reading) -> Reading:
        """A failure of `judge` with its worst entry, if that was not known and can be found."""
