"""A quick seeded run of what `benchmarks.fuzz` runs at length."""

import contextlib
import tomllib
import zlib
from collections import Counter
from dataclasses import replace
from pathlib import Path

import hypothesis
import pytest
import sympy

import gradproof as gp
from gradproof.symbolic import functions, reverse
from gradproof.symbolic.prove import Proof
from tests.fuzz.claims import claims
from tests.fuzz.formulas import SMALL, formulas
from tests.fuzz.numbers import Dual, Number, total
from tests.fuzz.proofs import check_claims, check_proofs
from tests.fuzz.sequences import sequences
from tests.fuzz.values import FEATURES, check_values

KEPT = tomllib.loads(Path(__file__).with_name("kept.toml").read_text(encoding="utf-8"))


def tally_of(check, strategy, examples):
    tally = Counter()

    @hypothesis.seed(0)
    @hypothesis.settings(
        max_examples=examples, deadline=None, database=None, suppress_health_check=hypothesis.HealthCheck
    )
    @hypothesis.given(strategy)
    def every_formula(text):
        with contextlib.suppress(gp.FormulaError):
            tally.update(check(text, zlib.crc32(text.encode())))

    every_formula()
    return tally


def test_generated_code_agrees_with_the_interpreter():
    tally = tally_of(check_values, formulas(), 110) + tally_of(check_values, sequences(), 30)
    for text in KEPT["rare"]:
        tally += check_values(text, seed=1)
    assert min(tally[function] for function in ("forward", "backward", "jvp", "double_backward")) > 300
    assert [feature for feature in FEATURES if not tally[f"with {feature}"]] == []


def test_what_is_proved_holds_in_the_interpreter():
    tally = tally_of(check_proofs, formulas(SMALL), 20) + tally_of(check_claims, claims(), 10)
    assert min(tally[kind] for kind in ("closed forms", "proofs", "refutations")) > 3


@pytest.mark.parametrize("text", KEPT["texts"], ids=range(len(KEPT["texts"])))
def test_a_kept_formula_agrees(text):
    assert check_values(text, seed=1, points=5)["double_backward"]


@pytest.mark.parametrize("case", KEPT["seeded"], ids=lambda case: case["seed"])
def test_a_kept_point_agrees(case):
    assert check_values(**case)["double_backward"]


@pytest.mark.parametrize(("terms", "error"), [([-(2**60), 2**60, 1], 2**60), ([-8, 8, 0.25], 0), ([0, 2**60], 0)])
def test_a_reduction_is_exact_only_if_it_is_so_in_every_order(terms, error):
    assert total([Dual(Number(term, 0.0)) for term in terms]).value.error == error


def test_a_slightly_wrong_slope_is_found(monkeypatch):
    rule = functions.RULES[functions.Tanh]
    wrong = replace(rule, slopes=lambda u: (rule.slopes(u)[0] * (10**9 + 1) / 10**9,))
    monkeypatch.setitem(functions.RULES, functions.Tanh, wrong)
    with pytest.raises(AssertionError, match=r"jvp gives .* float64"):
        check_values("input x[N]\noutput planted[i] = tanh(x[i])", seed=0, points=6)


def test_a_false_proof_is_found(monkeypatch):
    monkeypatch.setattr(gp.derive("relu").__class__, "prove", lambda self, claim: Proof("proved", claim))
    with pytest.raises(AssertionError, match="but false"):
        check_proofs("input x[N]\noutput y[i] = x[i]^2 + x[i]", seed=0)


def test_a_backward_recurrence_that_stops_after_a_step_is_found(monkeypatch):
    monkeypatch.setattr(reverse, "moved", lambda term, to: sympy.S.Zero if to else term)
    with pytest.raises(AssertionError, match="jvp gives"):
        check_values("input p[J]\noutput planted[t] = p[t] * where(t > 0, planted[t - 1], 1)", seed=0, points=6)


def test_a_proof_of_a_near_miss_is_found(monkeypatch):
    proved = property(lambda self: [Proof("proved", self.text.rsplit("claim ")[1])])
    monkeypatch.setattr(gp.derive("relu").__class__, "proofs", proved)
    text = "input p[J]\nh[t] = p[t] + where(t >= 1, h[t - 1], 0)\noutput y[t] = h[t]\n"
    with pytest.raises(AssertionError, match="but false") as caught:
        check_claims(text + "claim dh[t] = dy[t] + where(t < J - 1, dh[t + 1], 0)", seed=0)
    assert "claim dh[t] = dy[t] + where(t < J - 1, dh[t + 1], 0)" not in caught.value.__notes__[0]
