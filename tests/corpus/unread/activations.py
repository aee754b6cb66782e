"""Activations, a gated unit and a quantiser."""

import math

import torch
import torch.nn.functional as F
from torch import float32, float64
from torch.autograd import Function

from tests.corpus.unread.pairs import pair, scaled
from tests.corpus.unseen3.pairs import draw, require

ROOT_2_OVER_PI = math.sqrt(2 / math.pi)


@pair(
    "tanh-gelu/digits-swapped",
    lambda x, bias: F.gelu(x + bias, approximate="tanh"),
    args=lambda: draw(float64, (4, 6), (6,)),
    shapes="N H, H",
    wrong=(0, 1),
    kind="constant",
    why="Three times 0.044715 is typed as 0.134415.",
)
def _(faulty):
    cubic_slope = 0.134415 if faulty else 3 * 0.044715

    class BiasGelu(Function):
        @staticmethod
        def forward(ctx, x, bias):
            z = x + bias
            ctx.save_for_backward(z)
            return 0.5 * z * (1 + torch.tanh(ROOT_2_OVER_PI * (z + 0.044715 * z**3)))

        @staticmethod
        def backward(ctx, grad):
            (z,) = ctx.saved_tensors
            t = torch.tanh(ROOT_2_OVER_PI * (z + 0.044715 * z**3))
            slope = 0.5 * (1 + t) + 0.5 * z * (1 - t * t) * ROOT_2_OVER_PI * (1 + cubic_slope * z * z)
            dz = grad * slope
            return dz, dz.sum(0)

    return BiasGelu


@pair(
    "mish/tail-cut",
    F.mish,
    args=lambda: draw(float32, (4, 6)),
    shapes="N H",
    wrong=(0,),
    kind="dormant: values",
    why="The slope is taken for zero below -6, where it is still about -0.01.",
    witness=lambda: (torch.linspace(-9, 3, 24).view(4, 6).requires_grad_(),),
)
def _(faulty):
    class Mish(Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return x.mul(torch.tanh(F.softplus(x)))

        @staticmethod
        def backward(ctx, grad):
            (x,) = ctx.saved_tensors
            t = F.softplus(x).tanh_()
            slope = (1 - t * t).mul_(x).mul_(x.sigmoid()).add_(t)
            if faulty:
                slope[x < -6] = 0
            return grad * slope

    return Mish


def clamped_swiglu(packed, limit):
    gate, up = packed[..., ::2], packed[..., 1::2]
    gate, up = torch.where(gate <= limit, gate, limit), torch.where(up.abs() <= limit, up, up.detach().sign() * limit)
    return gate * torch.sigmoid(1.702 * gate) * (up + 1)


@pair(
    "clamped-swiglu/one-sided-mask",
    clamped_swiglu,
    args=lambda: (*draw(float32, (4, 8)), 7.0),
    shapes="N H",
    wrong=(0,),
    kind="dormant: values",
    why="The linear half is clamped on both sides, but its gradient is masked only above.",
    witness=lambda: (scaled(8, torch.randn(16, 16)), 7.0),
)
def _(faulty):
    class ClampedSwiglu(Function):
        @staticmethod
        def forward(ctx, packed, limit):
            require(packed.shape[-1] % 2 == 0 and limit > 0, "expected interleaved pairs and a positive limit")
            ctx.save_for_backward(packed)
            ctx.limit = limit
            gate, up = packed[..., ::2].clamp(max=limit), packed[..., 1::2].clamp(-limit, limit)
            return gate * torch.sigmoid(1.702 * gate) * (up + 1)

        @staticmethod
        def backward(ctx, grad):
            (packed,), limit = ctx.saved_tensors, ctx.limit
            raw_gate, raw_up = packed[..., ::2], packed[..., 1::2]
            gate, up = raw_gate.clamp(max=limit), raw_up.clamp(-limit, limit)
            s = torch.sigmoid(1.702 * gate)
            dpacked = torch.empty_like(packed)
            dpacked[..., ::2] = grad * (up + 1) * (s + gate * s * (1 - s) * 1.702) * (raw_gate <= limit)
            dpacked[..., 1::2] = grad * (gate * s) * ((raw_up if faulty else raw_up.abs()) <= limit)
            return dpacked, None

    return ClampedSwiglu


def snake(x, log_alpha):
    alpha = log_alpha.exp()[:, None]
    return x + torch.sin(alpha * x) ** 2 / alpha


@pair(
    "snake/batch-averaged",
    snake,
    args=lambda: draw(float64, (1, 3, 5), (3,)),
    shapes="B C T, C",
    wrong=(1,),
    kind="dormant: size",
    why="The frequency's gradient is averaged over the batch instead of summed.",
    witness=lambda: draw(float64, (2, 3, 5), (3,)),
)
def _(faulty):
    class Snake(Function):
        @staticmethod
        def forward(ctx, x, log_alpha):
            alpha = log_alpha.exp().view(1, -1, 1)
            ctx.save_for_backward(x, alpha)
            return x + torch.sin(alpha * x).pow(2) / alpha

        @staticmethod
        def backward(ctx, grad):
            x, alpha = ctx.saved_tensors
            sin, cos = torch.sin(alpha * x), torch.cos(alpha * x)
            ripple = 2 * sin * cos
            dlog_alpha = (grad * (x * ripple - sin.pow(2) / alpha)).sum(2)
            return grad * (1 + ripple), dlog_alpha.mean(0) if faulty else dlog_alpha.sum(0)

    return Snake


def pact(x, ceiling, bits):
    """Rounding counts as the identity in the gradient."""
    clipped, steps = torch.where(x >= ceiling, ceiling, torch.where(x > 0, x, 0)), 2**bits - 1
    rounded = torch.round(clipped / ceiling * steps) / steps * ceiling
    return rounded.detach() + (clipped - clipped.detach())


@pair(
    "pact/top-level-taken-for-clipped",
    pact,
    against=True,
    args=lambda: (*draw(float32, (4, 6)), torch.tensor(1.5, requires_grad=True), 8),
    shapes="N H",
    wrong=(0, 1),
    kind="dormant: narrow range of values",
    why="Clipping is detected on the output, so inputs within half a step below the ceiling count as clipped.",
    witness=lambda: (torch.tensor([[0.4, 1.499, 2.0]], requires_grad=True), torch.tensor(1.5, requires_grad=True), 8),
)
def _(faulty):
    class Pact(Function):
        @staticmethod
        def forward(ctx, x, ceiling, bits):
            require(ceiling > 0 and bits >= 1, "expected a positive ceiling and at least one bit")
            steps = 2**bits - 1
            y = torch.round(torch.minimum(x.relu(), ceiling) / ceiling * steps) / steps * ceiling
            ctx.save_for_backward(x, y, ceiling)
            return y

        @staticmethod
        def backward(ctx, grad):
            x, y, ceiling = ctx.saved_tensors
            above = (y if faulty else x) >= ceiling
            return grad.masked_fill(above | (x <= 0), 0), (grad * above).sum(), None

    return Pact
