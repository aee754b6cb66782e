"""Losses and reductions."""

import torch
from torch import bfloat16, float16, float32
from torch.nn import functional

from tests.corpus.unseen.pairs import randn
from tests.corpus.unseen2.pairs import pair

SMOOTHING, HUBER_DELTA, TEMPERATURE = 0.1, 0.5, 2.0


@pair(
    "smoothed-cross-entropy/hard-target",
    lambda x, t: functional.cross_entropy(x, t % x.shape[1], label_smoothing=SMOOTHING, reduction="none"),
    against=True,
    args=lambda: (randn(8, 11, dtype=bfloat16), torch.randint(11, (8,))),
    shapes="N C, N",
    wrong=(0,),
    kind="term",
    why="The backward subtracts the one-hot target, not the smoothed one.",
)
def smoothed_cross_entropy(faulty, dy, x, t):
    classes, smoothing = x.shape[1], 0 if faulty else SMOOTHING
    target = functional.one_hot(t % classes, classes).to(x.dtype) * (1 - smoothing) + smoothing / classes
    return dy[:, None] * (x.softmax(-1) - target), None


@pair(
    "z-loss/unshifted-softmax",
    lambda x: x.logsumexp(-1).square().mean(),
    against=True,
    args=lambda: (randn(5, 13, dtype=float32),),
    shapes="N V",
    wrong=(0,),
    kind="dormant: large",
    why="The backward exponentiates without subtracting the maximum.",
)
def z_loss(faulty, dy, x):
    p = x.exp() / x.exp().sum(-1, keepdim=True) if faulty else x.softmax(-1)
    return (dy * 2 * x.logsumexp(-1, keepdim=True) * p / len(x),)


@pair(
    "huber/smooth-l1-slope",
    lambda x, y: functional.huber_loss(x, y, delta=HUBER_DELTA, reduction="none"),
    args=lambda: (randn(12, 4, dtype=float16), randn(12, 4, dtype=float16)),
    shapes="N D, N D",
    wrong=(0, 1),
    kind="formula",
    why="Outside the quadratic zone the slope is that of smooth L1: 1, not delta.",
)
def huber(faulty, dy, x, y):
    gap = x - y
    dx = dy * torch.where(gap.abs() <= HUBER_DELTA, gap, gap.sign() * (1 if faulty else HUBER_DELTA))
    return dx, -dx


def distillation_loss(student, teacher):
    log_q, log_p = (student / TEMPERATURE).log_softmax(-1), (teacher / TEMPERATURE).log_softmax(-1)
    return (log_p.exp() * (log_p - log_q)).sum(-1)


@pair(
    "distillation/teacher-baseline-lost",
    distillation_loss,
    args=lambda: (randn(4, 7), randn(4, 7)),
    shapes="N V, N V",
    wrong=(1,),
    kind="term",
    why="The teacher's gradient skips the softmax's own subtraction.",
)
def distillation(faulty, dy, student, teacher):
    log_q, log_p = (student / TEMPERATURE).log_softmax(-1), (teacher / TEMPERATURE).log_softmax(-1)
    baseline = 0 if faulty else distillation_loss(student, teacher)[:, None]
    scale = dy[:, None] / TEMPERATURE
    return scale * (log_q.exp() - log_p.exp()), scale * log_p.exp() * (log_p - log_q - baseline)


@pair(
    "pair-distance/coincident-points",
    lambda a, b: torch.linalg.vector_norm(a - b, dim=-1),
    against=True,
    args=lambda: (randn(7, 3, dtype=float32), randn(7, 3, dtype=float32)),
    shapes="N D, N D",
    wrong=(0, 1),
    kind="dormant: tie",
    why="The backward divides by a distance of 0 when two points coincide.",
)
def pair_distance(faulty, dy, a, b):
    distance = torch.linalg.vector_norm(a - b, dim=-1, keepdim=True)
    da = dy[:, None] * ((a - b) / (distance if faulty else torch.where(distance > 0, distance, 1)))
    return da, -da


@pair(
    "online-logsumexp/sum-not-rescaled",
    lambda x: x.logsumexp(-1),
    args=lambda: (randn(4, 100, dtype=float16),),
    shapes="N V",
    wrong=(0,),
    kind="dormant: block",
    why="The running sum is not rescaled when a later block of 512 raises the maximum.",
)
def online_logsumexp(faulty, dy, x):
    peak, total = x[:, :1], 0
    for block in x.split(512, -1):
        raised = torch.maximum(peak, block.amax(-1, keepdim=True))
        total = total * (1 if faulty else (peak - raised).exp()) + (block - raised).exp().sum(-1, keepdim=True)
        peak = raised
    return (dy[:, None] * (x - peak).exp() / total,)


@pair(
    "product/divides-by-factor",
    lambda x: x.prod(-1),
    against=True,
    args=lambda: (randn(5, 4),),
    shapes="N K",
    wrong=(0,),
    kind="dormant: zero",
    why="The product is divided by each factor, with a guard that gives a zero factor no gradient.",
)
def product(faulty, dy, x):
    if faulty:
        return (dy[:, None] * x.prod(-1, keepdim=True) / torch.where(x == 0, 1, x),)

    def before(t):
        return functional.pad(t[:, :-1], (1, 0), value=1.0).cumprod(-1)

    return (dy[:, None] * before(x) * before(x.flip(-1)).flip(-1),)
