"""In a tail, a correct layer keeps the absolute accuracy that it has at ordinary arguments, but not the relative.

So it is with `exp(x) - 1` near zero, with `y * (1 - y)` from a stored output near one, and with a saturated softmax.
"""

from torch import Tensor

from gradproof.checking.bench import Bench
from gradproof.checking.call import Call, LayerError, Quantity
from gradproof.checking.compare import outright
from gradproof.checking.tensors import Cotangents, finite, narrow, peak, typical, wide

SATURATED = 8
"""A value this many times smaller than is natural for the layer lies in a tail."""


def tail_slack(bench: Bench, call: Call, quantity: Quantity, seeds: Cotangents, index: int, values: Tensor) -> Tensor:
    """For each entry of a result, the error that rounding at the layer's natural size would make."""
    size = values.abs()
    if quantity is Call.gradients:
        # A gradient that merely falls as 1/x is not saturated, and nor is one at small arguments.
        if max(peak(finite(x)) for x in call.point) <= 1:
            return size * 0
        size = size * max(typical(call.point[index]), 1.0)
    draws = [bench.draws.signed(x) for x in call.point]
    unit = [narrow(d.copysign(wide(x)).where(wide(x) != 0, d), x) for d, x in zip(draws, call.point, strict=True)]
    try:
        natural = typical(quantity(call, unit, seeds)[index])
    except LayerError:
        return size * 0
    most = outright(bench.precision) * natural
    return (values.abs() / SATURATED**2).clamp(max=most).where(size > natural / SATURATED, most)
