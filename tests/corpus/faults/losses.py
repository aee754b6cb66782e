"""Faulty layers: losses."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, bfloat16, float16, float32
from torch.autograd import Function

from tests.corpus.faults.pairs import Grads, Layer, as_if_contiguous, load, pair, randn

IGNORE = -100


def softmax_minus_target(logits: Tensor, target: Tensor) -> Tensor:
    """The gradient of each row's cross entropy; zero for ignored rows."""
    hot = F.one_hot(target.clamp(min=0), logits.shape[1])
    return (logits.softmax(1) - hot) * (target != IGNORE)[:, None]


@pair(
    "cross_entropy/grad-output-ignored",
    kind="grad_output misused",
    why="The loss is assumed to be the last operation, so grad_output is taken to be one.",
    wrong=(0,),
    args=lambda: (randn(6, 5), torch.randint(5, (6,))),
    against=lambda logits, target: F.cross_entropy(logits, target, reduction="sum"),
)
def cross_entropy(fault: str) -> Layer:
    class CrossEntropy(Function):
        @staticmethod
        def forward(ctx: Any, logits: Tensor, target: Tensor) -> Tensor:
            ctx.save_for_backward(logits, target)
            return F.cross_entropy(logits, target, reduction="sum")

        @staticmethod
        def backward(ctx: Any, dy: Tensor) -> Grads:
            dlogits = softmax_minus_target(*ctx.saved_tensors)
            return dlogits if fault else dlogits * dy, None

    return CrossEntropy


@pair(
    "token_loss/first-grad-output-only",
    kind="grad_output misused",
    why="Every token is scaled by the first token's grad_output.",
    wrong=(0,),
    args=lambda: (randn(6, 16, dtype=bfloat16), torch.randint(16, (6,))),
    against=lambda logits, target: F.cross_entropy(logits, target, reduction="none"),
)
def token_loss(fault: str) -> Layer:
    class TokenLoss(Function):
        @staticmethod
        def forward(ctx: Any, logits: Tensor, target: Tensor) -> Tensor:
            ctx.save_for_backward(logits, target)
            (wide,) = load(logits)
            return F.cross_entropy(wide, target, reduction="none").to(logits.dtype)

        @staticmethod
        def backward(ctx: Any, dy: Tensor) -> Grads:
            logits, target = ctx.saved_tensors
            dy, logits = load(dy, logits)
            return softmax_minus_target(logits, target) * (dy[0] if fault else dy[:, None]), None

    return TokenLoss


def plain_padded_loss(logits: Tensor, target: Tensor) -> Tensor:
    return F.cross_entropy(logits, target, reduction="sum") / (target != IGNORE).sum().clamp(min=1)


@pair(
    "padded_loss/padding-counted",
    kind="mask",
    why="The loss is a mean over real tokens, but the gradient is divided by all tokens.",
    wrong=(0,),
    args=lambda: (randn(12, 8, dtype=float16), F.pad(torch.randint(8, (11,)), (0, 1), value=IGNORE)),
    against=plain_padded_loss,
)
def padded_loss(fault: str) -> Layer:
    class PaddedLoss(Function):
        @staticmethod
        def forward(ctx: Any, logits: Tensor, target: Tensor) -> Tensor:
            ctx.save_for_backward(logits, target)
            (wide,) = load(logits)
            return plain_padded_loss(wide, target).to(logits.dtype)

        @staticmethod
        def backward(ctx: Any, dy: Tensor) -> Grads:
            logits, target = ctx.saved_tensors
            dy, logits = load(dy, logits)
            count = len(target) if fault else (target != IGNORE).sum().clamp(min=1)
            return softmax_minus_target(logits, target) * dy / count, None

    return PaddedLoss


@pair(
    "nll/softmax-term-added",
    kind="extra term",
    why="The gradient is the one for logits, although the layer takes log-probabilities.",
    wrong=(0,),
    args=lambda: (randn(5, 4).detach().log_softmax(1).requires_grad_(), torch.randint(4, (5,))),
)
def nll(fault: str) -> Layer:
    class NegativeLogLikelihood(Function):
        @staticmethod
        def forward(ctx: Any, log_probs: Tensor, target: Tensor) -> Tensor:
            ctx.save_for_backward(log_probs, target)
            return -log_probs.gather(1, target[:, None]).sum()

        @staticmethod
        def backward(ctx: Any, dy: Tensor) -> Grads:
            log_probs, target = ctx.saved_tensors
            slope = -F.one_hot(target, log_probs.shape[1]).to(dy.dtype)
            return dy * (slope + log_probs.exp() if fault else slope), None

    return NegativeLogLikelihood


@pair(
    "row_error/expanded-grad-output",
    kind="grad_output layout",
    why="A zero stride, as sum() produces, is taken to be one.",
    wrong=(0, 1),
    args=lambda: (randn(6, 8, dtype=float32), randn(6, 8, dtype=float32)),
    shapes="N H, N H",
    against=lambda x, target: (x - target).square().sum(1),
)
def row_error(fault: str) -> Layer:
    class RowError(Function):
        @staticmethod
        def forward(ctx: Any, x: Tensor, target: Tensor) -> Tensor:
            ctx.save_for_backward(x, target)
            wide, target = load(x, target)
            return (wide - target).square().sum(1).to(x.dtype)

        @staticmethod
        def backward(ctx: Any, dy: Tensor) -> Grads:
            if fault and dy.stride(0) == 0:
                dy = as_if_contiguous(dy)
            dy, x, target = load(dy, *ctx.saved_tensors)
            dx = 2 * (x - target) * dy[:, None]
            return dx, -dx

    return RowError


@pair(
    "weight_penalty/factor-two-lost",
    kind="tiny gradient",
    why="The gradient is half its true size, and all of it is near 1e-6.",
    wrong=(0,),
    args=lambda: (randn(6, 6),),
    shapes="N H",
)
def weight_penalty(fault: str) -> Layer:
    strength = 1e-6

    class WeightPenalty(Function):
        @staticmethod
        def forward(ctx: Any, weight: Tensor) -> Tensor:
            ctx.save_for_backward(weight)
            return strength * weight.square().sum()

        @staticmethod
        def backward(ctx: Any, dy: Tensor) -> Tensor:
            (weight,) = ctx.saved_tensors
            return (1 if fault else 2) * strength * weight * dy

    return WeightPenalty
