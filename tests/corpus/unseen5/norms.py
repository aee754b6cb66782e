"""Batch, layer and RMS normalisation."""

import torch
import torch.nn.functional as F
from torch import float32, float64

from tests.corpus.unseen3.pairs import Witness, draw, sized
from tests.corpus.unseen5.blocks import silu_slope
from tests.corpus.unseen5.pairs import fused

EPS = 1e-5


def rescale(x, dim):
    rstd = (x.square().mean(dim, keepdim=True) + EPS).rsqrt()
    return x * rstd, rstd


def centre(x, dim):
    return x - x.mean(dim, keepdim=True)


def through_rescale(g, unit, rstd, dim):
    return rstd * (g - unit * (g * unit).mean(dim, keepdim=True))


def activation_norm(x, weight, bias):
    """Batch normalisation with separate statistics for every channel and position."""
    sized("N C L, C L, C L", x, weight, bias)
    return rescale(centre(x, 0), 0)[0] * weight + bias


@fused(
    "activation-norm/direct-term-unscaled",
    activation_norm,
    args=lambda: draw(float64, (6, 3, 4), (3, 4), (3, 4)),
    shapes="N C L, C L, C L",
    against=False,
    wrong=(0,),
    kind="missing factor (MIOpen #104, cause inferred)",
    why="The weight multiplies the two batch sums but not the cotangent's direct term.",
    witness=Witness(),
)
def _(faulty, dy, x, weight, bias):
    unit, rstd = rescale(centre(x, 0), 0)
    dx = centre(through_rescale(dy * weight, unit, rstd, 0), 0)
    if faulty:
        dx += rstd * dy * (1 - weight)
    return dx, (dy * unit).sum(0), dy.sum(0)


def gated_norm(x, gate, weight):
    sized("N H, N H, H", x, gate, weight)
    return rescale(x, -1)[0] * weight * F.silu(gate)


@fused(
    "gated-norm/gate-gradient-misnamed",
    gated_norm,
    args=lambda: draw(float32, (4, 16), (4, 16), (16,)),
    shapes="N H, N H, H",
    wrong=(0,),
    kind="swapped gradient (flash-linear-attention #155, cause inferred)",
    why="The reshaped gradient of the gate is assigned to the input's variable.",
    witness=Witness(),
)
def _(faulty, dy, x, gate, weight):
    unit, rstd = rescale(x, -1)
    dnormed, dgate = dy * F.silu(gate), dy * (unit * weight) * silu_slope(gate)
    dx = dgate.clone() if faulty else through_rescale(dnormed * weight, unit, rstd, -1)
    return dx, dgate, (dnormed * unit).sum(0)


def rms_norm(x, weight):
    sized("N H, H", x, weight)
    return rescale(x, -1)[0] * weight


def rows_per_block(rows, width):
    """Many narrow rows share a program."""
    return min(1 << max(rows // 512, 1).bit_length() - 1, 128) if width < 64 else 1


@fused(
    "blocked-rms-norm/last-block-dropped",
    rms_norm,
    args=lambda: draw(float32, (8, 32), (32,)),
    shapes="N H, H",
    wrong=(1,),
    kind="dormant: size (attorch #18, without the overrun)",
    why="The count of partial sums is rounded down, so from 1024 narrow rows on a partial last block is lost.",
    witness=Witness(lambda: draw(float32, (2051, 32), (32,))),
)
def _(faulty, dy, x, weight):
    unit, rstd = rescale(x, -1)
    block = rows_per_block(*x.shape)
    partial = F.pad(dy * unit, (0, 0, 0, -len(x) % block)).unflatten(0, (-1, block)).sum(1)
    if faulty:
        partial = partial[: len(x) // block]
    return through_rescale(dy * weight, unit, rstd, -1), partial.sum(0)


def layer_norm(x, weight, bias):
    sized("N H, H, H", x, weight, bias)
    return rescale(centre(x, -1), -1)[0] * weight + bias


def large_constant_rows():
    return torch.randint(500_000, 1_000_000, (4, 1)).float().repeat(1, 16).requires_grad_(), *draw(
        float32, (16,), (16,)
    )


@fused(
    "folded-layer-norm/mean-subtracted-late",
    layer_norm,
    args=lambda: draw(float32, (4, 8), (8,), (8,)),
    shapes="N H, H, H",
    wrong=(1,),
    kind="dormant: values (pytorch #188372, there with rows of one element, cause inferred)",
    why="The weight's gradient is a difference of two huge sums, whose rounding survives where it should be zero.",
    witness=Witness(large_constant_rows),
)
def _(faulty, dy, x, weight, bias):
    unit, rstd = rescale(centre(x, -1), -1)
    if faulty:
        shift = x.mean(-1, keepdim=True) * rstd
        dweight = (dy * x * rstd).sum(0) - (dy * shift).sum(0)
    else:
        dweight = (dy * unit).sum(0)
    return centre(through_rescale(dy * weight, unit, rstd, -1), -1), dweight, dy.sum(0)
