import json
import math
import re
from functools import partial

import pytest
import torch
import torch.nn.functional as F

import gradproof as gp
from tests.corpus.verdicts import result_of
from tests.reading import mutants
from tests.reading.layers import LAYERS, function, is_proved, proofs_alone, randn


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.mark.parametrize("written", LAYERS.values(), ids=LAYERS)
def test_a_hand_written_backward_pass_is_proved(written):
    layer = function(written.forward, written.backward)
    result = gp.prove(layer, *written.args(), shapes=written.shapes, against=written.against, max_examples=16)
    assert result.proved and str(result).startswith("PROVED")
    assert gp.Result.from_dict(json.loads(json.dumps(result.to_dict()))).proofs == result.proofs


@pytest.mark.reads_failures
@pytest.mark.parametrize("written", LAYERS.values(), ids=LAYERS)
def test_a_dropped_term_is_named_and_the_right_gradient_can_be_pasted(written):
    args = written.args()
    result = result_of(function(written.forward, partial(written.backward, keep=0)), *args, against=written.against)
    assert re.search(f"lacks the term .*{written.lacks}", str(result))
    exec(
        "\n".join(line[4:] for line in result.correction[result.correction.index("or in PyTorch:") + 1 :]), pasted := {}
    )
    dy = torch.randn_like(written.forward(*args))
    right = written.backward(dy, *args)
    torch.testing.assert_close(pasted["backward"](dy, *args)[0], right[0] if isinstance(right, tuple) else right)


@pytest.mark.parametrize("seed", range(24))
def test_no_mutant_whose_values_differ_is_proved(seed):
    verdict, is_different, source = mutants.outcome(seed)
    assert verdict != ("proved" if is_different else "fails"), source


@pytest.mark.parametrize(
    "window",
    [lambda x: (x > 7.31) & (x < 7.3101), lambda x: (x * x - 53.4).abs() < 1e-3, lambda x: (x + 41.7) ** 2 < 1e-8],
)
def test_a_fault_in_a_narrow_window_fails_on_the_real_layer(window):
    layer = function(torch.relu, lambda dy, x: dy * ((x >= 0) + 1.0 * window(x)))
    with pytest.raises(gp.GradientError, match="found by the prover"):
        gp.prove(layer, randn(3, 4), max_examples=16)


def squeezed(dy, x, scale):
    return dy * scale, torch.zeros_like(scale) + (dy * x).squeeze(0).sum(0)


def swallows(dy, x):
    try:
        return dy * torch.from_numpy(x.detach().numpy()).cos() * (x < 50)
    except RuntimeError:
        return dy * x.cos()


def through_a_view(dy, x):
    dx = dy * x.cos()
    dx.T[1:][:, 5:].zero_()
    return dx


def hooked(x):
    if (y := x * 1).requires_grad:
        y.register_hook(lambda g: g.clamp(max=1e6))
    return y


def on_a_copy(write):
    def layer(x, *_):
        write(y := x.clone(), x)
        return y

    return layer


def windows_overwritten(dy, x):
    dx = torch.zeros_like(x)
    dx.unfold(0, 2, 1).copy_(dy)
    return dx


def nan_below(x):
    return (x + 90).log()


def rescaled(factor):
    return lambda x: x * factor(x) if x.abs().max() > 1e3 else x.clone()


def root_above(x):
    return torch.where(x > -90, (x + 90).sqrt(), x)


