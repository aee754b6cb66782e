"""Verdicts at kinks, in tails, in hidden precisions and where the evidence is weak."""

import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import gradproof as gp
from tests.checking.layers import BF16, DTYPES, F16, F32, F64, custom, pointwise, randn, scaled, verdict
from tests.corpus.forms import KERNEL, ONE_DTYPE, in_form, spoiled
from tests.corpus.verdicts import result_of

every_dtype = pytest.mark.parametrize("dtype", DTYPES, ids=str)
both_truths = pytest.mark.parametrize("with_reference", [False, True], ids=["alone", "reference"])


def with_zeros(dtype):
    return (randn(6, 8) * (randn(6, 8, seed=1) > -0.5)).to(dtype)


def with_ties(dtype):
    return randn(6, 8).round().clamp(-1, 1).add(2).to(dtype)


def row_max(x):
    return x.amax(-1)


def layer_norm(x, weight):
    return F.layer_norm(x, weight.shape, weight)


@both_truths
@pytest.mark.parametrize(("dtype", "factor"), [(F64, 1.0001), (F32, 1.001), (F16, 1.05), (BF16, 1.25)], ids=str)
def test_a_small_factor_fails_and_a_pass_says_what_it_could_see(dtype, factor, with_reference):
    args, options = (
        (randn(16, 32, dtype=dtype), randn(32, dtype=dtype)),
        {"against": layer_norm} if with_reference else {},
    )
    assert 0 < gp.check(layer_norm, *args, **options).findings["x"].resolution < factor - 1
    findings = result_of(scaled(layer_norm, factor), *args, **options).findings
    assert (findings["x"].verdict, findings["arg1"].verdict) == ("fail", "pass")


@both_truths
@every_dtype
@pytest.mark.parametrize(("slope", "expected"), [(0, "pass"), (0.5, "pass"), (1, "pass"), (2, "fail"), (-1, "fail")])
def test_the_slope_of_relu_at_zero(slope, expected, dtype, with_reference):
    relu = pointwise(torch.relu, lambda x: (x > 0) + slope * (x == 0))
    assert verdict(relu, with_zeros(dtype), against=torch.relu if with_reference else None) == expected


@both_truths
@every_dtype
def test_the_shares_of_tied_maxima_must_sum_to_one(dtype, with_reference):
    x, options = with_ties(dtype), {"against": row_max} if with_reference else {}
    each_in_full = custom(row_max, lambda dy, x: dy[:, None] * (x == x.amax(-1, keepdim=True)))
    assert verdict(each_in_full, x, **options) == "fail"
    assert verdict(lambda x: x.max(-1).values, x, **options) == "pass"


@both_truths
def test_ties_across_arguments_and_among_a_thousand(with_reference):
    a, b = with_ties(F32), with_ties(F32).flip(0)
    both = custom(torch.maximum, lambda dy, a, b: (dy * (a >= b), dy * (b >= a)))
    assert verdict(both, a, b, against=torch.maximum if with_reference else None) == "fail"
    first = (lambda x: x.max(-1).values) if with_reference else None
    assert verdict(row_max, torch.ones(3, 1000), against=first) == "pass"


@every_dtype
def test_the_middle_of_three_ties_passes(dtype):
    assert verdict(lambda x: x.median(-1).values, with_ties(dtype)) == "pass"


@both_truths
@pytest.mark.parametrize("dtype", [F64, F32], ids=str)
@pytest.mark.parametrize(
    "layer",
    [lambda x: F.normalize(x, eps=1e-12), lambda x: x.abs() ** 1.5, lambda x: x[:, :1].norm(dim=1), torch.sign],
    ids=["narrow peak", "infinite curvature", "cone", "jump"],
)
def test_singular_points_with_a_right_gradient_pass(layer, dtype, with_reference):
    x = with_zeros(dtype).T.clone().index_fill_(0, torch.tensor([0]), 0.0)
    assert verdict(layer, x, against=layer if with_reference else None) == "pass"


@both_truths
def test_hundreds_of_kinks_may_all_be_taken_to_one_side(with_reference):
    x = (2 * randn(30, 31, dtype=F32)).round().clamp(-2, 2) / 2 + 3
    gp.check(lambda x: x.clamp(2, 4), x, against=(lambda x: F.hardtanh(x, 2, 4)) if with_reference else None)


