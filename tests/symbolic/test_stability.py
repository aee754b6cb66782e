"""Exponentials written the naive way stay finite and right at ±1000."""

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
