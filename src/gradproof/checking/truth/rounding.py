"""Running float64 code as if it were rounded: every operator's result is disturbed a little."""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from gradproof.checking.precision import OperatorMode, Precision
from gradproof.checking.tensors import Draws

# Operators that only move, select or compare values. Disturbing them would also break backward formulas that find
# a maximum by comparing it with the input.
EXACT = frozenset(
    """_to_copy _unsafe_view abs amax amin aminmax cat ceil clamp clamp_max clamp_min clone constant_pad_nd copy
    cummax cummin embedding flip floor fmax fmin gather hardtanh index index_select kthvalue masked_fill
    masked_select max maximum median min minimum mode nanmedian neg relu repeat roll round scatter_reduce sgn sign
    sort stack topk tril triu trunc where""".split()  # noqa: SIM905
)
# Fused operators that cancel inside. Their parts show how far rounding is amplified.
EXPANDED = frozenset(
    """_log_softmax _log_softmax_backward_data _softmax _softmax_backward_data elu_backward gelu gelu_backward
    log_sigmoid_backward mish_backward native_batch_norm native_batch_norm_backward native_group_norm
    native_group_norm_backward native_layer_norm native_layer_norm_backward sigmoid_backward silu_backward
    softplus_backward tanh_backward""".split()  # noqa: SIM905
)


@functools.cache
def _treatment(operator: Any) -> Callable[..., Any] | bool:
    """The operator's expansion, or whether to disturb its result."""
    name = operator.overloadpacket.__name__
    if name in EXPANDED:
        from torch._decomp import decomposition_table

        if expansion := decomposition_table.get(operator):
            return expansion
    return not (name in EXACT or operator.is_view or operator._schema.is_mutable)


class Rounding(OperatorMode):
    """Adds to each result up to `amplitude` of its size. The same seed gives the same pattern at any amplitude.

    Values that `exact_in` holds exactly are left alone, as true rounding leaves them.
    """

    def __init__(self, amplitude: float, precision: Precision, seed: int, exact_in: torch.dtype | None = None) -> None:
        super().__init__()
        self.amplitude, self.precision, self.exact_in, self.draws = amplitude, precision, exact_in, Draws(seed)

    def disturb(self, value: Any) -> Any:
        if not isinstance(value, Tensor) or value.layout != torch.strided or value._is_zerotensor():
            return value
        if value.is_complex():
            return torch.complex(self.disturb(value.real), self.disturb(value.imag))
        if not value.is_floating_point():
            return value
        # Zeros and infinities stay: they come from masks. A value that has saturated at one rounds no further.
        size = value.abs()
        if self.precision.dtype == torch.float16:
            size.add_(size.sign(), alpha=self.precision.tiny)
        size.clamp_(max=(size - 1).abs_().div_(self.precision.eps)).nan_to_num_(0.0, 0.0)
        if self.exact_in is not None:
            size *= value != value.to(self.exact_in)
        disturbed = torch.empty_like(value)
        return torch.addcmul(value, size, self.draws.uniform(value).to(value), value=self.amplitude, out=disturbed)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        treatment, kwargs = _treatment(func), kwargs or {}
        if callable(treatment):
            with self:
                return treatment(*args, **kwargs)
        result = func(*args, **kwargs)
        # A factory has nothing to round, and an infinite order makes a norm a maximum.
        is_factory = not args or not isinstance(args[0], Tensor | list | tuple) or "_like" in func.__name__
        if not treatment or is_factory or any(isinstance(arg, float) and math.isinf(arg) for arg in args):
            return result
        return type(result)(map(self.disturb, result)) if type(result) in (tuple, list) else self.disturb(result)
