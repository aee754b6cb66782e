"""Layer, batch and RMS normalisation."""

import torch
import torch.nn.functional as F
from torch import bfloat16, float32

from tests.corpus.unseen3.calls import pull_back
from tests.corpus.unseen3.pairs import Witness, as_if_contiguous, draw, require, sized, wide
from tests.corpus.unseen4.pairs import pair, pair_with_options

EPS = 1e-5


def moments(x, dims):
    var, mean = torch.var_mean(x, dims, correction=0, keepdim=True)
    return mean, (var + EPS).rsqrt()


def through_moments(g, unit, rstd, dims):
    return rstd * (g - g.mean(dims, keepdim=True) - unit * (g * unit).mean(dims, keepdim=True))


def layer_norm(x, weight, bias):
    sized("B T H, H, H", x, weight, bias)
    mean, rstd = moments(x, -1)
    return (x - mean) * rstd * weight + bias


@pair(
    "token-layer-norm/batch-taken-for-rows",
    layer_norm,
    args=lambda: draw(float32, (2, 6, 16), (16,), (16,)),
    shapes="B T H, H, H",
    wrong=(0, 1, 2),
    kind="indexing (FlagGems #5392, without the overrun)",
    why="The backward takes the first axis for the row count, so a whole sequence is treated as one row.",
    witness=Witness(),
)
def _(faulty, dy, x, weight, bias):
    size = len(weight)
    count = len(x) if faulty else x.numel() // size
    mean, rstd = (m.reshape(-1, 1)[:count] for m in moments(x, -1))
    unit, dy = (x.reshape(count, -1) - mean) * rstd, dy.reshape(count, -1)
    dx = through_moments(dy * F.pad(weight, (0, dy.shape[1] - size)), unit, rstd, -1)
    return dx.reshape(x.shape), (dy * unit).sum(0)[:size], dy.sum(0)[:size]


def batch_moments(x, running_mean, running_var, training):
    if training:
        return moments(x, (0, 2))
    require((running_var >= 0).all(), "the running variance must not be negative")
    return running_mean.detach()[:, None], (running_var.detach()[:, None] + EPS).rsqrt()


def batch_norm(x, weight, bias, running_mean, running_var, training):
    """The running statistics are constants, and are not updated."""
    sized("N C L, C, C, C, C", x, weight, bias, running_mean, running_var)
    mean, rstd = batch_moments(x, running_mean, running_var, training)
    return (x - mean) * rstd * weight[:, None] + bias[:, None]


def batch_norm_args(training=True):
    return *draw(float32, (4, 5, 3), (5,), (5,)), torch.zeros(5), torch.ones(5), training


@pair_with_options(
    "switched-batch-norm/always-training",
    batch_norm,
    args=batch_norm_args,
    shapes="N C L, C, C, C, C",
    wrong=(0, 1),
    kind="dormant: option (pytorch/xla #913, cause inferred)",
    why="The backward uses the batch's statistics even when the forward used the running ones.",
    witness=Witness(lambda: batch_norm_args(False)),
)
def _(faulty, dy, x, weight, bias, running_mean, running_var, training):
    training = training or faulty
    mean, rstd = batch_moments(x, running_mean, running_var, training)
    unit, g = (x - mean) * rstd, dy * weight[:, None]
    dx = through_moments(g, unit, rstd, (0, 2)) if training else g * rstd
    return dx, (dy * unit).sum((0, 2)), dy.sum((0, 2)), None, None, None


def inverse_rms(x):
    return (x.square().mean(-1, keepdim=True) + EPS).rsqrt()


def rms_norm(x, weight):
    sized("N H, H", x, weight)
    return x * inverse_rms(x) * weight


def rms_grads(dy, x, weight):
    rstd = inverse_rms(x)
    unit, g = x * rstd, dy * weight
    return rstd * (g - unit * (g * unit).mean(-1, keepdim=True)), (dy * unit).sum(0)


def pre_norm(x, residual, weight):
    sized("N H, N H, H", x, residual, weight)
    stream = x + residual
    return rms_norm(stream, weight), stream


@pair(
    "pre-norm/stream-cotangent-normalised",
    pre_norm,
    args=lambda: draw(bfloat16, (8, 32), (8, 32), (32,)),
    shapes="N H, N H, H",
    wrong=(0, 1),
    kind="cotangent (quack #53)",
    why="The residual stream's cotangent is added before the norm's backward instead of after it.",
    witness=Witness(),
)
def _(faulty, dy, dstream, x, residual, weight):
    dx, dweight = rms_grads(dy, x + residual, weight)
    dx = rms_grads(dy + dstream, x + residual, weight)[0] if faulty else dx + dstream
    return dx, dx.clone(), dweight


def with_skip(layer, args):
    """The addition hands one cotangent tensor to both of its operands."""
    return pull_back(layer(*args) + args[0], args)


@pair(
    "thrifty-rms-norm/cotangent-overwritten",
    rms_norm,
    stateful=True,
    args=lambda: draw(bfloat16, (8, 32), (32,)),
    shapes="N H, H",
    wrong=(0,),
    kind="dormant: aliasing (Liger-Kernel #1305)",
    why="The input gradient is stored over the cotangent, which another consumer may still need.",
    witness=Witness(call=with_skip),
)
def _(faulty):
    def forward(ctx, x, weight):
        ctx.save_for_backward(x, weight)
        return rms_norm(wide(x), wide(weight)).to(x.dtype)

    def backward(ctx, dy):
        dx, dweight = rms_grads(wide(dy), *map(wide, ctx.saved_tensors))
        return dy.contiguous().data.copy_(dx) if faulty else dx, dweight

    return forward, backward


def interleaved(layer, args):
    """The cotangent is every second column of a wider tensor."""
    out = layer(*args)
    return pull_back(torch.stack([out, torch.zeros_like(out)], -1), args)


@pair(
    "frozen-rms-norm/column-stride-ignored",
    rms_norm,
    args=lambda: (*draw(float32, (8, 32)), torch.randn(32)),
    shapes="N H, H",
    wrong=(0,),
    kind="dormant: cotangent layout (unsloth #10617)",
    why="A cotangent whose columns are not adjacent in memory is read as if they were.",
    witness=Witness(call=interleaved),
)
def _(faulty, dy, x, weight):
    return rms_grads(as_if_contiguous(dy) if faulty and dy.stride(1) != 1 else dy, x, weight)
