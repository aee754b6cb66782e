"""Losses, a log-density and a learnt quantiser."""

import math

import torch
import torch.nn.functional as F
from torch import float32, float64

from tests.corpus.unseen3.pairs import Witness, draw, require, sized
from tests.corpus.unseen5.pairs import fused, uniform

LOWEST, HIGHEST = -8, 7


def penalised_loss(logits, target, strength):
    """Cross entropy, plus a pull of each row's largest logit towards zero."""
    sized("N V, N", logits, target)
    require(target.min() >= 0 and target.max() < logits.shape[1], "every target must be a class index")
    return F.cross_entropy(logits, target) + strength / 2 * logits.max(1).values.square().mean()


@fused(
    "penalised-loss/penalty-ignores-cotangent",
    penalised_loss,
    args=lambda: (*draw(float32, (6, 10)), torch.randint(10, (6,)), 0.01),
    shapes="N V, N",
    wrong=(0,),
    kind="cotangent (flash-linear-attention #963, with the penalty in the forward too)",
    why="The penalty's gradient is not multiplied by the cotangent, so it is right only for an unscaled loss.",
    witness=Witness(),
)
def _(faulty, dloss, logits, target, strength):
    peak, where = logits.max(1, keepdim=True)
    dlogits = (logits.softmax(1) - F.one_hot(target, logits.shape[1])) * dloss
    dlogits.scatter_add_(1, where, strength * peak * (1 if faulty else dloss))
    return dlogits / len(logits), None, None


def whiten(x, mean, covariance):
    root = torch.linalg.cholesky((covariance + covariance.T) / 2)
    return root, torch.linalg.solve_triangular(root, (x - mean).T, upper=False)


def normal_log_density(x, mean, covariance):
    """Uses the symmetric part of the covariance, which must be positive definite."""
    sized("N D, D, D D", x, mean, covariance)
    root, white = whiten(x, mean, covariance)
    return -(white.square().sum(0) + len(mean) * math.log(2 * math.pi)) / 2 - root.diagonal().log().sum()


def normal_args():
    factor = torch.randn(3, 3, dtype=float64)
    return *draw(float64, (5, 3), (3,)), (factor @ factor.T + torch.eye(3)).requires_grad_()


@fused(
    "normal-density/covariance-sign",
    normal_log_density,
    args=normal_args,
    against=False,
    wrong=(2,),
    kind="sign (HIPS/autograd #412)",
    why="The covariance's gradient has the wrong sign.",
    witness=Witness(),
)
def _(faulty, dy, x, mean, covariance):
    root, white = whiten(x, mean, covariance)
    pull = torch.linalg.solve_triangular(root.T, white, upper=True)
    weighted = pull * dy
    dcovariance = (weighted / 2) @ pull.T - dy.sum() / 2 * torch.cholesky_inverse(root)
    return -weighted.T, weighted.sum(1), -dcovariance if faulty else dcovariance


def levels(x, step):
    """The signed four-bit level of each value, and whether it was reached without clipping."""
    nearest = (x / step).detach().round()
    level = nearest.clamp(LOWEST, HIGHEST)
    return level, level == nearest


def fake_quantise(x, step):
    """Rounding counts as the identity in the gradient."""
    sized("N C, C", x, step)
    require((step > 0).all(), "every step must be positive")
    level, inside = levels(x, step)
    ratio = torch.where(inside, x, 0) / step
    return (level + (ratio - ratio.detach())) * step


@fused(
    "learnt-quantiser/step-from-masked-cotangent",
    fake_quantise,
    args=lambda: (*draw(float32, (8, 6)), uniform(float32, (6,), 0.1, 0.2)),
    shapes="N C, C",
    wrong=(1,),
    kind="wrong operand (pytorch #42034)",
    why="The step's gradient is weighted by the input's gradient instead of the cotangent, losing clipped values.",
    witness=Witness(),
)
def _(faulty, dy, x, step):
    level, inside = levels(x, step)
    dx = dy * inside
    return dx, ((dx if faulty else dy) * torch.where(inside, level - x / step, level)).sum(0)
