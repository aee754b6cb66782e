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


def test_a_row_masked_with_minus_infinity_has_logsumexp_minus_infinity():
    assert gp.derive("logsumexp").forward(np.array([[-np.inf, -np.inf], [0, -np.inf]])).tolist() == [-np.inf, 0]
