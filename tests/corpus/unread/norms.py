"""Normalisation layers."""

import torch
import torch.nn.functional as F
from torch import float32, float64
from torch.autograd import Function

from tests.corpus.unread.pairs import pair, scaled
from tests.corpus.unseen3.pairs import draw


@pair(
    "offset-rms-norm/eps-outside-the-root",
    lambda x, weight, eps: x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + eps) * (1 + weight),
    args=lambda: (*draw(float32, (2, 3, 8), (8,)), 1e-6),
    shapes="B T H, H",
    wrong=(0, 1),
    kind="dormant: values",
    why="The recomputed scale adds eps after the square root, which matters only for tiny rows.",
    witness=lambda: (scaled(1e-3, torch.randn(2, 3, 8)), *draw(float32, (8,)), 1e-6),
)
def _(faulty):
    class OffsetRmsNorm(Function):
        @staticmethod
        def forward(ctx, x, weight, eps):
            ctx.save_for_backward(x, weight)
            ctx.eps = eps
            h = x.float()
            h = h * torch.rsqrt(h.pow(2).mean(-1, keepdim=True) + eps)
            return (h * (1.0 + weight.float())).type_as(x)

        @staticmethod
        def backward(ctx, grad):
            x, weight = ctx.saved_tensors
            h, dy = x.float().reshape(-1, x.shape[-1]), grad.float().reshape(-1, x.shape[-1])
            power = h.pow(2).mean(-1, keepdim=True)
            rstd = 1 / (power.sqrt() + ctx.eps) if faulty else torch.rsqrt(power + ctx.eps)
            normed, g = h * rstd, dy * (1.0 + weight.float())
            dx = rstd * (g - normed * (g * normed).mean(-1, keepdim=True))
            return dx.reshape(x.shape).type_as(x), (dy * normed).sum(0).type_as(weight), None

    return OffsetRmsNorm


def group_norm(x, weight, bias, groups):
    grouped = x.reshape(len(x), groups, -1)
    centred = grouped - grouped.mean(-1, keepdim=True)
    normed = centred / (centred.square().mean(-1, keepdim=True) + 1e-5).sqrt()
    return normed.reshape(x.shape) * weight[:, None] + bias[:, None]


@pair(
    "group-norm/groups-taken-for-their-size",
    group_norm,
    args=lambda: (*draw(float64, (2, 4, 5), (4,), (4,)), 2),
    shapes="N C L, C, C",
    wrong=(0,),
    kind="dormant: size",
    why="The element count uses the number of groups where it needs the channels in a group.",
    witness=lambda: (*draw(float64, (2, 6, 5), (6,), (6,)), 2),
)
def _(faulty):
    class GroupNorm(Function):
        @staticmethod
        def forward(ctx, x, weight, bias, groups):
            n, c, length = x.shape
            grouped = x.reshape(n, groups, c // groups, length)
            centred = grouped - grouped.mean((2, 3), keepdim=True)
            rstd = (centred.square().mean((2, 3), keepdim=True) + 1e-5).rsqrt()
            normed = centred * rstd
            ctx.save_for_backward(normed, rstd, weight)
            return torch.addcmul(bias[:, None], normed.reshape(n, c, length), weight[:, None])

        @staticmethod
        def backward(ctx, grad):
            normed, rstd, weight = ctx.saved_tensors
            _, groups, per_group, length = normed.shape
            count = (groups if faulty else per_group) * length
            dy = grad.reshape(normed.shape)
            g = dy * weight.reshape(groups, per_group, 1)
            dx = g - normed * ((g * normed).sum((2, 3), keepdim=True) / count)
            dx -= dx.sum((2, 3), keepdim=True) / count
            dx *= rstd
            return dx.reshape(grad.shape), (dy * normed).sum((0, 3)).flatten(), grad.sum((0, 2)), None

    return GroupNorm


@pair(
    "unit-rows/projected-under-the-floor",
    lambda x, eps: F.normalize(x, dim=1, eps=eps),
    against=True,
    args=lambda: (*draw(float64, (4, 5)), 1e-6),
    shapes="N H",
    wrong=(0,),
    kind="dormant: narrow range of values",
    why="The radial part is removed even from rows shorter than eps, which were only scaled.",
    witness=lambda: (scaled(2e-7, torch.randn(4, 5, dtype=float64)), 1e-6),
)
def _(faulty):
    class UnitRows(Function):
        @staticmethod
        def forward(ctx, x, eps):
            length = x.norm(dim=1, keepdim=True)
            y = x / length.clamp_min(eps)
            ctx.save_for_backward(y, length)
            ctx.eps = eps
            return y

        @staticmethod
        def backward(ctx, grad):
            y, length = ctx.saved_tensors
            radial = torch.einsum("nh,nh->n", grad, y).unsqueeze(1)
            if not faulty:
                radial = torch.where(length >= ctx.eps, radial, torch.zeros_like(radial))
            return (grad - y * radial) / length.clamp_min(ctx.eps), None

    return UnitRows
