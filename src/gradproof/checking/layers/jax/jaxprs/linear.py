"""Products, windows, factorisations and transforms."""

from collections.abc import Callable
from typing import Any

import torch
from jax.lax import FftType
from torch import Tensor

from gradproof.checking.layers.jax.jaxprs.indexing import pad


def _accumulating(a: Tensor, b: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """The operands of a product, as wide as the widest of them and its result."""
    common = max(dtype, a.dtype, b.dtype, key=lambda each: (each.is_complex, each.is_floating_point, each.itemsize))
    return a.to(common), b.to(common)


def dot_general(a: Tensor, b: Tensor, *, dimension_numbers: Any, to: torch.dtype, **_: Any) -> Tensor:
    (summed, summed_b), (batch, batch_b) = dimension_numbers
    shared = dict(zip((*summed_b, *batch_b), (*summed, *batch), strict=True))
    left, right = list(range(a.ndim)), [shared.get(axis, a.ndim + axis) for axis in range(b.ndim)]
    kept = [*batch, *(axis for axis in (*left, *right) if axis not in shared.values())]
    a, b = _accumulating(a, b, to)
    return torch.einsum(a, left, b, right, kept)


def convolution(x: Tensor, kernel: Tensor, *, dimension_numbers: Any, to: torch.dtype, **given: Any) -> Tensor:
    ours, theirs, result = dimension_numbers
    if not 3 <= x.ndim <= 5:
        raise NotImplementedError
    x, kernel = _accumulating(x.permute(ours), kernel.permute(theirs), to)
    spatial = [(*ends, spread - 1) for ends, spread in zip(given["padding"], given["lhs_dilation"], strict=True)]
    x = pad(x, x.new_zeros(()), padding_config=[(0, 0, 0), (0, 0, 0), *spatial])
    if (batches := given["batch_group_count"]) > 1:
        x = torch.cat(x.chunk(batches), 1)
    groups = given["feature_group_count"] * batches
    y: Tensor = getattr(torch, f"conv{x.ndim - 2}d")(
        x, kernel, None, given["window_strides"], 0, given["rhs_dilation"], groups
    )
    return y.permute([result.index(axis) for axis in range(y.ndim)])


def reduce_window(reduction: Callable[..., Tensor], neutral: float, x: Tensor, **given: Any) -> Tensor:
    if not (x.is_floating_point() and x.ndim):
        raise NotImplementedError
    padding = [(*ends, spread - 1) for ends, spread in zip(given["padding"], given["base_dilation"], strict=True)]
    x, rank = pad(x, x.new_full((), neutral), padding_config=padding), x.ndim
    windows = zip(given["window_dimensions"], given["window_strides"], given["window_dilation"], strict=True)
    for axis, (size, stride, spread) in enumerate(windows):
        x = x.unfold(axis, (size - 1) * spread + 1, stride)[..., ::spread]
    return reduction(x, list(range(rank, 2 * rank)))


def cholesky(x: Tensor, **_: Any) -> Tensor:
    factor: Tensor
    factor, failed = torch.linalg.cholesky_ex(x.tril() + x.tril(-1).mH)
    return factor.where(failed[..., None, None] == 0, torch.nan)


def triangular_solve(a: Tensor, b: Tensor, *, lower: bool, transpose_a: bool, **given: Any) -> Tensor:
    a = a.conj_physical() if given["conjugate_a"] else a
    how = {"upper": lower == transpose_a, "left": given["left_side"], "unitriangular": given["unit_diagonal"]}
    solution: Tensor = torch.linalg.solve_triangular(a.mT if transpose_a else a, b, **how)
    return solution


def lu(x: Tensor, **_: Any) -> list[Tensor]:
    factors, pivots, _info = torch.linalg.lu_factor_ex(x)
    rows = torch.lu_unpack(factors, pivots, unpack_data=False)[0].real.argmax(-2)
    return [factors, pivots - 1, rows]


def fft(x: Tensor, *, fft_type: FftType, fft_lengths: Any, **_: Any) -> Tensor:
    transform = getattr(torch.fft, f"{fft_type.name.lower()}n")
    result: Tensor = transform(x, list(fft_lengths), list(range(-len(fft_lengths), 0)))
    return result
