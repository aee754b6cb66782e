"""The labels of both unseen sets, confirmed by plain autograd through each layer's own forward code."""

import pytest
import torch

from tests.corpus import unseen, unseen2

CASES = unseen.CASES + unseen2.CASES
FORWARDS = unseen.pairs.FORWARDS | unseen2.pairs.FORWARDS
TOLERANCE = {torch.float64: 1e-9, torch.float32: 1e-4, torch.float16: 1e-3, torch.bfloat16: 4e-3}
SIZES = (1, 2, 3, 5, 37)
PAST_A_BLOCK = (3, 700)
VALUES = (lambda x: x, lambda x: 6 * x, lambda x: 60 * x, torch.round)


def wrong_gradients(case, args):
    def gradients(layer, args):
        out = layer(*args)
        out = out if isinstance(out, tuple) else (out,)
        draw = torch.Generator().manual_seed(0)
        cotangents = [torch.randn(y.shape, generator=draw).bfloat16().to(y.dtype) for y in out]
        return torch.autograd.grad(out, [args[i] for i in varied], cotangents, materialize_grads=True)

    varied = [i for i, x in enumerate(args) if x.requires_grad]
    wide = [x.detach().double().requires_grad_() if x.is_floating_point() else x for x in args]
    truths = gradients(case.against or FORWARDS[case.name], wide)
    return {
        i
        for i, claimed, truth in zip(varied, gradients(case.fn, args), truths, strict=True)
        if not (claimed - truth).abs().max() <= TOLERANCE[claimed.dtype] * (1 + truth.abs().max())
    }


def varied_arguments(case, values, choices=SIZES):
    args, shapes = list(case.args()), [shape.split() for shape in case.shapes.split(",")] if case.shapes else []
    sizes = {name: choices[torch.randint(len(choices), ())] for shape in shapes for name in shape}
    for i, shape in enumerate([sizes[name] for name in names] for names in shapes):
        x = args[i]
        fresh = values(torch.randn(shape)) if x.is_floating_point() else torch.randint(x.max() + 1, shape)
        args[i] = fresh.to(x.dtype).requires_grad_(x.requires_grad)
    return args


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_the_label_is_true(case):
    torch.manual_seed(0)
    assert wrong_gradients(case, case.args()) == (set() if case.kind.startswith("dormant") else set(case.wrong))
    # At a kink plain autograd picks one of several right answers, so it cannot judge these twins on rounded values.
    kinked = case.name in (
        "maxout/tie-paid-twice/fixed",
        "max-feature-map/both-win-a-tie/fixed",
        "mu-law/log-of-mu/fixed",
        "sort/permutation-not-inverted/fixed",
    )
    draws = [varied_arguments(case, values) for values in (VALUES[:2] if kinked else VALUES) for _ in range(6)]
    if case.kind == "dormant: block":
        draws += [varied_arguments(case, VALUES[0], PAST_A_BLOCK) for _ in range(6)]
    if case.kind == "dormant: scale":
        draws.append([x * 1.5 if x.is_floating_point() else x for x in case.args()])
    assert set().union(*(wrong_gradients(case, args) for args in draws)) == set(case.wrong)
