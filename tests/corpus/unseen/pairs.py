"""Building and registering a faulty layer and its twin."""

import torch
from torch import float64
from torch.autograd import Function

from tests.corpus.case import Case

CASES: list[Case] = []
FORWARDS = {}
"""Each case's forward code, by name: plain PyTorch, so autograd can confirm the label."""


def pair(name, *, wrong, why, **shared):
    """Register "<layer>/<fault>" and its twin. The factory takes `faulty` and returns a forward and a backward."""

    def register(factory):
        title = name.partition("/")[0].title().replace("-", "")
        CASES.append(Case(name, kernel(title, *factory(True)), wrong=wrong, why=why, **shared))
        CASES.append(Case(f"{name}/fixed", kernel(title, *factory(False)), why="The fault is removed.", **shared))
        FORWARDS[name] = FORWARDS[f"{name}/fixed"] = factory(False)[0]
        return factory

    return register


def kernel(title, forward, backward):
    """A Function that saves its arguments and, like a GPU kernel, computes half precision in float32.

    `backward` takes the cotangents, then the arguments, and returns one entry per argument.
    """

    def widen(tensors):
        return [t.float() if t.dtype in (torch.float16, torch.bfloat16) else t for t in tensors]

    def run_forward(ctx, *args):
        ctx.save_for_backward(*args)
        out = forward(*widen(args))
        return tuple(y.to(args[0].dtype) for y in out) if isinstance(out, tuple) else out.to(args[0].dtype)

    def run_backward(ctx, *cotangents):
        args = ctx.saved_tensors
        grads = backward(*widen(cotangents), *widen(args))
        return tuple(None if g is None else g.to(x.dtype) for g, x in zip(grads, args, strict=True))

    methods = {"forward": staticmethod(run_forward), "backward": staticmethod(run_backward)}
    return type(title, (Function,), methods).apply


def randn(*shape, dtype=float64, scale=1.0):
    return (scale * torch.randn(shape, dtype=dtype)).requires_grad_()


def full(value, *shape, dtype=float64):
    return torch.full(shape, value, dtype=dtype, requires_grad=True)


def sigmoid_slope(x):
    return x.sigmoid() * (-x).sigmoid()


def tanh_slope(x):
    return 4 * sigmoid_slope(2 * x)


def softplus(x):
    return torch.logaddexp(x, torch.zeros_like(x))
