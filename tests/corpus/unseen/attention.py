"""Attention variants."""

import torch
from torch import bfloat16, float32

from tests.corpus.unseen.pairs import pair, randn, tanh_slope

CAP = 30.0
REACH = 2


def scores(q, k):
    return q @ k.mT / q.shape[-1] ** 0.5


def through_softmax(p, dp):
    return p * (dp - (p * dp).sum(-1, keepdim=True))


def through_scores(ds, q, k):
    return ds @ k / q.shape[-1] ** 0.5, ds.mT @ q / q.shape[-1] ** 0.5


def plain_softcap(q, k, v):
    return (CAP * (scores(q, k) / CAP).tanh()).softmax(-1) @ v


@pair(
    "softcap-attention/cap-not-differentiated",
    kind="dormant: large logit",
    why="The slope of 30 tanh(s / 30) is taken as one, which it is to bfloat16 for small scores.",
    wrong=(0, 1),
    args=lambda: tuple(randn(5, 4, dtype=bfloat16, scale=0.5) for _ in range(3)),
    shapes="N D, M D, M D",
    against=plain_softcap,
)
def softcap_attention(faulty):
    def backward(do, q, k, v):
        s = scores(q, k) / CAP
        p = (CAP * s.tanh()).softmax(-1)
        ds = through_softmax(p, do @ v.mT) * (1 if faulty else tanh_slope(s))
        return *through_scores(ds, q, k), p.mT @ do

    return plain_softcap, backward


@pair(
    "multi-query-attention/heads-averaged",
    kind="dormant: size of one",
    why="The shared key's gradient is the mean over the query heads, not their sum; the example has one head.",
    wrong=(1,),
    args=lambda: (randn(1, 4, 3), randn(5, 3), randn(5, 3)),
    shapes="H N D, M D, M D",
)
def multi_query_attention(faulty):
    def backward(do, q, k, v):
        p = scores(q, k).softmax(-1)
        dq, dk = through_scores(through_softmax(p, do @ v.mT), q, k)
        return dq, dk.mean(0) if faulty else dk.sum(0), (p.mT @ do).sum(0)

    return lambda q, k, v: scores(q, k).softmax(-1) @ v, backward


def causal_weights(q, k, *, cached=True):
    future = torch.ones(len(q), len(k), dtype=torch.bool, device=q.device).triu(1 + cached * max(len(k) - len(q), 0))
    return scores(q, k).masked_fill(future, -torch.inf).softmax(-1)


def plain_cached(q, k, v):
    return causal_weights(q, k) @ v


@pair(
    "cached-attention/mask-aligned-top-left",
    kind="dormant: non-square size",
    why="With more keys than queries the causal mask is aligned bottom right, but is recomputed top left.",
    wrong=(0, 1, 2),
    args=lambda: tuple(randn(6, 4, dtype=float32) for _ in range(3)),
    shapes="N D, M D, M D",
    against=plain_cached,
)
def cached_attention(faulty):
    def backward(do, q, k, v):
        p = causal_weights(q, k, cached=not faulty)
        return *through_scores(through_softmax(p, do @ v.mT), q, k), p.mT @ do

    return plain_cached, backward


@pair(
    "relative-bias/offsets-mirrored",
    kind="wrong index",
    why="The bias table's gradient is binned by j - i, though it was read by i - j.",
    wrong=(1,),
    args=lambda: (randn(6, 6), randn(2 * REACH + 1)),
    shapes="N M",
)
def relative_bias(faulty):
    def buckets(s):
        rows, columns = (torch.arange(size, device=s.device) for size in s.shape)
        return (rows[:, None] - columns).clamp(-REACH, REACH) + REACH

    def forward(s, table):
        return (s + table[buckets(s)]).softmax(-1)

    def backward(dp, s, table):
        ds = through_softmax(forward(s, table), dp)
        bins = 2 * REACH - buckets(s) if faulty else buckets(s)
        return ds, torch.zeros_like(table).index_add(0, bins.flatten(), ds.flatten())

    return forward, backward
