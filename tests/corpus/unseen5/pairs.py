"""This set's registry."""

import torch

from tests.corpus.unseen3.pairs import Registry, wide

REGISTRY = Registry()
CASES, pair = REGISTRY.cases, REGISTRY.pair


def _widen(x):
    return wide(x) if torch.is_tensor(x) and x.is_floating_point() else x


def fused(name, plain, pair=pair, **details):
    """`pair` for a layer that computes in at least float32, has one output, and takes its options last."""

    def register(code):
        def factory(faulty):
            def forward(ctx, *args):
                ctx.save_for_backward(*filter(torch.is_tensor, args))
                ctx.options = [x for x in args if not torch.is_tensor(x)]
                return plain(*map(_widen, args)).to(args[0].dtype, copy=True)

            def backward(ctx, dy):
                return code(faulty, *map(_widen, (dy, *ctx.saved_tensors)), *ctx.options)

            return forward, backward

        pair(name, plain, stateful=True, **details)(factory)
        return code

    return register


def uniform(dtype, shape, low, high):
    return torch.empty(shape, dtype=dtype).uniform_(low, high).requires_grad_()
