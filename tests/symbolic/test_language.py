"""Each feature of the language, against PyTorch written by hand."""

import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import gradproof as gp
from checks.layers import closed_clamp
from tests.symbolic.oracle import assert_agrees, example

FEATURES = {
    "precedence": (
        "input x[N]\noutput y[i] = -x[i]^2 + 2**3**2 * x[i] / 4 / 2 - 2^-1",
        lambda x: -(x**2) + 64 * x - 0.5,
    ),
    "scalars": ("input a, b\noutput y = a * b + pi", lambda a, b: a * b + math.pi),
    "an output read later": (
        "input x[N]\noutput h[i] = tanh(x[i])\noutput total = sum(i, h[i]^2)",
        lambda x: (x.tanh(), x.tanh().square().sum()),
    ),
    "an unused input": ("input x[N], w[M]\noutput y[i] = x[i]", lambda x, w: x + 0),
    "a broadcast output": ("input x[N], w[M]\noutput y[i, j in M] = x[i]", lambda x, w: x[:, None].expand(-1, len(w))),
    "the diagonal": ("input a[N, N]\noutput y = sum(i, a[i, i]^2)", lambda a: a.diagonal().square().sum()),
    "a transpose": ("input a[N, N]\noutput y[i, j] = a[j, i] * a[i, j] + a[j, i]", lambda a: a.T * a + a.T),
    "an index as a number": (
        "input c[K], t\noutput y = sum(k, c[k] * t^k)",
        lambda c, t: c[0] + c[1] * t + c[2] * t * t,
    ),
    "a shadowed index": ("input x[N]\noutput y[i] = x[i] * sum(i, x[i])", lambda x: x * x.sum()),
    "an index named as an array": ("input k[N]\noutput y = sum(k, k[k] * k)", lambda k: k[1] + 2 * k[2]),
    "a prefix sum": ("input x[N]\noutput y[i] = sum(j, where(j <= i, x[j], 0))", lambda x: x.cumsum(0)),
    "a chained test": ("input x[N]\noutput y[i] = where(-1 < x[i] <= 1, x[i], 2)", lambda x: x.where(x.abs() < 1, 2)),
    "a segment sum": (
        "input x[N], w[C]\nindex s[N] in C\noutput y[c] = w[c] * sum(n, delta(c, s[n]) * x[n]^2)",
        lambda x, w, s: w * torch.zeros_like(w).index_add(0, s, x**2),
    ),
    "a nested gather": (
        "input x[C]\nindex a[M] in C\nindex b[N] in M\noutput y[n] = x[a[b[n]]]^2",
        lambda x, a, b: x[a[b]] ** 2,
    ),
    "a convolution": (
        "input w[K], x[T]\noutput y[t in T - K + 1] = sum(k, w[k] * x[t + k])",
        lambda w, x: F.conv1d(x[None], w[None, None])[0],
    ),
    "a causal convolution": (
        "input w[K], x[T]\noutput y[t in T] = sum(k, where(t >= k, w[k] * x[t - k], 0))",
        lambda w, x: F.conv1d(F.pad(x, (len(w) - 1, 0))[None], w.flip(0)[None, None])[0],
    ),
    "pooling": ("input x[(N, 2)]\noutput y[n] = amax(k, x[n, k])", lambda x: x.view(-1, 2).amax(1)),
    "a matrix chain": (
        "input a[N, K], b[K, M], c[M, P]\noutput y[n, p] = sum(k, m, a[n, k] * b[k, m] * c[m, p])",
        lambda a, b, c: a @ b @ c,
    ),
    "distances": (
        "input a[N, D], b[M, D]\noutput y[n, m] = sum(d, (a[n, d] - b[m, d])^2)",
        lambda a, b: (a[:, None] - b).square().sum(2),
    ),
    "a strided size": (
        "input x[T]\noutput y[t in floor(T / 2)] = x[2 * t] * sum(k in min(T, 2), x[k])",
        lambda x: x[:2:2] * x[:2].sum(),
    ),
    "two lists of indices": (
        "input x[N], w[M]\nindex s[E] in N, t[E] in M\noutput y[m] = w[m] * sum(e, where(t[e] == m, x[s[e]]^2, 0))",
        lambda x, w, s, t: w * torch.zeros_like(w).index_add(0, t, x[s] ** 2),
    ),
    "a maximum over pairs": (
        "input x[N, C], w[C]\noutput y[i] = amin(j, sum(c, x[i, c] * w[c] * x[j, c]) - x[i, 0] - x[j, 0] + 0.3)",
        lambda x, w: ((x * w) @ x.T - x[:, :1] - x[:, 0] + 0.3).amin(1),
    ),
    "a test for the maximum": (
        "input x[N]\n"
        "output y[i] = sum(j, where(x[i] * 0.7 * x[j] * x[0] == amax(a, x[i] * 0.7 * x[a] * x[0]), x[j], 0))",
        lambda x: x[(x[:, None] * x * x[0]).argmax(1)],
    ),
    "stop": ("input x[N]\noutput y[i] = x[i]^2 * stop(x[i])", lambda x: x**2 * x.detach()),
    "learned bounds": ("input x[N], a, b\noutput y[i] = clip(x[i], -a^2, b^2)", lambda x, a, b: x.clamp(-(a**2), b**2)),
    "python's and sympy's names": (
        "input np[N], lambda[N], γ, E, I, call, _keep, torch\nconst def = 2, class = 1\n"
        "output forward[if] = def * np[if] * lambda[if] * γ + class * E * I + call * _keep * torch",
        lambda a, b, c, d, e, f, g, h: 2 * a * b * c + d * e + f * g * h,
    ),
    "names that Python would merge": (
        "input ϵ[N], ε[N], x̂[N]\noutput y[i] = ϵ[i] * ε[i]^2 + x̂[i]",
        lambda a, b, c: a * b**2 + c,
    ),
    "names that the derivation wants": (
        "input x[N], tx[N], y_sum, ddy, d2x\noutput y[i] = exp(x[i]) / sum(j, exp(x[j])) * tx[i] * y_sum * ddy * d2x",
        lambda x, a, b, c, d: x.softmax(0) * a * b * c * d,
    ),
}


