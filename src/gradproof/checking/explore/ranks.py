"""The example's tensors with an axis more or fewer."""

import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

from gradproof.checking.explore.sizes import Dimensions
from gradproof.checking.explore.sources import Outside
from gradproof.checking.numerics.tensors import Tensors


class Change(NamedTuple):
    axis: int
    adds: bool


RANKS = {
    "one more leading axis": Change(0, True),
    "one more trailing axis": Change(-1, True),
    "no leading axis": Change(0, False),
    "no trailing axis": Change(-1, False),
}


def is_promised(rank: str, shapes: str | None) -> bool:
    """Whether `shapes` has `...` at that end of the first tensor."""
    return (shapes or "").split(",")[0].split()[RANKS[rank].axis :][:1] == ["..."]


def _sharing(lengths: Sequence[Dimensions], axis: int) -> list[int]:
    """The tensors that have this axis of the first. A lower one that shares its last axis is a weight."""
    lead = next((each for each in lengths if each), ())
    same = [k for k, each in enumerate(lengths) if each and each[axis] == lead[axis]]
    return [k for k in same if axis == 0 or len(lengths[k]) == len(lead)]


def reranked(rank: str, lengths: Sequence[Dimensions], make: Callable[[int], Tensors]) -> Tensors:
    """`lengths` are the axes of those that may change, and `make` gives the tensors for a seed."""
    (axis, adds), tensors = RANKS[rank], make(0)
    if not (changing := _sharing(lengths, axis)) or not all(tensors[k].numel() for k in changing):
        raise Outside("no argument has an axis")
    if not adds:
        return [x.select(axis, 0).clone() if k in changing else x for k, x in enumerate(tensors)]
    # A length that no other axis has, so that nothing fits by chance.
    count = next(n for n in itertools.count(2) if not any(n in x.shape for x in tensors))
    copies = zip(tensors, *map(make, range(1, count)), strict=True)
    return [torch.stack(each, axis) if k in changing else each[0] for k, each in enumerate(copies)]
