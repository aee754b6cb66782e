"""The precision that a result was computed in, which can be lower than its dtype."""

import functools
from typing import NamedTuple

import torch

from gradproof.checking.numerics import policy
from gradproof.checking.numerics.tensors import dtype_name


class Precision(NamedTuple):
    eps: float
    name: str
    underflow: float = 0.0
    """The absolute error that the format's range forces."""
    operand_eps: float = 0.0
    """Of a float8 format. It is too coarse to allow everywhere, so only operands of matrix products get it."""
    operand_name: str = ""

    @property
    def is_half(self) -> bool:
        return self.eps >= TF32.eps

    @property
    def is_coarse(self) -> bool:
        return self.is_half or bool(self.operand_eps)

    @property
    def unit(self) -> float:
        """The relative error that one operation may make, at most."""
        return (
            self.eps
            / 2
            * (1 if self.is_half else policy.DOUBLE_UNITS if self.name == "float64" else policy.LIBRARY_UNITS)
        )

    @property
    def outright(self) -> float:
        """The relative error that is allowed without further evidence."""
        return 2 * policy.RESULT_UNITS * self.unit

    @property
    def reach(self) -> float:
        """The relative distance of a neighbour."""
        return self.eps * (policy.HALF_NEIGHBOUR_UNITS if self.is_half else policy.NEIGHBOUR_UNITS)

    def join(self, other: "Precision") -> "Precision":
        """The precision of a result that has been through both."""
        if other is self:
            return self
        operands = max(self[3:], other[3:])
        return Precision(*max(self[:2], other[:2]), max(self.underflow, other.underflow), *operands)

    def __str__(self) -> str:
        return self.operand_name or self.name


TF32 = Precision(2.0**-10, "tf32")
NINE_DIGITS = Precision(2.0**-30, "torch's polygamma")
"""Its series for the first order stops there, in float64 too."""


@functools.cache
def precision_of(dtype: torch.dtype) -> Precision:
    info = torch.finfo(dtype)
    if info.bits == 8:
        return precision_of(torch.float64)._replace(operand_eps=info.eps, operand_name="float8")
    # Hardware flushes subnormal numbers to zero, except in float16.
    underflow = info.tiny * (2 * policy.RESULT_UNITS * info.eps if dtype == torch.float16 else policy.FLUSHED)
    return Precision(info.eps, dtype_name(dtype.to_real()), underflow)


DOUBLE = precision_of(torch.float64)


def coarsest(*precisions: Precision) -> Precision:
    return functools.reduce(Precision.join, precisions)
