"""Generated code means what the formula says, also where arrays and floats would make it mean something else."""

import math
import time

import numpy as np
import pytest
import torch

import gradproof as gp
from tests.fuzz.values import check_values

NAN = math.nan
FORWARD = {
    "a test of a scalar inside a sum": (
        "input x[N], z[M], t\noutput y = sum(i, j, where(x[i] > 0, where(z[j] > 0, where(t > 0, 1, 0), 0), 0))",
        ([1.0, 1], [1.0, 1, 1], -1.0),
        0,
    ),
    "an index argument read off its axis": (
        "input x[N]\nindex t[N] in N\noutput y[i] = x[i] * t[i * i]",
        ([1.0, 1, 1], [1, 2, 0]),
        [1, 2, NAN],
    ),
    "the same, in a subscript": (
        "input x[N]\nindex t[N] in N\noutput y[i in N] = x[max(t[i * i] - 1, 0)]",
        ([1.0, 2, 3], [1, 2, 0]),
        [1, 2, NAN],
    ),
    "a constant definition read off its axis": (
        "input x[N]\nh[i in N] = x[0]\noutput y[i in N] = h[i * i]",
        ([4.0, 1, 1],),
        [4, 4, NAN],
    ),
    "a fraction of a size": ("input x[N]\noutput y = sum(i, where(i < 7 * N / 100, x[i], 0))", ([1.0] * 100,), 7),
    "the same, with a name": ("input x[N]\nn = 0.07 * N\noutput y = sum(i, where(i < n, x[i], 0))", ([1.0] * 100,), 7),
    "a fraction beside a choice of indices": (
        "input x[N]\noutput y[i] = where(abs(where(x[i] > 0, i, 0) - N / 3) <= 2 / 3, x[i], 0)",
        ([1.0, 2, 3, 4, 5],),
        [0, 2, 3, 0, 0],
    ),
    "the floor of such a fraction": (
        "input x[N]\noutput y[i] = floor(where(x[i] > 0, 29 * i, 0) * 0.01 * 100)",
        ([1.0, 1, -1],),
        [0, 29, 0],
    ),
    "a remainder of large numbers": (
        "input x[N]\noutput y[i] = where(i * 2654435761 - 7 * floor(i * 2654435761 / 7) == 0, x[i], 0)",
        ([1.0] * 15,),
        [i % 7 == 0 for i in range(15)],
    ),
    "a test beyond int64": ("input x[N]\noutput y[i] = where(i^70 > 5, x[i], 0)", ([1.0] * 3,), [0, 0, 1]),
    "a division by index 0 in a branch not taken": (
        "input x[N]\noutput y[i] = where(i > 0, floor(N / i), 0) * x[i]",
        ([1.0] * 3,),
        [0, 3, 1],
    ),
    "a division by an index argument off its axis": (
        "input x[N]\nindex t[N] in N\noutput y[i] = where(i < 9, floor(N / t[i + 1]), 0) * x[i]",
        ([1.0] * 3, [0, 1, 2]),
        [3, 1, NAN],
    ),
    "the root of a square of indices": (
        "input x[N]\noutput y[i in N] = sum(j, x[j] * sqrt((i - j)^2))",
        ([1.0] * 3,),
        [3, 2, 3],
    ),
    "the same of a size, on an empty axis": ("input x[N]\noutput y = sqrt((1 - N)^2)", ([],), 1),
    "a maximum of nothing, whose term lacks the index": (
        "input x[N], s\noutput y = amax(i in N, s)",
        ([], 2.0),
        -np.inf,
    ),
    "a minimum of nothing, whose term lacks one index": (
        "input x[N]\noutput y = amin(i, k in N - 3, x[i])",
        ([1.0, 2],),
        np.inf,
    ),
    "a NaN that only some rows of a masked product read": (
        "input p[N, N], v[N, E]\noutput y[i, e] = sum(j, where(j <= i, p[i, j] * v[j, e], 0))",
        ([[1.0, NAN], [1, 1]], [[2.0, 3], [NAN, 4]]),
        [[2, 3], [NAN, 7]],
    ),
    "a NaN in front of a sum without terms": (
        "input x[N], s\noutput y = sum(i in N - 2, sqrt(s) * x[i])",
        ([1.0], -1.0),
        0,
    ),
}


