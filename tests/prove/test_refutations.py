import pytest

import gradproof as gp

RELU = "input x[N]\noutput y[i] = max(0, x[i])"
HINGE = """
input s[N, C]
index y[N] in C
m[n, c] = where(c != y[n], max(0, s[n, c] - s[n, y[n]] + 1), 0)
output L = sum(n, c, m[n, c])
"""


@pytest.mark.parametrize(
    ("text", "claim", "where"),
    [
        (RELU, "dx[i] = where(x[i] > 0, dy[i], 0)", "x[i] = 0"),
        (RELU, "diff(clip(x[i], -1, 1), x[i]) = where(-1 <= x[i] < 1, 1, 0)", "x[i] = 1"),
        (RELU, "floor(x[i]) = -floor(-x[i]) - 1", "x[i] = floor(x[i])"),
        ("input x[N]\noutput y = amax(j, x[j])", "dx[i] = where(x[i] == y, dy, 0)", "amax(k, x[k]) is tied"),
        (HINGE, "diff(m[n, c], s[n, c]) = where(m[n, c] > 0, 1, 0)", "s[n, y[n]] = s[n, c] + 1"),
    ],
)
def test_a_claim_that_fails_only_on_a_kink_stays_refuted_and_says_so(text, claim, where):
    proof = gp.derive(text).prove(claim)
    assert (proof.status, proof.exception) == ("refuted", f"holds except where {where}")
    assert proof.exception in str(proof)


@pytest.mark.parametrize(
    "claim",
    [
        "dx[i] = where(x[i] > 0, dy[i], 0) + where(1000 < x[i] < 1000.001, 1, 0)",
        "dx[i] = where(x[i] > 0, dy[i], 0) + where(N > 6000, 1, 0)",
    ],
)
def test_a_claim_that_also_fails_where_no_search_looks_is_not_excused(claim):
    proof = gp.derive(RELU).prove(claim)
    assert (proof.status, proof.exception) == ("refuted", None)


def test_a_claim_that_is_wrong_everywhere_is_refuted_off_its_kinks():
    derivation = gp.derive(
        "input w[N]\na = mean(i, abs(w[i]))\noutput v[i] = a * surrogate(sign(w[i]), clip(w[i], -1, 1))"
    )
    proof = derivation.prove("dw[i] = dv[i] * (1 / N + a * where(abs(w[i]) <= 1, 1, 0))")
    found = proof.counterexample
    assert (found.sizes, proof.exception) == ({"N": 2}, None)
    assert abs(found.values["w", (found.indices["i"],)]) not in (0, 1)


@pytest.mark.parametrize("stride", ["2", "S"])
def test_a_counterexample_has_the_smallest_sizes_and_plain_numbers(stride):
    output = f"output y[t in floor((T - K) / {stride}) + 1] = sum(k, w[k] * x[{stride} * t + k])"
    found = (
        gp.derive(f"const S = 2\ninput x[T], w[K]\n{output}").prove("dw[k] = sum(t, dy[t] * x[t + k])").counterexample
    )
    assert (found.sizes["K"], found.sizes["T"]) == (1, 3)
    assert set(found.values.values()) <= set(range(-3, 4))


def test_a_chain_is_refuted_at_its_first_wrong_step_though_its_ends_agree():
    proof = gp.derive(RELU).prove("y[i] = max(x[i], 0) = abs(x[i]) = 2 * y[i] = y[i]")
    assert (proof.status, proof.step) == ("refuted", "step 2 is wrong: max(x[i], 0) = abs(x[i])")


def test_a_chain_needs_every_step_and_lists_what_each_assumes():
    derivation = gp.derive(RELU)
    assert derivation.prove("y[i] = y[i] * x[i] / x[i] = max(x[i], 0)").assumes == ("x[i] != 0",)
    proof = derivation.prove("log(x[i]^2) = log(x[i]^2) = 2 * log(x[i]) = log(x[i]^2)")
    assert proof.status == "undecided"
    assert proof.step.startswith("step 2 is undecided")
