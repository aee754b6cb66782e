"""Activations and other functions of one row."""

import torch
import torch.nn.functional as F
from torch import float32, float64

from tests.corpus.unseen3.calls import second_order
from tests.corpus.unseen3.pairs import Witness, draw, require, sized
from tests.corpus.unseen4.pairs import pair, pair_with_options


def uniform(limit):
    return (torch.empty(4, 8).uniform_(-limit, limit).requires_grad_(),)


def hard_sigmoid(x):
    return (x / 6 + 0.5).clamp(0, 1)


@pair(
    "hard-sigmoid/slope-in-the-tails",
    hard_sigmoid,
    args=lambda: uniform(1),
    shapes="N C",
    wrong=(0,),
    kind="dormant: values (pytorch #51408, cause inferred)",
    why="The range test is applied to the output, which always passes it, so the flat tails get a slope of 1/6.",
    witness=Witness(lambda: uniform(5)),
)
def _(faulty, dy, x):
    return (dy * ((hard_sigmoid(x) if faulty else x).abs() <= 3) / 6,)


def soft_spike(potential, slope):
    return torch.sigmoid(slope * potential)


@pair_with_options(
    "soft-spike/exp-overflow",
    soft_spike,
    args=lambda: (*uniform(1), 25.0),
    shapes="N C",
    wrong=(0,),
    kind="dormant: values (snntorch #433, with a smooth forward)",
    why="The slope is a ratio of exponentials, which is inf / inf for a potential below about -3.5.",
    witness=Witness(lambda: (*uniform(8), 25.0)),
)
def _(faulty, dy, potential, slope):
    z = slope * potential
    bell = (-z).exp() / (1 + (-z).exp()).square() if faulty else z.sigmoid() * (-z).sigmoid()
    return dy * slope * bell, None


def log_add_exp(x, floor):
    sized("N C, C", x, floor)
    return torch.stack([x, floor.expand_as(x)]).logsumexp(0)


def far_apart():
    x, floor = draw(float64, (4, 8), (8,))
    x.detach()[0] *= 1000
    return x, floor


@pair(
    "log-add-exp/second-order-overflow",
    log_add_exp,
    args=lambda: draw(float64, (4, 8), (8,)),
    shapes="N C, C",
    order=2,
    wrong=(0, 1),
    kind="dormant: values, second order (pytorch #196787)",
    why="1 / (1 + exp(gap)) rounds to the right weight when exp overflows, but its derivative is then NaN.",
    witness=Witness(far_apart, second_order),
)
def _(faulty, dy, x, floor):
    def share(lead):
        return 1 / (1 + (-lead).exp()) if faulty else lead.sigmoid()

    return dy * share(x - floor), (dy * share(floor - x)).sum(0)


def log_softmax(x, dim):
    return x.log_softmax(dim)


@pair_with_options(
    "log-softmax/through-the-probabilities",
    log_softmax,
    args=lambda: (*draw(float64, (4, 8)), -1),
    shapes="N C",
    wrong=(0,),
    kind="dormant: values (NNlib.jl #68)",
    why="It divides by the probabilities to reuse the softmax backward, giving NaN once one of them underflows.",
    witness=Witness(lambda: (far_apart()[0], -1)),
)
def _(faulty, dy, x, dim):
    p = x.softmax(dim)
    if faulty:
        dp = dy / p
        return p * (dp - (dp * p).sum(dim, keepdim=True)), None
    return dy - p * dy.sum(dim, keepdim=True), None


def kept_losses(logits, target, ignore_index):
    sized("N V, N", logits, target)
    valid = (target == ignore_index) | ((target >= 0) & (target < logits.shape[1]))
    require(valid.all(), "every target must be a class index or ignore_index")
    return F.cross_entropy(logits, target, ignore_index=ignore_index, reduction="none")


@pair_with_options(
    "ignoring-cross-entropy/ignored-rows-trained",
    kept_losses,
    args=lambda: (*draw(float32, (4, 5)), torch.randint(2, 5, (4,)), 1),
    shapes="N V, N",
    wrong=(0,),
    kind="dormant: index values (Paddle #28622, cause inferred)",
    why="An ignored row skips the subtraction of its one-hot target but keeps the softmax term.",
    witness=Witness(lambda: (*draw(float32, (4, 5)), torch.tensor([1, 0, 4, 2]), 1)),
)
def _(faulty, dloss, logits, target, ignore_index):
    kept = (target != ignore_index)[:, None]
    hit = (target[:, None] == torch.arange(logits.shape[1])) & kept
    dlogits = (logits.softmax(-1) - hit.to(logits.dtype)) * dloss[:, None]
    return dlogits if faulty else dlogits * kept, None, None
