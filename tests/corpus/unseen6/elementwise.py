"""Functions of one entry at a time."""

import torch
from torch import float32, float64

from tests.corpus.unseen3.pairs import Witness, draw, sized
from tests.corpus.unseen5.pairs import uniform
from tests.corpus.unseen6.pairs import fused, leaf, require


def x_log_y(x, y):
    sized("N C, N C", x, y)
    require((y > 0).all(), "y must be positive")
    return x * y.log()


@fused(
    "xlogy/zero-weight-gets-no-gradient",
    x_log_y,
    args=lambda: (uniform(float64, (4, 5), 0, 1), uniform(float64, (4, 5), 0.1, 2)),
    shapes="N C, N C",
    wrong=(0,),
    kind="dormant: values (pytorch #80770)",
    why="The guard for 0 * log(0) clears the slope wherever x is zero, even where log(y) is finite.",
    witness=Witness(lambda: (leaf([[0.0, 0.5]], float64), leaf([[2.0, 3.0]], float64))),
)
def _(faulty, dy, x, y):
    slope = y.log().masked_fill(x == 0, 0) if faulty else y.log()
    return dy * slope, dy * x / y


def ldexp(x, exponent):
    sized("N C, N C", x, exponent)
    return x * exponent.to(x.dtype).exp2()


@fused(
    "ldexp/power-taken-in-integers",
    ldexp,
    args=lambda: (*draw(float32, (4, 5)), torch.randint(0, 5, (4, 5))),
    shapes="N C, N C",
    wrong=(0,),
    kind="dormant: values (pytorch #187460)",
    why="The backward pass raises two to the exponent in integers, which gives zero for a negative exponent.",
    witness=Witness(lambda: (*draw(float32, (4, 5)), torch.randint(-4, 0, (4, 5)))),
)
def _(faulty, dy, x, exponent):
    return dy * (2**exponent if faulty else exponent.to(x.dtype).exp2()), None


def split_at(x, limit):
    """The angle where it is small, and where it is not, with a harmless value elsewhere."""
    angle = torch.pi * x.double()
    small = angle.abs() < limit
    return small, torch.where(small, angle, 0), torch.where(small, 1, angle)


def sinc(x):
    sized("N T", x)
    small, near, far = split_at(x, 0.01)
    return torch.where(small, 1 - near**2 / 6 + near**4 / 120 - near**6 / 5040, far.sin() / far).to(x.dtype)


@fused(
    "sinc/zero-over-zero",
    sinc,
    args=lambda: draw(float32, (3, 9)),
    shapes="N T",
    against=False,
    wrong=(0,),
    kind="dormant: values (pytorch #56760)",
    why="The quotient rule is used at the centre of the window too, where it gives NaN for a slope of zero.",
    witness=Witness(lambda: (leaf([[-0.5, 0.0, 0.5]]),)),
)
def _(faulty, dy, x):
    small, near, far = split_at(x, 0 if faulty else 0.01)
    slope = torch.where(small, -near / 3 + near**3 / 30 - near**5 / 840, (far.cos() - far.sin() / far) / far)
    return (dy * (torch.pi * slope).to(dy.dtype),)
