"""Scatters and pooling."""

import torch
import torch.nn.functional as F
from torch import float32, float64

from tests.corpus.unseen3.calls import concatenated, summed
from tests.corpus.unseen3.pairs import Witness, as_if_contiguous, draw, require, sized
from tests.corpus.unseen5.pairs import fused


def running_products(base, src, index):
    products = [base]
    for where, factor in zip(index[:, None], src, strict=False):
        products.append(products[-1].scatter(0, where, products[-1].gather(0, where) * factor))
    return products


def scatter_product(base, src, index):
    """Rows of `src` that the index does not reach are unused."""
    sized("N C, E C, K C", base, src, index)
    require(len(index) <= len(src), "the index must not have more rows than the source")
    require(index.min() >= 0 and index.max() < len(base), "every index must be a row of the base")
    return running_products(base, src, index)[-1]


def scatter_args(rows):
    return *draw(float64, (3, 4), (5, 4)), torch.randint(3, (rows, 4))


@fused(
    "scatter-product/short-index-broadcast",
    scatter_product,
    args=lambda: scatter_args(5),
    shapes="N C, E C, K C",
    wrong=(1,),
    kind="dormant: size (pytorch #188843, its silent half)",
    why="An index of one row broadcasts against a longer source, so the unused rows get a gradient too.",
    witness=Witness(lambda: scatter_args(1)),
)
def _(faulty, dy, base, src, index):
    products, dbase, dsrc = running_products(base, src, index), dy, torch.zeros_like(src)
    for row in reversed(range(len(index))):
        where = index[row, None]
        picked = dbase.gather(0, where)
        dsrc[row] = (picked * products[row].gather(0, where))[0]
        dbase = dbase.scatter(0, where, picked * src[row])
    if faulty and len(index) == 1:
        dsrc[1:] = (dy * products[-1]).gather(0, index) / src[1:]
    return dbase, dsrc, None


def with_diagonal(x, diagonal):
    sized("N N, N", x, diagonal)
    return torch.where(torch.eye(len(x), dtype=torch.bool), diagonal, x)


def clone_with_strides(x):
    span = 1 + sum((size - 1) * stride for size, stride in zip(x.shape, x.stride(), strict=True))
    return x.as_strided((span,), (1,)).clone().as_strided(x.shape, x.stride())


@fused(
    "set-diagonal/expanded-cotangent-wiped",
    with_diagonal,
    args=lambda: draw(float32, (5, 5), (5,)),
    shapes="N N, N",
    wrong=(0,),
    kind="dormant: cotangent layout (pytorch #183602, cause inferred)",
    why="The cotangent is copied with its strides, so zeroing the diagonal of a sum's cotangent zeroes all of it.",
    witness=Witness(call=summed),
)
def _(faulty, dy, x, diagonal):
    dx = clone_with_strides(dy) if faulty else dy.clone(memory_format=torch.contiguous_format)
    dx.diagonal().zero_()
    return dx.contiguous(), dy.diagonal().clone()


def max_pool(x):
    sized("N C H W", x)
    return F.max_pool2d(x, 2, ceil_mode=True)


@fused(
    "max-pool/cotangent-strides-ignored",
    max_pool,
    args=lambda: draw(float32, (2, 3, 6, 6)),
    shapes="N C H W",
    against=False,
    wrong=(0,),
    kind="dormant: cotangent layout (torch/cunn #68)",
    why="The cotangent is read as if it were contiguous.",
    witness=Witness(call=concatenated),
)
def _(faulty, dy, x):
    _, winners = F.max_pool2d(x, 2, ceil_mode=True, return_indices=True)
    dy = as_if_contiguous(dy) if faulty else dy
    return (x.new_zeros(x.shape).flatten(2).scatter_add_(2, winners.flatten(2), dy.flatten(2)).view(x.shape),)
