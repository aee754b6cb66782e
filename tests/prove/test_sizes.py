"""A proof holds at every size that it does not say it excludes."""

import numpy as np
import pytest

import gradproof as gp
from gradproof.symbolic.algebra.identities import attempt
from gradproof.symbolic.algebra.theory import theory_of
from gradproof.symbolic.parse import parse_claim

WINDOW = "input x[T], b\nconst K = 4\noutput y = sum(t in T - K, x[t + K] - x[t] + b)"


def test_a_size_below_zero_counts_no_terms():
    derivation = gp.derive(WINDOW)
    assert derivation.prove("db = (T - K) * dy").status == "refuted"
    true = derivation.prove("db = max(T - K, 0) * dy")
    assert (true.status, true.assumes) == ("proved", ())
    assert [derivation.backward(1.0, np.zeros(size), 1.0)[1] for size in (2, 4, 7)] == [0, 0, 3]


def test_the_size_of_a_definition_is_not_assumed():
    derivation = gp.derive("input x[N]\nunused[t in N - 5] = x[t]\noutput y[i] = where(i < 5, x[i], 0)")
    assert derivation.prove("min(N, 5) = 5").status == "refuted"
    assert derivation.forward(np.ones(2)).tolist() == [1, 1]


@pytest.mark.parametrize(
    ("output", "assumes"), [("y[t in N - 5] = x[t]", ("N - 5 >= 0",)), ("y = x[4]", ("N - 4 > 0",))]
)
def test_what_generated_code_demands_of_the_sizes_is_listed_where_it_is_needed(output, assumes):
    derivation = gp.derive(f"input x[N]\noutput {output}")
    needs, spares = derivation.prove("min(N, 5) = 5"), derivation.prove("sum(i, 2 * x[i]) = 2 * sum(i, x[i])")
    assert (needs.status, needs.assumes, spares.status, spares.assumes) == ("proved", assumes, "proved", ())
    with pytest.raises(ValueError, match="the formula needs N"):
        derivation.forward(np.ones(4))


def test_a_derivative_is_not_refuted_where_its_expression_is_undefined():
    derivation = gp.derive("input x[N], s\noutput y[i] = x[i] * s")
    proof = derivation.prove("diff(mean(k in 1000 - N, s), s) = 1")
    assert (proof.status, proof.assumes) == ("proved", ("1000 - N > 0",))
    assert derivation.prove("diff(log(s), s) = 1 / abs(s)").status != "refuted"
    assert derivation.prove("diff(sum(k in 1000 - N, s), s) = 1000 - N").status == "refuted"


def test_contradictory_assumptions_prove_nothing():
    derivation = gp.derive("input x[N], s\nassume s > 0, s < 0\noutput y[i] = x[i] * s")
    assert derivation.prove("y[i] = 7").status == "undecided"


@pytest.mark.parametrize(
    ("read", "value"),
    [
        ("where(t[i + 1] < C, 1, 0)", "1"),
        ("where(u[i + 1] < 1, 1, 0)", "1"),
        ("u[i + 1]", "1 / 2"),
    ],
)
def test_an_index_or_noise_is_arbitrary_off_its_axis(read, value):
    derivation = gp.derive("input x[N, C]\nindex t[N] in C\nnoise u[N]\noutput y[i] = x[i, t[i]] * u[i]")
    inner = f"expect({read})" if read.startswith("u") else read
    assert not derivation.prove(f"{inner} * x[i, 0] = {value} * x[i, 0]")
    assert derivation.prove(f"where(i + 1 < N, {inner}, {value}) * x[i, 0] = {value} * x[i, 0]")


def test_a_sentinel_does_not_show_that_its_range_has_values():
    derivation = gp.derive("input x[N]\nindex t[N] in 5000 - N or 0\noutput y[i] = where(t[i] < 5000 - N, x[i], 0)")
    assert not derivation.forward(np.ones(5000), np.zeros(5000, int)).any()
    assert not derivation.prove("y[i] = x[i]")
    assert derivation.prove("y[i] = where(N < 5000, x[i], 0)")


