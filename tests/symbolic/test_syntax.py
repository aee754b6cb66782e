"""Joined tests, constants of 0, lets, chains, and the words that are not reserved."""

import itertools
import random
import warnings

import numpy as np
import pytest
import torch

import gradproof as gp
from gradproof.errors import FormulaWarning
from gradproof.symbolic.builder.expressions import CALLABLE
from gradproof.symbolic.builder.formulas import RESERVED
from gradproof.symbolic.notation import show_claim, show_equation, show_formula
from gradproof.symbolic.parse import parse, parse_claim

CALLS = {
    name: f"{name}(x[0])"
    for name in ["log1p", "expm1", "tan", "asin", "acos", "atan", "sinh", "cosh", "lgamma", "digamma"]
} | {
    "atan2": "atan2(x[0], 2)",
    "polygamma": "polygamma(1, x[0])",
    "prod": "prod(j, x[j])",
    "logdet": "logdet(p, q, delta(p, q) + x[p])",
    "inv": "inv(p, q, delta(p, q) + x[p])[0, 0]",
}
FREE_WORDS = [*CALLS, "det", "let", "and"]
ROLES = {
    "array": "input x[N]{0}W[i] = x[i]\noutput y[i] = all * where(W[i] > 0 and W[i] < 1, W[i], 0)",
    "scalar": "input x[N]{0}W = 2\noutput y[i] = all * where(0 < W and W < 3, x[i] * W / 2, 0)",
    "size": "input x[W]{0}output y[i in W] = all * where(i < W and W > 0, x[i], 0)",
    "index": "input x[N]{0}output y[W] = all * where(0 <= W and W < N, x[W], 0)",
    "constant": "input x[N]\nconst W = 1{0}output y[i] = all * where(0 < W and W < 2, W * x[i], 0)",
}


def assert_reads_back(formula):
    again = parse(show_formula(formula))
    for part in ("arguments", "constants", "definitions", "outputs", "assumptions", "lets"):
        assert getattr(again, part) == getattr(formula, part)
    for claim, twin in zip(formula.claims, again.claims, strict=True):
        alone = parse_claim(show_claim(formula, claim), formula)
        assert (claim.sides, claim.written) == (twin.sides, twin.written) == (alone.sides, alone.written)


def test_no_word_is_newly_reserved():
    assert {*CALLABLE} - RESERVED == {*CALLS, "det"}
    for word, text in itertools.product(FREE_WORDS, ROLES.values()):
        text = text.replace("W", word).format(f"\nall = {CALLS.get(word, 1)}\n")
        assert_reads_back(parse(f"{text}\nlet g[k] = dx[k]\nclaim g[k] = dx[k]"))


def test_generated_code_keeps_such_names_apart_from_the_functions():
    def text(names):
        sums = " + ".join(f"{name}[i]" for name in names)
        declared = ", ".join(f"{name}[N]" for name in names)
        return f"input x[N]\ndata {declared}\noutput y[i] = ({' + '.join(CALLS.values())}) * ({sums})"

    named, plain = gp.derive(text(FREE_WORDS)), gp.derive(text([f"v{n}" for n, _ in enumerate(FREE_WORDS)]))
    dy, *given = np.random.default_rng(0).uniform(0.1, 0.9, (len(FREE_WORDS) + 2, 3))
    np.testing.assert_allclose(named.backward(dy, *given), plain.backward(dy, *given))
    np.testing.assert_allclose(named.apply(*map(torch.tensor, given)), plain.forward(*given))


def drawn_test(generator, depth):
    if not depth or generator.random() < 0.2:
        return generator.choice(["a[i] > 0", "b[i] != 0", "0 < c[i] <= a[i]", "c[i] == b[i]", "b[i] < 1", "1 < a[i]"])
    parts = [drawn_test(generator, depth - 1) for _ in range(2)]
    return generator.choice(["{} and {}", "{} or {}", "({} or {})", "({} and {})"]).format(*parts)


def test_and_and_or_are_pythons_and_read_back():
    generator = random.Random(0)
    tests = [drawn_test(generator, 3) for _ in range(12)]
    lines = [f"output y{n}[i] = where({test}, a[i], 7)" for n, test in enumerate(tests)]
    with warnings.catch_warnings(action="ignore", category=FormulaWarning):
        derivation = gp.derive("\n".join(["input a[N], b[N], c[N]", *lines]))
    a, b, c = np.array(list(itertools.product([0, 1, 2, np.nan], repeat=3))).T
    for test, found in zip(tests, derivation.forward(a, b, c), strict=True):
        holds = [eval(test, {"a": a, "b": b, "c": c, "i": i}) for i in range(len(a))]
        np.testing.assert_array_equal(found, np.where(holds, a, 7), err_msg=test)
    assert_reads_back(derivation.formula)


def test_an_assumption_may_join_tests():
    derivation = gp.derive("input x[N], t\nassume t > 0 and (i == 0 or x[i] > x[i - 1])\noutput y[i] = t * x[i]")
    rising = np.arange(3.0)
    assert [derivation.admits(x, t) for x, t in [(rising, 1), (rising, -1), (-rising, 1)]] == [True, False, False]
    assert_reads_back(derivation.formula)


PADDED = "input x[T]\nconst P = {}\noutput y[t in T + 2 * P] = where(0 <= t - P < T, x[t - P], 0)"
ONLY_IF_PADDED = "y[0] = 0"