@pytest.mark.parametrize("feature", FEATURES)
def test_agrees_with_autograd(feature):
    text, by_hand = FEATURES[feature]
    derivation = gp.derive(text)
    assert_agrees(derivation, by_hand, example(derivation))


@pytest.mark.parametrize("feature", FEATURES)
def test_the_written_module_stands_alone(feature):
    derivation, namespace = gp.derive(FEATURES[feature][0]), {}
    exec(derivation.source(), namespace)
    arguments = [each.numpy() for each in example(derivation)]
    np.testing.assert_equal(namespace["forward"](*arguments), derivation.forward(*arguments))


@pytest.mark.parametrize(
    ("body", "by_hand"),
    [
        ("abs(x[i])", torch.abs),
        ("sign(x[i]) + round(x[i]) + floor(x[i])", lambda x: x.sign() + x.round() + x.floor()),
        ("clip(x[i], -1, 1)", lambda x: closed_clamp(x, -1, 1)),
        ("max(x[i], 0) + 3 * min(x[i], 1)", lambda x: x.maximum(torch.zeros(())) + 3 * x.minimum(torch.ones(()))),
        ("x[i] * amax(j, x[j]) + amin(j, x[j])", lambda x: x * x.amax() + x.amin()),
    ],
)
def test_kinks_follow_torch(body, by_hand):
    x = torch.tensor([-1, -1, -0.5, 0, 0.5, 1, 1.5, 2.5, 2.5, 2.5], dtype=torch.float64)
    assert_agrees(gp.derive(f"input x[N]\noutput y[i] = {body}"), by_hand, [x])


@pytest.mark.parametrize(
    "definitions",
    [
        "output y[i] = where(x[i] > 0, w * sqrt(x[i]), 0)",
        "s[i] = sqrt(x[i])\noutput y[i] = where(x[i] <= 0, 0, w * s[i])",
        "s[i] = log(x[i]) / 2\nt[i] = w * exp(s[i])\noutput y[i] = where(x[i] > 0, t[i], 0)",
        "s[i] = w * sqrt(x[i])\noutput y[i] = where(x[i] > 2, s[i], 0) + where(0 < x[i] <= 2, s[i], 0)",
        "s[i] = sqrt(x[i])\noutput y[i] = sum(j, where(x[j] > 0, w * s[j] * where(i == j, 1, 0), 0))",
    ],
)
def test_a_nan_in_the_branch_not_taken_never_leaks(definitions):
    arguments = [torch.tensor(value, dtype=torch.float64) for value in ([-1, 0, 1, 4], 3)]
    assert_agrees(
        gp.derive(f"input x[N], w\n{definitions}"), lambda x, w: w * x.where(x > 0, 1).sqrt() * (x > 0), arguments
    )


def test_nan_padding_never_leaks_through_a_matrix_product():
    derivation = gp.derive("""
        input x[N, K], w[K, M]
        data mask[N]
        z[n, m] = sum(k, x[n, k] * w[k, m])
        output loss = sum(n, m, where(mask[n] > 0, z[n, m]^2, 0))""")
    x, w = np.array([[1.0, 2.0], [np.nan, np.inf]]), np.array([[1.0], [1.0]])
    np.testing.assert_equal(derivation.backward(1.0, x, w, np.array([True, False])), ([[6, 6], [0, 0]], [[6], [12]]))


def test_a_gather_accumulates_over_repeats_and_skips_the_sentinel():
    derivation = gp.derive("input x[C]\nindex t[N] in C or -1\noutput y[n] = where(t[n] != -1, x[t[n]], 0)")
    (dx,) = derivation.backward(np.array([1.0, 2, 4, 8]), np.zeros(3), np.array([0, 0, -1, 1]))
    assert dx.tolist() == [3, 8, 0]


