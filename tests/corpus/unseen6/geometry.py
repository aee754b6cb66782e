"""Rotations and small matrices."""

import torch
from torch import float32, float64

from tests.corpus.unseen3.pairs import Witness, draw, sized
from tests.corpus.unseen6.pairs import fused, leaf, require


def turn(w, v):
    """Whether the rotation is tiny; if so w and tan(angle / 2)^2; if not |v| and the angle over |v|."""
    square = v.square().sum(-1)
    tiny = square < 1e-4 * w.square()
    safe_w, length = torch.where(tiny, w, 1), torch.where(tiny, 1, square).sqrt()
    sign = torch.where(w < 0, -1, 1)
    gain = 2 * torch.atan2(sign * length, sign * w) / length
    return tiny, safe_w, torch.where(tiny, square, 0) / safe_w.square(), length, gain


def rotation_vector(w, v):
    """The shorter rotation of the quaternion (w, v), which need not have unit length. It jumps where w is zero."""
    sized("N, N D", w, v)
    require(((w != 0) | (v != 0).any(-1)).all(), "the zero quaternion is no rotation")
    tiny, safe_w, r, _, gain = turn(w.double(), v.double())
    gain = torch.where(tiny, 2 / safe_w * (1 - r / 3 + r**2 / 5 - r**3 / 7), gain)
    return (gain[:, None] * v).to(v.dtype)


@fused(
    "rotation-vector/identity-slope-hard-coded",
    rotation_vector,
    args=lambda: draw(float32, (5,), (5, 3)),
    shapes="N, N D",
    against=False,
    wrong=(1,),
    kind="dormant: values (kornia #4237)",
    why="Where the vector part is zero its slope is taken as 2, which is right only if w is 1.",
    witness=Witness(lambda: (leaf([-1.0, 2.0]), leaf([[0.0] * 3] * 2))),
)
def _(faulty, dy, w, v):
    dy, w, v = dy.double(), w.double(), v.double()
    tiny, safe_w, r, length, gain = turn(w, v)
    norm, along = w.square() + v.square().sum(-1), (dy * v).sum(-1)
    bend = torch.where(tiny, 4 / safe_w**3 * (-1 / 3 + 2 * r / 5 - 3 * r**2 / 7), (2 * w / norm - gain) / length**2)
    gain = torch.where(tiny, 2 / safe_w * (1 - r / 3 + r**2 / 5 - r**3 / 7), gain)
    if faulty:
        gain = gain.masked_fill((v == 0).all(-1), 2)
    return -2 * along / norm, gain[:, None] * dy + (bend * along)[:, None] * v


def cell_volume(edges):
    """The determinant of three edge vectors."""
    require(edges.shape == (3, 3), "expected three edges in three dimensions")
    return (edges[0] * torch.linalg.cross(edges[1], edges[2])).sum()


@fused(
    "determinant/singular-gets-no-gradient",
    cell_volume,
    args=lambda: draw(float64, (3, 3)),
    shapes=None,
    wrong=(0,),
    kind="dormant: values (pytorch #104675 and #80761, cause inferred)",
    why="The gradient is the determinant times the inverse, and zero if there is no inverse; the cofactors are not.",
    witness=Witness(lambda: (leaf([[0.0, 1.0, 2.0], [0.0, 3.0, 1.0], [0.0, 2.0, 5.0]], float64),)),
)
def _(faulty, dy, edges):
    if faulty:
        inverse, singular = torch.linalg.inv_ex(edges)
        return (torch.where(singular != 0, 0, dy * cell_volume(edges) * inverse.T),)
    return (dy * torch.linalg.cross(edges.roll(-1, 0), edges.roll(-2, 0)),)


def unit_solve(a, b):
    """Solves with the strict upper triangle of `a` and a diagonal of ones."""
    sized("N N, N K", a, b)
    return torch.linalg.solve_triangular(a.triu(1) + torch.eye(len(a), dtype=a.dtype), b, upper=True)


@fused(
    "unit-triangular-solve/ignored-diagonal-trained",
    unit_solve,
    args=lambda: draw(float64, (4, 4), (4, 2)),
    shapes="N N, N K",
    wrong=(0,),
    kind="wrong mask (pytorch #196707, there in forward mode)",
    why="The diagonal, which the solve never reads, is given a gradient.",
    witness=Witness(),
)
def _(faulty, dy, a, b):
    db = torch.linalg.solve_triangular(a.T, dy, upper=False, unitriangular=True)
    return (-db @ unit_solve(a, b).T).triu(0 if faulty else 1), db