def test_a_constant_of_zero_takes_every_whole_value():
    derivation, x = gp.derive(PADDED.format(0)), np.array([1.0, 2])
    assert [derivation.forward(x, P=n).tolist() for n in (0, 1)] == [[1, 2], [0, 1, 2, 0]]
    assert derivation.prove("dx[t] = dy[t + P]")
    assert (
        derivation.prove(ONLY_IF_PADDED).status == gp.derive(derivation, P=2).prove(ONLY_IF_PADDED).status == "refuted"
    )
    with pytest.raises(ValueError, match="P to be"):
        derivation.forward(x, P=-1)


def test_a_whole_constant_beyond_int64_is_refused_by_name():
    with pytest.raises(ValueError, match="P to fit in int64"):
        gp.derive("input x[N]\nconst P = 1\noutput y[i in N] = x[floor(i / P)]").forward(np.ones(3), P=10**20)


@pytest.mark.parametrize("test", ["x[i] - x[i] + a > i", "0 * x[i] + x[i + 1] > 0", "x[i in 2] > a"])
def test_an_assumption_reads_back_with_the_range_of_each_index(test):
    formula = parse(f"input x[N], a\nassume {test}\noutput y[i] = x[i]")
    assert parse(show_formula(formula)).assumptions == formula.assumptions


def test_a_positive_constant_becomes_zero_only_with_new_proofs():
    derivation, x = gp.derive(f"{PADDED.format(1)}\nclaim {ONLY_IF_PADDED}"), np.array([1.0, 2])
    assert derivation.proofs[0]
    with pytest.raises(ValueError, match="P to be a positive whole number"):
        derivation.forward(x, P=0)
    unpadded = gp.derive(derivation, P=0)
    assert (unpadded.forward(x).tolist(), unpadded.proofs[0].status) == ([1, 2], "refuted")
    with pytest.raises(gp.UsageError, match="G splits an axis, so it must be a positive whole number"):
        gp.derive("groupnorm", G=0)


SOFTMAX = """input x[N]
output y[i] = exp(x[i]) / sum(j, exp(x[j]))
claim dx[j] = y[j] * dy[j] - y[j] * D
            # Take out the common factor.
            = y[j] * (dy[j] - D) = g[j]
let D = sum(j, dy[j] * y[j])
let g[i] = y[i] * (dy[i] - D)
let r[i] = x[i] / x[i] * sum(j, x[j] * x[i])
"""


def test_a_chain_has_its_links_and_prints_as_typed():
    derivation = gp.derive(SOFTMAX)
    assert [show_claim(derivation.formula, step) for step in derivation.formula.claims[0].steps] == [
        "dx[j] = y[j] * dy[j] - y[j] * D",
        "y[j] * dy[j] - y[j] * D = y[j] * (dy[j] - D)",
        "y[j] * (dy[j] - D) = g[j]",
    ]
    (proof,) = derivation.proofs
    assert (proof.status, proof.claim) == ("proved", "dx[j] = y[j] * dy[j] - y[j] * D = y[j] * (dy[j] - D) = g[j]")
    assert derivation.prove("dx[i] = 0 = dx[i]").status == "refuted"
    assert_reads_back(derivation.formula)


def test_a_let_captures_no_index_and_cancels_nothing():
    derivation = gp.derive(SOFTMAX)
    proof = derivation.prove("r[j] = x[j] * sum(k, x[k])")
    assert (proof.status, proof.assumes) == ("proved", ("x[j] != 0",))
    assert derivation.prove("r[j] = sum(k, x[k]^2)").status == "refuted"


def test_a_claim_may_bring_its_own_lets():
    derivation, text = gp.derive(SOFTMAX), "let J[i, j] = diff(y[i], x[j])\nsum(i, dy[i] * J[i, j]) = g[j]"
    proof = derivation.prove(text)
    assert (proof.status, proof.claim) == ("proved", text)
    with pytest.raises(gp.FormulaError, match="unknown name J"):
        derivation.prove("J[i, j] = 0")


@pytest.mark.parametrize(
    "text",
    [
        "input x[T], w[D]\nh[t, k in D] = where(t > 0, h[t - 1, k], x[t])\noutput y = sum(t, k, h[t, k])",
        "input x[T]\na[t] = x[t] + where(t < T - 1, b[t + 1], 0)\nb[t] = a[t]^2\noutput y = b[0]",
        "input A[N, N]\noutput y[i, j] = inv(i, j, A[i, j])[j, i]\nclaim inv(p, q, A[p, q])[i in 1, 0] = y[0, 0]",
        "input x[P], w[K]\nk[p] = round(x[p])\noutput y[p] = w[k[p]]\nclaim dw[c] = sum(p, delta(c, k[p]) * dy[p])",
        "input x[T], w[K]\nh[t] = x[t] + where(t > 0, w[floor(k[t - 1])], 0)\nk[t] = round(h[t])\noutput y = h[0]",
        "input x[T], w[K]\nconst S = 2\noutput y[t in floor((T - K) / S) + 1] = x[floor((t + 1) / 2) * S]",
        PADDED.format(0) + "\nlet s[t in T - 1] = dy[t + P]\nclaim s[t] = dx[t in T - 1] = s[t]",
    ],
)
def test_a_formula_and_its_gradient_read_back(text):
    derivation = gp.derive(text)
    assert_reads_back(derivation.formula)
    name = derivation.arguments[0].name
    gradient = derivation.gradient.formula.defined[f"d{name}"]
    arrays = derivation.formula.claimable
    claim = parse_claim(text := show_equation(gradient.head, gradient.body, arrays), derivation.formula)
    assert show_equation(claim.left, claim.right, arrays) == text
