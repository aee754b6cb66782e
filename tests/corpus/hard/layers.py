"""The correct layers of the hard cases, and their arguments."""

import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.autograd import Function

F64, F32, BF16, F16 = torch.float64, torch.float32, torch.bfloat16, torch.float16
EPS = 1e-5


def randn(*shape: int) -> Tensor:
    return torch.randn(*shape, dtype=F64)


def rand(*shape: int) -> Tensor:
    return torch.rand(*shape, dtype=F64)


def leaves(*tensors: Tensor, dtype: torch.dtype = F64) -> tuple[Tensor, ...]:
    return tuple(t.to(dtype).requires_grad_() for t in tensors)


def only(dtype: torch.dtype, kernel: Callable[..., Any]) -> Callable[..., Any]:
    """The kernel, compiled for one dtype alone."""

    def call(*tensors: Tensor) -> Any:
        if any(t.dtype != dtype for t in tensors):
            raise TypeError(f"this kernel supports only {dtype}")
        return kernel(*tensors)

    return call


def widen(t: Tensor) -> Tensor:
    """Half-precision kernels compute in float32."""
    return t.to(torch.promote_types(t.dtype, F32))


def pointwise(value: Callable[[Tensor], Tensor], slope: Callable[[Tensor], Tensor]) -> Callable[[Tensor], Tensor]:
    """An elementwise layer with a hand-written derivative."""

    class Pointwise(Function):
        @staticmethod
        def forward(ctx: Any, x: Tensor) -> Tensor:
            ctx.save_for_backward(x)
            return value(widen(x)).to(x.dtype)

        @staticmethod
        def backward(ctx: Any, dy: Tensor) -> Tensor:
            (x,) = ctx.saved_tensors
            return (widen(dy) * slope(widen(x))).to(x.dtype)

    return Pointwise.apply


def gelu_slope(x: Tensor) -> Tensor:
    return 0.5 * torch.erfc(-x / math.sqrt(2)) + x * torch.exp(-x * x / 2) / math.sqrt(2 * math.pi)


def silu_slope(x: Tensor) -> Tensor:
    return torch.sigmoid(x) * (1 + x * torch.sigmoid(-x))


class RowMax(Function):
    """The whole gradient goes to the first of the largest entries."""

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        ctx.index, ctx.shape = x.argmax(-1, keepdim=True), x.shape
        return x.gather(-1, ctx.index).squeeze(-1)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> Tensor:
        return dy.new_zeros(ctx.shape).scatter(-1, ctx.index, dy.unsqueeze(-1))


