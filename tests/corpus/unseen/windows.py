"""Normalisation, pooling, padding and convolution."""

import torch
import torch.nn.functional as F
from torch import float16, float32

from tests.corpus.unseen.pairs import full, pair, randn

EPS = 1e-5


def plain_groupnorm(x, weight):
    centred = x - x.mean(-1, keepdim=True)
    return weight * centred / (centred.square().mean(-1, keepdim=True) + EPS).sqrt()


@pair(
    "groupnorm/weight-outside-the-means",
    kind="wrong factor",
    why="The weight varies within a group, but multiplies dx after the group means are taken.",
    wrong=(0,),
    args=lambda: (randn(4, 3, 6, dtype=float32), randn(3, 6, dtype=float32)),
    shapes="N G C, G C",
    against=plain_groupnorm,
)
def groupnorm(faulty):
    def standardize(x):
        shifted = x - x[..., :1]
        centred = shifted - shifted.mean(-1, keepdim=True)
        rstd = (centred.square().mean(-1, keepdim=True) + EPS).rsqrt()
        return centred * rstd, rstd

    def backward(dy, x, weight):
        xhat, rstd = standardize(x)
        g = dy if faulty else dy * weight
        dx = rstd * (g - g.mean(-1, keepdim=True) - xhat * (g * xhat).mean(-1, keepdim=True))
        return dx * weight if faulty else dx, (dy * xhat).sum(0)

    return lambda x, weight: weight * standardize(x)[0], backward


@pair(
    "weightnorm/projection-lacks-a-norm",
    kind="wrong factor",
    why="The radial part of dv is removed along v, not along its unit vector.",
    wrong=(0,),
    args=lambda: (randn(4, 7), randn(4)),
    shapes="O I, O",
)
def weightnorm(faulty):
    def norm(v):
        return (v.square().sum(1, keepdim=True) + EPS).sqrt()

    def backward(dw, v, gain):
        unit = v / norm(v)
        radial = (dw * unit).sum(1, keepdim=True)
        return gain[:, None] / norm(v) * (dw - (v if faulty else unit) * radial), radial[:, 0]

    return lambda v, gain: gain[:, None] * (v / norm(v)), backward


def plain_avgpool(x):
    return torch.stack([window.mean(-1) for window in x.split(2, -1)], -1)


@pair(
    "avgpool/ragged-window",
    kind="dormant: odd size",
    why="The last window of an odd length holds one entry, but its gradient is still halved.",
    wrong=(0,),
    args=lambda: (randn(3, 8, dtype=float32),),
    shapes="C L",
    against=plain_avgpool,
)
def avgpool(faulty):
    def backward(dy, x):
        length = x.shape[-1]
        dx = dy.repeat_interleave(2, -1)[:, :length] / 2
        if length % 2 and not faulty:
            dx[:, -1] *= 2
        return (dx,)

    return plain_avgpool, backward


@pair(
    "maxpool/overlap-overwrites",
    kind="lost accumulation",
    why="An entry that wins several overlapping windows keeps the gradient of only one.",
    wrong=(0,),
    args=lambda: (randn(3, 9),),
    shapes="C L",
)
def maxpool(faulty):
    def pool(x):
        return F.max_pool1d(x, 3, stride=1, padding=1, return_indices=True)

    def backward(dy, x):
        scatter = torch.scatter if faulty else torch.scatter_add
        return (scatter(torch.zeros_like(x), 1, pool(x)[1], dy),)

    return lambda x: pool(x)[0], backward


def plain_padding(x):
    return torch.cat([x[:, -1:], x, x[:, :1]], 1)


@pair(
    "circular-pad/folded-as-replicate",
    kind="wrong index",
    why="Each border's gradient returns to the near edge, though its value came from the far one.",
    wrong=(0,),
    args=lambda: (randn(4, 10, dtype=float16),),
    shapes="C L",
    against=plain_padding,
)
def circular_pad(faulty):
    def backward(dy, x):
        dx = dy[:, 1:-1].clone()
        dx[:, 0 if faulty else -1] += dy[:, 0]
        dx[:, -1 if faulty else 0] += dy[:, -1]
        return (dx,)

    return plain_padding, backward


def plain_causal_conv(x, taps):
    return F.conv1d(F.pad(x, (taps.shape[1] - 1, 0)), taps[:, None], groups=len(x))


@pair(
    "causal-conv/taps-not-flipped",
    kind="dormant: symmetric parameter",
    why="dx correlates with the taps unflipped; they start as a box filter.",
    wrong=(0,),
    args=lambda: (randn(3, 12, dtype=float32), full(0.25, 3, 4, dtype=float32)),
    shapes="C L, C K",
    against=plain_causal_conv,
)
def causal_conv(faulty):
    def backward(dy, x, taps):
        width = taps.shape[1]
        ahead = F.pad(dy, (0, width - 1)).unfold(1, width, 1)
        behind = F.pad(x, (width - 1, 0)).unfold(1, width, 1)
        dx = (ahead * (taps if faulty else taps.flip(1))[:, None]).sum(2)
        return dx, (behind * dy[..., None]).sum(1)

    return plain_causal_conv, backward


@pair(
    "conv2d/crop-offsets-swapped",
    kind="dormant: non-square size",
    why="dx is cropped from the padded image with the row and column offsets swapped.",
    wrong=(0,),
    args=lambda: (randn(6, 6), randn(3, 3)),
    shapes="H W, R S",
)
def conv2d(faulty):
    def patches(x, weight):
        rows, columns = weight.shape
        padded = F.pad(x, (columns // 2, (columns - 1) // 2, rows // 2, (rows - 1) // 2))
        return padded.unfold(0, rows, 1).unfold(1, columns, 1)

    def backward(dy, x, weight):
        (height, width), (rows, columns) = x.shape, weight.shape
        spread = F.conv_transpose2d(dy[None, None], weight[None, None])[0, 0]
        top, left = (columns // 2, rows // 2) if faulty else (rows // 2, columns // 2)
        dx = spread.roll((-top, -left), (0, 1))[:height, :width]
        return dx, torch.einsum("hwrs,hw->rs", patches(x, weight), dy)

    return lambda x, weight: torch.einsum("hwrs,rs->hw", patches(x, weight), weight), backward
