"""Generated code reads NaN off an axis, and no real number behaves like that in a test."""

import numpy as np
import pytest

import gradproof as gp
from gradproof.symbolic.algebra.identities import attempt
from gradproof.symbolic.algebra.theory import theory_of
from gradproof.symbolic.parse import parse_claim
from tests.prove.cases import formula

HEAD = "input x[N]\nindex t[N] in N\n"
AHEAD = "h[i in N] = where(i < 9, x[i + 1], 0)\n"
DEEP = AHEAD + "h0[i] = h[i]\n" + "".join(f"h{n + 1}[i] = h{n}[i] + x[i]\n" for n in range(25))

# Definitions, and an expression that is 1 for all real entries.
ALWAYS_ONE = {
    "square": ("", "where(x[i + 1]^2 >= 0, 1, 0)"),
    "opposites": ("", "where(x[i + 1] > x[i], 1, 0) + where(x[i + 1] <= x[i], 1, 0)"),
    "equal": ("", "where(x[i + 1] == 0, 1, 0) + where(x[i + 1]^2 > 0, 1, 0)"),
    "function": ("", "where(max(x[i + 1], 0) >= 0, 1, 0)"),
    "branch": ("", "where(where(x[i] > 0, x[i + 1]^2, 0) >= 0, 1, 0)"),
    "index": ("", "where(t[i + 1] > 0, 1, 0) + where(t[i + 1] <= 0, 1, 0)"),
    "delta": ("", "delta(t[i + 1], 0) + where(t[i + 1] > 0, 1, 0) + where(t[i + 1] < 0, 1, 0)"),
    "subscript": ("", "where(x[t[i + 1]]^2 >= 0, 1, 0)"),
    "sum": ("", "where(sum(k, (x[k] * x[i + 1])^2) >= 0, 1, 0)"),
    "off a definition": ("h[i] = 2 * x[i]\n", "where(h[i + 1]^2 >= 0, 1, 0)"),
    "in a definition": (AHEAD, "where(h[i]^2 >= 0, 1, 0)"),
    "in a far definition": (DEEP, "where(h25[i]^2 >= 0, 1, 0)"),
}


def derived(case, guard):
    definitions, one = ALWAYS_ONE[case]
    return gp.derive(f"{HEAD}{definitions}output y[i] = where({guard}, {one}, 0) * x[i]")


@pytest.mark.parametrize("case", ALWAYS_ONE)
def test_a_test_of_a_read_off_its_axis_proves_nothing(case):
    derivation = derived(case, "i < 9")
    assert derivation.forward(np.ones(3), np.zeros(3, int)).tolist() == [1, 1, 0]
    assert derivation.prove("y[i] = where(i < 9, x[i], 0)").status == "undecided"


@pytest.mark.parametrize("case", ALWAYS_ONE)
def test_the_same_test_under_a_guard_is_proved(case):
    proof = derived(case, "i + 1 < N").prove("y[i] = where(i + 1 < N, x[i], 0)")
    assert (proof.status, proof.assumes) == ("proved", ())


@pytest.mark.parametrize(
    ("guard", "status"), [("i < 9", "undecided"), ("i + 1 < N", "proved"), ("i + 2 < N", "proved")]
)
@pytest.mark.parametrize(
    "claim", ["y[i] + z[i] = where({}, 1, 0)", "sum(i, y[i] + z[i]) = sum(i in N, where({}, 1, 0))"]
)
def test_opposite_tests_cover_all_cases_only_on_the_axis(claim, guard, status):
    derivation = gp.derive(
        f"input x[N]\noutput y[i] = where({guard}, where(x[i + 1] > x[i], 1, 0), 0)\n"
        f"output z[i] = where({guard}, where(x[i + 1] <= x[i], 1, 0), 0)"
    )
    assert derivation.prove(claim.format(guard)).status == status


def test_a_read_that_cancels_is_not_taken_for_nan():
    derivation = gp.derive("input x[N]\noutput y[i] = where(i < 9, where(x[i + 1] - x[i + 1] < 1, x[i], 0), 0)")
    assert derivation.forward(np.ones(3)).tolist() == [1, 1, 1]
    assert not derivation.prove("y[i] = where(i < 9, where(i + 1 < N, x[i], 0), 0)")


def test_the_gradient_of_a_guarded_test_is_proved():
    derivation = gp.derive("input x[N]\noutput y[i in N] = where(i + 1 < N, max(x[i + 1], 0), 0)")
    assert derivation.prove("dx[j] = where(j > 0, dy[j - 1] * (1 + sign(x[j])) / 2, 0)")


def test_a_guard_inside_a_tested_sum_is_enough():
    derivation = gp.derive(
        "input w[K], x[T]\nh[t in T] = sum(k, where(t >= k, w[k] * x[t - k], 0))\n"
        "output y[t] = where(h[t] > 0, h[t], 0)"
    )
    assert derivation.prove("y[t] = max(h[t], 0)")


