"""Traces, products and maxima."""

import torch
from torch import float16, float32, float64

from tests.corpus.unseen.pairs import full
from tests.corpus.unseen3.calls import second_order, summed
from tests.corpus.unseen3.pairs import Witness, draw, pair, require, sized
from tests.corpus.unseen3.sequences import scan_back


def trace(x):
    sized("M N", x)
    return x.diagonal().sum()


@pair(
    "trace/diagonal-wraps",
    trace,
    args=lambda: draw(float64, (4, 4)),
    shapes="M N",
    wrong=(0,),
    kind="dormant: size (pytorch #171704)",
    why="It steps through the flat gradient by N + 1 to the very end, which leaves the diagonal of a tall matrix.",
    witness=Witness(lambda: draw(float64, (5, 3))),
)
def _(faulty, dy, x):
    step = x.shape[1] + 1
    flat = x.new_zeros(x.numel())
    flat[: None if faulty else min(x.shape) * step : step] = dy
    return (flat.view(x.shape),)


def product_before(x):
    return torch.cat([torch.ones_like(x[..., :1]), x[..., :-1]], -1).cumprod(-1)


def product(x):
    sized("N", x)
    return x.prod()


@pair(
    "prod/two-zeros-shortcut",
    product,
    args=lambda: draw(float64, (5,)),
    shapes="N",
    order=2,
    wrong=(0,),
    kind="dormant: values, second order (pytorch #106789)",
    why="With two zeros it returns a constant zero: the right gradient, whose own derivative is not zero.",
    witness=Witness(lambda: (torch.tensor([1.5, 0, -2, 0, 0.5], dtype=float64, requires_grad=True),), second_order),
)
def _(faulty, dy, x):
    if faulty and (x == 0).sum() > 1:
        return (torch.zeros_like(x),)
    return (dy * product_before(x) * product_before(x.flip(0)).flip(0),)


def running_product(x):
    sized("B T", x)
    return x.cumprod(1)


@pair(
    "cumprod/divides-by-input",
    running_product,
    args=lambda: draw(float32, (3, 6)),
    shapes="B T",
    wrong=(0,),
    kind="dormant: values (burn #3864)",
    why="Each factor is removed from the products by division, which gives NaN at a zero.",
    witness=Witness(lambda: (torch.tensor([[1.5, -2, 0, 0.5]], requires_grad=True),)),
)
def _(faulty, dy, x):
    if faulty:
        return ((dy * x.cumprod(1)).flip(1).cumsum(1).flip(1) / x,)
    return (product_before(x) * scan_back(x, dy),)


def maximum(x):
    require(x.numel() > 0, "an empty tensor has no maximum")
    return x.amax()


@pair(
    "max/ties-counted-in-float16",
    maximum,
    stateful=True,
    args=lambda: draw(float16, (8, 16)),
    shapes="M N",
    wrong=(0,),
    kind="dormant: size and values (tinygrad #15363)",
    why="Ties are counted in the input's dtype; past float16's range the count is inf and the whole gradient zero.",
    witness=Witness(lambda: (full(1.0, 260, 260, dtype=float16),), summed),
)
def _(faulty):
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return maximum(x)

    def backward(ctx, dy):
        (x,) = ctx.saved_tensors
        ties = (x == x.amax()).to(x.dtype if faulty else torch.promote_types(x.dtype, float32))
        return ties * dy / ties.sum()

    return forward, backward
