"""One layer in the forms that a checker may meet, and a way to spoil its gradient."""

from contextlib import contextmanager, nullcontext

import torch
from torch.utils._python_dispatch import _disable_current_modes

OPERATORS, KERNEL, ONE_DTYPE = FORMS = ("operators", "kernel", "one-dtype kernel")


@contextmanager
def unseen():
    """As inside a Triton or C++ kernel: no mode sees the operators."""
    with _disable_current_modes(), torch._C.DisableTorchFunction():
        yield


def in_form(plain, form, dtype=None):
    """`plain` as a fused kernel: it computes in float32 or wider, and rounds each result once."""
    hiding = nullcontext if form == OPERATORS else unseen

    def widened(args):
        return [
            x.detach().to(torch.promote_types(x.dtype, torch.float32)) if x.is_floating_point() else x for x in args
        ]

    def stored(results, likes):
        empty = [like.new_empty(result.shape) for result, like in zip(results, likes, strict=True)]
        with hiding():
            return [target.copy_(result) for target, result in zip(empty, results, strict=True)]

    class Fused(torch.autograd.Function):
        @staticmethod
        def forward(ctx, *args):
            if form == ONE_DTYPE and args[0].dtype != dtype:
                raise TypeError(f"only {dtype} is supported")
            ctx.save_for_backward(*args)
            with hiding():
                y = plain(*widened(args))
            return stored([y], args[:1])[0]

        @staticmethod
        def backward(ctx, dy):
            given = ctx.saved_tensors
            with hiding(), torch.enable_grad():
                args = [x.requires_grad_(x.is_floating_point()) for x in widened(given)]
                found = torch.autograd.grad(plain(*args), [x for x in args if x.requires_grad], *widened([dy]))
            gradients = iter(stored(found, [x for x in given if x.is_floating_point()]))
            return tuple(next(gradients) if x.is_floating_point() else None for x in given)

    return Fused.apply


class Scaled(torch.autograd.Function):
    """The identity, with the entries of its gradient at `where` times `factor`."""

    @staticmethod
    def forward(ctx, x, where, factor):
        ctx.where, ctx.factor = where, factor
        return x.clone()

    @staticmethod
    def backward(ctx, dy):
        dx = dy.clone(memory_format=torch.contiguous_format)
        dx[ctx.where] *= ctx.factor
        return dx, None, None


def spoiled(layer, where, factor):
    """The layer with those entries of its first gradient times `factor`."""
    return lambda x, *rest: layer(Scaled.apply(x, where, factor), *rest)