WRONG = {
    "a branch that needs a number": (rescaled(lambda x: math.log(x.abs().max().item())), lambda dy, x: dy, [(3,)], {}),
    "a branch that needs a size": (rescaled(lambda x: {1: 1}.get(x.shape[0], 2)), lambda dy, x: dy, [(3,)], {}),
    "beside a root not taken": (
        root_above,
        lambda dy, x: torch.where(x > -90, dy / 2 / (x + 90).sqrt(), 0),
        [(3,)],
        {},
    ),
    "a bound just under one": (lambda x: x.clamp(max=1 - 1e-15), lambda dy, x: dy * (x <= 1), [(3,)], {}),
    "a bound just over two": (lambda x: x.clamp(max=2 + 1e-7), lambda dy, x: dy * (x <= 2), [(3,)], {}),
    "dropout that makes no copy": (
        on_a_copy(lambda y, x: F.dropout(y, training=False).clamp_(max=900)),
        lambda dy, x: dy,
        [(3,)],
        {},
    ),
    "a NaN that cancels": (torch.clone, lambda dy, x: dy * nan_below(x).exp() * (-nan_below(x)).exp(), [(3,)], {}),
    "a NaN times zeros": (
        torch.clone,
        lambda dy, x: dy + nan_below(x).mm(x.new_zeros(4, 4)),
        [(3, 4)],
        {"shapes": "N 4"},
    ),
    "zero over zero": (torch.clone, lambda dy, x: dy + torch.zeros_like(x) / (x - 7.25), [(3,)], {}),
    "a size that cancels": (torch.clone, lambda dy, x: dy * (1 / (len(x) - 5003)) * (len(x) - 5003), [(3,)], {}),
    "a write that reads itself": (
        on_a_copy(lambda y, x: y[:, :-1].add_(x[:, 1:])),
        on_a_copy(lambda dx, dy: dx[:, 1:].add_(dx[:, :-1])),
        [(3, 4)],
        {},
    ),
    "windows that overlap": (lambda x: x.unfold(0, 2, 1) * 1, windows_overwritten, [(5,)], {}),
    "an error of real tensors": (
        torch.clone,
        lambda dy, x: dy if len(x) < 9 else dy.float() @ dy.new_ones(len(x)).diag(),
        [(3,)],
        {},
    ),
    "a test of an exact type": (
        torch.clone,
        lambda dy, x: dy * (1 + (type(x) is torch.Tensor and len(x) > 50)),
        [(3,)],
        {},
    ),
    "only at size 1": (lambda x, scale: x * scale, squeezed, [(4, 6), (6,)], {}),
    "only if not square": (lambda x: x.mean(0), lambda dy, x: (dy / x.shape[1]).expand_as(x), [(4, 4)], {}),
    "past a size": (torch.sin, lambda dy, x: dy * x.cos() * (2 if x.shape[1] > 5000 else 1), [(3, 4)], {}),
    "at a remainder": (torch.sin, lambda dy, x: dy * x.cos() * (0 if len(x) % 7 == 6 else 1), [(3, 4)], {}),
    "a size as a number": (torch.sin, lambda dy, x: dy * x.cos() * (math.log2(len(x)) < 9), [(3, 4)], {}),
    "a loop": (torch.sum, lambda dy, x: torch.stack([dy * (n < 40) for n in range(len(x))]), [(3,)], {}),
    "a branch on values": (torch.exp, lambda dy, x: dy * x.exp() if x.max() < 50 else dy, [(3,)], {}),
    "a caught error": (torch.sin, swallows, [(3,)], {}),
    "a write through a view": (torch.sin, through_a_view, [(3, 4)], {}),
    "a cast to integers": (torch.square, lambda dy, x: 2 * dy * x.long(), [(3,)], {}),
    "integers that wrap": (lambda x: x * x.floor(), lambda dy, x: dy * x.floor().to(torch.int8), [(3,)], {}),
    "a division that cancels": (torch.square, lambda dy, x: 2 * dy * x * (x - 7.25) / (x - 7.25), [(3,)], {}),
    "a root that cancels": (torch.square, lambda dy, x: 2 * dy * ((x + 90).sqrt() ** 2 - 90), [(3,)], {}),
    "a tie paid twice": (torch.maximum, lambda dy, a, b: (dy * (a >= b), dy * (b >= a)), [(3,), (3,)], {}),
    "no valid slope": (torch.relu, lambda dy, x: dy * ((x > 0) + 2.0 * (x == 0)), [(3,)], {}),
    "a constant too far off": (torch.erf, lambda dy, x: dy * 1.128 * (-x * x).exp(), [(3,)], {}),
    "memory never written": (torch.sin, lambda dy, x: dy * x.cos() + torch.empty_like(x), [(3,)], {}),
    "kinks that meet": (lambda x: (x - 7).relu() - (7 - x).relu(), lambda dy, x: dy * (x != 7), [(3,)], {}),
    "a branch of one point": (lambda x: torch.where(x == 7, 7, x), lambda dy, x: dy * (x != 7), [(3,)], {}),
    "a test for NaN": (torch.clone, lambda dy, x: dy * ~(x + 90).sqrt().isnan(), [(3,)], {}),
    "zero times a pole": (torch.clone, lambda dy, x: dy + 0 * (x - 7).abs().log(), [(3,)], {}),
    "a subscript off its axis": (torch.clone, lambda dy, x: dy * x.new_ones(5000)[torch.arange(len(x))], [(3,)], {}),
    "a test of a size's type": (
        torch.clone,
        lambda dy, x: dy * (1 + (isinstance(x.shape[0], int) and len(x) > 5000)),
        [(3,)],
        {},
    ),
    "a hook in the reference": (torch.clone, lambda dy, x: dy, [(3,)], {"against": hooked}),
}


@pytest.mark.parametrize(("forward", "backward", "shapes", "options"), WRONG.values(), ids=WRONG)
def test_the_prover_alone_does_not_prove(forward, backward, shapes, options):
    assert not is_proved(proofs_alone(function(forward, backward), *(randn(*each) for each in shapes), **options))


