"""This set's registry."""

import torch

from tests.corpus.unseen3.pairs import Registry, wide

REGISTRY = Registry()
CASES, pair = REGISTRY.cases, REGISTRY.pair


def widened(args):
    return [wide(x) if torch.is_tensor(x) and x.is_floating_point() else x for x in args]


def pair_with_options(name, plain, **details):
    """`pair` for a layer with one output whose tensors are followed by numbers or flags."""

    def register(code):
        def factory(faulty):
            def forward(ctx, *args):
                ctx.save_for_backward(*filter(torch.is_tensor, args))
                ctx.options = [x for x in args if not torch.is_tensor(x)]
                return plain(*widened(args)).to(args[0].dtype, copy=True)

            def backward(ctx, dy):
                return code(faulty, *widened([dy, *ctx.saved_tensors]), *ctx.options)

            return forward, backward

        pair(name, plain, stateful=True, **details)(factory)
        return code

    return register
