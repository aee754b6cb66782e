"""Convolution and pooling."""

import torch
import torch.nn.functional as F
from torch import float32, float64
from torch.autograd import Function

from tests.corpus.unread.pairs import pair
from tests.corpus.unseen3.pairs import draw


@pair(
    "causal-depthwise-conv/four-taps-at-most",
    lambda x, weight, bias: F.conv1d(F.pad(x, (weight.shape[1] - 1, 0)), weight[:, None], bias, groups=len(weight)),
    against=True,
    args=lambda: draw(float64, (2, 3, 7), (3, 4), (3,)),
    shapes="B C T, C K, C",
    wrong=(0,),
    kind="dormant: size",
    why="The input gradient looks at most three tokens ahead, whatever the filter's width.",
    witness=lambda: draw(float64, (2, 3, 7), (3, 5), (3,)),
)
def _(faulty):
    class CausalDepthwiseConv(Function):
        @staticmethod
        def forward(ctx, x, weight, bias):
            width, length = weight.size(1), x.size(2)
            padded = F.pad(x, (width - 1, 0))
            ctx.save_for_backward(padded, weight)
            out = bias[:, None].expand_as(x).clone()
            for tap in range(width):
                out += weight[:, tap, None] * padded[:, :, tap : tap + length]
            return out

        @staticmethod
        def backward(ctx, grad):
            padded, weight = ctx.saved_tensors
            width, length = weight.size(1), grad.size(2)
            dpadded = torch.zeros_like(padded)
            for tap in range(max(width - 4, 0) if faulty else 0, width):
                dpadded[:, :, tap : tap + length] += weight[:, tap, None] * grad
            dweight = torch.einsum("bctk,bct->ck", padded.unfold(2, width, 1), grad)
            return dpadded[:, :, width - 1 :], dweight, grad.sum((0, 2))

    return CausalDepthwiseConv


@pair(
    "sliding-max/overlaps-overwritten",
    lambda x, size, stride: F.max_pool1d(x, size, stride),
    args=lambda: (*draw(float32, (2, 3, 9)), 3, 2),
    shapes="B C T",
    wrong=(0,),
    kind="accumulation",
    why="A value that wins two overlapping windows receives only one of their cotangents.",
)
def _(faulty):
    class SlidingMax(Function):
        @staticmethod
        def forward(ctx, x, size, stride):
            best, offset = x.unfold(-1, size, stride).max(dim=-1)
            ctx.save_for_backward(offset + stride * torch.arange(best.size(-1)))
            ctx.shape = x.shape
            return best

        @staticmethod
        def backward(ctx, grad):
            (winners,), dx = ctx.saved_tensors, grad.new_zeros(ctx.shape)
            return dx.scatter_(-1, winners, grad) if faulty else dx.scatter_add_(-1, winners, grad), None, None

    return SlidingMax
