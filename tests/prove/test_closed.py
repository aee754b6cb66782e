import pytest

import gradproof as gp
from gradproof.symbolic.closed import closed_gradient, expectation, length, simplify, total_derivative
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
        assert names_in(closed.definition.body) <= {*read.arrays, *(f"d{output}" for output in read.outputs)}
        assert prove(read, parse_claim(printed(read, closed), read))


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("binary_losses", "dx[i] = (p[i] - t[i]) * dloss / N"),
        ("soft_labels", "dx[n, j] = (p[n, j] - t[n, j]) * dloss / N"),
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
