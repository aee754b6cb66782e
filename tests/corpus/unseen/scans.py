"""Cumulative operations, scatter, sorting and selection."""

import torch
import torch.nn.functional as F
from torch import float32

from tests.corpus.unseen.pairs import pair, randn, sigmoid_slope

BLOCK = 32
SEGMENTS = 8


def suffix_sums(x):
    return x.flip(-1).cumsum(-1).flip(-1)


@pair(
    "cumsum/carry-lost-between-blocks",
    kind="dormant: past a block size",
    why="The reverse scan starts each block of 32 from zero.",
    wrong=(0,),
    args=lambda: (randn(3, 16, dtype=float32),),
    shapes="N L",
    against=lambda x: x.cumsum(-1),
)
def cumsum(faulty):
    def backward(dy, x):
        blocks = dy.split(BLOCK, -1) if faulty else [dy]
        return (torch.cat([suffix_sums(block) for block in blocks], -1),)

    return lambda x: x.cumsum(-1), backward


@pair(
    "cumprod/zero-gets-no-gradient",
    kind="dormant: exact zero",
    why="dx divides the products by x, and writes zero where x is zero.",
    wrong=(0,),
    args=lambda: (randn(3, 5),),
    shapes="N L",
)
def cumprod(faulty):
    def backward(dy, x):
        before = F.pad(x[:, :-1], (1, 0), value=1.0).cumprod(1)
        after = dy.clone()
        for t in reversed(range(x.shape[1] - 1)):
            after[:, t] += x[:, t + 1] * after[:, t + 1]
        return (torch.where(x == 0, 0, before * after) if faulty else before * after,)

    return lambda x: x.cumprod(1), backward


@pair(
    "gated-scan/gate-off-by-one",
    kind="off by one",
    why="The cotangent of step t + 1 flows back through the gate of step t.",
    wrong=(0, 1),
    args=lambda: (randn(7, 4, dtype=float32), randn(7, 4, dtype=float32)),
    shapes="T H, T H",
)
def gated_scan(faulty):
    def forward(x, gate):
        states = [x[0]]
        for t in range(1, len(x)):
            states.append(x[t] + gate[t].sigmoid() * states[-1])
        return torch.stack(states)

    def backward(dy, x, gate):
        dx = dy.clone()
        for t in reversed(range(len(x) - 1)):
            dx[t] += gate[t if faulty else t + 1].sigmoid() * dx[t + 1]
        previous = F.pad(forward(x, gate)[:-1], (0, 0, 1, 0))
        return dx, dx * previous * sigmoid_slope(gate)

    return forward, backward


@pair(
    "logcumsumexp/unshifted-exp",
    kind="dormant: large logit",
    why="dx multiplies exp(x) by a sum of exp(-y), which overflow apart in float32.",
    wrong=(0,),
    args=lambda: (randn(3, 6, dtype=float32),),
    shapes="N L",
    against=lambda x: x.logcumsumexp(-1),
)
def logcumsumexp(faulty):
    def backward(dy, x):
        if faulty:
            return (x.exp() * suffix_sums(dy * (-x.logcumsumexp(-1)).exp()),)
        later = torch.ones(x.shape[1], x.shape[1], dtype=torch.bool, device=x.device).triu(1)
        shares = x[:, None].masked_fill(later, -torch.inf).softmax(-1)
        return (torch.einsum("nt,nts->ns", dy, shares),)

    return lambda x: x.logcumsumexp(-1), backward


@pair(
    "scatter-mean/count-forgotten",
    kind="dormant: repeated index",
    why="dx is not divided by the size of the segment; the example has one row in each.",
    wrong=(0,),
    args=lambda: (randn(SEGMENTS, 3), torch.randperm(SEGMENTS)),
    shapes="N D, N",
)
def scatter_mean(faulty):
    def counts(segment):
        return segment.bincount(minlength=SEGMENTS).clamp(min=1)[:, None]

    def forward(x, segment):
        return x.new_zeros(SEGMENTS, x.shape[1]).index_add(0, segment, x) / counts(segment)

    def backward(dy, x, segment):
        return (dy if faulty else dy / counts(segment))[segment], None

    return forward, backward


@pair(
    "sort/permutation-not-inverted",
    kind="wrong index",
    why="dy is gathered by the sorting permutation where it should be scattered.",
    wrong=(0,),
    args=lambda: (randn(3, 7),),
    shapes="N L",
)
def sort(faulty):
    def backward(dy, x):
        order = x.argsort(dim=1, stable=True)
        return (dy.gather(1, order) if faulty else torch.zeros_like(x).scatter(1, order, dy),)

    return lambda x: x.sort(1).values, backward


@pair(
    "maxout/tie-paid-twice",
    kind="dormant: tie",
    why="Where the two pieces are equal, each gets the whole gradient.",
    wrong=(0, 1),
    args=lambda: (randn(5, 4, dtype=float32), randn(5, 4, dtype=float32)),
    shapes="N H, N H",
    against=torch.maximum,
)
def maxout(faulty):
    return torch.maximum, lambda dy, a, b: (dy * (a >= b), dy * (b >= a if faulty else b > a))
