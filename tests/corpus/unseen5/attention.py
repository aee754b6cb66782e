"""Softmax attention and a decaying key-value state."""

import math

import torch
from torch import bfloat16, float16, float32

from tests.corpus.unseen3.pairs import Witness, draw, sized, wide
from tests.corpus.unseen5.pairs import fused, uniform


def scores(q, k):
    return q @ k.mT * q.shape[-1] ** -0.5


def through_softmax(p, dp):
    return p * (dp - (p * dp).sum(-1, keepdim=True))


def through_scores(ds, q, k):
    ds = ds * q.shape[-1] ** -0.5
    return ds @ k, ds.mT @ q


def separation(q):
    steps = torch.arange(q.shape[1], dtype=q.dtype)
    return (steps[:, None] - steps).abs()


def alibi_weights(q, k, slopes):
    return (scores(q, k) - slopes[:, None, None] * separation(q)).softmax(-1)


def alibi_attention(q, k, v, slopes):
    sized("H T D, H T D, H T E, H", q, k, v, slopes)
    return alibi_weights(q, k, slopes) @ v


@fused(
    "alibi-attention/slopes-never-learn",
    alibi_attention,
    args=lambda: (*draw(float32, (2, 6, 8), (2, 6, 8), (2, 6, 8)), uniform(float32, (2,), 0.1, 0.5)),
    shapes="H T D, H T D, H T E, H",
    wrong=(3,),
    kind="missing gradient (flash-attention #2876)",
    why="The slopes are accepted as trainable, but no gradient is returned for them.",
    witness=Witness(),
)
def _(faulty, dy, q, k, v, slopes):
    p = alibi_weights(q, k, slopes)
    ds = through_softmax(p, dy @ v.mT)
    return *through_scores(ds, q, k), p.mT @ dy, None if faulty else -(ds * separation(q)).sum((1, 2))


def attention(q, k, v):
    sized("H T D, H S D, H S E", q, k, v)
    return scores(q, k).softmax(-1) @ v


@fused(
    "mixed-width-attention/values-cut-to-key-width",
    attention,
    args=lambda: draw(float16, (2, 8, 16), (2, 8, 16), (2, 8, 16)),
    shapes="H T D, H S D, H S E",
    wrong=(0,),
    kind="dormant: size (native-sparse-attention-triton #27, its second defect)",
    why="The pass for dq reads only as many value channels as the keys have.",
    witness=Witness(lambda: draw(float16, (2, 8, 16), (2, 8, 16), (2, 8, 32))),
)
def _(faulty, dy, q, k, v):
    p, dp = scores(q, k).softmax(-1), dy @ v.mT
    delta = (p * dp).sum(-1, keepdim=True)
    width = q.shape[-1] if faulty else v.shape[-1]
    dq, _ = through_scores(p * (dy[..., :width] @ v[..., :width].mT - delta), q, k)
    _, dk = through_scores(p * (dp - delta), q, k)
    return dq, dk, p.mT @ dy


def switched_weights(q, k, causal):
    s = scores(q, k)
    if causal:
        s = s.masked_fill(torch.ones(s.shape[1:], dtype=torch.bool).triu(1), -math.inf)
    return s.softmax(-1)


def switched_attention(q, k, v, causal):
    sized("H T D, H T D, H T D", q, k, v)
    return switched_weights(q, k, causal) @ v


@fused(
    "switched-attention/backward-always-causal",
    switched_attention,
    args=lambda: (*draw(float32, (2, 6, 8), (2, 6, 8), (2, 6, 8)), True),
    shapes="H T D, H T D, H T D",
    against=False,
    wrong=(0, 1, 2),
    kind="dormant: option (triton #5660, cause inferred)",
    why="The backward visits only the lower triangle, whether or not the forward was causal.",
    witness=Witness(lambda: (*draw(float32, (2, 6, 8), (2, 6, 8), (2, 6, 8)), False)),
)
def _(faulty, dy, q, k, v, causal):
    p = switched_weights(q, k, causal)
    ds = through_softmax(p, dy @ v.mT)
    if faulty:
        p, ds = p.tril(), ds.tril()
    return *through_scores(ds, q, k), p.mT @ dy, None


def states(k, v, w, initial):
    decay, history = (-w.exp()).exp()[:, None], [initial]
    for key, value in zip(k, v, strict=True):
        history.append(history[-1] * decay + key[:, None] * value)
    return history


def final_state(k, v, w, initial):
    """The state is kept in at least float32, and each key channel decays by exp(-exp(w)) per token."""
    sized("T K, T V, K, K V", k, v, w, initial)
    return states(*map(wide, (k, v, w, initial)))[-1].to(k.dtype)


def long_memory():
    k, v, initial = draw(bfloat16, (1024, 4), (1024, 4), (4, 4))
    return k, v, uniform(bfloat16, (4,), -7.5, -6.5), initial


@fused(
    "decaying-state/carried-in-bfloat16",
    final_state,
    args=lambda: draw(bfloat16, (8, 4), (8, 4), (4,), (4, 4)),
    shapes="T K, T V, K, K V",
    wrong=(0, 1, 2, 3),
    kind="dormant: size and values (flash-linear-attention #37, cause inferred)",
    why="The state's cotangent is rounded to bfloat16 at every token, which undoes a slow decay altogether.",
    witness=Witness(long_memory),
)
def _(faulty, dstate, k, v, w, initial):
    history, decay = states(k, v, w, initial), (-w.exp()).exp()
    dk, dv, ddecay = torch.zeros_like(k), torch.zeros_like(v), torch.zeros_like(w)
    for t in reversed(range(len(k))):
        dk[t], dv[t] = dstate @ v[t], k[t] @ dstate
        ddecay += (dstate * history[t]).sum(1)
        dstate = dstate * decay[:, None]
        if faulty:
            dstate = dstate.bfloat16().to(k.dtype)
    return dk, dv, -ddecay * decay * w.exp(), dstate
