"""Cutting a whole tensor into one part for each rank, and joining the parts again."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import Partial, Placement, Replicate, Shard

from gradproof.checking.layers.pytorch.running.layouts import (
    INT32,
    OFFSET,
    Layout,
    beside_nan,
    far_apart,
    write,
)
from gradproof.checking.numerics.tensors import Tensors, as_native, as_real, dense_strides, is_inexact, widen
from gradproof.errors import UsageError

Placements = Placement | Sequence[Placement | None] | None
MOST_QUARTERS, MOST_EACH = 12, 7
"""In quarters of the power of two below an entry: what the other summands may add up to while all sums of them stay
exact, and what one of them may be."""


def validated(option: str, given: Any) -> Placements:
    is_listed = isinstance(given, list | tuple)
    for each in given if is_listed else [given]:
        if each is not None and type(each) not in (Shard, Replicate, Partial):
            raise UsageError(f"{option} takes Shard(d), Replicate() or Partial(), or a list of them, not {each!r:.60}")
        reductions = ("sum",) if option == "inputs" else ("sum", "avg")
        if isinstance(each, Partial) and each.reduce_op not in reductions:
            raise UsageError(f"{option} takes a Partial of {' or '.join(reductions)}, not of {each.reduce_op}")
    return list(given) if is_listed else given


def by_tensor(option: str, given: Placements, counts: Sequence[int]) -> list[Placement | None]:
    """`counts` says how many tensors each value holds. A list goes by value, or else by value that holds any."""
    if not isinstance(given, Sequence):
        return [given] * sum(counts)
    if len(given) != len(counts):
        counts = [count for count in counts if count]
    if len(given) != len(counts):
        holder = "the layer returns" if option == "outputs" else "the call has"
        raise UsageError(f"{option} lists {len(given)} placements, but {holder} {len(counts)} tensors")
    return [placement for placement, count in zip(given, counts, strict=True) for _ in range(count)]


def of_gradient(name: str, argument: Placement, given: Placement | None) -> Placement:
    if isinstance(argument, Shard) and given not in (None, argument):
        raise UsageError(f"{name} is placed as {argument!r}, so its gradient cannot be {given!r}")
    return given or (argument if isinstance(argument, Shard) else Replicate())


def require_axis(name: str, tensor: Tensor, placement: Placement) -> None:
    if isinstance(placement, Shard) and not -tensor.ndim <= placement.dim < tensor.ndim:
        raise UsageError(f"{name}{list(tensor.shape)} has no axis {placement.dim} to be sharded along")


def cut(whole: Tensor, placement: Placement, ranks: int) -> Tensors:
    if isinstance(placement, Shard):
        chunks = list(whole.chunk(ranks, placement.dim))
        return chunks + [whole.narrow(placement.dim, 0, 0)] * (ranks - len(chunks))
    return _summands(whole, ranks) if isinstance(placement, Partial) else [whole] * ranks


def _summands(whole: Tensor, ranks: int) -> Tensors:
    """Of both signs and in no fixed proportion, or a layer that is not linear in them could look so. They add up
    exactly, in any order."""
    real = as_real(whole)
    generator = torch.Generator().manual_seed(0)
    holder = torch.randint(ranks, real.shape, generator=generator, device="cpu").to(real.device)
    others = [torch.zeros_like(real) for _ in range(ranks)]
    if is_inexact(whole) and ranks > 1:
        values = real.double().nan_to_num(0, 0, 0)
        quarter = (values / torch.frexp(values).mantissa.abs() / 8).nan_to_num(0, 0, 0).to(real.dtype)
        most = min(MOST_EACH, MOST_QUARTERS // (ranks - 1))
        counts = torch.randint(1, most + 1, (ranks, *real.shape), generator=generator, device="cpu").to(real.device)
        others = [quarter * (counts[rank] * (holder != rank)) for rank in range(ranks)]
        for other in others:
            real = real - other
    return [as_native(torch.where(holder == rank, real, other), whole) for rank, other in enumerate(others)]


def cut_cotangent(whole: Tensor, placement: Placement, shapes: Sequence[torch.Size]) -> Tensors:
    """For an output whose parts had these shapes."""
    if isinstance(placement, Shard):
        return list(whole.split([shape[placement.dim] for shape in shapes], placement.dim))
    return [whole / len(shapes) if placement == Partial("avg") else whole] * len(shapes)


def join(name: str, parts: Tensors, placement: Shard | Partial) -> Tensor:
    require_axis(name, parts[0], placement)
    shapes = [list(part.shape) for part in parts]
    for rank, shape in enumerate(shapes):
        lengths = enumerate(zip(shape, shapes[0], strict=False))
        others = {axis for axis, (a, b) in lengths if a != b}
        if len(shape) != len(shapes[0]) or others - ({placement.dim % len(shape)} if placement.is_shard() else set()):  # type: ignore[union-attr]
            found = f"{shapes[0]} on rank 0 and {shape} on rank {rank}"
            raise UsageError(f"{name} cannot be joined as {placement!r}: it has the shape {found}")
    if isinstance(placement, Shard):
        return torch.cat(parts, placement.dim)
    total = widen(stacked := torch.stack(parts)).sum(0)
    return (total / len(parts) if placement.reduce_op == "avg" else total).to(stacked.dtype)


def layout_like(whole: Tensor, part: Tensor) -> Layout:
    """The layout that a probe, or the user, gave the whole tensor, at the shape of a part."""
    dense, offset = Layout("contiguous", dense_strides(part.shape), memory=None), int(whole.storage_offset())
    if not part.numel() or (whole.is_contiguous() and not offset):
        return dense
    if offset >= INT32:
        return far_apart(part) or dense
    if offset and whole.is_contiguous() and whole.as_strided((), (), offset - 1).isnan():
        return beside_nan(part) or dense
    strides, theirs, ours, has_gaps = [0] * whole.ndim, 1, 1, bool(offset)
    for axis in sorted(range(whole.ndim), key=lambda axis: (whole.stride(axis), whole.shape[axis], -axis)):
        gap = max(whole.stride(axis) - theirs, 0) if whole.shape[axis] > 1 else 0
        has_gaps |= bool(gap) or not whole.stride(axis)
        if whole.stride(axis):
            strides[axis] = ours + gap
            theirs, ours = (theirs + gap) * whole.shape[axis], strides[axis] * part.shape[axis]
    if not has_gaps:
        return dense._replace(name="dense", strides=tuple(strides))
    return Layout("strided", tuple(strides), offset and OFFSET + offset % OFFSET)


def write_back(whole: Tensor, placement: Placement, before: Tensors, after: dict[int, Tensor]) -> None:
    """Show in the whole tensor what some ranks wrote to their parts, as quietly as they did."""
    rank = min(after)
    if isinstance(placement, Shard):
        values = torch.cat([after.get(k, part).to(whole.device) for k, part in enumerate(before)], placement.dim)
    else:
        values = after[rank].to(whole.device)
        values = whole + (values - before[rank]) if isinstance(placement, Partial) else values
    write(values, whole.data)
