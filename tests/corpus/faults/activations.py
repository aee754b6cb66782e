"""Faulty layers: activations."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, bfloat16, float32
from torch.autograd import Function

from tests.corpus.faults.pairs import Grads, Layer, as_if_contiguous, load, pair, randn


def silu_slope(x: Tensor) -> Tensor:
    return x.sigmoid() * (1 + x * (-x).sigmoid())


@pair(
    "clip/grad-output-squared",
    kind="grad_output misused",
    why="grad_output is applied twice, which changes nothing while it holds only zeros and ones.",
    wrong=(0,),
    args=lambda: (randn(4, 6),),
    shapes="N H",
)
def clip(fault: str) -> Layer:
    class Clip(Function):
        @staticmethod
        def forward(ctx: Any, x: Tensor) -> Tensor:
            ctx.save_for_backward(x)
            return x.clamp(-1.5, 1.5)

        @staticmethod
        def backward(ctx: Any, dy: Tensor) -> Tensor:
            (x,) = ctx.saved_tensors
            passed = torch.where(x.abs() <= 1.5, dy, 0.0)
            return passed * dy if fault else passed

    return Clip


@pair(
    "silu/strided-grad-output",
    kind="grad_output layout",
    why="grad_output is read as if it were contiguous.",
    wrong=(0,),
    args=lambda: (randn(4, 6),),
    shapes="N H",
    against=F.silu,
)
def silu(fault: str) -> Layer:
    class SiLU(Function):
        @staticmethod
        def forward(ctx: Any, x: Tensor) -> Tensor:
            ctx.save_for_backward(x)
            return x * x.sigmoid()

        @staticmethod
        def backward(ctx: Any, dy: Tensor) -> Tensor:
            (x,) = ctx.saved_tensors
            return as_if_contiguous(dy if fault else dy.contiguous()) * silu_slope(x)

    return SiLU


@pair(
    "elu/strided-input",
    kind="input layout",
    why="The forward pass works on a contiguous copy but saves the original for a stride-blind backward.",
    wrong=(0,),
    args=lambda: (randn(4, 6),),
    shapes="N H",
)
def elu(fault: str) -> Layer:
    class ELU(Function):
        @staticmethod
        def forward(ctx: Any, x: Tensor) -> Tensor:
            packed = x.contiguous()
            ctx.save_for_backward(x if fault else packed)
            return F.elu(packed)

        @staticmethod
        def backward(ctx: Any, dy: Tensor) -> Tensor:
            (x,) = ctx.saved_tensors
            return dy * as_if_contiguous(x).clamp(max=0).exp()

    return ELU


@pair(
    "swiglu/overwrites-saved-inputs",
    kind="mutates saved tensors",
    why="The gradients are stored over the saved inputs, unseen by the version counter.",
    wrong=(0, 1),
    args=lambda: (randn(4, 16, dtype=bfloat16), randn(4, 16, dtype=bfloat16)),
    shapes="N H, N H",
    against=lambda gate, up: F.silu(gate) * up,
)
def swiglu(fault: str) -> Layer:
    class SwiGLU(Function):
        @staticmethod
        def forward(ctx: Any, gate: Tensor, up: Tensor) -> Tensor:
            ctx.save_for_backward(gate.contiguous(), up.contiguous())
            wide, up = load(gate, up)
            return (F.silu(wide) * up).to(gate.dtype)

        @staticmethod
        def backward(ctx: Any, dy: Tensor) -> Grads:
            dy, gate, up = load(dy, *ctx.saved_tensors)
            grads = dy * up * silu_slope(gate), dy * F.silu(gate)
            if fault:
                return tuple(saved.data.copy_(g) for saved, g in zip(ctx.saved_tensors, grads, strict=True))
            return grads

    return SwiGLU


@pair(
    "relu/mask-shared-between-calls",
    kind="shared state",
    why="The mask is kept on the class, so a later forward pass replaces it.",
    wrong=(0,),
    args=lambda: (randn(4, 6),),
    shapes="N H",
)
def relu(fault: str) -> Layer:
    class ReLU(Function):
        mask: Tensor

        @staticmethod
        def forward(ctx: Any, x: Tensor) -> Tensor:
            (ReLU if fault else ctx).mask = x > 0
            return x.relu()

        @staticmethod
        def backward(ctx: Any, dy: Tensor) -> Tensor:
            return dy * (ReLU if fault else ctx).mask

    return ReLU


@pair(
    "softplus/exp-overflows",
    kind="NaN at large input",
    why="The slope is computed as exp(x) / (1 + exp(x)), which is NaN above 88.",
    wrong=(0,),
    args=lambda: (randn(4, 8, dtype=float32),),
    shapes="N H",
)
def softplus(fault: str) -> Layer:
    class Softplus(Function):
        @staticmethod
        def forward(ctx: Any, x: Tensor) -> Tensor:
            ctx.save_for_backward(x)
            (wide,) = load(x)
            return (-F.logsigmoid(-wide)).to(x.dtype)

        @staticmethod
        def backward(ctx: Any, dy: Tensor) -> Tensor:
            dy, x = load(dy, *ctx.saved_tensors)
            return dy * (x.exp() / (1 + x.exp()) if fault else x.sigmoid())

    return Softplus


@pair(
    "gelu/slope-of-tanh-form",
    kind="small relative error",
    why="The forward pass is the exact GELU; the backward pass differentiates its tanh approximation.",
    wrong=(0,),
    args=lambda: (randn(4, 6),),
    shapes="N H",
    against=F.gelu,
)
def gelu(fault: str) -> Layer:
    class GELU(Function):
        @staticmethod
        def forward(ctx: Any, x: Tensor) -> Tensor:
            ctx.save_for_backward(x)
            return F.gelu(x)

        @staticmethod
        def backward(ctx: Any, dy: Tensor) -> Tensor:
            (x,) = ctx.saved_tensors
            if fault:
                c, a = math.sqrt(2 / math.pi), 0.044715
                t = (c * (x + a * x**3)).tanh()
                return dy * (1 + t + x * (1 - t * t) * c * (1 + 3 * a * x * x)) / 2
            return dy * (torch.special.ndtr(x) + x * (-x * x / 2).exp() / math.sqrt(2 * math.pi))

    return GELU


@pair(
    "selu/constant-rounded",
    kind="small relative error",
    why="The backward pass uses 1.05 for 1.0507, so dx is 0.07% too small.",
    wrong=(0,),
    args=lambda: (randn(4, 6),),
    shapes="N H",
)
def selu(fault: str) -> Layer:
    alpha, scale = 1.6732632423543772, 1.0507009873554805

    class SELU(Function):
        @staticmethod
        def forward(ctx: Any, x: Tensor) -> Tensor:
            ctx.save_for_backward(x)
            return scale * F.elu(x, alpha)

        @staticmethod
        def backward(ctx: Any, dy: Tensor) -> Tensor:
            (x,) = ctx.saved_tensors
            return dy * (1.05 if fault else scale) * torch.where(x > 0, 1.0, alpha * x.exp())

    return SELU


@pair(
    "tanh/last-element-skipped",
    kind="one wrong element",
    why="An off-by-one bound leaves the last of 1024 gradients at zero.",
    wrong=(0,),
    args=lambda: (randn(32, 32),),
)
def tanh(fault: str) -> Layer:
    class Tanh(Function):
        @staticmethod
        def forward(ctx: Any, x: Tensor) -> Tensor:
            ctx.save_for_backward(x)
            return x.tanh()

        @staticmethod
        def backward(ctx: Any, dy: Tensor) -> Tensor:
            (x,) = ctx.saved_tensors
            bound = x.numel() - 1 if fault else x.numel()
            return dy / x.cosh().square() * (torch.arange(x.numel(), device=x.device) < bound).view(x.shape)

    return Tanh
