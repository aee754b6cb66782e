"""JAX's primitives in torch operators. A primitive is one row.

A rule takes the operands, the primitive's parameters, and `to`, the dtype of its first result. One that raises a
`RuntimeError`, as torch does for what it lacks, counts as missing.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from jax.lax import RoundingMethod
from torch import Tensor

from gradproof.checking.layers.jax.jaxprs import indexing, linear

Rule = Callable[..., Any]

SAME_NAME = """abs acos acosh add asin asinh atan atan2 atanh ceil complex cos cosh digamma eq erf erfc exp exp2 expm1
floor ge gt imag le lgamma log log1p lt mul ne neg nextafter pow real rsqrt sin sinh sqrt square sub tan tanh"""
UNCHANGED = "copy device_put name optimization_barrier reshard sharding_constraint stage stop_gradient"
"""`stop_gradient` is among them: the slope of the function is the truth, whatever JAX is told of it."""
FORMATS = {(8, 7): torch.bfloat16, (5, 10): torch.float16, (8, 23): torch.float32}
"""By the bits of exponent and mantissa."""

ENTRYWISE: dict[str, Rule] = {name: getattr(torch, name) for name in SAME_NAME.split()} | {
    "add_any": torch.add,
    "and": torch.bitwise_and,
    "bessel_i0e": torch.special.i0e,
    "bessel_i1e": torch.special.i1e,
    "cbrt": lambda x: x.sign() * x.abs() ** (1 / 3),
    "clamp": lambda low, x, high: x.maximum(low).minimum(high),
    "conj": torch.conj_physical,
    "div": lambda a, b: a.div(b, rounding_mode=None if a.is_floating_point() or a.is_complex() else "trunc"),
    "erf_inv": torch.erfinv,
    "is_finite": torch.isfinite,
    "logistic": torch.sigmoid,
    "max": torch.maximum,
    "min": torch.minimum,
    "not": torch.bitwise_not,
    "or": torch.bitwise_or,
    "polygamma": lambda order, x: torch.polygamma(_one_integer(order), x),
    "rem": torch.fmod,
    "sign": torch.sgn,
    "xor": torch.bitwise_xor,
}


def _one_integer(values: Tensor) -> int:
    if len(distinct := set(values.flatten().long().tolist())) != 1:
        raise NotImplementedError
    return int(distinct.pop())


def _without_parameters(function: Rule, *operands: Tensor, **_: Any) -> Any:
    return function(*operands)


def _select(which: Tensor, *cases: Tensor, **_: Any) -> Tensor:
    chosen = cases[0]
    for k, case in enumerate(cases[1:], 1):
        chosen = torch.where(which if which.dtype == torch.bool else which == k, case, chosen)
    return chosen


def _round(x: Tensor, *, rounding_method: RoundingMethod, **_: Any) -> Tensor:
    if rounding_method == RoundingMethod.TO_NEAREST_EVEN:
        return x.round()
    return torch.where((x - x.trunc()).abs() == 0.5, x.trunc() + x.sign(), x.round())


def _reduce_precision(x: Tensor, *, exponent_bits: int, mantissa_bits: int, **_: Any) -> Tensor:
    if (exponent_bits, mantissa_bits) not in FORMATS:
        raise NotImplementedError
    return x.to(FORMATS[exponent_bits, mantissa_bits])


def _broadcast(x: Tensor, *, shape: Sequence[int], broadcast_dimensions: Sequence[int], **_: Any) -> Tensor:
    for axis in range(len(shape)):
        x = x if axis in broadcast_dimensions else x.unsqueeze(axis)
    return x if x.shape == shape else x.expand(shape)


def _iota(*, shape: Sequence[int], dimension: int, **_: Any) -> Tensor:
    return _broadcast(torch.arange(shape[dimension]), shape=shape, broadcast_dimensions=[dimension])


def _slice(x: Tensor, *, start_indices: Any, limit_indices: Any, strides: Any, **_: Any) -> Tensor:
    return x[tuple(map(slice, start_indices, limit_indices, strides or [1] * x.ndim))]


def _reduce(reduction: Rule, x: Tensor, *, axes: Sequence[int], **_: Any) -> Any:
    return reduction(x, tuple(axes)) if axes else x  # To torch, no axes are all axes.


def _product(x: Tensor, axes: Sequence[int]) -> Tensor:
    for axis in sorted(axes, reverse=True):
        x = x.prod(axis)
    return x


def _by_truth(reduction: Rule, x: Tensor, axes: Sequence[int]) -> Any:
    if x.dtype != torch.bool:
        raise NotImplementedError
    return reduction(x, axes)


def _across(reduction: Rule, *operands: Tensor, axes: Sequence[int | str], **_: Any) -> list[Tensor]:
    """A collective over the named axis of a `vmap`, which has become a position."""
    if not (positions := [axis for axis in axes if isinstance(axis, int)]) or len(positions) < len(axes):
        raise NotImplementedError
    return [reduction(x, positions) for x in operands]


def _running(function: Rule, x: Tensor, *, axis: int, reverse: bool, **_: Any) -> Any:
    return function(x.flip(axis), axis).flip(axis) if reverse else function(x, axis)


PRIMITIVES: dict[str, Rule] = {
    **{name: partial(_without_parameters, function) for name, function in ENTRYWISE.items()},
    **dict.fromkeys(UNCHANGED.split(), lambda *operands, **_: operands),
    "convert_element_type": lambda x, *, to, **_: x.real if x.is_complex() and not to.is_complex else x,
    "integer_pow": lambda x, *, y, **_: x**y,
    "reduce_precision": _reduce_precision,
    "round": _round,
    "select_n": _select,
    # Shapes.
    "broadcast_in_dim": _broadcast,
    "concatenate": lambda *parts, dimension, **_: torch.cat(parts, dimension),
    "empty": lambda *, shape, **_: torch.zeros(shape),
    "iota": _iota,
    "pad": indexing.pad,
    "reshape": lambda x, *, new_sizes, dimensions, **_: (x.permute(dimensions) if dimensions else x).reshape(new_sizes),
    "rev": lambda x, *, dimensions, **_: x.flip(dimensions),
    "slice": _slice,
    "split": lambda x, *, sizes, axis, **_: x.split(list(map(int, sizes)), axis),
    "squeeze": lambda x, *, dimensions, **_: x.squeeze(tuple(dimensions)),
    "stack": lambda *parts, axis, **_: torch.stack(parts, axis),
    "tile": lambda x, *, reps, **_: x.tile(reps),
    "transpose": lambda x, *, permutation, **_: x.permute(permutation),
    "unstack": lambda x, *, axis, **_: x.unbind(axis),
    # Positions.
    "argmax": lambda x, *, axes, **_: x.argmax(*axes) if x.dtype != torch.bool else x.byte().argmax(*axes),
    "argmin": lambda x, *, axes, **_: x.argmin(*axes) if x.dtype != torch.bool else x.byte().argmin(*axes),
    "dynamic_slice": indexing.dynamic_slice,
    "dynamic_update_slice": indexing.dynamic_update_slice,
    "gather": indexing.gather,
    "scatter": partial(indexing.scatter, "set"),
    "scatter-add": partial(indexing.scatter, "add"),
    "scatter-max": partial(indexing.scatter, "amax"),
    "scatter-min": partial(indexing.scatter, "amin"),
    "scatter-mul": partial(indexing.scatter, "prod"),
    "scatter-sub": partial(indexing.scatter, "subtract"),
    "sort": indexing.sort,
    "top_k": indexing.top_k,
    # Reductions.
    "cumlogsumexp": partial(_running, torch.logcumsumexp),
    "cummax": partial(_running, lambda x, axis: x.cummax(axis).values),
    "cummin": partial(_running, lambda x, axis: x.cummin(axis).values),
    "cumprod": partial(_running, torch.cumprod),
    "cumsum": partial(_running, torch.cumsum),
    "pmax": partial(_across, torch.amax),
    "pmin": partial(_across, torch.amin),
    "psum": partial(_across, torch.sum),
    "reduce_and": partial(_reduce, partial(_by_truth, torch.all)),
    "reduce_max": partial(_reduce, torch.amax),
    "reduce_min": partial(_reduce, torch.amin),
    "reduce_or": partial(_reduce, partial(_by_truth, torch.any)),
    "reduce_prod": partial(_reduce, _product),
    "reduce_sum": partial(_reduce, torch.sum),
    "reduce_window_max": partial(linear.reduce_window, torch.amax, -math.inf),
    "reduce_window_min": partial(linear.reduce_window, torch.amin, math.inf),
    "reduce_window_sum": partial(linear.reduce_window, torch.sum, 0.0),
    # Linear algebra.
    "cholesky": linear.cholesky,
    "conv_general_dilated": linear.convolution,
    "dot_general": linear.dot_general,
    "fft": linear.fft,
    "lu": linear.lu,
    "triangular_solve": linear.triangular_solve,
}
