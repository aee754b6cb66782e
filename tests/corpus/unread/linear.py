"""A low-rank adapter, a linear solve and an embedding."""

import math

import torch
import torch.nn.functional as F
from torch import float32, float64
from torch.autograd import Function

from tests.corpus.unread.pairs import pair
from tests.corpus.unseen3.pairs import draw


@pair(
    "lora-linear/input-path-unscaled",
    lambda x, weight, down, up, scale: x @ weight.T + scale * (x @ down.T @ up.T),
    against=True,
    args=lambda: (*draw(float32, (2, 3, 6), (5, 6), (2, 6), (5, 2)), 0.5),
    shapes="B T I, O I, R I, O R",
    wrong=(0,),
    kind="missing factor",
    why="The adapter's share of the input gradient is added without its scale.",
)
def _(faulty):
    class LoraLinear(Function):
        @staticmethod
        def forward(ctx, x, weight, down, up, scale):
            rows = x.reshape(-1, x.size(-1))
            low = rows @ down.t()
            ctx.save_for_backward(rows, low, weight, down, up)
            ctx.scale = scale
            return F.linear(x, weight) + scale * (low @ up.t()).view(*x.shape[:-1], -1)

        @staticmethod
        def backward(ctx, grad):
            rows, low, weight, down, up = ctx.saved_tensors
            dy = grad.reshape(-1, grad.size(-1))
            dlow = dy @ up
            dx = torch.mm(dy, weight).addmm_(dlow, down, alpha=1 if faulty else ctx.scale)
            dweight = dy.t() @ rows if ctx.needs_input_grad[1] else None
            ddown, dup = (ctx.scale * dlow).t() @ rows, (ctx.scale * dy).t() @ low
            return dx.view(*grad.shape[:-1], -1), dweight, ddown, dup, None

    return LoraLinear


def system():
    matrix = 0.3 * torch.randn(4, 4, dtype=float64) + 3 * torch.eye(4)
    return matrix.requires_grad_(), *draw(float64, (4, 2))


@pair(
    "linear-solve/taken-for-symmetric",
    torch.linalg.solve,
    args=system,
    shapes="N N, N K",
    wrong=(0, 1),
    kind="transpose",
    why="The adjoint system is solved with the matrix instead of its transpose.",
)
def _(faulty):
    class Solve(Function):
        @staticmethod
        def forward(ctx, matrix, rhs):
            lu, pivots = torch.linalg.lu_factor(matrix)
            solution = torch.linalg.lu_solve(lu, pivots, rhs)
            ctx.save_for_backward(lu, pivots, solution)
            return solution

        @staticmethod
        def backward(ctx, grad):
            lu, pivots, solution = ctx.saved_tensors
            drhs = torch.linalg.lu_solve(lu, pivots, grad, adjoint=not faulty)
            return -drhs @ solution.mT, drhs

    return Solve


@pair(
    "scaled-embedding/repeats-overwritten",
    lambda table, ids: F.embedding(ids, table) * math.sqrt(table.shape[1]),
    args=lambda: (*draw(float32, (10, 4)), torch.randperm(10)[:6].view(2, 3)),
    shapes="V H, B T",
    wrong=(0,),
    kind="dormant: index values",
    why="An indexed += keeps one contribution of a repeated id.",
    witness=lambda: (*draw(float32, (10, 4)), torch.tensor([[1, 4, 1], [7, 4, 0]])),
)
def _(faulty):
    class ScaledEmbedding(Function):
        @staticmethod
        def forward(ctx, table, ids):
            ctx.save_for_backward(ids)
            ctx.rows, width = table.shape
            return table.index_select(0, ids.flatten()).view(*ids.shape, width) * math.sqrt(width)

        @staticmethod
        def backward(ctx, grad):
            (ids,), width = ctx.saved_tensors, grad.shape[-1]
            dtable, drows = grad.new_zeros(ctx.rows, width), grad.reshape(-1, width) * math.sqrt(width)
            if faulty:
                dtable[ids.flatten()] += drows
            else:
                dtable.index_add_(0, ids.flatten(), drows)
            return dtable, None

    return ScaledEmbedding