def test_nan_from_an_overflow_inside_fails():
    layer = custom(lambda x: x.logsumexp(-1), lambda dy, x: dy[:, None] * x.exp() / x.exp().sum(-1, keepdim=True))
    assert verdict(layer, 4 * randn(3, 5, dtype=F32) - 800) == "fail"


@pytest.mark.parametrize("dtype", [F64, F32], ids=str)
def test_cancellation_in_a_saturated_backward_pass_is_not_failed(dtype):
    loss = pointwise(lambda x: F.softplus(-x), lambda x: x.sigmoid() - 1)
    assert verdict(loss, randn(6, dtype=dtype) + (30 if dtype == F64 else 13)) != "fail"
    for seed in range(5):
        assert verdict(lambda x: x.softmax(-1), 100 * randn(2, 3, dtype=dtype, seed=seed), probes=[]) != "fail"


def test_a_gradient_that_is_least_at_zero_passes_there():
    gp.check(lambda x: x * x.abs(), torch.zeros(20, dtype=F64))


def test_overlapping_windows_of_tied_values_pass():
    for seed in range(3):
        gp.check(lambda x: F.max_pool1d(x, 3, 2), randn(20, 1).expand(20, 99).clone(), seed=seed, probes=[])


def test_coinciding_kinks_may_all_be_closed_but_a_single_kink_may_not():
    w = torch.tensor([[-1.29, -0.56, 0.58]], dtype=F64)
    for seed in range(4):
        gp.check(lambda x: (x @ w).relu(), torch.zeros(1, 1, dtype=F64), seed=seed)
        gp.check(lambda x: ((x @ w).relu() @ w.T.abs()).sum(), torch.zeros(2, 1, dtype=F64), seed=seed)
    leaky = pointwise(lambda x: F.leaky_relu(x, 0.5), lambda x: (x > 0) + 0.5 * (x < 0))
    assert verdict(leaky, with_zeros(F64)) == "fail"


def test_a_fine_quantiser_is_not_taken_for_rounding():
    for seed in range(3):
        layer = pointwise(lambda x: (32 * x).round() / 32, torch.ones_like)
        assert result_of(layer, randn(16, 16, dtype=F32, seed=seed), seed=seed).cause == "straight-through"


@both_truths
def test_a_floating_label_that_is_tested_for_equality_is_no_kink(with_reference):
    def layer(x, label):
        return x.sin() * (label == 1)

    args, against = (randn(6, dtype=F32), torch.tensor([1.0, -1, 1, 1, -1, 1])), layer if with_reference else None
    assert [verdict(each, *args, against=against) for each in (layer, spoiled(layer, 2, 0))] == ["pass", "fail"]


@pytest.mark.parametrize("dtype", [F16, BF16], ids=str)
def test_a_missing_gradient_of_a_loss_does_not_hide_in_its_rounding(dtype):
    target = torch.arange(64)
    for loss in (lambda x: F.cross_entropy(x.float(), target).to(dtype), lambda x: x.float().square().mean().to(dtype)):
        assert verdict(scaled(loss, 0), randn(64, 512, dtype=dtype)) == "fail"
    assert verdict(lambda x: x.relu().sum(), -1 - randn(64, dtype=dtype).abs()) == "pass"


@pytest.mark.parametrize(("dtype", "with_reference"), [(BF16, True), (F32, False)], ids=str)
def test_a_scalar_beside_a_large_output_is_judged_alone(dtype, with_reference):
    def layer(factor):
        return lambda x: (x.sin(), scaled(lambda x: x.square().mean(), factor)(x))

    x, options = randn(128, 128, dtype=dtype), {"against": layer(1)} if with_reference else {}
    assert [verdict(layer(factor), x, **options) for factor in (1, 0, 2)] == ["pass", "fail", "fail"]


def test_an_output_that_only_the_reference_differentiates_fails():
    with pytest.raises(gp.GradientError, match="y1 does not require grad"):
        gp.check(lambda x: (x.sin(), x.cos().detach()), randn(4), against=lambda x: (x.sin(), x.cos()))


def test_a_ramp_narrower_than_any_step_is_not_failed():
    assert verdict(lambda x: (1e12 * x).clamp(-1, 1), with_zeros(F32)) != "fail"


@both_truths
@every_dtype
def test_nan_fails_where_the_slope_is_finite_and_is_inconclusive_where_it_is_not(dtype, with_reference):
    x = with_zeros(dtype)
    leaky = result_of(lambda x: (x * x).sqrt(), x, against=torch.abs if with_reference else None)
    assert leaky.verdict == "fail"
    singular = result_of(torch.sqrt, x.abs(), against=torch.sqrt if with_reference else None)
    assert (singular.verdict, singular.cause) == ("inconclusive", "not finite")
    assert result_of(torch.log, x - 9, against=torch.log if with_reference else None).cause == "not finite"


