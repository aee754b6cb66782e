"""A formula as the truth, and NumPy pairs as the layer."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import gradproof as gp
from tests.checking.layers import DTYPES, F32, pointwise, randn, scaled, verdict
from tests.corpus.verdicts import result_of

RMSNORM = """
input x[N, H], w[H]
const eps = 1e-6
output y[n, i] = w[i] * x[n, i] / sqrt(mean(j, x[n, j]^2) + eps)
"""
WINDOW = """
input x[N]
output y[n] = surrogate(where(x[n] >= 0, 1, -1), where(abs(x[n]) <= 1, x[n], 0))
"""
STOCHASTIC = """
input w[M, K]
noise u[M, K]
output wb[i, j] = surrogate(where(u[i, j] < clip((w[i, j] + 1) / 2, 0, 1), 1, -1), w[i, j])
"""
DROPOUT = """
input x[N]
noise u[N]
output y[n] = where(u[n] < 0.25, 0, x[n] / 0.75)
"""


def rms_norm(x, w, eps=1e-6):
    return F.rms_norm(x, w.shape, w, eps)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_a_formula_judges_every_order_in_every_dtype(dtype):
    args = randn(4, 16, dtype=dtype), randn(16, dtype=dtype)
    assert gp.check(rms_norm, *args, against=RMSNORM, order=2, jvp=True).sizes == {"N": 4, "H": 16}
    with pytest.raises(gp.GradientError, match=r"dx is wrong \(\w+, cpu, N=4, H=16\); forward and dw are right"):
        gp.check(scaled(rms_norm, 1.2), *args, against=RMSNORM)


def test_keywords_set_constants_and_parameters_follow_the_arguments():
    gp.check(rms_norm, randn(4, 8), randn(8), kwargs={"eps": 0.5}, against=RMSNORM)
    gp.check(nn.RMSNorm(8, eps=1e-6), randn(4, 8, dtype=F32), against=RMSNORM)
    assert verdict(nn.RMSNorm(8, eps=1e-3), randn(4, 8, dtype=F32), against=RMSNORM) == "fail"


def test_a_call_that_does_not_fit_lists_both_sides():
    with pytest.raises(gp.UsageError, match=r"takes \(x, w\), but the call has \(x\[4, 8\]\)"):
        gp.check(torch.sin, randn(4, 8), against=RMSNORM)
    with pytest.raises(gp.UsageError, match="does not fit"):
        gp.check(torch.mul, randn(4, 8), randn(1), against=RMSNORM)


def binarize(x):
    return torch.where(x >= 0, 1, -1).to(x.dtype)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_a_surrogate_fixes_the_slope_at_a_kink_and_the_value_at_a_jump_is_exact(dtype):
    x = torch.tensor([-2, -1, -0.5, 0, 0.5, 1, 2], dtype=dtype)
    gp.check(pointwise(binarize, lambda x: x.abs() <= 1), x, against=WINDOW)
    assert verdict(pointwise(binarize, lambda x: x.abs() < 1), x, against=WINDOW) == "fail"
    assert result_of(pointwise(torch.sign, lambda x: x.abs() <= 1), x, against=WINDOW).findings["forward"].worst == [3]


@pytest.mark.parametrize(("slope", "expected"), [(0, "pass"), (0.5, "pass"), (1, "pass"), (2, "fail")])
def test_each_of_torchs_slopes_at_the_bounds_of_a_clipped_stand_in_is_right(slope, expected):
    layer = pointwise(binarize, lambda x: (x.abs() < 1) + slope * (x.abs() == 1))
    assert verdict(layer, torch.linspace(-2, 2, 9), against="binary_activation") == expected


def stochastic(probability, slope=torch.ones_like):
    return pointwise(lambda w: binarize(probability(w) - torch.rand_like(w)), slope)


def hard_sigmoid(w):
    return ((w + 1) / 2).clamp(0, 1)


def test_a_layer_with_its_own_noise_is_judged_by_its_mean():
    w = randn(6, 8, dtype=F32)
    assert "false alarms below 1e-6" in str(gp.check(stochastic(hard_sigmoid), w, against=STOCHASTIC))
    with pytest.raises(gp.GradientError, match="the mean wb of 2048 draws is wrong"):
        gp.check(stochastic(torch.sigmoid), w / 4, against=STOCHASTIC)
    with pytest.raises(gp.GradientError, match="dw is wrong"):
        gp.check(stochastic(hard_sigmoid, lambda w: w.abs() <= 1), w, against=STOCHASTIC)


def test_a_noisy_gradient_must_belong_to_its_own_draw():
    x = randn(32)
    gp.check(lambda x: F.dropout(x, 0.25), x, against=DROPOUT)
    redrawn = pointwise(lambda x: F.dropout(x, 0.25), lambda x: F.dropout(torch.ones_like(x), 0.25))
    assert verdict(redrawn, x, against=DROPOUT) == "fail"


def test_noise_that_is_passed_is_compared_exactly_and_has_no_gradient():
    def layer(x, u):
        return x * (u >= 0.25) / 0.75

    result = gp.check(layer, randn(9), randn(9, seed=1).sigmoid(), against=DROPOUT)
    assert list(result.findings) == ["forward", "x"] and not result.not_checked


def affine(x, w, shift=0.0):
    return x @ w + shift


def test_a_numpy_pair_with_keywords():
    args = np.linspace(-1, 1, 12).reshape(3, 4), np.linspace(0, 1, 8).reshape(4, 2)
    gp.check(gp.from_numpy(affine, lambda dy, x, w, shift: (dy @ w.T, x.T @ dy)), *args, kwargs={"shift": 2.0})
    with pytest.raises(gp.GradientError, match=r"affine: dw is wrong.*dx is right"):
        gp.check(gp.from_numpy(affine, lambda dy, x, w: (dy @ w.T, 2 * x.T @ dy)), *args)
    with pytest.raises(gp.UsageError, match="returned 1 gradients, but the floating arrays are x, w"):
        gp.check(gp.from_numpy(affine, lambda dy, x, w: dy @ w.T), *args)
    with pytest.raises(gp.GradientError, match=r"has shape \(3, 4\), not \(4,\)"):
        gp.check(gp.from_numpy(np.add, lambda dy, x, b: (dy, dy)), args[0], np.ones(4))


def test_a_numpy_pair_in_the_style_of_course_assignments():
    def forward(x, labels, options):
        return np.sin(x[labels]) * options["gain"], (x, labels, options)

    def backward(dy, cache):
        x, labels, options = cache
        dx = np.zeros_like(x)
        np.add.at(dx, labels, dy * np.cos(x[labels]) * options["gain"])
        return dx

    gp.check(gp.from_numpy(forward, backward, cache=True), np.linspace(0, 1, 4), np.array([0, 0, 3]), {"gain": 2})


def test_numpy_code_that_overwrites_its_cotangent_fails():
    def backward(dy, x):
        dy[x <= 0] = 0
        return dy

    with pytest.raises(gp.GradientError, match="the cotangent dy is overwritten"):
        gp.check(gp.from_numpy(lambda x: np.maximum(x, 0), backward), np.linspace(-1, 1, 4))


def test_numpy_gradients_for_some_arguments_in_every_order():
    def backward(dy, mask, x):
        return (dy * mask * np.cos(x),)

    backward.gradients_for = (1,)

    def layer(curvature):
        return gp.from_numpy(
            lambda mask, x: mask * np.sin(x),
            backward,
            jvp=lambda tx, mask, x: tx * mask * np.cos(x),
            double_backward=lambda ddx, dy, mask, x: (ddx * mask * np.cos(x), ddx * dy * mask * curvature(x)),
        )

    args = np.linspace(1, 2, 5), np.linspace(-1, 1, 5)
    assert "mask" not in gp.check(layer(lambda x: -np.sin(x)), *args, order=2, jvp=True).findings
    assert result_of(layer(np.sin), *args, order=2).findings["x (order 2)"].verdict == "fail"