class Sort(Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        values, ctx.index = x.sort(dim=-1, stable=True)
        return values

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> Tensor:
        return dy.new_zeros(dy.shape).scatter(-1, ctx.index, dy)


class Standardize(Function):
    """Batch norm along `dim=0`, layer norm along `dim=1`; gamma and beta are per column."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, gamma: Tensor, beta: Tensor, dim: int) -> Tensor:
        centred = widen(x) - widen(x).mean(dim, keepdim=True)
        rstd = (centred.square().mean(dim, keepdim=True) + EPS).rsqrt()
        xhat = centred * rstd
        ctx.save_for_backward(xhat, rstd, gamma)
        ctx.dim = dim
        return (xhat * gamma + beta).to(x.dtype)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor, Tensor, Tensor, None]:
        xhat, rstd, gamma = ctx.saved_tensors
        g = widen(dy) * gamma
        along = (g * xhat).mean(ctx.dim, keepdim=True)
        dx = rstd * (g - g.mean(ctx.dim, keepdim=True) - xhat * along)
        return dx.to(dy.dtype), (dy * xhat).sum(0).to(dy.dtype), dy.sum(0), None


def batch_norm(x: Tensor, gamma: Tensor, beta: Tensor) -> Tensor:
    return Standardize.apply(x, gamma, beta, 0)


def layer_norm(x: Tensor, gamma: Tensor, beta: Tensor) -> Tensor:
    return Standardize.apply(x, gamma, beta, 1)


def plain_batch_norm(x: Tensor, gamma: Tensor, beta: Tensor) -> Tensor:
    return (x - x.mean(0)) / (x.var(0, correction=0) + EPS).sqrt() * gamma + beta


def plain_layer_norm(x: Tensor, gamma: Tensor, beta: Tensor) -> Tensor:
    return F.layer_norm(x, x.shape[-1:], gamma, beta, EPS)


class UnitLength(Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        length = x.norm(dim=-1, keepdim=True)
        ctx.save_for_backward(x / length, length)
        return x / length

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> Tensor:
        y, length = ctx.saved_tensors
        return (dy - y * (dy * y).sum(-1, keepdim=True)) / length


class Softmax(Function):
    """The backward reads the output as it was stored, in the dtype of the input."""

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        y = widen(x).softmax(-1).to(x.dtype)
        ctx.save_for_backward(y)
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> Tensor:
        y, g = widen(ctx.saved_tensors[0]), widen(dy)
        return (y * (g - (g * y).sum(-1, keepdim=True))).to(dy.dtype)


class Solve(Function):
    @staticmethod
    def forward(ctx: Any, a: Tensor, b: Tensor) -> Tensor:
        x = torch.linalg.solve(a, b)
        ctx.save_for_backward(a, x)
        return x

    @staticmethod
    def backward(ctx: Any, dx: Tensor) -> tuple[Tensor, Tensor]:
        a, x = ctx.saved_tensors
        db = torch.linalg.solve(a.T, dx)
        return -torch.outer(db, x), db


def ill_conditioned_system() -> tuple[Tensor, ...]:
    u, v = torch.linalg.qr(randn(5, 5)).Q, torch.linalg.qr(randn(5, 5)).Q
    return leaves(u * torch.logspace(0, -8, 5, dtype=F64) @ v.T, randn(5))


class RMSNorm(Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor) -> Tensor:
        rstd = (widen(x).square().mean(-1, keepdim=True) + EPS).rsqrt()
        ctx.save_for_backward(x, weight, rstd)
        return (x * rstd * weight).to(x.dtype)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor, Tensor]:
        x, weight, rstd = ctx.saved_tensors
        xhat, g = x * rstd, widen(dy) * weight
        dx = rstd * (g - xhat * (g * xhat).mean(-1, keepdim=True))
        return dx.to(x.dtype), (dy * xhat).sum(0).to(x.dtype)


def plain_rms_norm(x: Tensor, weight: Tensor) -> Tensor:
    return x * (x.square().mean(-1, keepdim=True) + EPS).rsqrt() * weight


class FlashAttention(Function):
    """Accumulates in float32 and rounds every matrix-product operand to the input dtype."""

    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        scores = widen(q) @ widen(k).T / math.sqrt(q.shape[-1])
        weights = (scores - scores.amax(-1, keepdim=True)).exp()
        total = weights.sum(-1, keepdim=True)
        out = (widen(weights.to(q.dtype)) @ widen(v) / total).to(q.dtype)
        ctx.save_for_backward(q, k, v, out, scores.logsumexp(-1, keepdim=True))
        return out

    @staticmethod
    def backward(ctx: Any, dout: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        q, k, v, out, lse = map(widen, ctx.saved_tensors)
        dtype, g, scale = dout.dtype, widen(dout), 1 / math.sqrt(q.shape[-1])
        p = (q @ k.T * scale - lse).exp()
        ds = widen((p * (g @ v.T - (g * out).sum(-1, keepdim=True))).to(dtype))
        dv = widen(p.to(dtype)).T @ g
        return (ds @ k * scale).to(dtype), (ds.T @ q * scale).to(dtype), dv.to(dtype)


def plain_attention(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    return (q @ k.T / math.sqrt(q.shape[-1])).softmax(-1) @ v


class SinglePrecisionLogSumExp(Function):
    """Takes and returns any dtype, but computes in float32."""

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        ctx.save_for_backward(x)
        return x.float().logsumexp(-1).to(x.dtype)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> Tensor:
        (x,) = ctx.saved_tensors
        return (dy.float().unsqueeze(-1) * x.float().softmax(-1)).to(x.dtype)


class Equilibrium(Function):
    """Iterates z = tanh(w z + x) until a step is below 1e-7; differentiates the fixed point."""

    @staticmethod
    def forward(ctx: Any, w: Tensor, x: Tensor) -> Tensor:
        z = torch.zeros_like(x)
        for _ in range(500):
            z, last = torch.tanh(w @ z + x), z
            if (z - last).abs().max() < 1e-7:
                break
        ctx.save_for_backward(w, z)
        return z

    @staticmethod
    def backward(ctx: Any, dz: Tensor) -> tuple[Tensor, Tensor]:
        w, z = ctx.saved_tensors
        slope = 1 - z * z
        dx = slope * torch.linalg.solve(torch.eye(len(z), dtype=z.dtype) - w.T * slope, dz)
        return torch.outer(dx, z), dx


def contraction() -> tuple[Tensor, ...]:
    return leaves(0.8 * torch.linalg.qr(randn(6, 6)).Q, 0.5 * randn(6))


class Dropout(Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, p: float) -> Tensor:
        ctx.mask = (torch.rand(x.shape) >= p).to(x.dtype) / (1 - p)
        return x * ctx.mask

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor, None]:
        return dy * ctx.mask, None


class RunningScale(nn.Module):
    """Divides by the running magnitude of earlier batches, then folds this batch into it."""

    magnitude: Tensor

    def __init__(self, width: int) -> None:
        super().__init__()
        self.gain = nn.Parameter(torch.linspace(0.5, 1.5, width, dtype=F64))
        self.register_buffer("magnitude", torch.ones(width, dtype=F64))

    def forward(self, x: Tensor) -> Tensor:
        y = self.gain * x / self.magnitude.clone()
        if self.training:
            self.magnitude.lerp_(x.detach().abs().mean(0), 0.01)
        return y


class Lookup(Function):
    """Scaled rows of a table, plus an optional bias."""

    @staticmethod
    def forward(ctx: Any, table: Tensor, index: Tensor, bias: Tensor | None, scale: int) -> Tensor:
        ctx.index, ctx.shape, ctx.scale, ctx.biased = index, table.shape, scale, bias is not None
        return scale * table[index] + (0 if bias is None else bias)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor, None, Tensor | None, None]:
        dtable = dy.new_zeros(ctx.shape).index_add(0, ctx.index, ctx.scale * dy)
        return dtable, None, dy.sum(0) if ctx.biased else None, None


class TopK(Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, k: int) -> tuple[Tensor, Tensor]:
        values, index = x.topk(k)
        ctx.mark_non_differentiable(index)
        ctx.save_for_backward(index)
        ctx.shape = x.shape
        return values, index

    @staticmethod
    def backward(ctx: Any, dvalues: Tensor, _: Tensor) -> tuple[Tensor, None]:
        return dvalues.new_zeros(ctx.shape).scatter(-1, ctx.saved_tensors[0], dvalues), None


class Linear(Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, w: Tensor) -> Tensor:
        ctx.save_for_backward(x, w)
        return x @ w.T

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor, Tensor]:
        x, w = ctx.saved_tensors
        return dy @ w, dy.T @ x


class ModulusTimes(Function):
    """z |z|, which is not holomorphic."""

    @staticmethod
    def forward(ctx: Any, z: Tensor) -> Tensor:
        ctx.save_for_backward(z)
        return z * z.abs()

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> Tensor:
        (z,) = ctx.saved_tensors
        return dy * z.abs() + z.sgn() * (dy.conj() * z).real


def norm_args(x: Tensor, dtype: torch.dtype = F64) -> tuple[Tensor, ...]:
    return leaves(x, 1 + 0.3 * randn(x.shape[1]), randn(x.shape[1]), dtype=dtype)
