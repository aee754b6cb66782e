"""Exponentials written the naive way stay right at ±1000, and no rewrite is worse than the formula as typed."""

import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import gradproof as gp
from tests.symbolic.oracle import assert_agrees

EXTREME = torch.tensor([[1000, -1000, 999], [-1000, -1001, -1000], [0.5, -1, 1000], [0.3, 0, -2]], dtype=torch.float64)
LOWER = torch.ones(4, 3).tril().bool()


def softplus(x):
    return -F.logsigmoid(-x)


NAIVE = {
    "r[n] = 1 / sum(c, exp(x[n, c]))\noutput y[n, c] = exp(x[n, c]) * r[n]": lambda x: x.softmax(1),
    "output y[n, c] = exp(x[n, c] + 1001) / max(sum(j, exp(x[n, j] + 1001)), 1e-9)": lambda x: x.softmax(1),
    "p[n, c] = 1 / (1 + exp(-x[n, c]))\noutput y[n, c] = log(1 - p[n, c])": lambda x: -softplus(x),
    "output y[n] = log(sum(c, (1 - delta(n, c)) * exp(x[n, c])))": lambda x: x.where(
        torch.eye(4, 3) == 0, -math.inf
    ).logsumexp(1),
    "output y[g in 2] = log(sum(n, c, delta(g, floor(n / 2)) * exp(2 * g * x[n, c] + x[n, c] - 3000 * g)))": (
        lambda x: (x.view(2, 6) * torch.tensor([[1], [3]]) - torch.tensor([[0], [3000]])).logsumexp(1)
    ),
    "output y[n, c] = exp(x[n, c]) / sum(j, exp(x[n, j]))": lambda x: x.softmax(1),
    "e[n, c] = exp(x[n, c] / 2)\nz[n] = sum(c, e[n, c])\nr[n] = 1 / z[n]\noutput y[n, c] = e[n, c] * r[n]": lambda x: (
        x / 2
    ).softmax(1),
    "output y[n] = log(sum(c, exp(x[n, c])))": lambda x: x.logsumexp(1),
    "output y = log(mean(n, c, exp(-x[n, c])))": lambda x: (-x).logsumexp((0, 1)) - math.log(12),
    "p[n, c] = exp(x[n, c]) / sum(j, exp(x[n, j]))\noutput y[n, c] = log(p[n, c])": lambda x: x.log_softmax(1),
    "output y[n, c] = log(1 + exp(x[n, c]))": softplus,
    "e[n, c] = exp(2 * x[n, c])\noutput y[n, c] = log(e[n, c] + 1) / 2": lambda x: softplus(2 * x) / 2,
    "output y[n, c] = x[n, c] * tanh(log(1 + exp(x[n, c])))": lambda x: x * softplus(x).tanh(),
    "output y[n, c] = 1 / (1 + exp(-x[n, c]))": torch.sigmoid,
    "output y[n, c] = exp(x[n, c]) / (1 + exp(x[n, c]))": torch.sigmoid,
    "output y[n, c] = (exp(x[n, c]) - exp(-x[n, c])) / (exp(x[n, c]) + exp(-x[n, c]))": torch.tanh,
    "p[n, c] = sigmoid(x[n, c])\noutput y[n, c] = log(p[n, c]) + 2 * log(1 - p[n, c])": lambda x: (
        -softplus(-x) - 2 * softplus(x)
    ),
    "output y[n] = log(1 + sum(c, exp(x[n, c])))": lambda x: F.pad(x, (0, 1)).logsumexp(1),
    "output y[n] = sum(c, x[n, c] * exp(x[n, c])) / sum(c, exp(x[n, c]))": lambda x: (x * x.softmax(1)).sum(1),
    "w[n, c] = where(c <= n, exp(x[n, c]), 0)\noutput y[n, c] = w[n, c] / sum(j, w[n, j])": lambda x: x.where(
        LOWER, -math.inf
    ).softmax(1),
}


@pytest.mark.parametrize("definitions", NAIVE)
def test_right_at_1000_up_to_second_order(definitions):
    assert_agrees(gp.derive(f"input x[N, C]\n{definitions}"), NAIVE[definitions], [EXTREME])


def test_softplus_keeps_its_relative_accuracy_in_the_left_tail():
    derivation = gp.derive("input x\noutput y = log(1 + exp(x))")
    np.testing.assert_allclose(
        [derivation.forward(-100.0), *derivation.backward(1.0, -100.0)], math.exp(-100), rtol=1e-14
    )


def test_log_softmax_subtracts_the_shift_first():
    found = gp.derive("log_softmax").forward(np.full((2, 2), [[1e5], [-1e9]], np.float32))
    np.testing.assert_allclose(found, -math.log(2), rtol=1e-6)


def test_a_row_masked_with_minus_infinity_has_logsumexp_minus_infinity():
    assert gp.derive("logsumexp").forward(np.array([[-np.inf, -np.inf], [0, -np.inf]])).tolist() == [-np.inf, 0]


def single(text, *arguments):
    """The value and the gradients in float32."""
    derivation, arrays = gp.derive(text), [np.array(each, np.float32) for each in arguments]
    value = derivation.forward(*arrays)
    return value, *derivation.backward(np.ones_like(value), *arrays)


