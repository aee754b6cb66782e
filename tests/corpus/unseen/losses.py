"""Losses and distances."""

import math

import torch
import torch.nn.functional as F
from torch import bfloat16, float32

from tests.corpus.unseen.pairs import full, pair, randn, sigmoid_slope, softplus

SMOOTHING = 0.1
CLASSES = 6


def plain_focal(margin):
    return (-margin).sigmoid().square() * softplus(-margin)


@pair(
    "focal/modulator-held-constant",
    kind="missing term",
    why="The factor (1 - p)^2 is treated as a constant weight.",
    wrong=(0,),
    args=lambda: (randn(6, 4, dtype=float32),),
    shapes="N C",
    against=plain_focal,
)
def focal(faulty):
    def backward(dy, margin):
        miss = (-margin).sigmoid()
        through_modulator = 0 if faulty else 2 * miss * sigmoid_slope(margin) * softplus(-margin)
        return (-dy * (miss**3 + through_modulator),)

    return plain_focal, backward


@pair(
    "weighted-bce/positive-weight-ignored",
    kind="dormant: scale of one",
    why="The gradient of the logits leaves out the weight of the positive class, which starts at one.",
    wrong=(0,),
    args=lambda: (randn(6, 4), torch.rand(6, 4, dtype=torch.float64), full(1.0, 4)),
    shapes="N C, N C, C",
)
def weighted_bce(faulty):
    def forward(z, target, weight):
        return weight * target * softplus(-z) + (1 - target) * softplus(z)

    def backward(dy, z, target, weight):
        dz = (1 - target) * z.sigmoid() - (1 if faulty else weight) * target * (-z).sigmoid()
        return dy * dz, dy * (weight * softplus(-z) - softplus(z)), (dy * target * softplus(-z)).sum(0)

    return forward, backward


def plain_smoothed(z, target):
    return F.cross_entropy(z, target, reduction="none", label_smoothing=SMOOTHING)


@pair(
    "smoothed-cross-entropy/uniform-share-dropped",
    kind="missing term",
    why="The target's share is cut to 0.9, but the other 0.1 is never spread over the classes.",
    wrong=(0,),
    args=lambda: (randn(8, CLASSES, dtype=bfloat16), torch.randint(CLASSES, (8,))),
    against=plain_smoothed,
)
def smoothed_cross_entropy(faulty):
    def backward(dy, z, target):
        classes = z.shape[1]
        wanted = (1 - SMOOTHING) * F.one_hot(target, classes).to(z.dtype) + (0 if faulty else SMOOTHING / classes)
        return dy[:, None] * (z.softmax(1) - wanted), None

    return plain_smoothed, backward


def plain_distance(a, b):
    return torch.linalg.vector_norm(a[:, None] - b, dim=-1)


@pair(
    "pairwise-distance/coincident-points",
    kind="dormant: tie",
    why="Two equal points give 0 / 0.",
    wrong=(0, 1),
    args=lambda: (randn(4, 3), randn(5, 3)),
    shapes="N D, M D",
    against=plain_distance,
)
def pairwise_distance(faulty):
    def backward(dy, a, b):
        distance = plain_distance(a, b)[..., None]
        pull = dy[..., None] * ((a[:, None] - b) / (distance if faulty else distance.masked_fill(distance == 0, 1)))
        return pull.sum(1), -pull.sum(0)

    return plain_distance, backward


@pair(
    "dice/smoothing-left-out",
    kind="missing term",
    why="The quotient rule leaves the +1 of the numerator out.",
    wrong=(0, 1),
    args=lambda: (randn(3, 20), randn(3, 20)),
    shapes="N P, N P",
)
def dice(faulty):
    def parts(a, b):
        p, q = a.sigmoid(), b.sigmoid()
        return p, q, 2 * (p * q).sum(1, keepdim=True) + 1, (p + q).sum(1, keepdim=True) + 1

    def forward(a, b):
        _, _, overlap, total = parts(a, b)
        return (overlap / total)[:, 0]

    def backward(dy, a, b):
        p, q, overlap, total = parts(a, b)
        score = (overlap - 1 if faulty else overlap) / total
        g = dy[:, None] / total
        return g * (2 * q - score) * sigmoid_slope(a), g * (2 * p - score) * sigmoid_slope(b)

    return forward, backward


@pair(
    "log-cosh/mean-over-rows-only",
    kind="dormant: size of one",
    why="The loss is a mean over all entries, but its gradient is divided by the rows; the example has one column.",
    wrong=(0,),
    args=lambda: (randn(10, 1, dtype=float32),),
    shapes="N D",
)
def log_cosh(faulty):
    def forward(error):
        near_zero = (2 * (error / 2).sinh().square()).log1p()
        return torch.where(error.abs() < 10, near_zero, torch.logaddexp(error, -error) - math.log(2)).mean()

    return forward, lambda dy, error: (dy * error.tanh() / (len(error) if faulty else error.numel()),)
