import numpy as np
import pytest
import torch
import torch.nn.functional as F

import gradproof as gp
from gradproof.checking.diagnose import api
from tests.corpus import unseen2
from tests.explore.dormant import function


def randn(*shape, dtype=torch.float64, seed=0):
    return torch.randn(shape, dtype=dtype, generator=torch.Generator().manual_seed(seed))


def causes(layer, *args, checker=gp.check, **options):
    with pytest.raises(gp.GradientError) as caught:
        checker(layer, *args, probes=[], **options)
    return [note.removeprefix("likely cause: ") for note in caught.value.result.notes if note.startswith("likely")]


def rows(x):
    return torch.arange(len(x))[:, None]


SINE = {
    "dx is 2x too large": lambda dy, x: 2 * dy * x.cos(),
    "dx is 3x too small": lambda dy, x: dy * x.cos() / 3,
    "dx has the wrong sign": lambda dy, x: -dy * x.cos(),
    "dx is zero": lambda dy, x: 0 * dy,
    "dx is missing": lambda dy, x: None,
    "dx ignores the cotangent dy": lambda dy, x: x.cos(),
    "dx applies the cotangent dy twice": lambda dy, x: dy * dy * x.cos(),
    "dx uses the first row of the cotangent": lambda dy, x: dy[0] * x.cos(),
    "dx is zero in the last 2 of 7 rows, and right elsewhere": lambda dy, x: dy * x.cos() * (rows(x) < 5),
    "dx is 2x too large where x < 0, and right elsewhere": lambda dy, x: dy * x.cos() * (1 + (x < 0)),
    "dx is wrong only in the first row": lambda dy, x: dy * x.cos() + (rows(x) == 0),
    "dx is transposed": lambda dy, x: (dy * x.cos()).T,
}


def hidden_sine(x):
    """It cannot be replayed, so the truth is finite differences."""
    return torch.as_tensor(np.sin(x.detach().numpy()))


any_truth = pytest.mark.parametrize(
    ("sine", "against"),
    [(torch.sin, None), (hidden_sine, None), (torch.sin, torch.sin)],
    ids=["replay", "differences", "reference"],
)


@any_truth
@pytest.mark.parametrize("cause", SINE)
def test_the_cause_is_named_with_any_source_of_truth(cause, sine, against):
    (found,) = causes(function(sine, SINE[cause]), randn(7, 7), against=against)
    assert found.startswith(cause)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_factor_is_named_in_low_precision(dtype):
    layer = function(torch.sin, SINE["dx is 2x too large"])
    assert causes(layer, randn(8, 9, dtype=dtype), against=torch.sin) == ["dx is 2x too large"]


@any_truth
@pytest.mark.parametrize("shape", [(), (2,), (5, 6), (40, 50)])
def test_an_error_with_no_pattern_gets_no_cause(shape, sine, against):
    layer = function(sine, lambda dy, x: dy * (x.cos() + 0.3 + x.mul(3).sin() / 5))
    assert causes(layer, randn(*shape), against=against) == []


@pytest.mark.parametrize("sine", [torch.sin, hidden_sine])
def test_a_factor_on_the_sampled_entries_alone_is_not_named(sine):
    def backward(dy, x):
        gradient = 2 * dy * x.cos()
        gradient[17, 20:23] = 5
        return gradient

    assert causes(function(sine, backward), randn(40, 50)) == []


@pytest.mark.parametrize("sine", [torch.sin, hidden_sine])
def test_a_dropped_tail_of_a_large_gradient_is_found_from_a_sample(sine):
    layer = function(sine, lambda dy, x: dy * x.cos() * (rows(x) < 32))
    assert causes(layer, randn(40, 50)) == ["dx is zero in the last 8 of 40 rows, and right elsewhere"]


def test_nan_is_tied_to_the_values_that_give_it():
    x = randn(5, 6).relu()
    assert causes(function(torch.abs, lambda dy, x: dy * x / x.abs()), x) == ["dx is NaN where x is 0"]


def test_nan_is_not_tied_to_an_edge_that_no_value_is_near():
    layer = function(F.softplus, lambda dy, x: dy * x.exp() / (1 + x.exp()))
    x = torch.tensor([-900, -300, -20, 800, 900, 1000], dtype=torch.float64)[[3, 0, 4, 1, 5, 2]]
    assert causes(layer, x, against=F.softplus) == []


@pytest.mark.parametrize("seed", range(4))
def test_the_cotangent_of_a_scalar_loss_is_not_taken_for_a_factor(seed):
    layer = function(lambda x: (x * x).sum(), lambda dy, x: 2 * x)
    assert causes(layer, randn(20), seed=seed) == ["dx ignores the cotangent dy, taking it to be 1"]


def test_entries_too_small_to_show_an_error_are_no_region():
    layers = [lambda x, eps=eps: F.rms_norm(x, (64,), eps=eps) for eps in (1e-3, 1e-6)]
    assert causes(layers[0], randn(32, 64, dtype=torch.float32), against=layers[1]) == []


def test_an_error_that_grows_out_of_the_rounding_has_no_threshold():
    layer = function(torch.sin, lambda dy, x: dy * x.cos() * (1 + x**4 / 10))
    x = torch.linspace(-1.5, 1.5, 200)[torch.randperm(200, generator=torch.Generator().manual_seed(0))]
    assert causes(layer, x, against=torch.sin) == []


def test_an_error_that_starts_at_once_has_a_threshold():
    layer = function(torch.sin, lambda dy, x: dy * (x.cos() + (x > 0.4)))
    (found,) = causes(layer, randn(200), against=torch.sin)
    assert found.startswith("dx is wrong only where x >= 0.4")


