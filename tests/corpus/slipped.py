"""Wrong gradients that allowances from whole tensors would pass, each beside a correct twin, and correct layers that
they would fail.

Model-written and model-labelled.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, bfloat16, float16, float32, float64

from tests.corpus.case import Case
from tests.corpus.forms import Scaled

CASES: list[Case] = []
ALL = slice(None)


def randn(*shape: int, dtype: torch.dtype = float64) -> Tensor:
    return torch.randn(shape).to(dtype).requires_grad_()


def add(name: str, layer: Callable[..., Any], where: Any, factor: float, args: Any, **shared: Any) -> None:
    """`layer` takes the function that spoils a gradient, then its arguments. `against=True` gives it the twin."""
    if shared.get("against") is True:
        shared["against"] = lambda *a: layer(lambda x: x, *a)
    for suffix, by in (("", factor), ("/fixed", 1.0)):
        spoil = partial(lambda by, x: Scaled.apply(x, where, by), by)
        CASES.append(Case(name + suffix, partial(layer, spoil), args, () if suffix else (0,), **shared))


def with_outlier() -> tuple[Tensor]:
    x = torch.randn(64, 64)
    x[:, 0] *= 1e4
    return (x.requires_grad_(),)


def logged(spoil: Any, x: Tensor) -> Tensor:
    x.detach().bfloat16()
    return spoil(x).sin()


def many_ties() -> tuple[Tensor]:
    x = torch.ones(24, 1000, dtype=float64)
    x[:, 5:7] = 0
    return (x.requires_grad_(),)


def leaking_max(x: Tensor) -> Tensor:
    leak = 0.1 * (x[:, 5] - x[:, 6])
    return x.max(-1).values + leak - leak.detach()


def leaky(slope_at_zero: float, x: Tensor) -> Tensor:
    slope = (x > 0) + 0.5 * (x < 0) + slope_at_zero * (x == 0)
    return (F.leaky_relu(x, 0.5).detach() + slope * (x - x.detach())).flatten()


def with_zeros() -> tuple[Tensor]:
    x = torch.randn(6, 8, dtype=float64)
    return ((x * (x > -0.3)).requires_grad_(),)


def translate(x: Tensor) -> Tensor:
    v, w = x.chunk(2, -1)
    angle = w.norm(dim=-1, keepdim=True)
    return v + (1 - angle.cos()) / angle**2 * torch.linalg.cross(w, v)


class ExactTranslate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        ctx.save_for_backward(x)
        return translate(x)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> Tensor:
        x = ctx.saved_tensors[0].detach().double().requires_grad_()
        with torch.enable_grad():
            return torch.autograd.grad(translate(x), x, dy.double())[0]


SMALL = torch.tensor([1.0] * 28 + [1e-3] * 4).bfloat16()

add(
    "loss/16-rows-zeroed",
    lambda spoil, x, t: F.cross_entropy(spoil(x), t),
    slice(-16, None),
    0,
    lambda: (randn(256, 256, dtype=bfloat16), torch.randint(256, (256,))),
    kind="half precision",
)
add(
    "loss/row-negated",
    lambda spoil, x, t: F.cross_entropy(spoil(x), t),
    -1,
    -1,
    lambda: (randn(256, 256, dtype=float16), torch.randint(256, (256,))),
    kind="half precision",
)
add(
    "leaky_relu/no-leak",
    lambda spoil, x: x.relu() + 0.01 * spoil(x).clamp(max=0),
    ALL,
    0,
    lambda: (randn(32, 32, dtype=bfloat16),),
    kind="small entries",
)
add(
    "gain/last-row-forgotten",
    lambda spoil, w, x: x * spoil(w.float().expand_as(x)),
    -1,
    0,
    lambda: (randn(32, dtype=bfloat16), randn(1025, 32, dtype=bfloat16)),
    against=True,
    kind="one term of a long sum",
)
add(
    "scaled_sine/small-columns",
    lambda spoil, x: spoil(x).sin() * SMALL,
    (ALL, slice(-4, None)),
    -1,
    lambda: (randn(32, 32, dtype=bfloat16),),
    against=True,
    kind="small entries",
)
add(
    "five_losses/fifth-negated",
    lambda spoil, x: (2 * x, *(x[i].square().mean() for i in range(4)), 1e-2 * spoil(x).square().mean()),
    ALL,
    -1,
    lambda: (randn(32, 32, dtype=bfloat16),),
    against=True,
    kind="many outputs",
)
add("square/beside-an-outlier", lambda spoil, x: spoil(x).square(), (ALL, 5), -1, with_outlier, kind="small entries")
add(
    "penalty/negated",
    lambda spoil, x: x[:16].square().sum() + 1e-6 * spoil(x)[16:].square().sum(),
    ALL,
    -1,
    lambda: (randn(32),),
    kind="small entries",
)
add(
    "adapter/zero-initialised",
    lambda spoil, a, b, x: x + x @ spoil(a) @ b,
    ALL,
    -1,
    lambda: (randn(4, 2), torch.zeros(2, 4, dtype=float64, requires_grad=True), randn(4, 4)),
    kind="zero at the example",
)
add("sine/unused-cast", logged, 0, 1.3, lambda: (randn(64, 64),), kind="precision")
add(
    "sine/narrow-weight",
    lambda spoil, x, w: spoil(x).sin() * w.float(),
    0,
    1.2,
    lambda: (randn(128, 128, dtype=float32), torch.randn(128).bfloat16()),
    kind="precision",
)
add(
    "sine/approx",
    lambda spoil, x: spoil(x).sin(),
    (3, 3),
    0,
    lambda: (randn(128, 128),),
    options={"approx": 1e-2},
    kind="approx",
)

CASES += [
    Case("row_max/leaks-beside-ties", leaking_max, many_ties, (0,), lambda x: x.amax(-1), kind="kink"),
    Case(
        "row_max/leaks-beside-ties/fixed", lambda x: x.max(-1).values, many_ties, (), lambda x: x.amax(-1), kind="kink"
    ),
    Case("leaky_relu/steep-at-zero", partial(leaky, 1.4), with_zeros, (0,), kind="kink"),
    Case("leaky_relu/steep-at-zero/fixed", partial(leaky, 0.7), with_zeros, kind="kink"),
    Case(
        "constant/small-slope",
        lambda x: 1 + 1e-6 * (x - x.detach()),
        lambda: (randn(6, 8, dtype=float32),),
        (0,),
        kind="small entries",
        why="Flat with a claimed slope: no verdict is right too, and a pass is not.",
    ),
    Case(
        "small_angle",
        ExactTranslate.apply,
        lambda: ((torch.randn(3, 6) * torch.tensor([1, 1, 1, 3e-4, 3e-4, 3e-4])).requires_grad_(),),
        kind="false alarm",
        why="The forward pass loses a small term to cancellation; the gradient is exact.",
    ),
    Case(
        "saturated_softmax",
        lambda x: x.softmax(-1),
        lambda: (torch.tensor([[0.0, 30.0, -5.0]], dtype=float64, requires_grad=True),),
        options={"jvp": True},
        kind="false alarm",
        why="Forward and reverse mode differ by 1e-17.",
    ),
    Case(
        "instance_norm_of_two",
        lambda x, w: F.instance_norm(x, weight=w, bias=w),
        lambda: (randn(1, 3, 2, dtype=bfloat16), randn(3, dtype=bfloat16)),
        kind="false alarm",
        why="dx is only the rounding of terms that cancel.",
    ),
]