@pytest.mark.parametrize("case", FORWARD)
def test_both_spellings_give_what_the_formula_says(case):
    text, arguments, expected = FORWARD[case]
    derivation, arrays = gp.derive(text), list(map(np.array, arguments))
    np.testing.assert_equal(derivation.forward(*arrays), np.array(expected, float))
    np.testing.assert_equal(derivation.apply(*map(torch.from_numpy, arrays)).numpy(), np.array(expected, float))


def test_whole_numbers_beyond_int64_are_refused():
    derivation = gp.derive("input x[N]\noutput y[i] = x[i] * floor(i * 2654435761 * 2654435761 / 7)")
    with pytest.raises(ValueError, match=f"the formula needs .* < {2**63}"):
        derivation.forward(np.ones(3))


def test_an_empty_output_has_a_gradient():
    derivation = gp.derive("input x[N]\noutput y[i in N - 1] = x[i + 1] - x[i]")
    assert derivation.backward(np.ones(0), np.ones(1))[0].tolist() == [0]


@pytest.mark.parametrize(
    "empty",
    [
        "sum(i, (x[i] + s) / N)",
        "sum(i in N, s^2 / N)",
        "sum(i, x[i] * sqrt(s))",
        "sum(i, x[i] * root)",
        "sum(i, j, x[i] * sqrt(z[j] * s))",
        "sum(i, j, delta(i, j) * x[i] * z[j] * s / N)",
        "sum(j, where(j < N, z[j] * s / N, 0))",
        "sum(i, (x[i] - centre) * s / sqrt(centre^2 + 1))",
    ],
)
def test_a_sum_over_an_empty_axis_is_zero_whatever_its_terms(empty):
    derivation = gp.derive(f"input x[N], z[M], s\nroot = sqrt(s)\ncentre = mean(i, x[i])\noutput y = {empty} + s^2")
    point = np.ones(0), np.ones(2), np.array(-3.0)
    assert derivation.forward(*point) == derivation.apply(*map(torch.from_numpy, point)) == 9
    assert [each.tolist() for each in derivation.backward(1.0, *point)] == [[], [0, 0], -6]
    assert derivation.jvp(*point, *point) == 18
    assert [each.tolist() for each in derivation.double_backward(*point, 1.0, *point)] == [18, [], [0, 0], -6]


@pytest.mark.parametrize(("name", "shape"), [("batchnorm", (0, 2)), ("batchnorm2d", (3, 2, 0, 3))])
def test_an_empty_batch_gives_the_parameters_no_gradient(name, shape):
    x, ones = np.ones(shape), np.ones(2)
    assert [each.tolist() for each in gp.derive(name).backward(x, x, ones, ones)[1:]] == [[0, 0], [0, 0]]


@pytest.mark.parametrize("scale", [2.0**40, 2.0**-40])
@pytest.mark.parametrize(
    "body",
    [
        "log(sigmoid(sum(j in 2, x[i]^2) / (sqrt(sum(j, z[j]^2)) * sqrt(sum(j in N, s^2)))))",
        "sum(j, z[j] * z[j]) / (sqrt(sum(j, x[j]^2)) * sqrt(sum(j in N - 2, s^2)))",
        "s * s / sum(j in 2, x[j] * z[min(i, 1)])",
    ],
)
def test_second_order_forms_no_fourth_power_of_an_argument(body, scale):
    derivation = gp.derive(f"input x[N], z[M], s\noutput y[i in N] = {body}")
    point = np.array([0.75, 1.25, 1.5]) * scale, np.array([2.0, 1]) * scale, np.array(0.75 * scale)
    arguments = [*(np.abs(each - scale) for each in point), np.array([1.25, -1.5, 2]), *point]
    narrow = derivation.double_backward(*(np.asarray(each, np.float32) for each in arguments))
    for found, expected in zip(narrow, derivation.double_backward(*arguments), strict=True):
        np.testing.assert_allclose(found, expected, rtol=1e-4)


def test_an_empty_split_cotangent_need_not_give_a_size():
    derivation = gp.derive("input x[N], v[(M, 2)]\noutput y[(i, j)] = x[i] * v[j, 0]")
    assert derivation.backward(np.ones(0), np.ones(0), np.ones(2))[1].tolist() == [0, 0]


