"""Splats, point clouds, feature grids and distances."""

import math

import torch
import torch.nn.functional as F
from torch import float32, float64

from tests.corpus.unseen3.calls import pull_back
from tests.corpus.unseen3.pairs import Witness, draw, require, sized
from tests.corpus.unseen5.pairs import fused, pair, uniform

FAINTEST, DENSEST = 1 / 255, 0.99


def splat_covariance(axes, log_scales):
    sized("N D K, N K", axes, log_scales)
    stretched = axes * log_scales.exp()[:, None]
    return stretched @ stretched.mT


@fused(
    "splat-covariance/exp-not-chained",
    splat_covariance,
    args=lambda: draw(float32, (5, 3, 3), (5, 3)),
    shapes="N D K, N K",
    wrong=(1,),
    kind="missing factor (fvdb-core #432)",
    why="The gradient of the scales is returned as the gradient of their logarithms.",
    witness=Witness(),
)
def _(faulty, dy, axes, log_scales):
    scales = log_scales.exp()
    dstretched = (dy + dy.mT) @ (axes * scales[:, None])
    dscales = (dstretched * axes).sum(1)
    return dstretched * scales[:, None], dscales if faulty else dscales * scales


def coverage(opacity):
    """Each splat's share of a pixel, and the light that reaches it."""
    alpha = torch.where(opacity > DENSEST, DENSEST, opacity).masked_fill(opacity < FAINTEST, 0)
    return alpha, F.pad(1 - alpha[:, :-1], (1, 0), value=1).cumprod(1)


def composite(opacity, colour):
    """Blends splats front to back, skipping the faintest."""
    sized("P S, S C", opacity, colour)
    alpha, light = coverage(opacity)
    return (alpha * light) @ colour


def faint_at_the_back():
    opacity = uniform(float32, (4, 6), 0.1, 0.9)
    opacity.detach()[:, -1] = 0.001
    return opacity, *draw(float32, (6, 3))


@fused(
    "splat-composite/skipped-splat-counted",
    composite,
    args=lambda: (uniform(float32, (4, 6), 0.1, 0.9), *draw(float32, (6, 3))),
    shapes="P S, S C",
    against=False,
    wrong=(0, 1),
    kind="dormant: values (joeyan/gaussian_splatting #35)",
    why="If a pixel's last splat was skipped, the last one drawn is divided out of the light once too often.",
    witness=Witness(faint_at_the_back),
)
def _(faulty, dy, opacity, colour):
    alpha, light = coverage(opacity)
    drawn, count = opacity >= FAINTEST, opacity.shape[1]
    if faulty:
        last = (drawn * torch.arange(count)).amax(1, keepdim=True)
        light = torch.where(drawn[:, -1:], light, light / (1 - alpha.gather(1, last)))
    shade, behind, dalpha = dy @ colour.T, 0, torch.zeros_like(alpha)
    for s in reversed(range(count)):
        dalpha[:, s] = light[:, s] * (shade[:, s] - behind)
        behind = alpha[:, s] * shade[:, s] + (1 - alpha[:, s]) * behind
    return torch.where(drawn & (opacity <= DENSEST), dalpha, 0), (alpha * light).T @ dy


def blend_neighbours(features, weight, neighbours):
    sized("C M, N K, N K", features, weight, neighbours)
    require(neighbours.min() >= 0 and neighbours.max() < features.shape[1], "every neighbour must be a known point")
    return (features[:, neighbours] * weight).sum(-1)


@fused(
    "neighbour-blend/forward-kernel-launched",
    blend_neighbours,
    args=lambda: (*draw(float32, (4, 6)), torch.rand(10, 3), torch.randint(6, (10, 3))),
    shapes="C M, N 3, N 3",
    wrong=(0,),
    kind="wrong kernel (votenet #36)",
    why="The backward gathers from the cotangent as the forward does, where it should scatter.",
    witness=Witness(),
)
def _(faulty, dy, features, weight, neighbours):
    if faulty:
        rows = torch.arange(features.shape[1]) % len(weight)
        dfeatures = blend_neighbours(dy, weight[rows], neighbours[rows] % len(weight))
    else:
        dfeatures = torch.zeros_like(features).index_add_(1, neighbours.flatten(), (dy[..., None] * weight).flatten(1))
    return dfeatures, (dy[..., None] * features[:, neighbours]).sum(0), None


def cells(grid, position):
    corner = position.detach().floor()
    left = corner.remainder(len(grid)).long()
    return left, (left + 1) % len(grid), (position - corner)[:, None]


def encode(grid, position):
    """Linear interpolation in a periodic grid of features with unit spacing."""
    sized("G C, N", grid, position)
    require(position.isfinite().all(), "positions must be finite")
    left, right, part = cells(grid, position)
    return grid[left] * (1 - part) + grid[right] * part


def gradient_penalty(layer, args):
    """A network follows the layer, so the cotangent itself depends on the arguments."""
    (normal,) = torch.autograd.grad(layer(*args).tanh().sum(), args[1], create_graph=True)
    return pull_back(normal, args)


@pair(
    "feature-grid/cotangent-held-constant",
    encode,
    args=lambda: (*draw(float64, (8, 4)), uniform(float64, (6,), 0, 8)),
    shapes="G C, N",
    order=2,
    wrong=(0, 1),
    kind="second order (torch-ash #10, its first fix)",
    why="The double backward returns nothing for the cotangent, which matters once a network follows the layer.",
    witness=Witness(call=gradient_penalty),
)
def _(faulty, dy, grid, position):
    dy = dy.detach() if faulty else dy
    left, right, part = cells(grid, position)
    dgrid = torch.zeros_like(grid).index_add(0, left, dy * (1 - part)).index_add(0, right, dy * part)
    return dgrid, (dy * (grid[right] - grid[left])).sum(1)


def distances(a, b, p):
    sized("N D, M D", a, b)
    require(1 <= p < math.inf, "p must be finite and at least 1")
    return torch.linalg.vector_norm(a[:, None] - b, p, dim=-1)


@fused(
    "pairwise-distance/always-euclidean",
    distances,
    args=lambda: (*draw(float32, (5, 4), (3, 4)), 2.0),
    shapes="N D, M D",
    wrong=(0, 1),
    kind="dormant: option (FlagGems #5023)",
    why="The backward takes p but uses the formula for p = 2.",
    witness=Witness(lambda: (*draw(float32, (5, 4), (3, 4)), 3.0)),
)
def _(faulty, dy, a, b, p):
    gap, length = a[:, None] - b, distances(a, b, p)[..., None]
    share = torch.where(length > 0, gap.abs() / length, 0)
    dgap = dy[..., None] * gap.sign() * share ** (1 if faulty else p - 1)
    return dgap.sum(1), -dgap.sum(0), None
