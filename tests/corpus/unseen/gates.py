"""Gated units, activations and quantisers."""

import math

import torch
import torch.nn.functional as F
from torch import bfloat16, float16, float32

from tests.corpus.unseen.pairs import pair, randn, sigmoid_slope, softplus, tanh_slope

ROWS_PER_PROGRAM = 16
MU = 255
LOWEST, HIGHEST = -8, 7


@pair(
    "mish/exp-in-half-precision",
    kind="dormant: large logit",
    why="The sigmoid in the slope is exp(x) / (1 + exp(x)) in float16: NaN past x = 11.",
    wrong=(0,),
    args=lambda: (randn(6, 8, dtype=float16),),
    shapes="N H",
    against=F.mish,
)
def mish(faulty):
    def backward(dy, x):
        grown = x.half().exp()
        sigmoid = grown / (1 + grown) if faulty else x.sigmoid()
        return (dy * (softplus(x).tanh() + x * tanh_slope(softplus(x)) * sigmoid),)

    return F.mish, backward


@pair(
    "glu/gate-slope-at-the-value",
    kind="wrong operand",
    why="The sigmoid's slope is taken at the value half, not at the gate half.",
    wrong=(1,),
    args=lambda: (randn(6, 8, dtype=bfloat16), randn(6, 8, dtype=bfloat16)),
    shapes="N H, N H",
)
def glu(faulty):
    def backward(dy, value, gate):
        return dy * gate.sigmoid(), dy * value * sigmoid_slope(value if faulty else gate)

    return lambda value, gate: value * gate.sigmoid(), backward


@pair(
    "coupled-lstm/cell-cotangent-dropped",
    kind="missing term",
    why="The cotangent of the new cell state is ignored; only that of the hidden state flows back.",
    wrong=(0, 1, 2),
    args=lambda: tuple(randn(4, 5, dtype=float32) for _ in range(3)),
    shapes="N H, N H, N H",
)
def coupled_lstm(faulty):
    def forward(cell, forget, update):
        new = forget.sigmoid() * cell + (-forget).sigmoid() * update.tanh()
        return new.tanh(), new

    def backward(dhidden, dnew, cell, forget, update):
        g = dhidden * tanh_slope(forward(cell, forget, update)[1]) + (0 if faulty else dnew)
        dforget = g * (cell - update.tanh()) * sigmoid_slope(forget)
        return g * forget.sigmoid(), dforget, g * (-forget).sigmoid() * tanh_slope(update)

    return forward, backward


@pair(
    "prelu/last-partial-sum-dropped",
    kind="dormant: past a block size",
    why="The slope's gradient adds one partial sum per 16 rows, and their number is rounded down.",
    wrong=(1,),
    args=lambda: (randn(32, 4, dtype=float32), randn(4, dtype=float32)),
    shapes="N H, H",
)
def prelu(faulty):
    def backward(dy, x, slope):
        rows = max(len(x) // ROWS_PER_PROGRAM, 1) * ROWS_PER_PROGRAM if faulty else len(x)
        return torch.where(x > 0, dy, dy * slope), (dy * x.clamp(max=0))[:rows].sum(0)

    return lambda x, slope: torch.where(x > 0, x, x * slope), backward


def plain_int4(x, scale):
    inside = (x >= LOWEST) & (x <= HIGHEST)
    return scale * (x.detach().clamp(LOWEST, HIGHEST).round() + inside * (x - x.detach()))


@pair(
    "int4/range-taken-as-symmetric",
    kind="dormant: large value",
    why="The straight-through mask is |x| <= 7, though the range is -8 to 7.",
    wrong=(0,),
    args=lambda: (randn(6, 5), randn(5)),
    shapes="N H, H",
    against=plain_int4,
)
def int4(faulty):
    def backward(dy, x, scale):
        inside = (x >= (-HIGHEST if faulty else LOWEST)) & (x <= HIGHEST)
        return dy * scale * inside, (dy * x.clamp(LOWEST, HIGHEST).round()).sum(0)

    return lambda x, scale: scale * x.clamp(LOWEST, HIGHEST).round(), backward


@pair(
    "mu-law/log-of-mu",
    kind="wrong factor",
    why="The compander divides by log(1 + mu) and its slope by log(mu): 0.07% too large.",
    wrong=(0,),
    args=lambda: (randn(4, 9, scale=0.3),),
    shapes="N L",
)
def mu_law(faulty):
    def backward(dy, x):
        return (dy * (MU / (1 + MU * x.abs())) / math.log(MU if faulty else 1 + MU),)

    return lambda x: x.sign() * (MU * x.abs()).log1p() / math.log(1 + MU), backward
