"""Classification, regression and segmentation losses."""

import torch
import torch.nn.functional as F
from torch import float32, float64
from torch.autograd import Function

from tests.corpus.unread.pairs import pair
from tests.corpus.unseen3.pairs import draw, require

IGNORE = -100


def smoothed_loss(logits, target, smoothing):
    total = F.cross_entropy(logits, target, reduction="sum", label_smoothing=smoothing)
    return total / (target != IGNORE).sum().clamp_min(1)


@pair(
    "smoothed-cross-entropy/ignored-rows-counted",
    smoothed_loss,
    args=lambda: (*draw(float32, (4, 7)), torch.randint(7, (4,)), 0.1),
    shapes="N V, N",
    wrong=(0,),
    kind="dormant: index values",
    why="The backward averages over all rows, the forward only over those that are not ignored.",
    witness=lambda: (*draw(float32, (4, 7)), torch.tensor([3, IGNORE, 0, 6]), 0.1),
)
def _(faulty):
    class SmoothedCrossEntropy(Function):
        @staticmethod
        def forward(ctx, logits, target, smoothing):
            kept = target != IGNORE
            label = target.masked_fill(~kept, 0)
            log_p = logits - logits.amax(-1, keepdim=True)
            log_p -= log_p.exp().sum(-1, keepdim=True).log()
            loss = -(1 - smoothing) * log_p.gather(1, label[:, None]).squeeze(1) - smoothing * log_p.mean(-1)
            ctx.save_for_backward(log_p, label, kept)
            ctx.smoothing = smoothing
            return loss.masked_fill(~kept, 0).sum() / kept.sum().clamp_min(1)

        @staticmethod
        def backward(ctx, grad):
            log_p, label, kept = ctx.saved_tensors
            rows, classes = log_p.shape
            dlogits = log_p.exp().sub_(ctx.smoothing / classes)
            dlogits[torch.arange(rows), label] -= 1 - ctx.smoothing
            dlogits[~kept] = 0
            return dlogits.mul_(grad / (rows if faulty else kept.sum().clamp_min(1))), None, None

    return SmoothedCrossEntropy


@pair(
    "huber/default-threshold",
    lambda x, target, delta: F.huber_loss(x, target, delta=delta),
    against=True,
    args=lambda: (*draw(float64, (3, 4), (3, 4)), 0.99),
    shapes="N D, N D",
    wrong=(0, 1),
    kind="dormant: narrow range of values",
    why="The backward changes branch at 1 instead of at delta.",
    witness=lambda: (*draw(float64, (16, 16), (16, 16)), 0.5),
)
def _(faulty):
    class Huber(Function):
        @staticmethod
        def forward(ctx, x, target, delta):
            require(delta > 0, "delta must be positive")
            error = x - target
            ctx.save_for_backward(error)
            ctx.delta = delta
            return torch.where(error.abs() < delta, 0.5 * error**2, delta * (error.abs() - 0.5 * delta)).mean()

        @staticmethod
        def backward(ctx, grad):
            (error,) = ctx.saved_tensors
            quadratic = error.abs() < (1.0 if faulty else ctx.delta)
            dx = torch.where(quadratic, error, ctx.delta * error.sign()) * (grad / error.numel())
            return dx, -dx, None

    return Huber


def focal_loss(logits, positive, gamma):
    margin = torch.where(positive, logits, -logits)
    return -torch.exp(gamma * F.logsigmoid(-margin)) * F.logsigmoid(margin)


@pair(
    "focal-loss/gamma-hard-coded",
    focal_loss,
    args=lambda: (*draw(float64, (4, 5)), torch.rand(4, 5) < 0.4, 1.5),
    shapes="N C, N C",
    wrong=(0,),
    kind="constant",
    why="The derivative of the modulating factor keeps the usual gamma of 2 as its coefficient.",
)
def _(faulty):
    class FocalLoss(Function):
        @staticmethod
        def forward(ctx, logits, positive, gamma):
            require(gamma >= 0, "gamma must not be negative")
            sign = 2 * positive.to(logits.dtype) - 1
            margin = sign * logits
            focus, log_p = torch.exp(gamma * F.logsigmoid(-margin)), F.logsigmoid(margin)
            ctx.save_for_backward(sign, margin, focus, log_p)
            ctx.gamma = gamma
            return -focus * log_p

        @staticmethod
        def backward(ctx, grad):
            sign, margin, focus, log_p = ctx.saved_tensors
            gamma = 2.0 if faulty else ctx.gamma
            return grad * sign * focus * (gamma * log_p.exp() * log_p - torch.sigmoid(-margin)), None, None

    return FocalLoss


def dice_loss(logits, mask):
    p = logits.sigmoid()
    return (1 - (2 * (p * mask).sum((1, 2)) + 1) / ((p + mask).sum((1, 2)) + 1)).mean()


@pair(
    "soft-dice/smoothing-forgotten",
    dice_loss,
    args=lambda: (*draw(float64, (2, 4, 5)), torch.rand(2, 4, 5) < 0.5),
    shapes="N H W, N H W",
    wrong=(0,),
    kind="dropped term",
    why="The quotient rule leaves the smoothing term out of the numerator.",
)
def _(faulty):
    class SoftDice(Function):
        @staticmethod
        def forward(ctx, logits, mask):
            p, truth = torch.sigmoid(logits).flatten(1), mask.flatten(1).to(logits.dtype)
            overlap, total = (p * truth).sum(1, keepdim=True), (p + truth).sum(1, keepdim=True) + 1
            ctx.save_for_backward(p, truth, overlap, total)
            ctx.shape = logits.shape
            return (1 - (2 * overlap + 1) / total).mean()

        @staticmethod
        def backward(ctx, grad):
            p, truth, overlap, total = ctx.saved_tensors
            numerator = 2 * overlap if faulty else 2 * overlap + 1
            dp = (numerator / total**2 - 2 * truth / total) * grad / p.size(0)
            return (dp * p * (1 - p)).reshape(ctx.shape), None

    return SoftDice