def test_tempering_a_sum_divides_by_nothing_new():
    derivation = gp.derive("input x[N], z[M], s\noutput y = sum(i, (x[i]^3 - s^3)^2) / (2 + sum(j, z[j]^4))")
    assert derivation.backward(1.0, np.ones(1), np.ones(1), 0.0)[2] == 0


def test_a_python_number_is_not_rounded_to_half_precision():
    x = torch.linspace(0, 25, 500).bfloat16()
    expected = torch.fake_quantize_per_tensor_affine(x.float(), 0.1, 0, 0, 255).bfloat16()
    assert torch.equal(gp.derive("fake_quantize").apply(x, 0.1, 0), expected)


def test_the_gradient_of_a_wider_scalar_is_not_rounded_to_half_precision():
    x, s = torch.ones(257, dtype=torch.bfloat16), torch.tensor(1.0, requires_grad=True)
    gp.derive("input x[N], s\noutput y[i] = x[i] * s").apply(x, s).backward(x)
    assert s.grad == 257


def test_a_slope_that_overflows_in_a_branch_not_taken_does_not_leak():
    text = "input x[N]\nD[i in N, j] = exp(j - i) * x[j]\noutput y[i] = sum(j, where(j <= i, D[i, j], 0))"
    x = np.ones(128, np.float32)
    expected = np.cumsum(np.exp(-np.arange(128)))[::-1]
    np.testing.assert_allclose(gp.derive(text).backward(x, x)[0], expected, rtol=1e-5)


def test_an_entry_that_nothing_reads_passes_back_zero():
    (dx,) = gp.derive("input x[N]\nh[i] = sqrt(x[i])\noutput y = h[0]").backward(1.0, np.array([4.0, -1]))
    assert dx.tolist() == [0.25, 0]


def test_a_nan_key_reaches_only_the_queries_that_see_it():
    q, k, v = np.random.default_rng(0).standard_normal((3, 4, 2))
    attention = gp.derive("causal_attention")
    clean = attention.backward(v, q, k, v)[0]
    k[-1] = NAN
    np.testing.assert_allclose(attention.backward(v, q, k, v)[0], [*clean[:-1], [NAN, NAN]], atol=1e-15)


def test_a_definition_that_is_a_multiple_of_its_index_has_a_report():
    report = gp.derive("input x[N], s\nv[i in N] = i / N\noutput y = sum(i, v[i] * x[i] * s)").report()
    assert "proved equal to the result of the chain rule" in " ".join(report.split())


@pytest.mark.parametrize(
    "body",
    [
        " * ".join(f"(x[i] + {k} * w[i])" for k in range(1, 25)),
        "sigmoid(w[i] * " * 18 + "x[i]" + ")" * 18,
        "tanh(" * 36 + "x[i] * w[i]" + ")" * 36,
    ],
    ids=["24 factors", "18 sigmoids", "36 tanh"],
)
def test_a_formula_at_the_limits_is_derived_in_short_steps(body):
    text = f"input x[N], w[N]\noutput y[i] = {body}"
    assert check_values(text, seed=3, points=3)["double_backward"]
    assert len(gp.derive(text).source()) < 300 * len(body) + 30_000


@pytest.mark.filterwarnings("ignore:.* operations")
def test_a_long_product_is_printed_in_time():
    names = [f"a{n}" for n in range(24)]
    product = " * ".join(f"{name}[i]" for name in names)
    derivation, start = gp.derive(f"input {'[N], '.join(names)}[N]\noutput y[i] = {product}"), time.process_time()
    assert derivation.jvp(*np.ones((48, 1))) == [24]
    assert time.process_time() - start < 3


def test_a_report_on_deep_nesting_takes_under_ten_seconds():
    derivation = gp.derive("input x[N], w[N]\noutput y[i] = " + "sigmoid(w[i] * " * 18 + "x[i]" + ")" * 18)
    start = time.process_time()
    assert "Closed form" in derivation.report()
    assert time.process_time() - start < 10


def test_a_formula_that_may_be_slow_is_announced_at_once_and_still_read():
    steps = "".join(f"h{n + 1}[i] = h{n}[i] + 1\n" for n in range(200))
    with pytest.warns(UserWarning, match="<formula> has 207 operations. Past 150"):
        derivation = gp.derive(f"input h0[N]\n{steps}output y[i] = h200[i]")
    assert derivation.forward(np.zeros(1)) == [200]


