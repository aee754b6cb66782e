"""Embeddings and interpolated reads."""

import torch
import torch.nn.functional as F
from torch import float32

from tests.corpus.unseen3.calls import on_dirty_memory
from tests.corpus.unseen3.pairs import Witness, draw, require, sized
from tests.corpus.unseen4.pairs import pair, pair_with_options


def rows(table, ids):
    sized("V H, B T", table, ids)
    require(ids.min() >= 0 and ids.max() < len(table), "every id must be a row of the table")
    return table[ids]


def table_and_ids(*shape):
    return *draw(float32, (10, 5)), torch.randint(10, shape)


def balanced_bags(table, ids, by_frequency):
    picked = rows(table, ids)
    return (picked / ids.flatten().bincount()[ids, None] if by_frequency else picked).sum(1)


@pair_with_options(
    "balanced-bag/count-of-another-id",
    balanced_bags,
    args=lambda: (*table_and_ids(2, 4), False),
    shapes="V H, B T",
    wrong=(0,),
    kind="dormant: option and index values (pytorch #190063, with the scaling in the forward too)",
    why="The k-th distinct id is divided by the count of the k-th sorted id, which differs after a repeat.",
    witness=Witness(lambda: (*draw(float32, (10, 5)), torch.tensor([[2, 7, 2, 5]]), True)),
)
def _(faulty, dy, table, ids, by_frequency):
    flat = ids.flatten()
    dtable = torch.zeros_like(table).index_add_(0, flat, dy.repeat_interleave(ids.shape[1], 0))
    if by_frequency:
        distinct = flat.unique()
        counted = flat.sort().values[: len(distinct)] if faulty else distinct
        dtable[distinct] /= flat.bincount()[counted, None]
    return dtable, None, None


def padded_embedding(table, ids, padding_id):
    return rows(table, ids) * (ids != padding_id)[..., None]


@pair_with_options(
    "padded-embedding/padding-trained-in-bulk",
    padded_embedding,
    args=lambda: (*table_and_ids(4, 7), 0),
    shapes="V H, B T",
    wrong=(0,),
    kind="dormant: size (pytorch #26302, cause inferred)",
    why="The path for more than 768 ids does not skip the padding row.",
    witness=Witness(lambda: (*table_and_ids(256, 21), 0)),
)
def _(faulty, dy, table, ids, padding_id):
    if not (faulty and ids.numel() > 768):
        dy = dy * (ids != padding_id)[..., None]
    return torch.zeros_like(table).index_add_(0, ids.flatten(), dy.flatten(0, 1)), None, None


def locate(grid, length):
    position = ((grid + 1) / 2 * (length - 1)).clamp(0, length - 1)
    left = position.detach().floor().long()
    return left, (left + 1).clamp_max(length - 1), position - left


def sample(signal, grid):
    """Linear interpolation; -1 and 1 are the end samples, which repeat beyond them."""
    sized("C L, N", signal, grid)
    require(grid.isfinite().all(), "the grid must be finite")
    left, right, part = locate(grid, signal.shape[1])
    return signal[:, left] * (1 - part) + signal[:, right] * part


@pair(
    "border-sample/zero-past-the-edge",
    sample,
    args=lambda: (*draw(float32, (3, 5)), torch.empty(8).uniform_(-0.99, 0.99).requires_grad_()),
    shapes="C L, N",
    wrong=(1,),
    kind="dormant: values (pytorch #23925, in one dimension)",
    why="Exactly on the last sample the slope is taken towards zero padding, which matches neither side.",
    witness=Witness(lambda: (*draw(float32, (3, 5)), torch.tensor([-0.7, 0.2, 1.0], requires_grad=True))),
)
def _(faulty, dy, signal, grid):
    length = signal.shape[1]
    left, right, part = locate(grid, length)
    dsignal = torch.zeros_like(signal).index_add_(1, left, dy * (1 - part)).index_add_(1, right, dy * part)
    ahead = F.pad(signal, (0, 1))[:, left + 1] if faulty else signal[:, right]
    return dsignal, (dy * (ahead - signal[:, left])).sum(0) * (grid.abs() <= 1) * (length - 1) / 2


def bin_weights(image, boxes, bins):
    """For each image axis, the interpolation weights of each bin's centre."""
    centres = (torch.arange(bins, dtype=image.dtype) + 0.5) / bins
    for (start, end), size in zip(boxes.detach().T.reshape(2, 2, -1, 1), image.shape[1:], strict=True):
        position = (start + (end - start) * centres).clamp(0, size - 1)
        yield (1 - (position[..., None] - torch.arange(size)).abs()).clamp_min(0)


def roi_align(image, boxes, bins):
    """A box is top, bottom, left, right in pixels, and is a constant."""
    sized("C H W, R E", image, boxes)
    require(boxes.shape[1] == 4 and bins > 0, "expected four edges per box and a positive number of bins")
    return torch.einsum("chw,rph,rqw->rcpq", image, *bin_weights(image, boxes, bins))


@pair_with_options(
    "roi-align/gradient-not-cleared",
    roi_align,
    args=lambda: (*draw(float32, (3, 8, 6)), torch.tensor([[0.5, 6.0, 1.0, 4.5], [2.0, 5.5, 0.0, 3.0]]), 2),
    shapes="C H W, R 4",
    wrong=(0,),
    kind="memory (Paddle #18728)",
    why="The boxes' contributions are added into a buffer that was never zeroed.",
    witness=Witness(call=on_dirty_memory),
)
def _(faulty, dy, image, boxes, bins):
    dimage = torch.empty_like(image) if faulty else torch.zeros_like(image)
    return dimage.add_(torch.einsum("rcpq,rph,rqw->chw", dy, *bin_weights(image, boxes, bins))), None, None
