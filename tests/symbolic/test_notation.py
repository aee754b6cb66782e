"""Printed expressions read back as themselves."""

import hypothesis
import pytest

import gradproof as gp
from gradproof.symbolic.notation import show, show_equation
from gradproof.symbolic.parse import parse, parse_claim
from tests.fuzz.formulas import formulas


@hypothesis.seed(0)
@hypothesis.settings(max_examples=60, deadline=None, database=None)
@hypothesis.given(formulas())
@hypothesis.example(
    "input x[N * K], a[N], b[K]\noutput y[i] = x[N * K - 1 - i * K] * a[i] / -(2 * b[0])^-2 - (1 - -a[i])"
)
def test_a_definition_reads_back_as_a_claim(text):
    try:
        formula = parse(text)
    except gp.FormulaError:
        hypothesis.reject()
    for each in formula.definitions:
        claim = parse_claim(show_equation(each.head, each.written, formula.arrays, as_written=True), formula)
        assert (claim.left, claim.right) == (each.head, each.body)


@pytest.mark.parametrize(
    "claim",
    [
        "sum(k in 1, x[k]) = x[0]",
        "sum(k in N - 1, x[k] * y[k]) = sum(k in N - 1, y[k] * x[k])",
        "x[i in 1] = x[0]",
        "y[t] = x[t + 1] - x[t in N - 1]",
        "sum(s in ..., 1) = sum(..., 1)",
    ],
)
def test_a_proof_states_each_range_that_does_not_follow_from_an_axis(claim):
    derivation = gp.derive("input x[N], b[...]\noutput y[t in N - 1] = x[t + 1] - x[t]")
    proof = derivation.prove(claim)
    assert (proof.status, proof.claim) == ("proved", claim)


def test_a_report_states_the_range_of_a_claim():
    report = gp.derive(
        "input x[N]\noutput y[i] = x[i]\nclaim x[i in 1] = x[0]\nclaim sum(k in 1, x[k]) = x[0]"
    ).report()
    assert "for i < 1" in report
    assert "sum(k in 1, x[k])" in report


def test_a_size_is_one_fraction_and_two_bounds_are_a_chain():
    formula = parse("input x[T], w[K]\noutput y[t in floor((T - K) / 2) + 1] = where(t >= 1 and t < K, x[t], 0)")
    (y,) = formula.definitions
    assert (show(y.sizes[0]), show(y.body)) == ("floor((T - K) / 2) + 1", "where(1 <= t < K, x[t], 0)")


def test_without_the_arrays_every_range_is_stated():
    formula = parse("input x[N]\noutput y = sum(k, x[k])")
    body = formula.definitions[0].body
    assert (show(body), show(body, formula.arrays)) == ("sum(k in N, x[k])", "sum(k, x[k])")