@pytest.mark.parametrize("term", ["sqrt({})", "1 / (1 + {})", "max({}, x[0]^2)"])
def test_a_sign_that_needs_a_term_of_a_sum_says_nothing_where_it_has_none(term):
    # For each i, this is twice the size of the sum, and so positive.
    body = term.format("abs(10 * 10 - N + i) + abs(10 * 10 - N - i)")
    derivation = gp.derive("input x[N]\noutput y[i] = x[i]")
    assert not derivation.prove(f"0 * sum(i in 10 * 10 - N, {body}) + abs(10 * 10 - N) = 10 * 10 - N")


@pytest.mark.parametrize(
    ("test", "least"),
    [
        ("w[i] * s / w[i] > 0", 2),
        ("s + 0 * x[3] > 0", 4),
        ("s + x[3] - x[3] > where(N > 3, x[3]^2, 0)", 4),
        ("0 * x[i] * x[i + 2] - s < -1", 3),
        ("where(x[2] > 0, s, s) == 1", 3),
        ("s + 0 * sum(k in 3, x[k]) >= 0", 3),
    ],
)
def test_an_assumption_keeps_a_limit_that_cancels(test, least):
    derivation = gp.derive(f"const c = 1\ninput x[N], w[N - 1], s\nassume {test}\noutput y = c * s")
    for each in derivation, gp.derive(gp.derive(derivation, c=2).text):
        for n in least - 1, least:
            assert each.admits(np.zeros(n), np.ones(n - 1), 1.0 + ("<" in test))
            assert each.admits(np.zeros(n), np.ones(n - 1), -1.0) == (n < least)
    claim = parse_claim("abs(s) = s", derivation.formula)
    assert not attempt(theory_of(derivation.formula), *claim.written, 30_000).proved
    assert derivation.prove("abs(s) = s").status == "refuted"
    assert all(derivation.report(format) for format in ("text", "markdown", "html", "latex"))


@pytest.mark.parametrize(("test", "guard"), [("w[i] * s / w[i] > 0", "N > 1"), ("s + 0 * x[3] > 0", "N > 3")])
def test_such_an_assumption_holds_within_its_limit(test, guard):
    derivation = gp.derive(f"input x[N], w[N - 1], s\nassume {test}\noutput y = s")
    assert derivation.prove(f"where({guard}, abs(s), s) = s")


@pytest.mark.parametrize("test", ["x[i] * s / x[i] > 0", "s > 0, sum(i in N, x[i + 2] * x[i + 1] + x[3 * i]) > 0"])
def test_any_other_part_of_an_assumption_may_cancel_or_move(test):
    assert gp.derive(f"input x[N], s\nassume {test}\noutput y = s").prove("abs(s) = s")


def test_an_assumption_says_nothing_where_a_definition_in_it_reads_off_an_axis():
    derivation = gp.derive("input x[N], s\nh = s * x[1]\nassume h != 0\noutput y = s")
    assert derivation.admits(np.ones(1), 0.0)
    assert not derivation.prove("sign(s)^2 = 1")
    assert derivation.prove("where(N > 1, sign(s)^2, 1) = 1")


def test_a_delta_of_an_index_off_its_axis_matches_nothing():
    body = "where(m[i] > 0, sum(c in C, delta(c, t[i]) * s), 0)"
    derivation = gp.derive(f"input s\ndata m[M], z[C]\nindex t[N] in C\noutput y[i in M] = {body}")
    point = 2.0, np.ones(2), np.ones(3), np.array([1])
    assert (derivation.forward(*point).tolist(), derivation.backward(np.ones(2), *point)) == ([2, 0], (1,))
    assert not derivation.prove("ds = sum(i, where(m[i] > 0, dy[i], 0))")
    assert derivation.prove("where(i < N, diff(y[i], s), 0) = where(i < N, where(m[i] > 0, 1, 0), 0)")


def test_diff_does_not_go_through_a_definition_off_its_axis():
    derivation = gp.derive("input x[N]\noutput y[k in N] = where(k > 0, x[k - 1], 0)")
    assert not derivation.prove("diff(y[i + 1], x[i]) = 1")
    assert derivation.prove("where(i + 1 < N, diff(y[i + 1], x[i]), 1) = 1")
