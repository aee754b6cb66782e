"""Normalisation layers."""

import torch
from torch import bfloat16, float16, float32

from tests.corpus.unseen.pairs import full, randn, tanh_slope
from tests.corpus.unseen2.pairs import pair

EPS = 1e-5


def row_mean(x):
    return x.mean(-1, keepdim=True)


def inverse_rms(x):
    return (row_mean(x * x) + EPS).rsqrt()


def standardise(x):
    centred = x - row_mean(x)
    return centred * inverse_rms(centred)


@pair(
    "layer-norm/last-partial-sum-lost",
    lambda x, w, b: standardise(x) * w + b,
    against=True,
    args=lambda: (randn(16, 32, dtype=bfloat16), randn(32, dtype=bfloat16), randn(32, dtype=bfloat16)),
    shapes="N H, H, H",
    wrong=(1,),
    kind="dormant: block",
    why="The second stage of the weight reduction counts blocks of 128 rows with a floor.",
)
def layer_norm(faulty, dy, x, w, b):
    xhat, g = standardise(x), dy * w
    dx = inverse_rms(x - row_mean(x)) * (g - row_mean(g) - xhat * row_mean(g * xhat))
    rows = max(len(x) // 128, 1) * 128 if faulty else len(x)
    return dx, (dy * xhat)[:rows].sum(0), dy.sum(0)


@pair(
    "offset-rms-norm/offset-lost-in-projection",
    lambda x, w: x * inverse_rms(x) * (1 + w),
    args=lambda: (randn(6, 24, dtype=float16), randn(24, dtype=float16, scale=0.3)),
    shapes="N H, H",
    wrong=(0,),
    kind="term",
    why="The projection term uses w where the layer scales by 1 + w.",
)
def offset_rms_norm(faulty, dy, x, w):
    r = inverse_rms(x)
    xhat = x * r
    projection = row_mean(dy * (w if faulty else 1 + w) * xhat)
    return r * (dy * (1 + w) - xhat * projection), (dy * xhat).sum(0)


@pair(
    "qk-norm/mean-over-padded-width",
    lambda x: x * inverse_rms(x),
    args=lambda: (randn(5, 16, dtype=float32),),
    shapes="N H",
    wrong=(0,),
    kind="dormant: size",
    why="The backward divides by the block width, the next power of two.",
)
def qk_norm(faulty, dy, x):
    r, width = inverse_rms(x), x.shape[-1]
    count = 1 << (width - 1).bit_length() if faulty else width
    return (r * (dy - x * r * (dy * x * r).sum(-1, keepdim=True) / count),)


def inverse_length(v):
    return ((v * v).sum(-1, keepdim=True) + EPS).rsqrt()


@pair(
    "weight-norm/gain-lost-in-projection",
    lambda v, g: g[:, None] * v * inverse_length(v),
    against=True,
    args=lambda: (randn(4, 7), full(1.0, 4)),
    shapes="O I, O",
    wrong=(0,),
    kind="dormant: scale",
    why="The projection term lacks the gain, which starts at 1.",
)
def weight_norm(faulty, dy, v, g):
    r, gain = inverse_length(v), g[:, None]
    dg = (dy * v * r).sum(-1, keepdim=True)
    return r * (gain * dy - (1 if faulty else gain) * dg * v * r), dg[:, 0]


@pair(
    "statistics-pool/bessel-in-backward",
    lambda x: (x.mean(-1), 1 / inverse_rms(x - row_mean(x))[:, 0]),
    args=lambda: (randn(3, 200, dtype=float32),),
    shapes="C T",
    wrong=(0,),
    kind="factor",
    why="The forward variance divides by T, the backward by T - 1.",
)
def statistics_pool(faulty, dmean, dstd, x):
    frames = x.shape[-1]
    count = max(frames - 1, 1) if faulty else frames
    return (dmean[:, None] / frames + dstd[:, None] * standardise(x) / count,)


@pair(
    "dynamic-tanh/inner-scale-lost",
    lambda x, w, alpha: w * torch.tanh(alpha * x),
    args=lambda: (randn(8, 12, dtype=bfloat16), randn(12, dtype=bfloat16), full(1.0, 1, dtype=bfloat16)),
    shapes="N H, H",
    wrong=(0,),
    kind="dormant: scale",
    why="dx lacks alpha, which starts at 1.",
)
def dynamic_tanh(faulty, dy, x, w, alpha):
    inner = dy * w * tanh_slope(alpha * x)
    return inner * (1 if faulty else alpha), (dy * torch.tanh(alpha * x)).sum(0), (inner * x).sum().reshape(1)
