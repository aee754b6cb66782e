"""Layers with a backward pass of the test's choosing."""

import torch

from tests.corpus.verdicts import result_of

F64, F32, F16, BF16 = DTYPES = (torch.float64, torch.float32, torch.float16, torch.bfloat16)


def custom(forward, backward):
    """An `autograd.Function` whose `backward` takes the cotangents and then the arguments."""

    class Custom(torch.autograd.Function):
        @staticmethod
        def forward(ctx, *args):
            ctx.save_for_backward(*args)
            return forward(*args)

        @staticmethod
        def backward(ctx, *cotangents):
            return backward(*cotangents, *ctx.saved_tensors)

    return Custom.apply


def pointwise(value, slope):
    return custom(value, lambda dy, x: dy * slope(x).to(dy.dtype))


def scaled(layer, factor):
    """The layer with its first gradient times `factor`."""
    spoil = custom(torch.clone, lambda dy, _: dy * factor)
    return lambda x, *rest: layer(spoil(x), *rest)


def randn(*shape, dtype=F64, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed), dtype=F64).to(dtype)


def verdict(layer, *args, **options):
    return result_of(layer, *args, **options).verdict
