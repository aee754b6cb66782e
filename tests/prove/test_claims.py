import os
import subprocess
import sys
from fractions import Fraction

import pytest

from gradproof.symbolic.algebra.identities import attempt
from gradproof.symbolic.algebra.theory import theory_of
from gradproof.symbolic.parse import parse_claim
from gradproof.symbolic.prove import prove
from tests.prove.cases import CATALOGUE, CORPUS, FURTHER, HERE, PAPERS, STATUS, formula

VECTORS = "input x[N], z[N]\nconst eps = 1e-5\noutput y[i] = x[i] * z[i]"


def verdict(text, claim):
    return prove(formula(text), parse_claim(claim, formula(text)))


@pytest.mark.parametrize(
    ("name", "text", "claim", "label"), CORPUS + FURTHER + PAPERS, ids=lambda part: part[:24].strip()
)
def test_each_labelled_claim_gets_its_verdict(name, text, claim, label):
    proof = verdict(text, claim)
    assert proof.status == STATUS[label], proof
    assert bool(proof) == (label == "true")
    assert (proof.counterexample is not None) == (label in ("false", "kinked"))
    assert label != "kinked" or "holds except where" in str(proof)


def test_the_algebra_alone_proves_no_false_claim():
    """In `prove` the search goes first, and would hide an unsound rule."""
    for _, text, claim, label in CORPUS + FURTHER:
        if label == "false":
            outcome = attempt(theory_of(formula(text)), *parse_claim(claim, formula(text)).written, 30_000)
            # A power with an exponent that may be fractional is shown only for a base that is not negative.
            assert not outcome.proved or ("abs(x" in claim and "x[i] >= 0" in outcome.assumes), claim


@pytest.mark.parametrize("path", CATALOGUE, ids=lambda path: path.stem)
def test_the_catalogue_is_proved(path):
    read = formula(path.read_text(encoding="utf-8"))
    assert [proof for claim in read.claims if not (proof := prove(read, claim))] == []


@pytest.mark.parametrize(
    ("claim", "assumes"),
    [
        ("x[i] / x[i] = 1", ("x[i] != 0",)),
        ("x[i] / sqrt(x[i]) = sqrt(x[i])", ("x[i] > 0",)),
        ("sum(i, y[i] / z[i]) + y[j] / z[j] = sum(i, x[i]) + x[j]", ("z[i] != 0",)),
        ("where(x[i] > 0, z[i] / z[i], 1) = 1", ("z[i] != 0 where x[i] > 0",)),
        ("where(x[i] > 0, exp(log(x[i])), 0) = max(x[i], 0)", ()),
        ("sqrt(x[i]^2 + eps)^2 / (x[i]^2 + eps) = 1", ()),
    ],
)
def test_a_proof_lists_what_it_assumes_unless_that_is_evident(claim, assumes):
    proof = verdict(VECTORS, claim)
    assert (proof.status, proof.assumes) == ("proved", assumes)


def test_conditions_that_differ_only_in_the_order_of_indices_are_both_listed():
    same, crossed = "(a[i, j] - b[i, j])", "(a[i, j] - b[j, i])"
    claim = f"sum(i, j, {same} / {same} + {crossed} / {crossed}) = 2 * N^2"
    assert len(verdict("input a[N, N], b[N, N]\noutput y = sum(i, a[i, i])", claim).assumes) == 2


def test_a_condition_in_a_random_branch_is_listed():
    text = "input x[N]\nnoise u[N]\noutput y[i] = x[i] * u[i]"
    assert verdict(text, "expect(where(u[i] < 1 / 2, sqrt(x[i])^2, 0)) = abs(x[i]) / 2").assumes == ("x[i] >= 0",)


def test_a_local_claim_about_a_deep_formula_is_proved():
    layers = [f"h{n + 1}[i] = h{n}[i] + tanh(sum(j, w[i, j] * h{n}[j]))" for n in range(30)]
    text = "\n".join(["input h0[N], w[N, N]", *layers, "output y[i] = h30[i]"])
    assert verdict(text, "diff(h30[i], h29[j]) = delta(i, j) + w[i, j] * (1 - (h30[i] - h29[i])^2)")


def test_a_counterexample_is_exact_and_small():
    found = verdict(VECTORS, "where(3 * x[i] == 1, 0, 1) = 1").counterexample
    assert list(found.values.values()) == [Fraction(1, 3)]
    assert (found.left, found.right) == ("0", "1")
    assert found.sizes["N"] <= 3


def test_a_tiny_difference_shows_in_the_two_sides():
    found = verdict(VECTORS, "exp(x[i]) * (1 + 1e-30) = exp(x[i])").counterexample
    assert found.left != found.right


def test_a_refutation_names_the_missing_term():
    _, text, claim, _ = next(case for case in CORPUS if case[3] == "false")
    missing = "-gamma[j] * xhat[i, j] * mean(k, dy[k, j] * xhat[k, j]) / sqrt(var[j] + eps)"
    proof = verdict(text, claim)
    assert verdict(text, f"{proof.difference} = {missing}")
    assert f"left - right = {proof.difference}" in str(proof)


def test_a_claim_past_the_budget_is_undecided():
    base = "(x[i] + z[i] + x[j] + z[j] + 1)"
    proof = verdict(VECTORS, f"{base}^40 = {base}^20 * {base}^20")
    assert proof.status == "undecided"
    assert "steps" in proof.reason


def test_an_exponent_too_small_to_see_refutes_nothing():
    assert verdict(VECTORS, "where(2^(exp(-299)^5) > 1, 1, 0) = 1").status != "refuted"


def test_a_claim_that_needs_a_domain_says_so():
    assert "assume" in verdict(VECTORS, "log(x[i]^2) = 2 * log(x[i])").reason
    assert verdict(f"{VECTORS}\nassume x > 0", "log(x[i]^2) = 2 * log(x[i])")


def test_the_text_is_the_same_under_any_hash_seed_and_in_any_order():
    script = (
        "import sys; from tests.prove.test_claims import *\n"
        "cases = CORPUS[:: int(sys.argv[1])]\n"
        "print(sorted(str(verdict(text, claim)) for _, text, claim, _ in cases))"
    )
    outputs = {
        subprocess.check_output(
            [sys.executable, "-c", script, step], cwd=HERE.parents[1], env=os.environ | {"PYTHONHASHSEED": seed}
        )
        for seed, step in (("1", "1"), ("2", "-1"))
    }
    assert len(outputs) == 1