@both_truths
def test_infinite_masks_pass(with_reference):
    x = randn(5, 5, dtype=F32).masked_fill(torch.ones(5, 5).triu(1) > 0, -math.inf)
    assert (
        verdict(lambda x: x.log_softmax(-1), x, against=(lambda x: x.log_softmax(-1)) if with_reference else None)
        == "pass"
    )


@every_dtype
@pytest.mark.parametrize(
    "quantise", [torch.sign, torch.round, lambda x: (4 * x).round() / 4], ids=["sign", "round", "quarters"]
)
def test_straight_through_is_inconclusive_and_its_true_zero_gradient_passes(quantise, dtype):
    x = randn(16, 16, dtype=dtype)
    with pytest.raises(gp.Inconclusive, match="looks straight-through; pass against="):
        gp.check(pointwise(quantise, torch.ones_like), x)
    assert gp.check(quantise, x).resolution is None


@pytest.mark.parametrize("dtype", [F32, BF16], ids=str)
def test_a_doubled_gradient_below_the_outputs_rounding_does_not_pass(dtype):
    layer = pointwise(lambda x: 1e6 + 1e-3 * x, lambda x: torch.full_like(x, 2e-3))
    assert verdict(layer, randn(6, 8, dtype=dtype)) == "fail"
    assert verdict(in_form(layer, ONE_DTYPE, dtype), randn(6, 8, dtype=dtype)) == "inconclusive"


@both_truths
def test_saturated_layers_are_not_failed(with_reference):
    from_output = pointwise(F.elu, lambda x: F.elu(x) + 1)
    assert verdict(from_output, randn(6, dtype=F32) - 12, against=F.elu if with_reference else None) != "fail"
    assert verdict(torch.tanh, randn(6, dtype=F32) + 300, against=torch.tanh if with_reference else None) == "pass"


def test_a_layer_may_round_where_its_reference_is_exact():
    gp.check(lambda x, s: (x / s) * s - x, randn(5), randn(5, seed=1), against=lambda x, s: 0 * x * s, probes=[])


@both_truths
@pytest.mark.parametrize("dtype", [F64, F32], ids=str)
def test_a_large_output_does_not_hide_a_small_one(dtype, with_reference):
    def pair(second):
        return lambda x: (1e4 * x.sin(), 1e-3 * second(x))

    options = {"against": pair(torch.tanh)} if with_reference else {}
    assert verdict(pair(scaled(torch.tanh, 2)), randn(6, 8, dtype=dtype), **options) == "fail"
    x = torch.cat([randn(20), torch.tensor([25.0])]).to(dtype)
    exp = pointwise(torch.exp, lambda x: x.exp() * (1 + (x < 0)))
    assert verdict(exp, x, against=torch.exp if with_reference else None) == "fail"


def test_one_wrong_element_among_a_million_is_located():
    factor = torch.ones(1000, 1000, dtype=F64)
    factor[617, 283] = 1.1
    result = result_of(pointwise(torch.sin, lambda x: x.cos() * factor), randn(1000, 1000) / 2)
    assert result.findings["x"].worst == [617, 283]


def under_autocast(x):
    with torch.autocast("cpu"):
        return 1.1 * (x @ x.T).tanh().float()


def truncated(x):
    return (x.contiguous().view(torch.int32) & ~0x1FFF).view(F32)


HIDDEN = {
    "bfloat16": (under_autocast, lambda x: 1.1 * (x @ x.T).tanh(), F32),
    "float32": (
        pointwise(
            lambda x: 1.1 * torch.from_numpy(np.tanh(x.numpy().astype(np.float32)).astype(np.float64)),
            lambda x: 1.1 / x.float().cosh() ** 2,
        ),
        lambda x: 1.1 * x.tanh(),
        F64,
    ),
    "tf32": (
        custom(lambda x: truncated(x) @ truncated(x).T, lambda dy, x: truncated(dy + dy.T) @ truncated(x)),
        lambda x: x @ x.T,
        F32,
    ),
}


