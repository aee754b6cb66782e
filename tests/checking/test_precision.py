"""The precision that a gradient is held to, and what is said of one that misses it."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import gradproof as gp
from tests.checking.layers import BF16, F16, F32, F64, custom, pointwise, randn, scaled, verdict
from tests.corpus.forms import KERNEL, OPERATORS, in_form, spoiled, unseen
from tests.corpus.verdicts import result_of


def tf32(x):
    """Rounds to 10 bits where torch cannot watch, as a kernel does."""
    with unseen():
        return ((x.contiguous().view(torch.int32) + 0x1000) & ~0x1FFF).view(F32)


def float8(x, dtype=torch.float8_e4m3fn):
    scale = torch.finfo(dtype).max / x.abs().max().clamp(min=1e-30)
    return (x * scale).to(dtype).to(x.dtype) / scale


def product(forward, backward, cotangent):
    return custom(
        lambda a, b: forward(a) @ forward(b),
        lambda dy, a, b: (cotangent(dy) @ backward(b).T, backward(a).T @ cotangent(dy)),
    )


def recurrent(dot):
    def cell(x, w):
        h = torch.zeros_like(x)
        for _ in range(3):
            h = (dot(h + x, w) + 0.1).tanh()
        return h

    return cell


TF32 = product(tf32, tf32, tf32)
FLOAT8 = product(float8, float8, torch.clone)
PRODUCTS = {
    "tf32": (TF32, torch.matmul, (16, 256, 16)),
    "tf32 in the backward pass": (product(torch.clone, tf32, tf32), torch.matmul, (16, 32, 16)),
    "tf32 with a bias, in a loop": (recurrent(TF32), recurrent(torch.matmul), (4, 16, 16)),
    "float8": (FLOAT8, torch.matmul, (16, 32, 16)),
    "float8 with its cotangent": (
        product(float8, float8, lambda dy: float8(dy, torch.float8_e5m2)),
        torch.matmul,
        (32, 32, 32),
    ),
}


@pytest.mark.parametrize("with_reference", [False, True], ids=["alone", "reference"])
@pytest.mark.parametrize("name", PRODUCTS)
def test_a_product_in_a_narrow_format_is_an_ordinary_layer(name, with_reference):
    layer, plain, (rows, inner, columns) = PRODUCTS[name]
    args = randn(rows, inner, dtype=F32), randn(inner, columns, dtype=F32, seed=1) / inner**0.5
    options = {"against": plain} if with_reference else {}
    assert gp.check(layer, *args, **options).precision == name.split()[0]
    for where, factor in ((1, 0), (2, 2), ((..., 3), -1), (..., 1.25)):
        assert verdict(spoiled(layer, where, factor), *args, **options) == "fail", (where, factor)


def test_only_casts_on_the_path_to_an_output_lower_its_precision():
    def layer(factor):
        return lambda x: (x.bfloat16().sin().float(), scaled(torch.cos, factor)(x))

    assert [verdict(layer(factor), randn(8, 8, dtype=F32)) for factor in (1, 1.002)] == ["pass", "fail"]


def test_a_cast_in_the_backward_pass_counts():
    layer = pointwise(torch.sin, lambda x: x.bfloat16().cos())
    assert gp.check(layer, randn(8, 8, dtype=F32)).precision == "bfloat16"


def test_a_cast_in_the_backward_pass_does_not_excuse_the_cancellation_that_it_causes():
    layer = custom(lambda x: x.var(-1, correction=0), lambda dy, x: dy[:, None] * (x - x.mean(-1, True).half()) / 8)
    assert [verdict(layer, randn(8, 16, dtype=F32) + mean) for mean in (0, 500)] == ["pass", "fail"]


def fault_of(layer, *args, **options):
    result = result_of(layer, *args, **options)
    (found,) = {finding.fault for finding in result.findings.values() if finding.verdict == "fail"}
    assert ("right mathematics that loses accuracy" in str(result)) == (found == "accuracy")
    return found


@pytest.mark.parametrize("dtype", [BF16, F16], ids=str)
@pytest.mark.parametrize("is_hidden", [False, True])
def test_a_sum_carried_in_half_precision_loses_accuracy(is_hidden, dtype):
    def running_sum(dy):
        return sum(dy, start=dy.new_zeros(dy.shape[1]))

    def backward(dy, x, bias):
        if not is_hidden:
            return dy, running_sum(dy)
        with unseen():
            return dy, running_sum(dy)

    args = randn(2048, 8, dtype=dtype), randn(8, dtype=dtype)
    assert fault_of(custom(torch.add, backward), *args, probes=[]) == "accuracy"


def test_underflow_and_overflow_that_the_result_does_not_force_fail():
    x = randn(8, 8, dtype=F16)
    assert fault_of(custom(torch.sin, lambda dy, x: dy * 1e-4 * 1e-3 * x.cos() * 1e3 * 1e4), x) == "accuracy"
    assert fault_of(custom(torch.sin, lambda dy, x: dy * 1e3 * 1e3 * x.cos() / 1e3 / 1e3), x) == "accuracy"
    assert verdict(lambda x: (1e-3 * x.float().sin() ** 9).half(), x) == "pass"


def test_small_rows_that_a_narrow_cast_flushes_fail():
    gains = torch.tensor([1.0] * 7 + [1e-9])[:, None]
    layer = custom(lambda x: gains * x.sin(), lambda dy, x: (dy * gains).half() * x.cos())
    assert fault_of(layer, randn(8, 8, dtype=F32)) == "accuracy"


@pytest.mark.parametrize("form", [OPERATORS, KERNEL])
@pytest.mark.parametrize("dtype", [F64, F32, BF16], ids=str)
def test_a_wrong_row_is_wrong_mathematics(dtype, form):
    assert fault_of(in_form(spoiled(torch.sin, 2, 2), form), randn(8, 8, dtype=dtype)) == "mathematics"


@pytest.mark.parametrize("dtype", [F32, BF16], ids=str)
def test_a_slope_from_a_stored_output_passes_and_a_dropped_tail_does_not(dtype):
    x = 2 * randn(32, 32, dtype=dtype)
    gp.check(pointwise(F.elu, lambda x: (F.elu(x) + 1).clamp(max=1)), x)
    assert verdict(pointwise(torch.exp, lambda x: x.exp() * (x > -5)), x) == "fail"


def test_approx_loosens_each_entry_by_what_it_says_and_no_more():
    def off_by(error):
        return pointwise(torch.sin, lambda x: x.cos() + error * (torch.arange(len(x)) == 7))

    assert [verdict(off_by(error), randn(1000), approx=1e-2) for error in (0.009, 0.03)] == ["pass", "fail"]


@pytest.mark.parametrize(("dtype", "small"), [(F32, 1e-9), (BF16, 1e-3)], ids=str)
def test_curvature_is_not_taken_for_rounding(dtype, small):
    x = randn(8, 8, dtype=dtype) * torch.tensor([small] + [1] * 7, dtype=dtype)[:, None]
    assert verdict(spoiled(torch.mul, 0, -1), randn(8, 8, dtype=dtype, seed=1), x) == "fail"
    assert verdict(spoiled(lambda x: x**3, 0, 2), x) == "fail"


@pytest.mark.parametrize("scale", [1, 2.0**-30])
def test_the_underflow_of_a_float16_weight_does_not_swallow_a_float32_gradient(scale):
    def layer(x, w):
        return x * w.half().float() * scale

    args = randn(8, 8, dtype=F32).requires_grad_(), randn(8, dtype=F32)
    assert [verdict(each, *args) for each in (layer, spoiled(layer, 2, -1))] == ["pass", "fail"]


def test_a_value_that_is_flushed_to_zero_and_then_multiplied_is_no_fault():
    gp.check(pointwise(F.silu, lambda x: x.sigmoid() * (1 + x * (1 - x.sigmoid()))), torch.tensor([-1, -89, -91.0]))


@pytest.mark.parametrize("dtype", [F32, BF16, F16], ids=str)
def test_labels_on_the_edge_of_the_domain_pass(dtype):
    gp.check(F.binary_cross_entropy, randn(64).sigmoid().to(dtype), (randn(64, seed=1) > 0).to(dtype))


@pytest.mark.parametrize("dtype", [F32, BF16], ids=str)
def test_neighbouring_numbers_are_no_tie(dtype):
    x = torch.ones(4, 2, dtype=dtype) + torch.tensor([0, torch.finfo(dtype).eps], dtype=dtype)
    assert verdict(custom(lambda x: x.amax(1), lambda dy, x: dy[:, None] * (x == 1)), x) == "fail"


def test_forward_mode_through_a_saturated_activation_passes():
    gp.check(lambda x, w: (x @ w).tanh(), randn(8, 8, dtype=BF16), randn(8, 8, dtype=BF16, seed=1), jvp=True)


def test_a_module_whose_output_rounds_otherwise_under_a_probe_passes():
    for seed in range(3):
        torch.manual_seed(seed)
        stages = [nn.Linear(16, 32), nn.LayerNorm(32), nn.GELU(), nn.Linear(32, 8), nn.Flatten(), nn.Linear(40, 3)]
        gp.check(nn.Sequential(*stages).to(BF16), randn(4, 5, 16, dtype=BF16, seed=seed))


def test_a_gradient_that_is_all_cancellation_passes():
    gp.check(nn.LayerNorm(1), randn(4, 1, dtype=F32))


def test_a_reference_that_cancels_is_no_sharper_than_its_rounding():
    def curvature(x):
        return x.sigmoid() * (-x).sigmoid() * (-x / 2).tanh()

    for seed in range(3):
        layer = pointwise(lambda x: x.sigmoid() * (1 - x.sigmoid()), curvature)
        gp.check(layer, randn(20, 50, seed=seed) / 1e6, against=lambda x: x.sigmoid() * (1 - x.sigmoid()), seed=seed)


@pytest.mark.parametrize("dtype", [BF16, F16, F32], ids=str)
@pytest.mark.parametrize(("factor", "expected"), [(1, "pass"), (0, "fail"), (2, "fail")])
def test_a_small_loss_that_is_packed_into_the_output_is_judged(dtype, factor, expected):
    penalty = scaled(lambda x: 0.01 * x.square().mean(), factor)
    assert verdict(lambda x: torch.cat([x.sin().flatten(), penalty(x)[None]]), randn(48, 48, dtype=dtype)) == expected


def test_a_float32_sum_in_which_one_term_swallows_the_rest_is_rounding():
    logits = randn(2, 50_000, dtype=F32) / 4 - 18
    logits[:, 0] = 0
    target = torch.tensor([1, 1])
    assert [verdict(scaled(F.cross_entropy, k), logits, target, probes=[]) for k in (1, 1.02)] == ["pass", "fail"]


def test_an_underflow_far_below_the_other_entries_is_no_failure():
    assert verdict(lambda x: (-1e20 * x).exp(), torch.tensor([1e-20, 1.1e-18]), probes=[]) != "fail"
    x, scale = randn(8, 8, dtype=F32) * 1e-8, randn(8, 8, dtype=F32, seed=1) * 1e10
    assert verdict(lambda x, s: (x * s).softmax(-1) * s, x, scale, probes=[]) != "fail"


@pytest.mark.parametrize(("factor", "expected"), [(1, "pass"), (1 + 1e-5, "fail")])
def test_an_operator_that_torch_computes_to_nine_digits_raises_no_alarm(factor, expected):
    x = randn(3, 4, dtype=F64).abs() + 0.5
    exact = pointwise(torch.digamma, lambda x: factor * torch.special.zeta(2, x))
    assert verdict(exact, x, against=torch.digamma, probes=[]) == expected