@pytest.mark.parametrize(("hidden", "shown"), [(60, -40), (60, -50), (1000, -1000)])
def test_an_entry_of_weight_zero_does_not_set_the_shift(hidden, shown):
    y, dx, _ = single("input x[N], w[N]\noutput y = log(sum(i, w[i] * exp(x[i])))", [hidden, shown], [0, 1])
    assert (y, dx.tolist()) == (shown, [0, 1])
    y, da, db, _ = single("input a, b, p\noutput y = log(p * exp(a) + (1 - p) * exp(b))", hidden, shown, 0)
    assert (y, da, db) == (shown, 0, 1)


def test_a_value_of_zero_has_its_weight_in_a_softmax_average_as_its_gradient():
    text = "input x[N], v[N]\noutput y = sum(i, v[i] * exp(x[i])) / (1 + sum(i, exp(x[i])))"
    assert single(text, [200, -40], [0, 1])[2].tolist() == [1, 0]


def test_the_shift_is_kept_under_softmax_weights():
    tail = "output L = -mean(n, log(sum(k, w[k] * exp(-sum(d, (x[n, d] - mu[k, d])^2) / 2))))"
    text = f"input x[N, D], mu[K, D], a[K]\nw[k] = exp(a[k]) / sum(j, exp(a[j]))\n{tail}"
    generator = torch.Generator().manual_seed(0)
    x, mu, a = inputs = [torch.randn(shape, generator=generator).requires_grad_() for shape in ((16, 128), (4, 128), 4)]
    loss = -(a.log_softmax(0) - (x[:, None] - mu).square().sum(2) / 2).logsumexp(1).mean()
    found = single(text, *(each.detach().numpy() for each in inputs))
    for ours, truth in zip(found, (loss, *torch.autograd.grad(loss, inputs)), strict=True):
        np.testing.assert_allclose(ours, truth.detach().numpy(), rtol=1e-4, atol=1e-5)


def test_a_mean_of_probabilities_that_underflow_keeps_its_logarithm():
    text = """input z[C], w[C]
        p[c] = exp(z[c]) / sum(k, exp(z[k]))
        q[c] = exp(w[c]) / sum(k, exp(w[k]))
        m[c] = (p[c] + q[c]) / 2
        output J = sum(c, p[c] * log(p[c] / m[c]) + q[c] * log(q[c] / m[c])) / 2"""
    np.testing.assert_allclose(np.hstack(single(text, [0, -120], [0, -120])), 0, atol=1e-7)


def test_a_sigmoid_typed_as_a_quotient_has_an_accurate_slope_in_both_tails():
    _, dx = single("input x[N]\noutput y[i] = 1 / (1 + exp(-x[i]))", [-20, 20])
    np.testing.assert_allclose(dx, math.exp(-20), rtol=1e-5)


@pytest.mark.parametrize("scale", [1e12, 1e-6])
def test_divisors_are_not_merged(scale):
    _, da, _ = single("cosine_similarity", [3 * scale, 4 * scale], [scale, 0])
    np.testing.assert_allclose(da * scale, [0.128, -0.096], rtol=1e-5)


@pytest.mark.parametrize("scale", [1e25, 1e-25])
def test_no_partial_product_is_more_extreme_than_those_typed(scale):
    np.testing.assert_allclose(
        single("input a, b, c\noutput y = a / b * c", *[scale] * 3), [scale, 1, -1, 1], rtol=1e-6
    )
    np.testing.assert_allclose(
        single("input a, b\noutput y = a / b", scale, scale), [1, 1 / scale, -1 / scale], rtol=1e-6
    )


def test_a_product_is_not_reordered_across_a_kink():
    derivation = gp.derive(
        "input x[N, C]\ns[n] = stop(amax(j, abs(x[n, j])))\noutput y[n, i] = clip(x[n, i] / s[n] * 127, -127, 127)"
    )
    x = np.random.default_rng(0).normal(size=(1000, 5))
    assert derivation.backward(np.ones_like(x), x)[0].all()


def test_a_sum_of_differences_is_not_a_difference_of_sums():
    y, *_ = single("input a[N], b[M]\noutput y = sum(i, j, a[i] - b[j])", [1e7 + 1, 1e7 + 2, 1e7 + 3], [1e7 + 1] * 3)
    assert y == 9


@pytest.mark.parametrize("name", ["softmax", "log_softmax", "logsumexp", "cross_entropy"])
def test_a_logit_of_minus_infinity_gives_what_torch_gives(name):
    x = torch.tensor([[0.3, -math.inf, 1.0]], dtype=torch.float64, requires_grad=True)
    rest = [torch.tensor([0])] * (name == "cross_entropy")
    theirs = F.cross_entropy(x, *rest) if rest else getattr(torch, name)(x, -1)
    ours, cotangent = gp.derive(name).apply(x, *rest), torch.arange(1.0, 1 + theirs.numel()).view(theirs.shape)
    torch.testing.assert_close(*((y, torch.autograd.grad(y, x, cotangent)) for y in (ours, theirs)))


@pytest.mark.parametrize("scale", [0, 1e-9])
def test_a_short_vector_has_torchs_cosine_and_gradient(scale):
    a, b = (torch.tensor(each, dtype=torch.float64, requires_grad=True) for each in ([3 * scale, -scale], [1.0, 2.0]))
    both = gp.derive("cosine_similarity").apply(a, b), F.cosine_similarity(a, b, dim=-1)
    torch.testing.assert_close(*((y, torch.autograd.grad(y, (a, b))) for y in both))
