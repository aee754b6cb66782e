"""Cross-entropy kernels, alone and fused with the output projection."""

import torch
import torch.nn.functional as F
from torch import bfloat16, float32

from tests.corpus.unseen3.calls import after_exp, summed
from tests.corpus.unseen3.pairs import Witness, as_if_contiguous, draw, pair, require, sized, wide


def token_losses(logits, target, smoothing=0.0):
    sized("N V, N", logits, target)
    require(target.min() >= 0 and target.max() < logits.shape[1], "every target must be a class index")
    return F.cross_entropy(logits, target, reduction="none", label_smoothing=smoothing)


def residual(logits, target):
    return logits.softmax(-1) - F.one_hot(target, logits.shape[-1])


def logits_and_target():
    return *draw(float32, (8, 16)), torch.randint(16, (8,))


def linear_losses(x, weight, target):
    sized("N H, V H, N", x, weight, target)
    return token_losses(x @ weight.T, target)


@pair(
    "linear-cross-entropy/first-cotangent-for-all",
    linear_losses,
    args=lambda: (*draw(bfloat16, (8, 10), (15, 10)), torch.randint(15, (8,))),
    shapes="N H, V H, N",
    wrong=(0, 1),
    kind="cotangent (Liger-Kernel #1298)",
    why="The unreduced loss's cotangent is loaded as a scalar, so every token gets the first token's weight.",
    witness=Witness(),
)
def _(faulty, dloss, x, weight, target):
    dlogits = residual(x @ weight.T, target) * (dloss[0] if faulty else dloss[:, None])
    return dlogits @ weight, dlogits.T @ x, None


@pair(
    "cross-entropy/expanded-cotangent",
    token_losses,
    args=logits_and_target,
    shapes="N V, N",
    wrong=(0,),
    kind="dormant: cotangent layout (ROCm TransformerEngine #623)",
    why="One cotangent is read per row at stride 1, but that of a sum has stride 0 and holds a single element.",
    witness=Witness(call=summed),
)
def _(faulty, dloss, logits, target):
    return residual(logits, target) * (as_if_contiguous(dloss) if faulty else dloss)[:, None], None


def sharded_losses(logits, target, smoothing, shards):
    require(0 <= smoothing <= 1, "smoothing must be in [0, 1]")
    require(shards > 0 and logits.shape[-1] % shards == 0, "the vocabulary must split evenly into shards")
    return token_losses(logits, target, smoothing)


@pair(
    "sharded-cross-entropy/local-vocabulary",
    sharded_losses,
    stateful=True,
    args=lambda: (*logits_and_target(), 0.1, 1),
    shapes="N V, N",
    wrong=(0,),
    kind="dormant: option (Megatron-LM #5522, its backward half)",
    why="Label smoothing is spread over the size of one shard instead of the whole vocabulary.",
    witness=Witness(lambda: (*logits_and_target(), 0.1, 2)),
)
def _(faulty):
    def forward(ctx, logits, target, smoothing, shards):
        ctx.save_for_backward(logits, target)
        ctx.smoothing, ctx.shards = smoothing, shards
        return sharded_losses(wide(logits), target, smoothing, shards).to(logits.dtype)

    def backward(ctx, dloss):
        logits, target = ctx.saved_tensors
        logits, size = wide(logits), logits.shape[1]
        spread = ctx.smoothing / (size // ctx.shards if faulty else size)
        wanted = (1 - ctx.smoothing) * F.one_hot(target, size).to(logits.dtype) + spread
        return (logits.softmax(-1) - wanted) * dloss[:, None], None, None, None

    return forward, backward


def log_probs(hidden, weight, labels):
    sized("B T H, V H, B T", hidden, weight, labels)
    return -linear_losses(hidden.flatten(0, 1), weight, labels.flatten()).view(labels.shape)


def time_major_hidden():
    hidden, weight = draw(float32, (6, 2, 8), (16, 8))
    return hidden.detach().transpose(0, 1).requires_grad_(), weight, torch.randint(16, (2, 6))


@pair(
    "linear-log-probs/flag-of-a-copy",
    log_probs,
    stateful=True,
    args=lambda: (*draw(float32, (2, 6, 8), (16, 8)), torch.randint(16, (2, 6))),
    shapes="B T H, V H, B T",
    wrong=(0,),
    kind="dormant: input layout (verl #7235)",
    why="It tests requires_grad on the flattened input, which is False whenever flattening had to copy.",
    witness=Witness(time_major_hidden),
)
def _(faulty):
    def forward(ctx, hidden, weight, labels):
        out = log_probs(wide(hidden), wide(weight), labels)
        ctx.save_for_backward(hidden.flatten(0, 1), weight, labels)
        return out.to(hidden.dtype, copy=True)

    def backward(ctx, dy):
        rows, weight, labels = ctx.saved_tensors
        wanted = rows.requires_grad if faulty else ctx.needs_input_grad[0]
        rows, weight = wide(rows), wide(weight)
        dlogits = -residual(rows @ weight.T, labels.flatten()) * dy.reshape(-1, 1)
        return (dlogits @ weight).view(*labels.shape, -1) if wanted else None, dlogits.T @ rows, None

    return forward, backward


def mean_loss(logits, target):
    return token_losses(logits, target).mean()


@pair(
    "mean-cross-entropy/logits-overwritten",
    mean_loss,
    stateful=True,
    args=logits_and_target,
    shapes="N V, N",
    wrong=(0,),
    kind="dormant: aliasing (Liger-Kernel #272)",
    why="The forward stores the gradient over its input, unseen by autograd, spoiling what the previous layer saved.",
    witness=Witness(call=after_exp),
)
def _(faulty):
    def forward(ctx, logits, target):
        loss = mean_loss(wide(logits), target)
        gradient = residual(wide(logits), target) / len(target)
        ctx.save_for_backward(logits.contiguous().data.copy_(gradient) if faulty else gradient)
        return loss.to(logits.dtype)

    def backward(ctx, dloss):
        return ctx.saved_tensors[0] * dloss, None

    return forward, backward
