"""The labels of the third and fourth unseen sets, confirmed by plain float64 autograd through each forward."""

import pytest
import torch

from tests.corpus.unseen3.calls import concatenated, on_dirty_memory, once, summed, twice
from tests.corpus.unseen3.pairs import REGISTRY as THIRD
from tests.corpus.unseen4.pairs import REGISTRY as FOURTH

CASES = THIRD.cases + FOURTH.cases
FORWARDS = THIRD.forwards | FOURTH.forwards
WITNESSES = THIRD.witnesses | FOURTH.witnesses
TOLERANCE = {torch.float64: 1e-10, torch.float32: 1e-4, torch.float16: 4e-3, torch.bfloat16: 2e-2}
TWINS = [case for case in CASES if not case.wrong]


def by_name(cases):
    return pytest.mark.parametrize("case", cases, ids=lambda case: case.name)


def is_float(x):
    return torch.is_tensor(x) and (x.is_floating_point() or x.is_complex())


def double(x):
    return x.detach().to(torch.promote_types(x.dtype, torch.float64), copy=True).requires_grad_(x.requires_grad)


def wrong_gradients(case, args, call=once, floor=0.0):
    """Positions whose gradient is off by more than rounding, relative to the largest true entry plus `floor`."""
    varied = [i for i, x in enumerate(args) if is_float(x) and x.requires_grad]
    wide = [double(x) if is_float(x) else x for x in args]
    torch.manual_seed(1)
    truths = call(FORWARDS[case.name], wide)
    torch.manual_seed(1)
    return {
        i
        for i, claimed, truth in zip(varied, call(case.fn, args), truths, strict=True)
        if not (claimed - truth).abs().max() <= TOLERANCE[claimed.dtype.to_real()] * (floor + truth.abs().max())
    }


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def test_there_are_24_and_20_pairs():
    assert (len(THIRD.cases), len(FOURTH.cases)) == (48, 40)
    assert len({case.name for case in CASES}) == 2 * len(TWINS) == 88


@by_name(CASES)
def test_at_the_example(case):
    expected = set() if case.kind.startswith("dormant") else set(case.wrong)
    assert wrong_gradients(case, case.args(), on_dirty_memory if case.kind.startswith("memory") else once) == expected


@by_name(CASES)
def test_at_the_witness(case):
    witness = WITNESSES[case.name]
    assert wrong_gradients(case, (witness.args or case.args)(), witness.call) == set(case.wrong)


def resized(case):
    """The example at other sizes, with its axes reversed in memory and some of its inputs frozen."""
    args, shapes = list(case.args()), [shape.split() for shape in case.shapes.split(",")]
    sizes = {a: int(a) if a.isdigit() else (1, 3, 6, 9)[torch.randint(4, ())] for names in shapes for a in names}
    trained = int(torch.randint(sum(map(is_float, args)), ()))
    for i, names in enumerate(shapes):
        shape = [sizes[a] for a in names]
        if is_float(args[i]):
            x = torch.randn(shape[::-1], dtype=torch.complex64 if args[i].is_complex() else torch.float32)
            x = x.to(args[i].dtype).permute(*reversed(range(len(shape))))
            args[i] = x.requires_grad_(i == trained or bool(torch.randint(2, ())))
        elif not names[0].isdigit():
            args[i] = torch.randint(sizes["V"], shape)
    return args


def first_output(call):
    def run(layer, args):
        def first(*args):
            out = layer(*args)
            return torch.atleast_1d(out[0] if isinstance(out, tuple) else out)

        return call(first, args)

    return run


@by_name(TWINS)
def test_the_twin_is_right_elsewhere(case):
    checked = 0
    for call in [once, twice, first_output(summed), first_output(concatenated)] * 2:
        args = resized(case)
        try:
            case.fn(*args)
        except ValueError:
            continue
        assert wrong_gradients(case, args, call, floor=1.0) == set()
        checked += 1
    assert checked >= 3