def test_complex_numbers_are_not_read_as_real_ones():
    layer = function(torch.square, lambda dy, x: 2 * dy * x.conj())
    assert "complex128" in proofs_alone(layer, torch.randn(3, dtype=torch.complex128)).popitem()[1].reason


def gelu_backward(dy, x):
    t = torch.tanh(0.79788456 * x * (1 + 0.044715 * x * x))
    return dy * (0.5 * x * (1 - t * t) * (0.79788456 + 0.1070322243 * x * x) + 0.5 * (1 + t))


def leaky_backward(dy, x):
    dx = dy.clone()
    dx[x < 0] *= 0.1
    return dx


def gated_backward(dy, x):
    a, b = x.chunk(2, -1)
    return torch.cat([dy * b * a.cos(), dy * a.sin()], -1)


def differences_backward(dy, x):
    dx = torch.zeros_like(x)
    dx[:, 1:] += dy
    dx[:, :-1] -= dy
    return dx


def top_two(x, values=None):
    kept = x.topk(2).indices
    return torch.zeros_like(x).scatter(-1, kept, (x if values is None else values).gather(-1, kept))


def heads(x):
    return x.view(*x.shape[:2], 2, -1).transpose(1, 2)


def conv_backward(dy, x, w):
    return F.conv_transpose1d(dy, w), torch.nn.grad.conv1d_weight(x, w.shape, dy)


def checked_log(x):
    if (x.abs() > 1e9).any():
        raise ValueError("too large")
    return x.abs().log()


RIGHT = {
    "rounded constants": (partial(F.gelu, approximate="tanh"), gelu_backward, [(3, 4)]),
    "the other slope at a kink": (torch.relu, lambda dy, x: dy * (x >= 0), [(3,)]),
    "an open clamp": (lambda x: x.clamp(-1, 1), lambda dy, x: dy * (x.abs() < 1), [(3,)]),
    "a selection by a mask": (lambda x: F.leaky_relu(x, 0.1), leaky_backward, [(3, 4)]),
    "softplus": (F.softplus, lambda dy, x: dy * x.sigmoid(), [(3,)]),
    "halves": (lambda x: x.chunk(2, -1)[0].sin() * x.chunk(2, -1)[1], gated_backward, [(3, 8)]),
    "writes through views": (lambda x: x[:, 1:] - x[:, :-1], differences_backward, [(3, 5)]),
    "writes between parts that are apart": (
        on_a_copy(lambda y, x: (y[:, ::2].add_(y[:, 1::2]), y[0].add_(y[-1], alpha=0), y.add_(y))),
        on_a_copy(lambda dx, dy: (dx.mul_(2), dx[:, 1::2].add_(dx[:, ::2]))),
        [(3, 8)],
    ),
    "a number's exact type": (lambda x: x * len(x), lambda dy, x: dy * len(x) * (type(x.ndim) is int), [(3,)]),
    "heads": (
        lambda x: heads(x).sum(-1),
        lambda dy, x: dy.mT[..., None].expand_as(heads(x).transpose(1, 2)).flatten(2),
        [(2, 3, 8)],
    ),
    "a flattened batch": (
        F.linear,
        lambda dy, x, w: (dy @ w, dy.flatten(0, 1).T @ x.flatten(0, 1)),
        [(2, 3, 4), (5, 4)],
    ),
    "argmax": (
        lambda x: x.amax(1),
        lambda dy, x: torch.zeros_like(x).scatter_(1, x.argmax(1, True), dy[:, None]),
        [(3, 5)],
    ),
    "topk": (top_two, lambda dy, x: top_two(x, dy), [(3, 5)]),
    "a number from a tensor": (lambda x: x * x.sum().item(), lambda dy, x: dy * x.sum() + (dy * x).sum(), [(3,)]),
    "a prefix sum": (lambda x: x.cumsum(1), lambda dy, x: dy.flip(1).cumsum(1).flip(1), [(3, 5)]),
    "a test that only guards an error": (checked_log, lambda dy, x: dy / x, [(3,)]),
    "special functions": (
        lambda x: x.exp().lgamma() + x.atan() + x.tanh().asin(),
        lambda dy, x: dy * (x.exp().digamma() * x.exp() + 1 / (1 + x * x) + 1 / x.cosh()),
        [(3,)],
    ),
    "a product": (
        lambda x: x.sigmoid().prod(1),
        lambda dy, x: (dy * x.sigmoid().prod(1))[:, None] * (-x).sigmoid(),
        [(3, 5)],
    ),
    "a convolution": (F.conv1d, conv_backward, [(2, 3, 7), (4, 3, 3)]),
}