def test_explore_does_not_blame_the_rows_that_happen_to_hold_the_bad_values():
    (case,) = (case for case in unseen2.CASES if case.name == "z-loss/unshifted-softmax")
    x = randn(5, 13, dtype=torch.float32)
    found = causes(case.fn, x, checker=gp.explore, against=case.against, shapes=case.shapes)
    assert not any("rows" in line for line in found)


def test_explore_names_rows_that_are_wrong_whatever_the_values():
    layer = function(torch.sin, SINE["dx is wrong only in the first row"])
    found = causes(layer, randn(7, 7), checker=gp.explore, against=torch.sin, shapes="N H")
    assert found == ["dx is wrong only in the first row"]


def test_a_factor_that_equals_a_scalar_argument_says_so():
    layer = function(lambda x, a: a * x.sin(), lambda dy, x, a: (dy * x.cos(), (dy * x.sin()).sum()))
    found = causes(layer, randn(6), torch.tensor(0.3, dtype=torch.float64))
    assert found == ["darg0 is 3.33x too large (a factor equal to 1/arg1 here)"]


def test_a_missing_conjugate():
    layer = function(lambda z: z * z, lambda dy, z: 2 * dy * z)
    (found,) = causes(layer, randn(5, dtype=torch.complex128))
    assert "lacks a conjugate" in found


def test_swapped_gradients_and_a_forgotten_factor():
    args = randn(6), randn(6, seed=1)
    swapped = function(lambda a, b: a * b.sin(), lambda dy, a, b: (dy * a * b.cos(), dy * b.sin()))
    assert causes(swapped, *args) == ["darg0 holds the gradient of arg1", "darg1 holds the gradient of arg0"]
    forgotten = function(lambda a, b: a * b.sin(), lambda dy, a, b: (dy * b.sin(), dy * b.cos()))
    assert causes(forgotten, *args) == ["darg1 lacks the factor arg0"]


def test_repeated_indices():
    layer = function(lambda w, i: w[i], lambda dy, w, i: (torch.zeros_like(w).index_put_((i,), dy), None))
    (found,) = causes(layer, randn(6, 3), torch.tensor([1, 4, 1, 0, 2]))
    assert found == "darg0 is wrong only in the rows that arg1 repeats"


BIASED = function(lambda x: x.var(0, correction=0), lambda dy, x: 2 * dy * (x - x.mean(0)) / max(len(x) - 1, 1))


def test_check_says_which_size_a_factor_equals():
    assert causes(BIASED, randn(9, 4)) == ["dx is 1.125x too large (a factor equal to x.shape[0]/(x.shape[0]-1) here)"]


def test_explore_tells_a_size_from_a_constant_by_trying_another():
    options = {"checker": gp.explore, "shapes": "N H"}
    assert causes(BIASED, randn(2, 2), **options) == ["dx is 2x too large (a factor of N/(N-1))"]
    assert causes(function(torch.sin, SINE["dx is 2x too large"]), randn(2, 2), **options) == ["dx is 2x too large"]


def batch_norm(mean_term=1, variance_term=lambda n: 1):
    def backward(dy, x, gamma, beta):
        scale = (x.var(0, correction=0) + 1e-5).rsqrt()
        xhat, g = (x - x.mean(0)) * scale, dy * gamma
        dx = scale * (g - mean_term * g.mean(0) - variance_term(len(x)) * xhat * (g * xhat).mean(0))
        return dx, (dy * xhat).sum(0), dy.sum(0)

    return function(lambda x, g, b: g * (x - x.mean(0)) / (x.var(0, correction=0) + 1e-5).sqrt() + b, backward)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_missing_term_is_named_in_low_precision(dtype):
    args = [randn(*shape, dtype=dtype) for shape in ((6, 5), (5,), (5,))]
    (found,) = causes(batch_norm(mean_term=0), *args, against="batchnorm")
    assert found.startswith("dx lacks the term  -gamma[l] * sum(i, dy[i, l])")


def test_two_wrong_terms_are_both_named():
    found = causes(batch_norm(0, lambda n: -1), randn(6, 5), randn(5), randn(5), against="batchnorm")
    assert sorted(line.partition("  ")[0] for line in found) == [
        "dx has the wrong sign on the term",
        "dx lacks the term",
    ]


def test_a_term_is_diagnosed_away_from_the_shrunk_case():
    layer = batch_norm(variance_term=lambda n: n / max(n - 1, 1))
    (found,) = causes(layer, checker=gp.explore, against="batchnorm", sizes={"N": range(2, 9), "H": 2})
    assert found.startswith("dx has 1.25x (a factor of N/(N-1)) the term  -(x[k, l] - mu[l])")


def test_another_eps_is_named():
    (found,) = causes(lambda x, w: F.rms_norm(x, w.shape, w, 1e-5), randn(4, 6), randn(6), against="rmsnorm")
    assert found.startswith("y is computed with eps = 1e-05, where the formula has 1e-06")


def test_a_crash_in_diagnosis_leaves_the_verdict(monkeypatch, caplog):
    monkeypatch.setattr(api, "EXPLANATIONS", (lambda symptom: 1 / 0,))
    assert causes(function(torch.sin, SINE["dx is 2x too large"]), randn(4)) == []
    assert "ZeroDivisionError" in caplog.text
    caplog.clear()


def test_torchs_default_eps_and_class_axis_are_named():
    (found,) = causes(torch.nn.RMSNorm(16), randn(4, 16, dtype=torch.float32) / 10, against="rmsnorm")
    assert found.startswith("y is computed with eps of about 1.2e-07, where the formula has 1e-06")
    found = causes(F.cross_entropy, randn(2, 3, 3), torch.tensor([[0, 2, 1], [1, 1, 0]]), against="cross_entropy")
    assert found == ["the layer works along axis 1 of x, and the formula along the last"]
