"""Calls unlike the example: other options, numbers of axes and frozen tensors; and values past a layer's range."""

import pytest
import torch

import gradproof as gp
from gradproof.checking.explore import cost, plan, shrink, trials
from tests.corpus.verdicts import result_of
from tests.explore.dormant import function, randn
from tests.explore.test_failures import failure, pasted


@pytest.fixture(autouse=True)
def short_plan(monkeypatch):
    """Of the sweep, enough for a verdict and the draws that this file is about."""
    whole = plan.Plan.__init__

    def shortened(self, *args):
        whole(self, *args)
        rest = [step for step in self.sweep[7:] if step[0].changes or {"constant", "huge"} & {*step[0].kinds.values()}]
        self.sweep = self.sweep[:7] + rest

    torch.manual_seed(0)
    monkeypatch.setattr(plan.Plan, "__init__", shortened)
    monkeypatch.setattr(plan.Plan, "random", lambda *_: [])
    monkeypatch.setattr(cost, "GAUGES", ())


def explored(layer, *args, **options):
    return result_of(layer, *args, checker="explore", probes=[], **options)


def is_reproduced(result, layer, *args):
    with pytest.raises(gp.GradientError) as again:
        gp.explore(layer, *args, replay=result.replay, probes=[])
    return again.value.result.findings == result.findings and pasted(result)


def scaled(x, scale):
    return x.sin() * scale


def reduced(x, reduction):
    return {"mean": x.mean, "sum": x.sum}[reduction]()


@pytest.mark.parametrize(
    ("forward", "backward", "given", "said"),
    [
        (scaled, lambda dy, x, scale: dy * x.cos(), 1.0, "scale is 0.75"),
        (lambda x, k: x.roll(k), lambda dy, x, k: dy.roll(k), 0, "k is 1"),
        (lambda x, by: x.roll(by, (0, 1)), lambda dy, x, by: dy.roll((-by[0],) * 2, (0, 1)), (1, 1), "by is [2, 1]"),
        (reduced, lambda dy, x, reduction: dy.expand_as(x) / x.numel(), "mean", "reduction is 'sum'"),
    ],
)
def test_a_fault_at_another_value_of_an_option_is_found(forward, backward, given, said):
    layer, x = function(forward, lambda *args: (backward(*args), None), named=True), randn(5, 4)
    result = failure(layer, x, given, probes=[])
    assert f"fails when {said}" in result.notes and is_reproduced(result, layer, x, given)


@pytest.mark.parametrize(
    ("forward", "backward", "given", "against", "said"),
    [
        (lambda x, a: x.sin(), lambda dy, x, a: dy * x.cos() * a, 1.0, None, "ignores them"),
        (lambda x, a: x.sin(), lambda dy, x, a: dy * x.cos(), 1.0, scaled, "values are not the reference's"),
        (lambda x, n: x.sum() / n, lambda dy, x, n: dy.expand_as(x) / len(x), 5, None, "size of a tensor"),
        (lambda x, iters: x * iters, lambda dy, x, iters: dy * 3, 3, None, "sets the accuracy"),
        (
            lambda x, how: x * (1 if how == "mean" else 2),
            lambda dy, x, how: dy * (2 if how == "total" else 1),
            "mean",
            None,
            "ignores them",
        ),
    ],
)
def test_an_option_outside_the_layers_contract_is_no_failure(forward, backward, given, against, said):
    layer = function(forward, lambda *args: (backward(*args), None), named=True)
    assert said in str(gp.explore(layer, randn(5), given, against=against, probes=[]))


def second_axis(dy, x):
    return dy - x.softmax(-1) * dy.sum(1, keepdim=True)


def test_another_number_of_axes_counts_where_the_forward_pass_or_shapes_provides_for_it():
    folding = function(lambda x: x.reshape(-1, x.shape[-1]).log_softmax(1).view_as(x), second_axis)
    result = failure(folding, x := randn(3, 4), probes=[])
    assert "fails when there is one more leading axis" in result.notes and is_reproduced(result, folding, x)
    broadcasting = function(lambda x: x.log_softmax(-1), second_axis)
    assert explored(broadcasting, x).passed
    assert explored(broadcasting, x, shapes="... 4").verdict == "fail"


def product(for_w):
    return function(lambda x, w: x * w, lambda dy, x, w: (dy * w, for_w(dy, x)), named=True)


def test_a_frozen_tensor_is_judged_if_it_gets_a_gradient():
    x, w = randn(4), randn(4).detach()
    result = failure(wrong := product(lambda dy, x: dy), x, w, probes=[])
    assert "fails when w requires grad" in result.notes and is_reproduced(result, wrong, x, w)
    assert explored(wrong, x, w, wrt=["x"]).passed
    right = explored(product(torch.mul), x, w)
    assert right.passed and "w" in right.findings and not right.not_checked
    for constant in (lambda dy, x: None, lambda dy, x: 0 * dy):
        result = explored(product(constant), x, w)
        assert result.passed and "gets none" in result.not_checked["the gradient of w"]


def test_training_a_constant_must_not_spoil_another_gradient():
    layer = function(torch.mul, lambda dy, x, w: (dy * w * (1 + w.requires_grad), None))
    assert explored(layer, randn(4), randn(4).detach()).findings["arg0"].verdict == "fail"


def test_overflow_is_no_failure_only_where_the_forward_pass_multiplies_by_it():
    def decay(rate, t):
        return (-rate.exp() * t.square()).exp()

    def backward(dy, rate, t):
        return -dy * decay(rate, t) * rate.exp() * t.square(), None

    result = explored(function(decay, backward), randn(9), 1 + randn(9).detach(), wrt=[0])
    assert result.passed and result.draws[trials.UNMEANT]
    sigmoid = function(lambda x: 1 / (1 + (-x).exp()), lambda dy, x: dy * (-x).exp() / (1 + (-x).exp()) ** 2)
    assert explored(sigmoid, randn(9)).verdict == "fail"


def test_a_repeated_index_is_no_failure_where_it_overwrites():
    assert explored(torch.put, randn(4), torch.tensor([0, 3, 2]), randn(3)).passed
    gather = function(lambda x, index: x[index], lambda dy, x, index: (torch.zeros_like(x).put(index, dy), None))
    assert explored(gather, randn(4), torch.tensor([0, 3, 2])).verdict == "fail"


def test_more_ties_than_float16_can_count(monkeypatch):
    monkeypatch.setattr(shrink, "MAX_OPERATORS", 0)
    layer = function(torch.amax, lambda dy, x: dy * (x == x.amax()) / (x == x.amax()).sum().half())
    assert explored(layer, randn(3, 4, dtype=torch.float16), shapes="M N").verdict == "fail"


def test_a_run_that_is_out_of_time_says_so():
    with pytest.raises(gp.Inconclusive, match="seconds= cut the run short"):
        gp.explore(torch.log, randn(3).detach().abs(), seconds=1e-9)
