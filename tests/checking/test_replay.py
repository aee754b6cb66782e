"""A replay is the truth only where it has earned that."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import gradproof as gp
from tests.checking.layers import BF16, F32, custom, pointwise, randn, scaled, verdict
from tests.corpus.forms import spoiled, unseen
from tests.corpus.verdicts import result_of

REPLAY = "a float64 replay"


def through_numpy(x):
    return torch.from_numpy(np.sin(x.double().numpy())).to(x.dtype)


def through_a_list(x):
    return x.new_tensor(x.sin().tolist())


def written_in_place(x):
    y = x.clone()
    with unseen():
        y.sin_()
    return y


@pytest.mark.parametrize("dtype", [F32, BF16], ids=str)
@pytest.mark.parametrize("sine", [through_numpy, through_a_list, written_in_place])
def test_a_small_term_that_goes_round_torch_is_neither_lost_nor_excused(sine, dtype):
    def layer(factor):
        return custom(lambda x, w: x + 1e-4 * sine(w), lambda dy, x, w: (dy, factor * 1e-4 * dy * w.cos()))

    args = 1 + randn(4, 8, dtype=dtype).abs(), randn(4, 8, dtype=dtype, seed=1)
    assert gp.check(layer(1), *args).truth == "finite differences in float64"
    assert verdict(layer(0), *args) == "fail"


@pytest.mark.parametrize("dtype", [F32, BF16], ids=str)
def test_a_statistic_read_with_item_is_not_taken_for_a_constant(dtype):
    def forward(x):
        return x / x.norm().item()

    right = custom(forward, lambda dy, x: (dy - x * (dy * x).sum() / x.norm() ** 2) / x.norm())
    wrong = custom(forward, lambda dy, x: dy / x.norm())
    assert [verdict(layer, randn(6, dtype=dtype)) for layer in (right, wrong)] == ["pass", "fail"]


def cube_root(x):
    low, high = torch.zeros_like(x), torch.full_like(x, 4)
    for _ in range(40):
        middle = (low + high) / 2
        low, high = torch.where(middle**3 < x, middle, low), torch.where(middle**3 < x, high, middle)
    return low + x


def test_a_bisection_is_not_taken_for_a_staircase():
    x = 0.5 + randn(8, dtype=F32).abs()
    assert verdict(pointwise(cube_root, lambda x: 1 + x ** (-2 / 3) / 3), x) == "pass"
    assert verdict(pointwise(cube_root, torch.ones_like), x) != "pass"


def test_a_wrong_rule_of_torchs_own_is_found():
    """`padding_idx` gives a row no gradient although the output reads it, and a replay would do the same."""
    result = result_of(lambda w: F.embedding(torch.tensor([0, 1, 2]), w, padding_idx=1), randn(3, 4, dtype=BF16))
    assert (result.verdict, result.truth) == ("fail", "finite differences in float64")


def test_a_custom_op_is_replayed_from_what_it_does_inside():
    @torch.library.custom_op("gradproof_tests::sine", mutates_args=())
    def sine(x: torch.Tensor) -> torch.Tensor:
        assert x.dtype == BF16
        return x.sin()

    sine.register_autograd(
        lambda ctx, dy: dy * ctx.saved_tensors[0].cos() * (torch.arange(len(dy)) != 3)[:, None],
        setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs),
    )
    result = result_of(sine, randn(64, 64, dtype=BF16))
    assert (result.verdict, result.truth, result.findings["x"].worst[0]) == ("fail", REPLAY, 3)


def with_buffers(x):
    y = torch.empty_like(x)
    torch.mul(x, x, out=y)
    y[:2].add_(x.data[2:4]).sin_()
    return y.t_().relu_().clone()


def plain_with_buffers(x):
    return torch.cat([(x[:2] ** 2 + x[2:4]).sin(), x[2:] ** 2]).T.relu()


def test_writes_views_and_out_arguments_are_replayed():
    def backward(dy, x):
        return torch.func.vjp(plain_with_buffers, x)[1](dy)[0]

    assert gp.check(custom(with_buffers, backward), randn(6, 5, dtype=F32), probes=[]).truth == REPLAY


@pytest.mark.parametrize("dropout", [lambda x: F.dropout(x, 0.5), lambda x: torch.native_dropout(x, 0.5, True)[0]])
def test_random_draws_are_shared(dropout):
    assert gp.check(dropout, randn(8, 8, dtype=BF16), probes=[]).truth == REPLAY
    assert verdict(spoiled(dropout, 2, 0), randn(8, 8, dtype=BF16)) == "fail"


def test_gates_and_pools_that_rounding_decides_are_no_fault():
    torch.manual_seed(0)
    net = nn.Sequential(nn.Conv2d(2, 8, 3), nn.BatchNorm2d(8), nn.ReLU(True), nn.MaxPool2d(2), nn.Conv2d(8, 4, 3))
    x = randn(8, 2, 12, 12, dtype=BF16)
    assert gp.check(net.to(BF16), x, probes=[]).truth == REPLAY
    assert verdict(spoiled(net, 5, 0), x, probes=[]) == "fail"


def test_code_that_computes_something_else_in_float64_is_not_its_own_truth():
    def forward(x):
        with unseen():
            return x.sin() * (2 if x.dtype == F32 else 1)

    assert verdict(pointwise(forward, torch.cos), randn(8, dtype=F32)) == "fail"
    assert verdict(scaled(pointwise(forward, torch.cos), 2), randn(8, dtype=F32)) == "pass"


def test_a_hidden_loss_that_hardly_follows_its_argument_is_no_constant():
    def loss(x):
        return torch.from_numpy(np.array(np.log(np.exp(x.double().numpy()).sum(1)).mean())).to(x.dtype)

    def layer(factor):
        return custom(loss, lambda dy, x: factor * dy * x.softmax(1) / len(x))

    assert [verdict(layer(factor), randn(32, 100, dtype=BF16) / 50) for factor in (1, 0)] == ["pass", "fail"]
    gate = torch.tensor(0.05, dtype=BF16)
    assert verdict(lambda x, g: x * g.sigmoid().item(), randn(8, dtype=BF16), gate) == "fail"


def through(value, x):
    return x + (value - x).detach()


def dynamic_int8(x):
    step = x.abs().max() / 127
    return through((x / step).round(), x / step) * step


@pytest.mark.parametrize(
    "layer",
    [
        dynamic_int8,
        lambda x: through(x.sign(), x) * x.abs().mean(),
        lambda x: x + through(torch.where(x >= 0, 1, -1), x),
    ],
    ids=["dynamic int8", "scaled sign", "residual"],
)
@pytest.mark.parametrize("dtype", [F32, BF16], ids=str)
def test_an_estimator_beside_a_true_slope_is_not_failed(layer, dtype):
    assert result_of(layer, randn(8, 8, dtype=dtype)).cause == "straight-through"


@pytest.mark.parametrize(
    "layer",
    [lambda x: torch.where(x > 0, x, x / 10), lambda x: x.sign() * x * x, lambda x: (x - x.floor() - 0.5).abs()],
    ids=["leaky", "signed square", "triangle"],
)
def test_a_continuous_layer_that_compares_or_rounds_is_no_staircase(layer):
    assert verdict(spoiled(layer, 2, 2), randn(8, 8, dtype=F32)) == "fail"