@pytest.mark.parametrize(
    ("body", "slopes"),
    [
        ("surrogate(sign(x[i]), clip(x[i], -1, 1))", [1, 0, 0.5]),
        ("clip(surrogate(round(x[i]), x[i]), -1, 1)", [1, 0, 0.5]),
        ("surrogate(sign(x[i]), where(abs(x[i]) <= 1, x[i], 0))", [1]),
    ],
)
def test_each_convention_for_clip_changes_only_the_slope_at_its_bounds(body, slopes):
    derivation, x = gp.derive(f"input x[N]\noutput y[i] = {body}"), np.array([-2, -1, 0.25, 1, 2])
    for each, slope in zip([derivation, *derivation.clip_conventions], slopes, strict=True):
        np.testing.assert_equal(each.forward(x), derivation.forward(x))
        assert each.backward(np.ones(5), x)[0].tolist() == [0, slope, 1, slope, 0]


@pytest.mark.parametrize("bound", [float, torch.tensor])
def test_the_installed_torchs_clamp_follows_one_of_the_conventions(bound):
    derivation, x = gp.derive("input x[N]\noutput y[i] = clip(x[i], -1, 1)"), torch.tensor([-2.0, -1, 0, 1, 2])
    (slope,) = torch.autograd.grad(x.requires_grad_().clamp(bound(-1.0), bound(1.0)).sum(), x)
    conventions = [derivation, *derivation.clip_conventions]
    assert slope.tolist() in [each.backward(np.ones(5), x.detach().numpy())[0].tolist() for each in conventions]


def test_a_root_in_a_branch_not_taken_is_no_common_factor():
    derivation = gp.derive("input s\noutput f = where(s > 0, sqrt(s) * s, 0)\noutput g = (s * s)^2")
    assert derivation.backward(1.0, 1.0, -1.0) == (-4,)


@pytest.mark.parametrize(("base", "slope"), [("(i / N)", math.log(0.5) / 4), ("(N - 2)", 0), ("0", 0), ("c", 0)])
def test_a_power_of_zero_is_flat_in_its_exponent(base, slope):
    derivation = gp.derive(f"input x[N], s\nconst c = 0\noutput y[i] = x[i] * {base}^s")
    assert derivation.backward(np.ones(2), np.ones(2), 2.0)[1] == pytest.approx(slope)


@pytest.mark.parametrize("exponent", ["p[i]", "k[i]", "stop(x[i] + p[i])", "floor(x[i] + p[i])"])
def test_a_power_is_flat_where_an_exponent_without_a_gradient_is_zero(exponent):
    derivation = gp.derive(f"input x[N]\ndata p[N]\nk[i in N] = i\noutput y[i] = x[i]^{exponent}")
    ones, point = np.ones(3), (np.zeros(3), np.arange(3.0))
    assert derivation.backward(ones, *point)[0].tolist() == [0, 1, 0]
    assert derivation.double_backward(ones, ones, *point)[1].tolist() == [0, 0, 2]


def test_an_alternating_sign_is_exact_in_float32():
    derivation = gp.derive("input x[N]\noutput y[i] = x[i] * (-1)^(i + 2^24)")
    assert derivation.forward(np.ones(4, np.float32)).tolist() == [1, -1, 1, -1]
    assert derivation.apply(torch.ones(4)).tolist() == [1, -1, 1, -1]


def test_a_power_of_two_inputs_is_flat_at_zero_to_the_zero_alone():
    derivation = gp.derive("input x[N], p[N]\noutput y[i] = x[i]^p[i]")
    ones, point = np.ones(4), (np.array([0.0, 0, 0, 2]), np.array([0.0, 1, 2, 0]))
    tensors = [torch.tensor(each, requires_grad=True) for each in point]
    expected = [[0, 1, 0, 0], [0, 0, 0, math.log(2)]]
    np.testing.assert_allclose(derivation.backward(ones, *point), expected)
    np.testing.assert_allclose(torch.stack(torch.autograd.grad(derivation.apply(*tensors).sum(), tensors)), expected)
    _, in_x, in_p = derivation.double_backward(ones, 0 * ones, ones, *point)
    assert (in_x.tolist(), in_p[3]) == ([0, 0, 2, 0], 0.5)


