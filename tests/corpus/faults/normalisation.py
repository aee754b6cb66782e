"""Faulty layers: normalisation."""

from typing import Any

import torch.nn.functional as F
from torch import Tensor, bfloat16, float32
from torch.autograd import Function

from tests.corpus.faults.pairs import Grads, Layer, full, load, pair, randn

EPS = 1e-5


def standardize(x: Tensor, dim: int) -> tuple[Tensor, Tensor]:
    centred = x - x.mean(dim, keepdim=True)
    rstd = (centred.square().mean(dim, keepdim=True) + EPS).rsqrt()
    return centred * rstd, rstd


def inverse_rms(x: Tensor) -> Tensor:
    return (x.square().mean(-1, keepdim=True) + EPS).rsqrt()


def plain_batchnorm(x: Tensor, gamma: Tensor, beta: Tensor) -> Tensor:
    return gamma * (x - x.mean(0)) / (x.var(0, correction=0) + EPS).sqrt() + beta


def plain_layernorm(x: Tensor, gamma: Tensor, beta: Tensor) -> Tensor:
    return F.layer_norm(x, gamma.shape, gamma, beta, EPS)


@pair(
    "batchnorm/mean-term-dropped",
    kind="missing term",
    why="dx treats the batch mean as a constant.",
    wrong=(0,),
    args=lambda: (randn(8, 5), randn(5), randn(5)),
    shapes="N H, H, H",
    against=plain_batchnorm,
)
@pair(
    "batchnorm/n-minus-one",
    kind="N vs N-1",
    why="The variance is biased, but its term in dx is divided by N-1.",
    wrong=(0,),
    args=lambda: (randn(32, 4), randn(4), randn(4)),
    shapes="N H, H, H",
)
@pair(
    "batchnorm/gamma-forgotten",
    kind="wrong factor",
    why="dx is not multiplied by gamma, which starts at one.",
    wrong=(0,),
    args=lambda: (randn(8, 5), full(1.0, 5), full(0.0, 5)),
    shapes="N H, H, H",
)
def batchnorm(fault: str) -> Layer:
    class BatchNorm(Function):
        @staticmethod
        def forward(ctx: Any, x: Tensor, gamma: Tensor, beta: Tensor) -> Tensor:
            xhat, rstd = standardize(x, 0)
            ctx.save_for_backward(xhat, rstd, gamma)
            return gamma * xhat + beta

        @staticmethod
        def backward(ctx: Any, dy: Tensor) -> Grads:
            xhat, rstd, gamma = ctx.saved_tensors
            g = dy if fault == "gamma-forgotten" else dy * gamma
            count = max(len(dy) - 1, 1) if fault == "n-minus-one" else len(dy)
            dx = g - xhat * (g * xhat).sum(0) / count
            if fault != "mean-term-dropped":
                dx = dx - g.mean(0)
            return dx * rstd, (dy * xhat).sum(0), dy.sum(0)

    return BatchNorm


@pair(
    "layernorm/eps-outside-root",
    kind="eps misplaced",
    why="dx is scaled by 1/(std + eps) where the forward pass used 1/sqrt(var + eps).",
    wrong=(0,),
    args=lambda: (randn(4, 8), randn(8), randn(8)),
    shapes="N H, H, H",
    against=plain_layernorm,
)
def layernorm(fault: str) -> Layer:
    class LayerNorm(Function):
        @staticmethod
        def forward(ctx: Any, x: Tensor, gamma: Tensor, beta: Tensor) -> Tensor:
            ctx.save_for_backward(x, gamma)
            return gamma * standardize(x, 1)[0] + beta

        @staticmethod
        def backward(ctx: Any, dy: Tensor) -> Grads:
            x, gamma = ctx.saved_tensors
            xhat, rstd = standardize(x, 1)
            if fault:
                rstd = 1 / (x.std(1, correction=0, keepdim=True) + EPS)
            g = dy * gamma
            dx = rstd * (g - g.mean(1, keepdim=True) - xhat * (g * xhat).mean(1, keepdim=True))
            return dx, (dy * xhat).sum(0), dy.sum(0)

    return LayerNorm