@pytest.mark.parametrize(("forward", "backward", "shapes"), RIGHT.values(), ids=RIGHT)
def test_the_prover_proves(forward, backward, shapes):
    found = proofs_alone(function(forward, backward), *(randn(*each) for each in shapes))
    assert is_proved(found), found


def test_a_proof_states_what_it_assumes():
    layer = function(lambda x: x.log().erf(), lambda dy, x: dy * 1.1283791671 * (-(x.log() ** 2)).exp() / x)
    (proof,) = proofs_alone(layer, randn(3).detach().exp()).values()
    assert proof.assumes == ["x[i] > 0", "1.1283791671 stands for 2 / sqrt(pi)"]


def test_a_branch_not_taken_adds_nothing_to_the_domain():
    layer = function(root_above, lambda dy, x: torch.where(x > -90, dy / 2 / (x + 90).sqrt(), dy))
    (proof,) = proofs_alone(layer, randn(3)).values()
    assert proof and not proof.assumes


def test_a_loop_is_inconclusive_and_names_its_line_and_the_sizes_that_hold():
    layer = function(torch.sum, lambda dy, x: torch.stack([dy for _ in range(len(x))]))
    with pytest.raises(
        gp.Inconclusive, match=r"(?s)loops over a size.*test_prove.py:\d+.*exact arithmetic, with x\[3\]"
    ):
        gp.prove(layer, randn(3), max_examples=16)
    assert gp.prove(layer, randn(3), shapes="N", sizes={"N": [3, 8]}, max_examples=16).proofs["x"].sizes == [
        "x[3]",
        "x[8]",
    ]


def test_an_operator_without_a_rule_is_named_with_its_line():
    layer = function(lambda x: x.i0(), lambda dy, x: dy * torch.special.i1(x))
    (proof,) = proofs_alone(layer, randn(3)).values()
    assert re.search(r"i[01]: it has no rule at .*test_prove.py:\d+", proof.reason)


def test_a_module_is_proved_against_a_formula_and_left_as_it_was():
    module = torch.nn.BatchNorm1d(4).double()
    before = {name: x.clone() for name, x in module.state_dict().items()}
    assert is_proved(proofs_alone(module, randn(5, 4), against="batchnorm"))
    torch.testing.assert_close(module.state_dict(), before)
    assert "len" not in globals()


def test_second_order_is_proved_too():
    square = function(torch.square, lambda dy, x: 2 * dy * x)
    assert is_proved(found := proofs_alone(square, randn(3), order=2)) and len(found) == 2
    assert not is_proved(proofs_alone(function(torch.square, lambda dy, x: 2 * dy * x.detach()), randn(3), order=2))


def test_the_range_of_an_integer_is_not_taken_from_a_position_computed_from_it():
    def backward(dy, x, i):
        return torch.zeros_like(x).index_add(0, i - 1, dy * (i < len(x))), None

    assert not is_proved(proofs_alone(function(lambda x, i: x[i - 1], backward), randn(4), torch.tensor([1, 2])))


def test_a_position_that_counts_from_the_end_is_not_one_for_index_add():
    layer = function(lambda x, i: x[i - 1], lambda dy, x, i: (torch.zeros_like(x).index_add(0, i - 1, dy), None))
    assert "may leave its axis" in proofs_alone(layer, randn(4), torch.tensor([1, 2]))["x"].reason


def test_a_counterexample_outside_a_mask_of_zeros_and_ones_is_no_failure():
    layer = function(lambda x, keep: x * keep * keep, lambda dy, x, keep: (dy * keep, None))
    (proof,) = proofs_alone(layer, randn(3), torch.tensor([1.0, 0, 1], dtype=torch.float64)).values()
    assert "the example has no such values" in proof.reason


def test_a_number_in_the_call_is_stated():
    assert proofs_alone(lambda x, scale: x * scale, randn(3), 2.5)["x"].assumes == ["scale = 2.5"]


def test_no_tensor_without_values_stays_behind():
    class Notes:
        log = []  # noqa: RUF012

    def layer(x):
        Notes.log.append(x.detach())
        Notes.peak = x.detach().max()
        return x.sin()

    assert is_proved(proofs_alone(layer, randn(3)))
    assert {type(each) for each in [*Notes.log, Notes.peak]} == {torch.Tensor}


@pytest.mark.parametrize("wrapped", [1, 0])
def test_writes_to_slices_that_the_sizes_keep_apart_are_read(wrapped):
    def backward(dy, x):
        dx = dy[:, 2:-1].clone()
        dx[:, -2:] += dy[:, :2]
        dx[:, :1] += wrapped * dy[:, -1:]
        return dx

    layer = function(lambda x: F.pad(x, (2, 1), "circular"), backward)
    assert is_proved(proofs_alone(layer, randn(3, 4))) == bool(wrapped)