@pytest.mark.parametrize("tested", ["diff(x[i] * x[i + 1]^2, x[i])", "expect(u[i] * x[i + 1]^2)", "expect(y[i])"])
def test_a_test_of_a_derivative_or_a_mean_is_proved_only_on_the_axis(tested):
    derivation = gp.derive("input x[N]\nnoise u[N]\noutput y[i] = where(i < 9, u[i] * x[i + 1]^2, 0)")
    claim = f"where({{}}, where({tested} >= 0, x[i], 0), x[i]) = x[i]"
    assert derivation.prove(claim.format("i < 9")).status == "undecided"
    assert derivation.prove(claim.format("i + 1 < N")).status == "proved"


@pytest.mark.parametrize(
    ("claim", "status"),
    [
        ("sum(k, da[j, k]) = where(j > 0, dy[j - 1], 0)", "proved"),
        ("where(i + 1 < N, max(y[i], a[i + 1, 0]), 0) = y[i]", "proved"),
        ("sum(i, k, da[i, k]) = sum(i, dy[i])", "refuted"),
        ("max(y[i], a[i, 0]) = y[i]", "refuted"),
    ],
)
def test_a_claim_on_a_guarded_and_shifted_maximum_is_decided(claim, status):
    derivation = gp.derive("input a[N, K]\noutput y[i in N] = where(i + 1 < N, amax(k, a[i + 1, k]), 0)")
    assert derivation.prove(claim).status == status


@pytest.mark.parametrize(("row", "proved"), [("i", True), ("i + 1", False)])
def test_no_term_attains_an_extreme_that_is_read_off_its_axis(row, proved):
    """Of the algebra alone, so that the search cannot cover for it."""
    ties = f"sum(j, where(a[{row}, j] == amax(k, a[{row}, k]), 1, 0))"
    read = formula(f"input a[N, K]\noutput y[i in N] = where(i < 9, where({ties} > 0, 1, 0), 0)")
    claim = parse_claim("y[i] = where(i < 9, 1, 0)", read)
    assert attempt(theory_of(read), *claim.written, 30_000).proved == proved


@pytest.mark.parametrize(
    ("assumption", "true", "false"),
    [
        ("where(i + 1 < N, x[i + 1], x[0]) > z[i]^2", "where(N > 1, 1, sign(x[0])) = 1", "x[0] = 1"),
        ("where(t[i] >= 0, x[t[i]], z[i]) > 0", "where(t[i] < 0, abs(z[i]) - z[i], 0) = 0", "abs(z[i]) = z[i]"),
        ("sum(k in 2, x[i + k]^2) == z[i]", "where(i + 1 < N, abs(z[i]) - z[i], 0) = 0", "abs(z[i]) = z[i]"),
    ],
)
def test_an_assumption_lapses_only_where_a_branch_taken_reads_off_the_axis(assumption, true, false):
    derivation = gp.derive(f"input x[N], z[N]\nindex t[N] in N or -1\nassume {assumption}\noutput y[i] = x[i]")
    assert derivation.prove(true).status != "refuted"
    assert derivation.prove(false).status == "refuted"


def test_an_assumption_lapses_where_a_subscript_divides_by_zero():
    derivation = gp.derive("input x[N], z[N]\nassume x[floor(i / (N - 1))] > z[i]^2\noutput y[i] = x[i]")
    assert derivation.admits(-np.ones(1), np.ones(1))
    claim = parse_claim("abs(x[0]) = x[0]", derivation.formula)
    assert not attempt(theory_of(derivation.formula), *claim.written, 30_000).proved
    assert derivation.prove("abs(x[0]) = x[0]").counterexample.sizes == {"N": 1}


@pytest.mark.parametrize("one", ["where(x[floor(i / (N - 1))]^2 >= 0, 1, 0)", "1 + sum(k in floor(3 / (N - 1)), x[0])"])
def test_a_denominator_in_a_subscript_or_a_size_is_a_condition(one):
    derivation = gp.derive(f"input x[N]\noutput y[i] = where(N == 1, {one}, 1) * x[i]")
    proof = derivation.prove("y[i] = x[i]")
    assert not proof or proof.assumes == ("N - 1 != 0 where N == 1",)


def test_a_derivative_in_an_entry_off_its_axis_is_not_one():
    derivation = gp.derive("input x[N]\noutput y[i] = x[i]")
    claim = "sum(i in N, where({}, diff(x[i + 1], x[i + 1]), 0)) = {}"
    assert not derivation.prove(claim.format("i < 2", "min(N, 2)"))
    assert derivation.prove(claim.format("i + 1 < N", "N - 1"))