@pytest.mark.parametrize("batch", [(), (2,), (2, 1, 3), (0,)])
def test_batch_axes_take_any_rank(batch):
    derivation = gp.derive("rmsnorm")
    assert_agrees(
        derivation,
        lambda x, w: x * (x.square().mean(-1, True) + 1e-6).rsqrt() * w,
        example(derivation, **{"...": batch}),
    )


def test_constants_are_keywords_with_defaults():
    text, x = "input x[N]\nconst lambda = 2\noutput y[i] = lambda * x[i]", np.ones(1, np.float32)
    found = (
        gp.derive(text).forward(x),
        gp.derive(text, lambda_=3).forward(x),
        gp.derive(text).forward(x, lambda_=np.float64(4)),
    )
    assert [(y.item(), y.dtype) for y in found] == [(value, np.float32) for value in (2, 3, 4)]
    with pytest.raises(gp.UsageError, match="no constant eps; it has lambda"):
        gp.derive(text, eps=1)


@pytest.mark.parametrize(
    ("body", "x", "m", "expected"),
    [
        ("x + (1 - m) * -1e30", 1.25, 1, 1.25),
        ("log(1 - m + 1e-8) + x", 0, 1, math.log(1e-8)),
        ("x + (m - 1e9)", 1, 1e9, 1),
        ("(x - m) / 3 + 1", 1e6 + 1, 1e6, 4 / 3),
        ("(x / m)^4", 1e12, 1e12, 1),
        ("x * sum(i in 64, where(i == 63, i^12, 0))", 1, 1, 63.0**12),
    ],
)
def test_float32_rounds_as_the_formula_is_written(body, x, m, expected):
    found = gp.derive(f"input x, m\noutput y = {body}").forward(np.float32(x), np.float32(m))
    np.testing.assert_allclose(found, expected, rtol=1e-6)


@pytest.mark.parametrize("exponent", [0, 1, 2])
def test_a_constant_exponent_has_finite_slopes_at_zero(exponent):
    derivation = gp.derive("input x[N]\nconst g = 2\noutput y[i] = x[i]^g", g=exponent)
    assert_agrees(derivation, lambda x: x**exponent, [torch.tensor([0, 2], dtype=torch.float64)])


def test_relaxed_has_the_value_and_the_declared_slope():
    derivation = gp.derive("input x[N]\ns[i] = surrogate(sign(x[i]), tanh(x[i]))\noutput y[i] = s[i]^3 * stop(x[i])")
    x, step = np.array([-0.7, 0.3]), 1e-6
    relaxed = derivation.relaxed(x)
    np.testing.assert_equal(relaxed(x), derivation.forward(x))
    np.testing.assert_allclose((relaxed(x + step) - relaxed(x - step)) / (2 * step), 3 * x / np.cosh(x) ** 2, rtol=1e-8)
    assert derivation.surrogate_inputs == {"x"}


@pytest.mark.parametrize(
    ("name", "argument", "given", "expected"),
    [
        ("hard_sigmoid", "x", {}, (-math.inf, math.inf, (-1, 1))),
        ("learned_step_size", "step", {}, (0, math.inf, ())),
        ("batchnorm_inference", "running_var", {}, (0, math.inf, ())),
        ("softplus", "x", {}, (-math.inf, math.inf, (20,))),
    ],
)
def test_domains_give_bounds_and_kinks(name, argument, given, expected):
    found = gp.derive(name).domain(argument, given)
    assert (found.low, found.high, found.kinks) == expected


def test_kinks_follow_the_scalar_arguments():
    assert {-4, 3.5, 0.25} <= set(gp.derive("learned_step_size").domain("x", {"step": 0.5}).kinks)


def test_assumptions_bound_and_admit():
    derivation = gp.derive("input x[N]\nassume abs(x[i]) < 1, N > 1\noutput y[i] = log(1 - x[i]^2)")
    assert (derivation.domain("x").low, derivation.domain("x").high) == (-1, 1)
    assert [derivation.admits(np.array(x)) for x in ([0.5, -0.5], [0.5, 1], [0.5])] == [True, False, False]


def test_an_assumption_on_neighbours_admits_the_last_entry():
    derivation = gp.derive("input x[N]\nassume x[i + 1] > x[i]\noutput y[i] = x[i]")
    assert [derivation.admits(np.array(x)) for x in ([0.0, 1, 2], [0.0, 2, 1], [5.0])] == [True, False, True]


def test_the_terms_add_up_to_the_gradient():
    derivation = gp.derive("batchnorm")
    arguments = [each.numpy() for each in example(derivation)]
    dy = np.cos(arguments[0])
    parts = [term.evaluate(dy, *arguments) for term in derivation.terms("x")]
    assert len(parts) >= 3
    np.testing.assert_allclose(sum(parts), derivation.backward(dy, *arguments)[0], atol=1e-12)


def test_a_report_gives_a_changed_constant():
    assert "eps = 0.003" in gp.derive("const eps = 1e-5\ninput s\noutput y = s + eps", eps=0.003).report()
