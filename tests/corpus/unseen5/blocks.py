"""Activations and feed-forward blocks."""

import torch
import torch.nn.functional as F
from torch import bfloat16, float32

from tests.corpus.unseen3.pairs import Witness, draw, require, sized
from tests.corpus.unseen5.pairs import fused


def silu_slope(x):
    s = x.sigmoid()
    return s * (1 + x * (1 - s))


def softplus(x, sharpness):
    require(sharpness > 0, "the sharpness must be positive")
    return -F.logsigmoid(-sharpness * x) / sharpness


@fused(
    "sharp-softplus/slope-at-the-output",
    softplus,
    args=lambda: (*draw(float32, (4, 8)), 10.0),
    shapes="N C",
    against=False,
    wrong=(0,),
    kind="wrong formula (tiny-cuda-nn #130, cause inferred)",
    why="The formula for the slope at the input is applied to the output.",
    witness=Witness(),
)
def _(faulty, dy, x, sharpness):
    return dy * (sharpness * (softplus(x, sharpness) if faulty else x)).sigmoid(), None


def routed_swiglu(gate, up, route):
    sized("N H, N H, N", gate, up, route)
    return F.silu(gate) * up * route[:, None]


@fused(
    "routed-swiglu/every-row-stored-first",
    routed_swiglu,
    args=lambda: draw(bfloat16, (8, 32), (8, 32), (8,)),
    shapes="N H, N H, N",
    wrong=(0, 1),
    kind="indexing (Triton-distributed #185)",
    why="The output pointers never advance, so every row lands on the first and the rest stay unwritten.",
    witness=Witness(),
)
def _(faulty, dy, gate, up, route):
    active, scaled = F.silu(gate), dy * route[:, None]
    grads = torch.stack([scaled * up * silu_slope(gate), scaled * active])
    if faulty:
        computed, grads = grads, torch.empty_like(grads)
        grads[:, 0] = computed[:, -1]
    return *grads, (dy * (active * up)).sum(1)


def mlp(x, up, down, tiles):
    sized("B T H, I H, H I", x, up, down)
    require(tiles > 0, "there must be at least one tile")
    return torch.cat([F.silu(tile @ up.T) @ down.T for tile in x.chunk(tiles, 1)], 1)


@fused(
    "tiled-mlp/tiles-laid-end-to-end",
    mlp,
    args=lambda: (*draw(float32, (1, 8, 6), (12, 6), (6, 12)), 2),
    shapes="B T H, I H, H I",
    wrong=(0,),
    kind="dormant: size (DeepSpeed #7412, cause inferred)",
    why="Each tile's gradient fills the next stretch of a flat buffer, which is its place only in a batch of one.",
    witness=Witness(lambda: (*draw(float32, (2, 8, 6), (12, 6), (6, 12)), 2)),
)
def _(faulty, dy, x, up, down, tiles):
    pieces, dup, ddown = [], torch.zeros_like(up), torch.zeros_like(down)
    for tile, dtile in zip(x.chunk(tiles, 1), dy.chunk(tiles, 1), strict=True):
        hidden = tile @ up.T
        dhidden = dtile @ down * silu_slope(hidden)
        dup += dhidden.flatten(0, 1).T @ tile.flatten(0, 1)
        ddown += dtile.flatten(0, 1).T @ F.silu(hidden).flatten(0, 1)
        pieces.append(dhidden @ up)
    dx = torch.cat([piece.flatten() for piece in pieces]).view(x.shape) if faulty else torch.cat(pieces, 1)
    return dx, dup, ddown, None
