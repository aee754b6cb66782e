"""An `autograd.Function` that, like most kernels, computes half precision in float32."""

import torch

EPS = 1e-6


def widened(x):
    return x.to(torch.promote_types(x.dtype, torch.float32))


class ScaleNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        r = (widened(x).square().mean(1, keepdim=True) + EPS).rsqrt()
        ctx.save_for_backward(x, weight, r)
        return (x * r * weight).to(x.dtype)

    @staticmethod
    def backward(ctx, dy):
        x, weight, r = ctx.saved_tensors
        xhat, g = x * r, widened(dy) * weight
        dx = r * (g - xhat * (g * xhat).mean(1, keepdim=True))
        return dx.to(x.dtype), (dy * xhat).sum(0).to(weight.dtype)