@pytest.mark.parametrize(("name", "value"), [("sum", 0), ("mean", NAN), ("amax", -math.inf), ("amin", math.inf)])
@pytest.mark.parametrize("term", ["k in N - 2, 0", "k, x[k] - x[k]"])
def test_a_reduction_of_no_zeros_is_that_of_nothing(name, term, value):
    derivation = gp.derive(f"input x[N], s\nr = {name}({term})\noutput y = s + r")
    for size, expected in (0, value), (3, 0):
        np.testing.assert_equal(derivation.forward(np.ones(size), 0.0), expected)
        np.testing.assert_equal(derivation.apply(torch.ones(size), 0.0).item(), expected)


@pytest.mark.parametrize("body", ["x[i] * floor(N^5 / 7)", "where(floor(N^5 / 7) > N, x[i], 0)"])
def test_arithmetic_on_sizes_alone_is_refused_past_int64(body):
    derivation = gp.derive(f"input x[N]\noutput y[i] = {body}")
    for function, ones in (derivation.forward, np.ones), (derivation.apply, torch.ones):
        assert function(ones(10))[0] > 0
        with pytest.raises(ValueError, match="the formula needs"):
            function(ones(10**5))


def test_a_test_of_constants_is_not_rounded_to_float32():
    derivation = gp.derive("input x[N]\nconst c = 1e-50\noutput y[i] = where(c > 0, x[i], 0) + where(c == 0, 5, 1)")
    assert derivation.forward(np.ones(1, np.float32)) == derivation.apply(torch.ones(1)).item() == 2
    assert derivation.forward(np.ones(1, np.float32), c=0) == derivation.apply(torch.ones(1), c=0).item() == 5


def test_a_hidden_infinity_leaves_a_visible_one_as_it_is():
    derivation = gp.derive("input a[N, M], v[M, H]\noutput y[i, h] = sum(j, where(j <= i, a[i, j] * v[j, h], 0))")
    a, inf = np.array([[1.0, 1, 1], [-1, 1, 1], [0, 1, 1]]), math.inf
    v = np.array([[inf, inf, 1, NAN], [inf, -inf, 1, inf], [inf, 1, -inf, 1]])
    expected = [[inf, inf, 1, NAN], [NAN, -inf, 0, NAN], [NAN, NAN, -inf, NAN]]
    np.testing.assert_equal(derivation.forward(a, v), expected)
    assert derivation.apply(torch.tensor(a), torch.tensor(v)).isfinite().tolist() == np.isfinite(expected).tolist()


@pytest.mark.parametrize("other", ["amax(k, l[k])", "m", "stop(l[n])", "l[0]"])
def test_a_named_logsumexp_has_one_value_in_a_sum(other):
    lines = ["input x[N, C]", "l[n] = log(sum(c, exp(x[n, c])))", "m = amax(k, l[k])", f"output y[n] = l[n] - {other}"]
    forward = gp.derive("\n".join(lines)).forward
    assert not any(forward(row[None]).any() for row in np.random.default_rng(0).normal(size=(20, 3)))


def test_a_root_of_a_product_beside_an_exponential_is_not_split():
    derivation = gp.derive("input x[N]\noutput y[i] = log(1 + sqrt(i * x[i] * exp(x[i])))")
    assert derivation.forward(np.array([-2.0, 1.0]))[0] == 0


def test_a_closed_form_is_not_proved_under_a_condition_that_never_holds():
    text = "input x[N]\nr[i, j] = 1 / (x[i] - x[j])\noutput y[i] = sum(j, where(i != j, r[i, j], 0))"
    form = gp.derive(text).closed_form("x")
    assert "assuming" not in form and "where" in form


def test_an_assumption_says_nothing_where_a_definition_that_cancels_reads_off_an_axis():
    text = "input x[N]\nr[i in N] = x[i + 1]\nassume 0 * r[i] + x[i] > 0\noutput y[i] = abs(x[i])"
    assert gp.derive(text).prove("y[i] = x[i]").status == "refuted"
    assert gp.derive(text).prove("where(i + 1 < N, y[i] - x[i], 0) = 0")
