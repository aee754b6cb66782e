"""Faults that the author's example does not show, each beside a twin without it. The labels are model-labelled.

Each backward pass takes `wrong`, which says whether to include the fault. The correct branches are written as
authors write them, with no more care for rounding than is usual.
"""

import functools
import math

import torch
import torch.nn.functional as F
from torch import bfloat16, float16, float32, float64

from tests.corpus.case import Case

CASES = []


def function(forward, backward, named=False):
    """A layer that computes half-precision arguments in float32. `backward` takes the cotangent, then the arguments.

    If it is `named`, its arguments have the names of those of `forward`.
    """

    def widened(args):
        return [x.float() if getattr(x, "dtype", None) in (float16, bfloat16) else x for x in args]

    class Layer(torch.autograd.Function):
        @staticmethod
        def forward(ctx, *args):
            ctx.others = {k: x for k, x in enumerate(args) if not torch.is_tensor(x)}
            ctx.save_for_backward(*(x if torch.is_tensor(x) else None for x in args))
            return forward(*widened(args)).to(args[0].dtype)

        @staticmethod
        def backward(ctx, dy):
            return backward(*widened([dy, *(ctx.others.get(k, x) for k, x in enumerate(ctx.saved_tensors))]))

    return functools.wraps(forward)(lambda *args: Layer.apply(*args)) if named else Layer.apply


def randn(*shape, dtype=float64):
    return torch.randn(shape, dtype=dtype, requires_grad=True)


def pair(forward, args, shapes=None, wrong=(0,), plain=False):
    def register(backward):
        name = backward.__name__.replace("_", "-")
        shared = {"args": args, "shapes": shapes, "against": forward if plain else None, "why": backward.__doc__}
        for suffix, faulty in (("", True), ("/fixed", False)):
            layer = function(forward, lambda *tensors, faulty=faulty: backward(faulty, *tensors))
            CASES.append(Case(name + suffix, layer, wrong=wrong if faulty else (), **shared))

    return register


@pair(lambda x: x.amax(1), lambda: (randn(4, 6),), "N H")
def tied_maxima(wrong, dy, x):
    """Each tied maximum gets the whole gradient."""
    top = (x == x.amax(1, keepdim=True)).to(x.dtype)
    return dy[:, None] * top / (1 if wrong else top.sum(1, keepdim=True))


@pair(lambda a, b: torch.maximum(a, b), lambda: (randn(4, 6), randn(4, 6)), "N H, N H", wrong=(0, 1))
def equal_operands(wrong, dy, a, b):
    """Where the operands are equal, both get the gradient."""
    return dy * (a >= b), dy * ((a <= b) if wrong else (a < b))


@pair(lambda a, b: (a - b).norm(dim=1), lambda: (randn(4, 3), randn(4, 3)), "N H, N H", wrong=(0, 1))
def zero_distance(wrong, dy, a, b):
    """The gradient is 0/0 where two points coincide."""
    length = (a - b).norm(dim=1, keepdim=True)
    g = dy[:, None] * (a - b) / (length if wrong else length.where(length > 0, 1))
    return g, -g


@pair(F.relu6, lambda: (randn(4, 6, dtype=float32),), "N H")
def upper_clamp(wrong, dy, x):
    """The gradient is not stopped above 6."""
    return dy * ((x > 0) if wrong else (x > 0) & (x < 6))


@pair(F.hardswish, lambda: (randn(3, 4, dtype=float32),), plain=True)
def narrow_window(wrong, dy, x):
    """The quadratic piece is taken to end at 2.9."""
    return dy * torch.where(x <= -3, 0, torch.where(x < (2.9 if wrong else 3), x / 3 + 0.5, 1))


@pair(lambda x: x.logsumexp(1), lambda: (randn(4, 6),), "N H")
def unshifted_softmax(wrong, dy, x):
    """The backward pass does not subtract the maximum, so float64 overflows past 709."""
    return dy[:, None] * (x.exp() / x.exp().sum(1, keepdim=True) if wrong else x.softmax(1))


@pair(lambda x: x.logsumexp(1), lambda: (randn(4, 6, dtype=float32),), "N H")
def maximum_from_zero(wrong, dy, x):
    """The running maximum starts at 0, so a row far below it gives 0/0."""
    top = x.amax(1, keepdim=True)
    weights = (x - (top.clamp(min=0) if wrong else top)).exp()
    return dy[:, None] * weights / weights.sum(1, keepdim=True)


@pair(lambda x: x.sum(1), lambda: (randn(4, 8, dtype=bfloat16),), "N H")
def index_in_a_byte(wrong, dy, x):
    """The row number wraps at 256."""
    return dy[torch.arange(len(x)) % (256 if wrong else len(x))][:, None].expand(x.shape)


@pair(lambda x: x.cumsum(0), lambda: (randn(8, 3, dtype=float32),), "T H")
def carry_lost(wrong, dy, x):
    """Nothing is carried between chunks of 1024 steps."""
    return torch.cat([chunk.flip(0).cumsum(0).flip(0) for chunk in dy.split(1024 if wrong else len(dy))])


@pair(torch.tanh, lambda: (randn(4, 8, dtype=float16),), "N H")
def grid_too_small(wrong, dy, x):
    """The launch covers at most 8192 entries."""
    covered = torch.arange(x.numel()).view(x.shape) < (8192 if wrong else x.numel())
    return dy * (1 - x.tanh() ** 2) * covered