@both_truths
@pytest.mark.parametrize("precision", HIDDEN)
def test_a_lower_working_precision_is_measured_stated_and_held_to(precision, with_reference):
    layer, plain, dtype = HIDDEN[precision]
    x, options = randn(16, 16, dtype=dtype) / 4, {"against": plain} if with_reference else {}
    assert f"working precision of {precision}" in str(gp.check(layer, x, **options))
    assert verdict(scaled(layer, 1.01 if dtype == F64 else 1.3), x, **options) == "fail"


def test_a_tail_that_cancels_does_not_lower_the_precision():
    result = result_of(scaled(torch.special.ndtr, 1.001), torch.linspace(-9, 9, 20, dtype=F64))
    assert (result.verdict, result.precision) == ("fail", "float64")


def test_a_cast_mask_does_not_lower_the_precision():
    def layer(x):
        return x.sin() * (x > 0).float()

    assert verdict(scaled(layer, 1 + 1e-9), randn(6, 8), against=layer) == "fail"


@both_truths
def test_approx_admits_a_known_approximation_and_no_more(with_reference):
    layer = pointwise(F.gelu, lambda x: torch.ops.aten.gelu_backward(torch.ones_like(x), x, approximate="tanh"))
    x, options = randn(8, 16), {"against": F.gelu} if with_reference else {}
    assert verdict(layer, x, **options) == "fail"
    assert verdict(layer, x, approx=1e-3, **options) == "pass"
    assert verdict(scaled(layer, 1.02), x, approx=1e-3, **options) == "fail"


def test_a_wrong_forward_value_is_reported_as_that():
    with pytest.raises(gp.GradientError, match="forward is wrong"):
        gp.check(lambda x: x.sin() + 1e-9, randn(5), against=torch.sin)


def test_a_backward_pass_that_is_right_only_at_the_given_point_passes():
    x = randn(5)
    gp.check(pointwise(lambda z: z.sin() + 20 * (z - x) ** 2, torch.cos), x, probes=[])


