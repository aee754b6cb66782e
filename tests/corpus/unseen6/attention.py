"""Softmax and linear attention."""

import torch
from torch import float32

from tests.corpus.unseen3.pairs import Witness, draw, sized
from tests.corpus.unseen6.pairs import fused, require


def scores(q, k):
    return q @ k.mT * q.shape[-1] ** -0.5


def row_correction(dy, p, v):
    return (p * (dy @ v.mT)).sum(-1, keepdim=True)


def through_attention(dy, p, q, k, v, correction):
    ds = p * (dy @ v.mT - correction) * q.shape[-1] ** -0.5
    return ds @ k, ds.mT @ q, p.mT @ dy


def band(length, left, right):
    return torch.ones(length, length, dtype=torch.bool).triu(-left).tril(right)


def local_weights(q, k, left, right):
    return scores(q, k).masked_fill(~band(len(q), left, right), -torch.inf).softmax(-1)


def local_attention(q, k, v, left, right):
    """Each token sees `left` tokens before it and `right` after it."""
    sized("T D, T D, T D", q, k, v)
    require(left >= 0 and right >= 0, "a window cannot be negative")
    return local_weights(q, k, left, right) @ v


@fused(
    "local-attention/right-window-not-passed",
    local_attention,
    args=lambda: (*draw(float32, (10, 8), (10, 8), (10, 8)), 3, 0),
    shapes="T D, T D, T D",
    wrong=(0, 1, 2),
    kind="dormant: option (Primus-Turbo #262, review)",
    why="The backward kernel is told only the left window, so it masks every later token that the forward pass saw.",
    witness=Witness(lambda: (*draw(float32, (10, 8), (10, 8), (10, 8)), 3, 2)),
)
def _(faulty, dy, q, k, v, left, right):
    p = local_weights(q, k, left, right)
    seen = p * band(len(q), left, 0 if faulty else right)
    return *through_attention(dy, seen, q, k, v, row_correction(dy, p, v)), None, None


def token_major_attention(q, k, v):
    sized("T H D, T H D, T H D", q, k, v)
    q, k, v = (x.transpose(0, 1) for x in (q, k, v))
    return (scores(q, k).softmax(-1) @ v).transpose(0, 1)


@fused(
    "token-major-attention/keys-transposed-twice",
    token_major_attention,
    args=lambda: draw(float32, (6, 2, 8), (6, 2, 8), (6, 2, 8)),
    shapes="T H D, T H D, T H D",
    wrong=(0, 1, 2),
    kind="wrong layout (diffusers #14338)",
    why="Keys and values, saved head-major, are transposed again, and the kernel reads them with the query's sizes.",
    witness=Witness(),
)
def _(faulty, dy, q, k, v):
    dy, q, k, v = (x.transpose(0, 1) for x in (dy, q, k, v))
    correction = row_correction(dy, scores(q, k).softmax(-1), v)
    if faulty:
        k, v = (x.transpose(0, 1).reshape(q.shape) for x in (k, v))
    return tuple(g.transpose(0, 1) for g in through_attention(dy, scores(q, k).softmax(-1), q, k, v, correction))


def weighted_attention(q, k, v, beta):
    """Causal attention whose output has a learnt strength for each token."""
    sized("T D, T D, T E, T", q, k, v, beta)
    return beta[:, None] * (local_weights(q, k, len(q), 0) @ v)


@fused(
    "weighted-attention/scratch-returned-as-gradient",
    weighted_attention,
    args=lambda: draw(float32, (7, 8), (7, 8), (7, 4), (7,)),
    shapes="T D, T D, T E, T",
    wrong=(3,),
    kind="wrong variable (flash-linear-attention #584, review)",
    why="The softmax's row correction has the shape of the strength's gradient, and is returned in its place.",
    witness=Witness(),
)
def _(faulty, dy, q, k, v, beta):
    p = local_weights(q, k, len(q), 0)
    dmixed = dy * beta[:, None]
    correction = row_correction(dmixed, p, v)
    dbeta = correction[:, 0] if faulty else (dy * (p @ v)).sum(-1)
    return *through_attention(dmixed, p, q, k, v, correction), dbeta


def feature_slope(x):
    return torch.where(x > 0, 0, x).exp()


def feature(x):
    return torch.where(x > 0, x + 1, feature_slope(x))


def affinities(q, k):
    a = (feature(q) @ feature(k).T).tril()
    return a, a.sum(-1, keepdim=True) + 1e-6


def normalised_linear_attention(q, k, v):
    sized("T D, T D, T E", q, k, v)
    a, total = affinities(q, k)
    return (a / total) @ v


@fused(
    "normalised-linear-attention/denominator-cut-from-keys",
    normalised_linear_attention,
    args=lambda: draw(float32, (8, 4), (8, 4), (8, 6)),
    shapes="T D, T D, T E",
    wrong=(1,),
    kind="missing path (flash-linear-attention #875)",
    why="The running sum of keys in the denominator passes no gradient back to the keys.",
    witness=Witness(),
)
def _(faulty, dy, q, k, v):
    a, total = affinities(q, k)
    p, dp = a / total, dy @ v.T
    da = ((dp - (p * dp).sum(-1, keepdim=True)) / total).tril()
    for_keys = (dp / total).tril() if faulty else da
    return da @ feature(k) * feature_slope(q), for_keys.T @ feature(q) * feature_slope(k), p.T @ dy