@pair(lambda a, b: a @ b, lambda: (randn(8, 4), randn(4, 6)), "N K, K M", plain=True)
def corner_tile(wrong, dy, a, b):
    """The tile past 32 rows and 32 columns at once is skipped."""
    da = dy @ b.T
    if wrong:
        da[32:, 32:] = 0
    return da, a.T @ dy


@pair(lambda x, scale: x * scale[:, None], lambda: (randn(4, 6), randn(4)), "N H, N")
def axis_guessed_from_its_length(wrong, dy, x, scale):
    """The scale is matched to the last axis whenever its length fits."""
    return dy * (scale if wrong and len(scale) == x.shape[1] else scale[:, None]), (dy * x).sum(1)


@pair(lambda x: x.mean(1), lambda: (randn(4, 8, dtype=float32),), "N H")
def padded_count(wrong, dy, x):
    """The mean is over the block, which is the next power of two."""
    return dy[:, None].expand(x.shape) / (2 ** math.ceil(math.log2(x.shape[1])) if wrong else x.shape[1])


@pair(torch.sin, lambda: (randn(2, 6),), "N H")
def full_last_block(wrong, dy, x):
    """The last block is taken to hold `H % 128` entries, which is none when it is full."""
    end = x.shape[1] - 128 * (wrong and x.shape[1] % 128 == 0)
    return dy * x.cos() * (torch.arange(x.shape[1]) < end)


@pair(
    lambda x, w: F.prelu(x, w), lambda: (randn(4, 5), torch.full((5,), 0.25, dtype=float64).requires_grad_()), "N C, C"
)
def sign_from_the_output(wrong, dy, x, w):
    """The branch is read off the output, whose sign a negative slope turns."""
    positive = (F.prelu(x, w) if wrong else x) > 0
    return dy * torch.where(positive, 1, w), (dy * x * (x <= 0)).sum(0)


@pair(lambda x, g: x * g, lambda: (randn(4, 5), randn(5)), "N H, H", wrong=(1,))
def input_from_the_output(wrong, dy, x, g):
    """To save memory the input is recovered by division, which fails for a zero weight."""
    return dy * g, (dy * (x * g / (g + 1e-30) if wrong else x)).sum(0)


@pair(lambda x: F.normalize(x, dim=1, eps=1e-4), lambda: (randn(4, 6),), "N H", plain=True)
def clamped_norm(wrong, dy, x):
    """The projection is applied also where the norm is clamped."""
    length = x.norm(dim=1, keepdim=True)
    y = x / length.clamp(min=1e-4)
    return (dy - y * (dy * y).sum(1, keepdim=True) * (wrong | (length >= 1e-4))) / length.clamp(min=1e-4)


@pair(lambda x: (1 + x * x).sqrt(), lambda: (randn(4, 6, dtype=float16),), "N H")
def square_in_half(wrong, dy, x):
    """The square is taken in float16, where it overflows past 256."""
    return dy * x / (1 + ((x * x).half() if wrong else x * x)).sqrt()


@pair(lambda p: -torch.xlogy(p, p + 1e-3).sum(1), lambda: (torch.rand(4, 5, dtype=float64).requires_grad_(),), "N C")
def positive_domain(wrong, dy, p):
    """A shortcut that holds only below 1. The layer is NaN for negative values."""
    return -dy[:, None] * ((p + 1e-3).log().clamp(max=0.01 if wrong else math.inf) + p / (p + 1e-3))


@pair(
    lambda x, t: F.cross_entropy(x, t, ignore_index=-1, reduction="sum"),
    lambda: (randn(6, 5), torch.tensor([0, 4, 2, 1, 3, -1])),
    "N C, N",
)
def sentinel_not_last(wrong, dy, x, t):
    """Padding is taken to come only at the end."""
    real = torch.arange(len(t)) < (t >= 0).sum() if wrong else t >= 0
    return dy * (x.softmax(1) - F.one_hot(t.clamp(min=0), x.shape[1])) * real[:, None], None


@pair(lambda x, order: x[order], lambda: (randn(6, 3), torch.arange(6).flip(0)), "N H, N")
def permutation_not_inverted(wrong, dy, x, order):
    """The permutation is applied again, which undoes only one that is its own inverse."""
    return dy[order if wrong else order.argsort()], None


@pair(
    lambda x, keep: (x * keep).sum(1) / keep.sum(1).clamp(min=1),
    lambda: (randn(4, 6), torch.rand(4, 6) < 2),
    "N H, N H",
)
def empty_row(wrong, dy, x, keep):
    """A row with nothing kept gives 0/0."""
    return dy[:, None] * keep / keep.sum(1, keepdim=True).clamp(min=0 if wrong else 1), None


@pair(lambda x, tau: (x / tau.exp()).softmax(1), lambda: (randn(4, 6), torch.zeros((), dtype=float64)), "N H")
def temperature_of_one(wrong, dy, x, tau):
    """The temperature is left out, and the example's is 1."""
    p = (x / tau.exp()).softmax(1)
    return p * (dy - (p * dy).sum(1, keepdim=True)) / (1 if wrong else tau.exp()), None


@pair(lambda x: x.var(1, correction=0), lambda: (randn(4, 16, dtype=float32),), "N H", plain=True)
def mean_in_half(wrong, dy, x):
    """The mean is kept in float16 if it is large."""
    mean = x.mean(1, keepdim=True)
    return 2 * dy[:, None] * (x - (mean.where(mean.abs() < 100, mean.half().float()) if wrong else mean)) / x.shape[1]