def sine(jvp_factor):
    class Sine(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            ctx.save_for_forward(x)
            return x.sin()

        @staticmethod
        def backward(ctx, dy):
            return dy * ctx.saved_tensors[0].cos()

        @staticmethod
        def jvp(ctx, tangent):
            return jvp_factor * tangent * ctx.saved_tensors[0].cos()

    return Sine.apply


@both_truths
@every_dtype
def test_forward_mode_and_second_order(dtype, with_reference):
    x, options = randn(8, 8, dtype=dtype), {"against": torch.sin} if with_reference else {}
    assert {"x (jvp)", "x (order 2)", "dy (order 2)"} <= set(
        gp.check(sine(1), x, jvp=True, order=2, **options).findings
    )
    assert result_of(sine(1.2), x, jvp=True, **options).findings["x (jvp)"].verdict == "fail"
    detached = pointwise(torch.sin, lambda x: x.detach().cos())
    assert result_of(detached, x, order=2, **options).findings["x (order 2)"].verdict == "fail"


def test_rows_that_a_loss_rounds_away_leave_no_verdict_unless_a_sharper_truth_exists():
    def loss(x):
        return F.cross_entropy(x, torch.arange(len(x)))

    x = randn(64, 64, dtype=BF16)
    with pytest.raises(gp.Inconclusive, match=r"could not have seen a zeroed or doubled dx\[\d+, :\].*pass against="):
        gp.check(in_form(loss, ONE_DTYPE, BF16), x)
    assert not gp.check(in_form(loss, ONE_DTYPE, BF16), x, against=loss).not_checked
    assert gp.check(in_form(loss, KERNEL), x).truth == "finite differences in float64"
    assert gp.check(loss, x).truth == "a float64 replay"


@pytest.mark.parametrize("dtype", [F64, F32])
def test_a_failure_takes_a_bounded_number_of_passes(dtype):
    calls = []

    def loss(x):
        calls.append(None)
        return F.cross_entropy(x, torch.arange(len(x)))

    assert verdict(scaled(loss, 1.25), randn(64, 128, dtype=dtype)) == "fail"
    assert len(calls) < 1200


def test_a_detached_branch_below_the_rounding_fails():
    x, w = randn(4, 8, dtype=BF16), randn(8, 8, dtype=BF16, seed=1)
    assert verdict(lambda x, w: x + 1e-5 * (x @ w.detach()), x, w) == "fail"


def test_a_gradient_that_stays_zero_is_named_in_the_first_line():
    assert "dw is zero at all values tried" in str(gp.check(lambda x, w: x.sin(), randn(4), randn(4))).splitlines()[0]
    assert "zero" not in str(gp.check(lambda a, b: a * b, randn(4), torch.zeros(4, dtype=F64)))
    assert "zero" not in str(gp.explore(torch.relu, -randn(4).abs(), shapes="N", max_examples=12))
    with pytest.raises(gp.GradientError, match="zero at the given values, but at moved ones"):
        gp.check(spoiled(torch.relu, ..., 2), -randn(9).abs())


@every_dtype
@pytest.mark.parametrize(("slope", "expected"), [(0, "pass"), (0.5, "pass"), (2, "fail"), (-1, "fail")])
def test_a_hidden_kernel_cannot_vouch_for_its_own_slope_at_a_kink(slope, expected, dtype):
    relu = pointwise(torch.relu, lambda x: (x > 0) + slope * (x == 0))
    assert verdict(in_form(relu, KERNEL), with_zeros(dtype)) == expected


@pytest.mark.parametrize(
    ("form", "dtype"), [(KERNEL, F64), (KERNEL, BF16), (ONE_DTYPE, F32), (ONE_DTYPE, BF16)], ids=str
)
def test_wrong_shares_at_ties_do_not_pass_in_a_hidden_kernel(form, dtype):
    each_in_full = custom(row_max, lambda dy, x: dy[:, None] * (x == x.amax(-1, keepdim=True)))
    is_blunt = (form, dtype) == (ONE_DTYPE, BF16)
    found = [verdict(in_form(layer, form, dtype), with_ties(dtype)) for layer in (each_in_full, row_max)]
    assert found == ["inconclusive"] * 2 if is_blunt else found == ["fail", "pass"]


def test_a_term_that_rounds_away_in_a_tail_is_no_fault_at_second_order():
    x = torch.tensor(
        [-7.700493757825858, -28.536849427477534, -6.77105630526358, 48.23186670052875], dtype=torch.float64
    )
    assert gp.check(gp.derive("gelu").apply, x, order=2, probes=[], seed=1).passed


def test_large_terms_in_a_logarithm_do_not_hide_a_small_factor():
    x = randn(5, 6).detach()
    x[0] = 10_000
    layers = (lambda x: x.logcumsumexp(0), scaled(lambda x: x.logcumsumexp(0), 1.001))
    assert [verdict(each, x.requires_grad_()) for each in layers] == ["pass", "fail"]


def test_a_gradient_that_swings_faster_than_any_step_is_no_failure():
    torch.manual_seed(0)
    x = torch.randn(6, dtype=torch.float64)
    verdicts = {result_of(lambda x, k=k: x + (10.0**k * x).sin() / 10.0**k, x).verdict for k in (9, 12, 30)}
    assert "fail" not in verdicts


def test_a_straight_through_gradient_that_is_zero_at_the_example_does_not_pass():
    layer = custom(lambda x: x * 0, lambda dy, x: dy * x)
    assert result_of(layer, torch.zeros(4, dtype=torch.float64), probes=[]).cause == "straight-through"


def test_rounding_at_moved_values_is_no_failure():
    layer = custom(lambda w: (-w.exp()).exp(), lambda dy, w: -dy * (-w.exp()).exp() * w.exp())
    assert result_of(layer, torch.full((8,), -800.0)).verdict != "fail"


@every_dtype
@both_truths
@pytest.mark.parametrize("bound", [0.1, 0.7, 0.99])
def test_a_value_on_a_bound_that_its_dtype_rounds_may_take_either_slope(bound, with_reference, dtype):
    def clamp(x):
        return x.clamp(max=bound)

    x, against = torch.tensor([0.03, bound, -0.5, 2.0], dtype=dtype), clamp if with_reference else None
    assert result_of(clamp, x, against=against).passed
    doubled = custom(clamp, lambda dy, x: dy * ((x <= bound) + 1.0 * (x == bound)))
    assert result_of(doubled, x, against=against).verdict == "fail"


@pytest.mark.parametrize(
    ("slope_there", "expected"), [(1.0, "pass"), (0.7, "pass"), (0.99, "inconclusive"), (1.5, "fail")]
)
def test_a_kink_at_zero_is_found_behind_an_offset(slope_there, expected):
    def forward(x):
        return np.where(x + 1 > 1, 1.0, 0.7) * ((x + 1) - 1)

    def backward(dy, x):
        return dy * np.select([x + 1 > 1, x + 1 < 1], [1.0, 0.7], slope_there)

    assert verdict(gp.from_numpy(forward, backward), torch.zeros(200, dtype=F64)) == expected
