"""The primitives that move entries by position. They follow XLA's rules for an index that is out of range."""

from collections.abc import Sequence
from typing import Any

import torch
from jax.lax import GatherScatterMode
from torch import Tensor

from gradproof.checking.numerics.tensors import dense_strides


def _along(values: Tensor, axes: Sequence[int], rank: int) -> Tensor:
    lengths = dict(zip(axes, values.shape, strict=True))
    return values.reshape([lengths.get(axis, 1) for axis in range(rank)])


def _window_axes(rank: int, numbers: Any) -> list[int]:
    """The axes of the operand that a slice keeps."""
    _, collapsed, _, batching, _ = numbers
    return [axis for axis in range(rank) if axis not in (*collapsed, *batching)]


def _positions(x: Tensor, indices: Tensor, numbers: Any, sizes: Sequence[int]) -> tuple[Tensor, Tensor]:
    """For each entry that is gathered or scattered, its flat position in `x`, and whether its slice lay within."""
    offsets, _, indexed, batching, paired = numbers
    rank, strides = len(offsets) + indices.ndim - 1, dense_strides(tuple(x.shape))
    batch = [axis for axis in range(rank) if axis not in offsets]
    flat = _along(torch.zeros(indices.shape[:-1], dtype=torch.int64), batch, rank)
    within = flat == 0
    for k, axis in enumerate(indexed):
        start = _along(indices[..., k].long(), batch, rank)
        clamped = start.clamp(0, x.shape[axis] - sizes[axis])
        flat, within = flat + clamped * strides[axis], within & (clamped == start)
    for axis, other in zip(batching, paired, strict=True):
        flat = flat + _along(torch.arange(x.shape[axis]), [batch[other]], rank) * strides[axis]
    for axis, offset in zip(_window_axes(x.ndim, numbers), offsets, strict=True):
        flat = flat + _along(torch.arange(sizes[axis]), [offset], rank) * strides[axis]
    return flat, within


def gather(x: Tensor, indices: Tensor, *, dimension_numbers: Any, slice_sizes: Any, mode: Any, **rest: Any) -> Tensor:
    flat, within = _positions(x, indices, dimension_numbers, slice_sizes)
    found = x.reshape(-1).index_select(0, flat.reshape(-1)).reshape(flat.shape)
    if mode != GatherScatterMode.FILL_OR_DROP:
        return found
    fill = rest["fill_value"]
    return found.where(within, found.new_full((), fill.item() if hasattr(fill, "item") else fill))


def scatter(
    how: str, x: Tensor, indices: Tensor, new: Tensor, *, dimension_numbers: Any, mode: Any, **_: Any
) -> Tensor:
    lengths = dict(zip(_window_axes(x.ndim, dimension_numbers), dimension_numbers[0], strict=True))
    sizes = [new.shape[lengths[axis]] if axis in lengths else 1 for axis in range(x.ndim)]
    flat, within = _positions(x, indices, dimension_numbers, sizes)
    if mode != GatherScatterMode.CLIP:  # What is dropped goes to a spare entry at the end.
        flat = flat.where(within, x.numel())
    whole, flat, new = torch.cat([x.reshape(-1), x.new_zeros(1)]), flat.reshape(-1), new.reshape(-1)
    if how == "set":
        whole = whole.scatter(0, flat, new)
    elif how in ("add", "subtract"):
        whole = whole.scatter_add(0, flat, new if how == "add" else -new)
    else:
        whole = whole.scatter_reduce(0, flat, new, how)
    return whole[:-1].reshape(x.shape)


def _slice_at(x: Tensor, starts: Sequence[Tensor], sizes: Sequence[int]) -> Tensor:
    flat = torch.zeros([1] * x.ndim, dtype=torch.int64)
    for axis, (start, size, stride) in enumerate(zip(starts, sizes, dense_strides(tuple(x.shape)), strict=True)):
        steps = (
            torch.arange(size) if size == x.shape[axis] else start.clamp(0, x.shape[axis] - size) + torch.arange(size)
        )
        flat = flat + _along(steps, [axis], x.ndim) * stride
    return flat.reshape(-1)


def dynamic_slice(x: Tensor, *starts: Tensor, slice_sizes: Sequence[int], **_: Any) -> Tensor:
    return x.reshape(-1).index_select(0, _slice_at(x, starts, slice_sizes)).reshape(slice_sizes)


def dynamic_update_slice(x: Tensor, new: Tensor, *starts: Tensor, **_: Any) -> Tensor:
    return x.reshape(-1).scatter(0, _slice_at(x, starts, new.shape), new.reshape(-1)).reshape(x.shape)


def _filled(x: Tensor, value: Tensor, axis: int, length: int) -> Tensor:
    return value.expand(*x.shape[:axis], length, *x.shape[axis + 1 :])


def pad(x: Tensor, value: Tensor, *, padding_config: Sequence[Sequence[int]], **_: Any) -> Tensor:
    for axis, (low, high, between) in enumerate(padding_config):
        if between and x.shape[axis]:
            x = x.unsqueeze(axis + 1)
            x = torch.cat([x, _filled(x, value, axis + 1, between)], axis + 1).flatten(axis, axis + 1)
            x = x.narrow(axis, 0, x.shape[axis] - between)
        if low or high:
            length = x.shape[axis] + low + high
            x = torch.cat([_filled(x, value, axis, max(low, 0)), x, _filled(x, value, axis, max(high, 0))], axis)
            x = x.narrow(axis, max(-low, 0), length)
    return x


def sort(*operands: Tensor, dimension: int, num_keys: int, **_: Any) -> list[Tensor]:
    found = list(operands)
    for key in reversed(range(num_keys)):
        order = found[key].sort(dim=dimension, stable=True).indices
        found = [x.gather(dimension, order) for x in found]
    return found


def top_k(x: Tensor, *, k: int, axis: int = -1, **_: Any) -> list[Tensor]:
    by_sign = x.signbit().byte().argsort(dim=axis, stable=True)  # Here alone, -0 is less than 0.
    values, order = x.gather(axis, by_sign).sort(dim=axis, descending=True, stable=True)
    return [values.narrow(axis, 0, k), by_sign.gather(axis, order.narrow(axis, 0, k))]
