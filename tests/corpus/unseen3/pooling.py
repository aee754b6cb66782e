"""Average pooling."""

import itertools

import torch
import torch.nn.functional as F
from torch import float32, float64

from tests.corpus.unseen3.pairs import Witness, draw, pair, require, sized, wide


def pool_1d(x, size, stride, ceil_mode):
    sized("N C L", x)
    require(0 < size <= x.shape[-1] and stride > 0, "the window must fit the input and the stride be positive")
    return F.avg_pool1d(x, size, stride, ceil_mode=ceil_mode)


@pair(
    "avg-pool-1d/overhang-divisor",
    pool_1d,
    stateful=True,
    args=lambda: (*draw(float32, (2, 3, 8)), 2, 2, True),
    shapes="N C L",
    wrong=(0,),
    kind="dormant: size (pytorch #198119)",
    why="A last window that hangs over the edge is divided by the full window size, unlike in the forward.",
    witness=Witness(lambda: (*draw(float32, (2, 3, 9)), 2, 2, True)),
)
def _(faulty):
    def forward(ctx, x, size, stride, ceil_mode):
        ctx.geometry = x.shape, size, stride
        return pool_1d(wide(x), size, stride, ceil_mode).to(x.dtype, copy=True)

    def backward(ctx, dy):
        shape, size, stride = ctx.geometry
        positions = torch.arange(dy.shape[-1])[:, None] * stride + torch.arange(size)
        inside = positions < shape[-1]
        share = wide(dy) / (size if faulty else inside.sum(1))
        dx = share.new_zeros(shape).index_add_(2, positions[inside], share[..., inside.nonzero()[:, 0]])
        return dx, None, None, None

    return forward, backward


def pool_2d(x, size, padding):
    sized("N C H W", x)
    require(0 <= 2 * padding <= size, "the padding must be between 0 and half the window")
    require(0 < size <= min(x.shape[2:]) + 2 * padding, "the window must fit the padded input")
    return F.avg_pool2d(x, size, 1, padding)


def channels_last_image():
    return torch.randn(2, 3, 6, 6, dtype=float64).to(memory_format=torch.channels_last).requires_grad_(), 3, 1


@pair(
    "avg-pool-2d/channels-last-padding",
    pool_2d,
    stateful=True,
    args=lambda: (*draw(float64, (2, 3, 6, 6)), 3, 1),
    shapes="N C H W",
    wrong=(0,),
    kind="dormant: input layout (pytorch #188344)",
    why="The channels-last path leaves the padding out of each pixel's coordinates.",
    witness=Witness(channels_last_image),
)
def _(faulty):
    def forward(ctx, x, size, padding):
        out = pool_2d(wide(x), size, padding).to(x.dtype)
        ctx.geometry = x.shape[2:], size, padding
        ctx.channels_last = x.is_contiguous(memory_format=torch.channels_last) and not x.is_contiguous()
        return out

    def backward(ctx, dy):
        (height, width), size, padding = ctx.geometry
        share = wide(dy) / size**2
        padded = share.new_zeros(*dy.shape[:2], height + 2 * padding, width + 2 * padding)
        for i, j in itertools.product(range(size), repeat=2):
            padded[..., i : i + dy.shape[2], j : j + dy.shape[3]] += share
        start = 0 if faulty and ctx.channels_last else padding
        return padded[..., start : start + height, start : start + width], None, None

    return forward, backward
