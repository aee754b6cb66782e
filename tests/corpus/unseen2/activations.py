"""Pointwise layers and gates."""

import math

import torch
from torch import float16, float32

from tests.corpus.unseen.pairs import randn, sigmoid_slope, softplus, tanh_slope
from tests.corpus.unseen2.pairs import pair

CAP = 5.0
GELU_SCALE, GELU_CUBIC = math.sqrt(2 / math.pi), 0.044715


@pair(
    "mish/closed-form-overflows",
    lambda x: x * softplus(x).tanh(),
    args=lambda: (randn(4, 9, dtype=float32),),
    shapes="N H",
    wrong=(0,),
    kind="dormant: large",
    why="The closed form in powers of exp(x) is inf / inf past x = 22.",
)
def mish(faulty, dy, x):
    if faulty:
        e = x.exp()
        omega = 4 * (x + 1) + 4 * e**2 + e**3 + e * (4 * x + 6)
        return (dy * (e * omega / (e**2 + 2 * e + 2) ** 2),)
    return (dy * (softplus(x).tanh() + x * tanh_slope(softplus(x)) * x.sigmoid()),)


@pair(
    "snake/quotient-term-lost",
    lambda x, a: x + torch.sin(a * x) ** 2 / (1 + a * a),
    against=True,
    args=lambda: (randn(10, 4), randn(4)),
    shapes="T C, C",
    wrong=(1,),
    kind="term",
    why="The frequency's gradient treats the divisor as a constant.",
)
def snake(faulty, dy, x, a):
    divisor = 1 + a * a
    wave = torch.sin(2 * a * x) / divisor
    quotient = 0 if faulty else 2 * a * (torch.sin(a * x) / divisor) ** 2
    return dy * (1 + a * wave), (dy * (x * wave - quotient)).sum(0)


@pair(
    "signed-square/slope-from-output",
    lambda x: x * x.abs(),
    against=True,
    args=lambda: (randn(20, dtype=float32),),
    shapes="N",
    wrong=(0,),
    kind="dormant: zero",
    why="The slope is taken as 2 y / x, which is NaN at 0.",
)
def signed_square(faulty, dy, x):
    return (2 * dy * (x * x.abs() / x if faulty else x.abs()),)


@pair(
    "soft-cap/slope-at-unscaled-input",
    lambda x: CAP * torch.tanh(x / CAP),
    against=True,
    args=lambda: (randn(4, 16, dtype=float16),),
    shapes="N V",
    wrong=(0,),
    kind="formula",
    why="The slope of tanh is taken at x / cap^2: the saved input was already divided.",
)
def soft_cap(faulty, dy, x):
    return (dy * tanh_slope(x / (CAP * CAP if faulty else CAP)),)


@pair(
    "prelu/slope-gradient-from-output",
    lambda x, a: torch.where(x > 0, x, a * x),
    args=lambda: (randn(9, 5, dtype=float32), randn(5, dtype=float32)),
    shapes="N C, C",
    wrong=(1,),
    kind="saved",
    why="An in-place forward left a * x where the backward reads x.",
)
def prelu(faulty, dy, x, a):
    return torch.where(x > 0, dy, a * dy), (dy * torch.where(x > 0, 0, a * x if faulty else x)).sum(0)


@pair(
    "max-feature-map/both-win-a-tie",
    torch.maximum,
    args=lambda: (randn(3, 8), randn(3, 8)),
    shapes="N H, N H",
    wrong=(0, 1),
    kind="dormant: tie",
    why="Both masks use >=, so a tie gets the gradient twice.",
)
def max_feature_map(faulty, dy, a, b):
    return dy * (a >= b), dy * (b >= a if faulty else b > a)


def gelu_inner(x):
    return GELU_SCALE * (x + GELU_CUBIC * x**3)


@pair(
    "geglu/cubic-slope",
    lambda a, b: a * (2 * gelu_inner(a)).sigmoid() * b,
    against=True,
    args=lambda: (randn(6, 10, dtype=float32), randn(6, 10, dtype=float32)),
    shapes="N H, N H",
    wrong=(0,),
    kind="factor",
    why="The slope of the cubic lacks its 3.",
)
def geglu(faulty, dy, a, b):
    z = 2 * gelu_inner(a)
    inner_slope = 2 * GELU_SCALE * (1 + (1 if faulty else 3) * GELU_CUBIC * a * a)
    return dy * b * (z.sigmoid() + a * sigmoid_slope(z) * inner_slope), dy * a * z.sigmoid()


@pair(
    "highway/carry-lost-from-gate",
    lambda x, h, t: t.sigmoid() * h + (-t).sigmoid() * x,
    args=lambda: (randn(4, 6), randn(4, 6), randn(4, 6)),
    shapes="N H, N H, N H",
    wrong=(2,),
    kind="term",
    why="The gate's gradient omits the carry path.",
)
def highway(faulty, dy, x, h, t):
    return dy * (-t).sigmoid(), dy * t.sigmoid(), dy * sigmoid_slope(t) * (h if faulty else h - x)