@pair(
    "layernorm_kernel/tail-rows-dropped",
    kind="tail block",
    why="The parameter gradients are summed over whole blocks of 8 rows only.",
    wrong=(1, 2),
    args=lambda: (randn(16, 8, dtype=float32), randn(8, dtype=float32), randn(8, dtype=float32)),
    shapes="N H, H, H",
    against=plain_layernorm,
)
def layernorm_kernel(fault: str) -> Layer:
    class LayerNormKernel(Function):
        @staticmethod
        def forward(ctx: Any, x: Tensor, gamma: Tensor, beta: Tensor) -> Tensor:
            ctx.save_for_backward(x, gamma)
            wide, gamma, beta = load(x, gamma, beta)
            return (gamma * standardize(wide, 1)[0] + beta).to(x.dtype)

        @staticmethod
        def backward(ctx: Any, dy: Tensor) -> Grads:
            dy, x, gamma = load(dy, *ctx.saved_tensors)
            xhat, rstd = standardize(x, 1)
            g = dy * gamma
            dx = rstd * (g - g.mean(1, keepdim=True) - xhat * (g * xhat).mean(1, keepdim=True))
            rows = 8 * max(len(x) // 8, 1) if fault else len(x)
            return dx, (dy * xhat)[:rows].sum(0), dy[:rows].sum(0)

    return LayerNormKernel


@pair(
    "rmsnorm/no-weight-gradient",
    kind="missing gradient",
    why="The weight is assumed to be frozen and gets None.",
    wrong=(1,),
    args=lambda: (randn(4, 16, dtype=bfloat16), full(1.0, 16, dtype=bfloat16)),
    shapes="N H, H",
    against=lambda x, weight: F.rms_norm(x, weight.shape, weight, EPS),
)
@pair(
    "rmsnorm/overwrites-grad-output",
    kind="mutates grad_output",
    why="dx is stored over grad_output, which a residual branch may still need.",
    wrong=(0,),
    args=lambda: (randn(4, 16, dtype=float32), randn(16, dtype=float32)),
    shapes="N H, H",
)
def rmsnorm(fault: str) -> Layer:
    class RMSNorm(Function):
        @staticmethod
        def forward(ctx: Any, x: Tensor, weight: Tensor) -> Tensor:
            ctx.save_for_backward(x, weight)
            wide, weight = load(x, weight)
            return (wide * inverse_rms(wide) * weight).to(x.dtype)

        @staticmethod
        def backward(ctx: Any, grad_output: Tensor) -> Grads:
            dy, x, weight = load(grad_output, *ctx.saved_tensors)
            r = inverse_rms(x)
            g, xhat = dy * weight, x * r
            dx = r * (g - xhat * (g * xhat).mean(-1, keepdim=True))
            dweight = None if fault == "no-weight-gradient" else (dy * xhat).sum(0)
            if fault == "overwrites-grad-output":
                dx = grad_output.contiguous().data.copy_(dx)
            return dx, dweight

    return RMSNorm


@pair(
    "add_norm/early-return",
    kind="unused output",
    why="When the normalised output is unused, the gradient of the residual output is dropped too.",
    wrong=(0, 1),
    args=lambda: (randn(4, 6), randn(4, 6)),
    shapes="N H, N H",
)
def add_norm(fault: str) -> Layer:
    class AddNorm(Function):
        @staticmethod
        def forward(ctx: Any, x: Tensor, residual: Tensor) -> tuple[Tensor, Tensor]:
            ctx.set_materialize_grads(False)
            total = x + residual
            ctx.save_for_backward(total)
            return total * inverse_rms(total), total

        @staticmethod
        def backward(ctx: Any, dy: Tensor | None, dtotal: Tensor | None) -> Grads:
            if dy is None:
                return (None, None) if fault else (dtotal, dtotal)
            (total,) = ctx.saved_tensors
            r = inverse_rms(total)
            dx = r * (dy - total * r * r * (dy * total).mean(-1, keepdim=True))
            if dtotal is not None:
                dx = dx + dtotal
            return dx, dx

    return AddNorm
