"""Which sort of tensor each of an example is, going by its values, its name and the axes of the others."""

import math
import re
from collections.abc import Iterator, Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from gradproof.checking.explore.draw import Draw
from gradproof.checking.explore.segments import COUNTS, ENDS, OFFSETS, STARTS, Lengths, Notation, Segments
from gradproof.checking.explore.sizes import Dimensions, Length, extent
from gradproof.checking.explore.sources import Booleans, Floats, Labels, Permutation, Source
from gradproof.checking.explore.values import Array
from gradproof.checking.layers.pytorch.running.call import Slot
from gradproof.checking.numerics.tensors import CPU, is_inexact

# A few small integers can be read in several ways. Where they can, the usual names decide.
NAMES_EDGES = re.compile(r"off(set|s)|^cu(_|m|$)|ptr|start|bound|splits|cuts|edges", re.I)
NAMES_LENGTHS = re.compile(r"len|size|count", re.I)
NAMES_INDEX = re.compile(r"index|indices|idx|ids?$|target|label", re.I)
NAMES_IGNORED = re.compile(r"ignore", re.I)


def _is_permutation(tensor: Tensor) -> bool:
    """Whether each row holds every position once."""
    if not tensor.ndim or tensor.shape[-1] < 2:
        return False
    return bool((tensor.long().sort().values == torch.arange(tensor.shape[-1], device=tensor.device)).all())


def _is_float_mask(tensor: Tensor) -> bool:
    """Whether the tensor switches between two whole or infinite values, as masks and labels do."""
    if not tensor.is_floating_point() or tensor.numel() <= 2:
        return False
    distinct = tensor.detach().to(CPU).double().unique()
    return len(distinct) == 2 and torch.equal(distinct, distinct.round())


def sources_for(
    slots: Sequence[Slot], shapes: Sequence[Dimensions], sizes: Mapping[str, int], numbers: Mapping[str, int]
) -> list[Source]:
    """For the tensors of an example, given their axes, the example's sizes and its integer arguments."""
    sources: list[Source] = []
    for k, slot in enumerate(slots):
        taken = [source.spans[0] for source in sources if isinstance(source, Segments)]
        sources.append(_source(slot, shapes[k], [*shapes[:k], *shapes[k + 1 :]], sizes, taken, numbers))
    return sources


def _source(
    slot: Slot,
    own: Dimensions,
    others: Sequence[Dimensions],
    sizes: Mapping[str, int],
    taken: Sequence[Dimensions],
    numbers: Mapping[str, int],
) -> Source:
    tensor = slot.tensor.detach()
    if tensor.layout != torch.strided or tensor.is_quantized or (is_inexact(tensor) and tensor.element_size() < 2):
        return Source(slot.name, tensor)
    if tensor.dtype == torch.bool:
        return Booleans(slot.name, tensor)
    if is_inexact(tensor) and (slot.varies or not _is_float_mask(tensor)):
        return Floats(slot.name, tensor, is_parameter=slot.captured)
    pool = tensor.to(CPU, torch.float64 if is_inexact(tensor) else torch.int64).reshape(-1).numpy()
    if is_inexact(tensor) or not pool.size:
        return Labels(slot.name, tensor, lambda _: pool)
    is_index = NAMES_INDEX.search(slot.name) and not NAMES_EDGES.search(slot.name)
    if tensor.ndim == 1 and pool.min() >= 0 and not (slot.captured or is_index):
        if segments := _segments(slot, pool, own[0], others, sizes, taken):
            return segments
        filled = [axis for shape in others for axis in shape if axis.at(sizes) == pool.max()]
        filled = [axis for axis in filled if not axis.name or axis != own[0]]
        if filled and (pool.min() == pool.max() > 1 or NAMES_LENGTHS.search(slot.name)):
            return Lengths(slot.name, tensor, filled)
    # An argument such as `ignore_index` does nothing until a label equals it.
    marks = [
        n for name, n in numbers.items() if NAMES_IGNORED.search(name) or (0 <= n < pool.max() and "blank" not in name)
    ]
    pool = np.append(
        pool,
        np.array(
            [n for n in marks if n not in pool and n >= torch.iinfo(tensor.dtype).min] * (1 + len(pool) // 4), int
        ),
    )
    return _indices(slot.name, tensor, pool, own, [axis for shape in others for axis in shape], sizes)


def _readings(name: str, values: Array) -> Iterator[tuple[Notation, int]]:
    """The ways in which the values could cut an axis, each with the length that they would cover."""
    steps, is_named = np.diff(values), bool(NAMES_EDGES.search(name))
    if len(steps) and steps.min() >= 0 and (is_named or steps.max() > 1):
        yield ENDS if values[0] else OFFSETS, int(values[-1])
        if is_named and not values[0]:
            yield STARTS, int(values[-1])
    if len(steps):
        yield COUNTS, int(values.sum())


def _segments(
    slot: Slot,
    values: Array,
    own: Length,
    others: Sequence[Dimensions],
    sizes: Mapping[str, int],
    taken: Sequence[Dimensions],
) -> Segments | None:
    """None unless the values cut a span: an axis, or the leading two. Earlier tensors cut those that are `taken`."""
    is_named = NAMES_EDGES.search(slot.name) or NAMES_LENGTHS.search(slot.name)
    # A tensor with a row for each of the values is not packed by them.
    packed = [shape for shape in others if shape and shape[0] != own]
    leading: dict[Dimensions, Length | None] = {}  # Each with the batch of one row that stands before it.
    for first, *rest in packed:
        if rest and first.at(sizes) == 1:
            leading.setdefault((rest[0],), first if first.name else None)
        else:
            leading |= {(first,): None, (first, *rest[:1]): None}
    inner = [(axis,) for shape in packed for axis in shape[1:]]
    for notation, covered in _readings(slot.name, values):
        if notation == STARTS:  # They do not say where they end, so they stay inside all that they might cut.
            spans = [span for span in leading if extent(span, sizes) > covered]
        else:
            # Without a name or a leading 0, a match with any but a first axis is more likely chance.
            spans = [*leading, *inner] if notation == OFFSETS or is_named else [s for s in leading if len(s) == 1]
            spans = sorted((span for span in spans if extent(span, sizes) == covered > 0), key=taken.__contains__)[:1]
        if spans:
            return Segments(slot.name, slot.tensor, notation, spans, leading.get(spans[0]), sizes)
    return None


def _indices(
    name: str, tensor: Tensor, pool: Array, own: Dimensions, others: Dimensions, sizes: Mapping[str, int]
) -> Source:
    if _is_permutation(tensor) and any(length.at(sizes) == tensor.shape[-1] for length in others):
        return Permutation(name, tensor)
    # It may index any axis that is long enough, and a kernel may not check that it stays inside. Its own axes are
    # the least likely. A value equal to the length is a count.
    top = pool.max()
    bounds = [length for length in others if length.at(sizes) >= top]
    bounds = [length for length in bounds if not length.name or length not in own] or bounds

    def inside(draw: Draw) -> Array:
        ends = [length.at(draw.sizes) + (length.at(sizes) == top) for length in bounds]
        return pool[pool < min(ends, default=math.inf)]

    return Labels(name, tensor, inside)
