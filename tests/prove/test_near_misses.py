"""Recurrences, windows, products and matrices: each rule proves its claim, and none that is one slip away."""

import numpy as np
import pytest

import gradproof as gp
from gradproof.symbolic.algebra.identities import attempt
from gradproof.symbolic.algebra.theory import theory_of
from gradproof.symbolic.parse import parse_claim
from gradproof.symbolic.prove import counterexamples
from gradproof.symbolic.prove.verdict import FIRST_PROOF_STEPS
from tests.prove.cases import HERE, formula, labelled

CASES = labelled(HERE / "near_misses.toml")


def is_proved(text, claim):
    """By the algebra alone. In `prove` the search goes first, and would hide an unsound rule."""
    return attempt(theory_of(formula(text)), *parse_claim(claim, formula(text)).written, FIRST_PROOF_STEPS).proved


@pytest.mark.parametrize(("name", "text", "claim", "label"), CASES, ids=lambda part: part[:24].strip())
def test_only_the_true_claims_are_proved(name, text, claim, label):
    assert is_proved(text, claim) == (label == "true")
    if label == "false":
        assert next(counterexamples(formula(text), parse_claim(claim, formula(text))), None)


@pytest.mark.parametrize(
    ("text", "claim"),
    [
        ("input x[T]\noutput h[t] = where(t > 0, h[t - 1], 0) + x[t]", "dx[t] = dh[t] + dx[t + 1]"),
        ("input x[T]\noutput h[t in T] = where(t > 0, h[t - 1] + exp(x[t + 1]), 1)", "where(h[t] > 0, 1, 0) = 1"),
        ("input x[T], w[K]\noutput y[t in T - K + 1] = sum(k, w[k] * x[t + k])", "dx[i] = sum(k, w[k] * dy[i - k])"),
        (
            "input A[N, N]\noutput y = A[0, 0]",
            "where(inv(p, q, A[p, q])[i + 1, i] == inv(p, q, A[p, q])[i + 1, i], 1, 0) = 1 + 0 * A[i, i]",
        ),
    ],
)
def test_a_claim_that_forgets_an_end_of_an_axis_is_not_proved(text, claim):
    assert not is_proved(text, claim)


def test_a_proof_says_that_a_matrix_must_not_be_singular():
    derivation = gp.derive("input S[N, N]\noutput y = logdet(a, b, S[a, b])")
    assert derivation.prove("dS[i, j] = dy * inv(p, q, S[p, q])[j, i]").assumes == ("det(p, q, S[p, q]) != 0",)


def test_a_pole_of_the_gamma_function_is_outside_the_domain():
    proof = gp.derive("input x[N]\noutput y = x[0]").prove("lgamma(x[i] + 1) = lgamma(x[i]) + log(x[i])")
    assert (proof.status, proof.assumes[-1]) == ("proved", "x[i] > 0")


def test_a_claim_that_fails_only_late_in_a_sequence_is_refuted():
    derivation = gp.derive("input x[T]\noutput h[t] = where(t > 0, h[t - 1], 0) + 1 + 0 * x[t]")
    assert derivation.prove("h[T - 1] = min(T, 300)").counterexample.sizes["T"] > 300


def test_what_a_proof_assumes_of_a_matrix_can_be_assumed():
    text, claim = "input S[N, N]\noutput y = logdet(a, b, S[a, b])\n", "dS[i, j] = dy * inv(p, q, S[p, q])[j, i]"
    derivation = gp.derive(f"{text}assume {gp.derive(text).prove(claim).assumes[0]}")
    assert (proof := derivation.prove(claim))
    assert proof.assumes == ()
    assert derivation.admits(np.eye(400) / 10)
    assert not derivation.admits(np.ones((2, 2)))
    assert r"\det" in derivation.report("latex")
    for line in ("z = det(p, q, S[p, q])", "assume det(p, q, S[p, q]) > 0", "claim det(p, q, S[p, q]) = 1"):
        with pytest.raises(gp.FormulaError, match="det can be used only in assume"):
            gp.derive(text + line)


def test_a_chain_whose_steps_assume_contradictory_things_is_not_proved():
    derivation = gp.derive("input x[N]\noutput y = x[0]")
    assert derivation.prove("1 + 0 * lgamma(x[i]) = sign(x[i]) = -1 + 0 * lgamma(-x[i])").status == "undecided"
    assert derivation.prove("x[i] / x[i] = 1 = x[j] / x[j]").assumes == ("x[i] != 0", "x[j] != 0")


@pytest.mark.parametrize("claim", ["delta(k in 1, ix[i]) = delta(0, ix[i])", "delta(i in N - 1, N - 1) = 0"])
def test_an_index_that_is_only_in_a_delta_is_printed_with_its_range(claim):
    proof = gp.derive("input w[K]\nindex ix[N] in K\noutput y[i] = w[ix[i]]").prove(claim)
    assert (proof.status, proof.claim) == ("proved", claim)


@pytest.mark.parametrize(
    "claim",
    [
        "sign(polygamma(25, 10^30 * exp(s))) = 1",
        "sign(pi - atan2(1, -exp(290)^5)) = 1",
        "sign(pi / 2 - atan2(1, exp(-290)^5)) = 1",
    ],
)
def test_an_extreme_second_argument_refutes_nothing(claim):
    assert gp.derive("input s\noutput y = s").prove(claim).status != "refuted"


def test_a_gradient_is_not_refuted_where_the_layer_reads_off_an_axis():
    derivation = gp.derive("input U[W], x\nk = clip(floor(x), 0, W - 2)\noutput y = U[k] + U[k + 1]")
    assert derivation.prove("sum(j, dU[j]) = 2 * dy").status != "refuted"
    assert derivation.prove("sum(j, dU[j]) = 3 * dy").counterexample.sizes == {"W": 2}
