import pytest

import gradproof as gp
from gradproof.symbolic.closed import closed_gradient, expectation, length, simplify, supporting_forms, total_derivative
from gradproof.symbolic.formula import with_gradients
from gradproof.symbolic.nodes import Expect, names_in
from gradproof.symbolic.notation import show, show_equation
from gradproof.symbolic.parse import parse_claim
from gradproof.symbolic.prove import prove
from tests.prove.cases import CATALOGUE, FURTHER, formula

TEXTS = {path.stem: path.read_text(encoding="utf-8") for path in CATALOGUE}
TEXTBOOK = {
    "batchnorm": "gamma[j] / sqrt(var[j] + eps)"
    " * (dy[i, j] - mean(k, dy[k, j]) - xhat[i, j] * mean(k, dy[k, j] * xhat[k, j]))",
    "layernorm": "(gamma[i] * dy[n, i] - mean(j, gamma[j] * dy[n, j])"
    " - xhat[n, i] * mean(j, gamma[j] * dy[n, j] * xhat[n, j])) / sqrt(var[n] + eps)",
    "softmax": "p[n, c] * (dp[n, c] - sum(j, p[n, j] * dp[n, j]))",
}


def printed(read, closed):
    return show_equation(closed.definition.head, closed.definition.body, with_gradients(read.arrays))


def expression(read, text):
    return parse_claim(f"{text} = 0", read).left


@pytest.mark.parametrize("name", TEXTBOOK)
def test_the_closed_form_is_no_longer_than_the_textbook_has_it(name):
    read = formula(TEXTS[name])
    assert length(closed_gradient(read, "x").definition.body) <= length(expression(read, TEXTBOOK[name]))


@pytest.mark.parametrize("name", TEXTS)
def test_each_closed_form_is_proved_as_printed_and_names_no_inner_gradient(name):
    read = formula(TEXTS[name])
    for argument in read.inputs:
        closed = closed_gradient(read, argument.name)
        assert closed.proved
        assert read.recurrences or names_in(closed.definition.body) <= {*read.arrays, *(f"d{y}" for y in read.outputs)}
        assert prove(read, parse_claim(printed(read, closed), read))


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("binary_losses", "dx[i] = (p[i] - t[i]) * dloss / N"),
        ("soft_labels", "dx[n, c] = (p[n, c] - t[n, c]) * dloss / N"),
    ],
)
def test_fractions_cancel_and_assumptions_are_used(name, expected):
    read = formula(next(text for each, text, _, _ in FURTHER if each == name))
    assert printed(read, closed_gradient(read, "x")) == expected


def test_simplify_reports_the_sum_that_removes_a_term():
    read = formula(TEXTS["batchnorm"])
    raw = total_derivative(read, *expression(read, "diff(var[l], x[i, j])").args)
    short, identities = simplify(read, raw)
    assert show(short) == "2 * (x[i, l] - mu[l]) * delta(j, l) / N"
    assert [(show(summed, read.arrays), value) for summed, value in identities] == [("sum(p, x[p, l] - mu[l])", 0)]


def test_simplify_folds_a_jacobian_into_the_names_of_the_formula():
    read = formula(TEXTS["softmax"])
    raw = total_derivative(read, *expression(read, "diff(p[..., c], x[..., j])").args)
    assert show(simplify(read, raw)[0]) == "(delta(c, j) - p[..., j]) * p[..., c]"


def test_a_shorter_form_that_is_false_is_not_returned():
    read = formula("input x[N]\nr[i] = 1 / x[i]\noutput y[i] = r[i]")
    expr = expression(read, "sqrt(x[i]^2) * r[i] + sqrt(x[i]^2) * r[i]^3")
    assert prove(read, parse_claim(f"{show(simplify(read, expr)[0])} = {show(expr)}", read))


def test_the_mean_and_variance_of_the_stochastic_binarizer():
    read = formula(TEXTS["binary_stochastic"])
    wb = expression(read, "wb[...]")
    assert show(expectation(read, wb)) == "clip(w[...], -1, 1)"
    assert show(expectation(read, Expect(wb**2) - Expect(wb) ** 2)) == "1 - clip(w[...], -1, 1)^2"
    assert expectation(read, expression(read, "exp(u[...])")) is None


def test_a_difference_is_defined_wherever_the_sides_are():
    derivation = gp.derive("input x[N], z[N], s\nu[i] = log(x[i] * z[i] + s)\noutput y[i] = (x[i] * z[i] + s)^3")
    proof = derivation.prove("dx[i] = dy[i] * x[i]")
    assert proof.status == "refuted"
    assert "u[" not in (proof.difference or "")


def test_a_closed_form_states_its_conditions():
    assert gp.derive("cosine_similarity").closed_form("a").endswith("\n# assuming square_a[...] > 0")
    assert "assuming" not in gp.derive("batchnorm").closed_form("x")


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (
            "input x[N, C]\nindex t[N] in C\np[n, c] = exp(x[n, c]) / sum(k, exp(x[n, k]))\n"
            "output L = -mean(n, log(p[n, t[n]]))",
            "dx[n, c] = (p[n, c] - delta(c, t[n])) * dL / N",
        ),
        (
            "input x[N, N]\nP[i, j] = exp(x[i, j]) / sum(m, exp(x[i, m]))\n"
            "Q[i, j] = exp(x[i, j]) / sum(m, exp(x[m, j]))\noutput L = -sum(i, log(P[i, i]) + log(Q[i, i]))",
            "dx[i, j] = (P[i, j] + Q[i, j] - 2 * delta(i, j)) * dL",
        ),
        (
            "input x[T], w[K]\noutput y[t in T - K + 1] = sum(k, w[k] * x[t + k])",
            "dx[i] = sum(k, where(0 <= i - k < T + 1 - K, dy[i - k] * w[k], 0))",
        ),
        (
            "input x[N, T]\nconst P = 1\nz[n, t in T + 2 * P] = where(P <= t < T + P, x[n, t - P], 0)\n"
            "output y[n, t in T + 2 * P] = 2 * z[n, t]",
            "dx[n, t] = 2 * dy[n, t + P]",
        ),
    ],
)
def test_a_closed_form_is_the_known_one_in_the_authors_indices(text, expected):
    assert printed(formula(text), closed_gradient(formula(text), "x")) == expected


def test_the_closed_form_of_a_recurrence_rests_on_the_backward_recurrence():
    read = formula("input a[T], x[T]\nz[t] = a[t] * where(t > 0, h[t - 1], 0)\nh[t] = z[t] + x[t]\noutput y[t] = h[t]")
    form = closed_gradient(read, "x")
    assert [printed(read, each) for each in (form, *supporting_forms(read, [form]))] == [
        "dx[t] = dh[t]",
        "dh[t] = dy[t] + where(t + 1 < T, a[t + 1] * dh[t + 1], 0)",
    ]
