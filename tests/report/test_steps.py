"""What a derivation says: that every line is true, and that the lines follow the route a reader expects."""

import pytest

import gradproof as gp
from gradproof.document.model import Heading, Paragraph, plain
from tests.report.workings import equations, sections, verdicts

UNSEEN = {
    "centring by another name": """
        input u[R, S]
        centre[a] = mean(s, u[a, s])
        spread[a] = sqrt(mean(s, (u[a, s] - centre[a])^2) + 1)
        output z[a, s] = (u[a, s] - centre[a]) / spread[a]
    """,
    "convolution": """
        input x[N + K - 1], w[K]
        data mask[N]
        output y[n] = mask[n] * sum(k, w[k] * x[n + k])
    """,
    "an output that is read": """
        input x[N]
        output a[i] = tanh(x[i])
        output total = sum(i, a[i]^2) + amax(i, x[i])
    """,
    "a stop in a shared bracket": """
        input x[N]
        m = mean(i, x[i])
        v = mean(i, (x[i] - stop(m) * m)^2)
        output y[i] = (x[i] - stop(m) * m) * v
    """,
    "a recurrence from the end": """
        input a[T], x[T]
        h[t] = tanh(a[t] * where(t < T - 2, h[t + 2], 1) + x[t])
        output y = sum(t, h[t]^2)
    """,
    "a spiking neuron": """
        input x[T]
        u[t] = x[t] + where(t > 0, u[t - 1] / 2 - s[t - 1], 0)
        s[t] = surrogate(where(u[t] > 1, 1, 0), u[t]^2)
        output rate = mean(t, s[t])
    """,
    "a product and a determinant": """
        input x[N], S[N, N]
        output y = prod(i, x[i]) + logdet(p, q, S[p, q])
    """,
}
CATALOGUE = ["batchnorm", "softmax", "cross_entropy", "rotary", "learned_step_size", "binary_stochastic", "embedding"]


@pytest.mark.parametrize("name", [*CATALOGUE, *UNSEEN])
def test_each_line_is_proved_equal_to_the_one_above(name):
    proofs = list(verdicts(gp.derive(UNSEEN.get(name, name))))
    assert len(proofs) >= 3
    assert [str(proof) for proof in proofs if not proof] == []


def headings(document, section):
    return [plain(block.text) for block in sections(document)[section] if isinstance(block, Heading)]


def prose(document, section):
    return " ".join(plain(block.text) for block in sections(document)[section] if isinstance(block, Paragraph))


def test_batch_norm_takes_the_classic_route():
    document = gp.derive("batchnorm").document
    assert headings(document, "Jacobian") == [
        "The derivative of mu",
        "The derivative of x - mu",
        "The derivative of var",
        "The Jacobian of xhat",
        "The gradient for x from the Jacobian",
    ]
    variance = equations(document, "Jacobian")[2]
    assert "sum(p, x[p, l'] - mu[l'])" in variance[-2]
    assert variance[-1] == "2 * (x[k, l'] - mu[l']) * delta(l, l') / N"
    assert "sum(p, x[p, l'] - mu[l']) = 0" in prose(document, "Jacobian")
    assert [left for left, _ in equations(document, "Closed form")] == ["dx[i, j]", "dgamma[j]", "dbeta[j]"]


def test_the_same_rules_find_the_route_in_a_formula_of_other_names():
    document = gp.derive(UNSEEN["centring by another name"]).document
    assert "The derivative of u - centre" in headings(document, "Jacobian")
    assert "- centre[a']) = 0" in prose(document, "Jacobian")


def test_a_step_shows_the_deltas_then_their_contraction():
    local, chain = equations(gp.derive("input x[N]\noutput y[i] = x[i]^2").document, "Chain rule")
    assert local == ["∂y[i']/∂x[i]", "2 * x[i'] * delta(i, i')"]
    assert chain == [
        "dx[i]",
        "sum(i', dy[i'] * ∂y[i']/∂x[i])",
        "sum(i', dy[i'] * (2 * x[i'] * delta(i, i')))",
        "2 * x[i] * dy[i]",
    ]


def test_only_arrays_between_an_input_and_an_output_get_a_step():
    document = gp.derive("cross_entropy").document
    assert headings(document, "Chain rule") == [f"The gradient for {name}" for name in ("nll", "spread", "lse", "x")]


def test_a_gradient_that_is_zero_is_explained():
    document = gp.derive("binary_sign").document
    assert "its gradient is zero" in prose(document, "Chain rule")
    assert equations(document, "Closed form") == [["dw[b]", "0"]]


def test_a_binarizer_has_both_derivatives_and_its_moments():
    document = gp.derive("binary_stochastic").document
    assert [line for _, line in equations(document, "True and declared derivatives")] == ["0", "delta(b, b')"]
    moments = [line for _, line in equations(document, "Mean and variance")]
    assert moments == ["clip(w[b], -1, 1)", "1 - clip(w[b], -1, 1)^2"]


def test_a_straight_through_estimator_written_with_stop_has_both_derivatives():
    document = gp.derive("input x[N]\noutput y[i] = x[i] + stop(round(x[i]) - x[i])").document
    assert [line for _, line in equations(document, "True and declared derivatives")] == ["0", "delta(i, i')"]


def test_a_refuted_claim_comes_with_its_counterexample():
    derivation = gp.derive("input x[N]\noutput y[i] = x[i]^2\nclaim dx[i] = x[i] * dy[i]\nclaim y[i] = x[i] * x[i]")
    text = prose(derivation.document, "Claims")
    assert "Claim 1: refuted" in text
    assert derivation.proofs[0].counterexample.point in text
    assert "In all: 1 refuted and 1 proved." in text


def test_a_backward_recurrence_stands_with_the_closed_forms():
    document = gp.derive(UNSEEN["a recurrence from the end"]).document
    forms = dict(equations(document, "Closed form"))
    assert list(forms) == ["da[t]", "dx[t]", "dh[t]"]
    assert "dh[t - 2]" in forms["dh[t]"]
    assert "The recurrence for h runs from t = T - 1 down to 0." in prose(document, "Definitions")
    for section in "Closed form", "Chain rule":
        assert "The recurrence for dh runs from t = 0 up to T - 1." in prose(document, section)


def test_a_surrogate_in_a_recurrence_has_both_local_derivatives():
    document = gp.derive(UNSEEN["a spiking neuron"]).document
    assert equations(document, "True and declared derivatives") == [
        ["∂s[t']/∂u[t]", "0"],
        ["∂s[t']/∂u[t]", "2 * u[t'] * delta(t, t')"],
    ]


def test_no_jacobian_is_worked_through_a_recurrence():
    text = "input x[T]\nm = mean(t, x[t])\nh[t] = x[t] - m + {}\noutput y[t] = h[t]^2"
    assert "Jacobian" in sections(gp.derive(text.format("1")).document)
    assert "Jacobian" not in sections(gp.derive(text.format("where(t > 0, h[t - 1], 0)")).document)


def test_a_let_and_each_step_of_a_chain_are_shown_as_typed():
    document = gp.derive(
        "input x[N]\noutput y[i] = x[i]^2\nlet D[i] = x[i] * dy[i]\nclaim dx[i] = D[i] + D[i] = D[i] = x[i] * dy[i]"
    ).document
    assert equations(document, "Claims") == [["D[i]", "x[i] * dy[i]"], ["dx[i]", "D[i] + D[i]", "D[i]", "x[i] * dy[i]"]]
    assert "Step 2 is wrong." in prose(document, "Claims")


def test_a_claim_that_fails_only_on_a_kink_says_so():
    document = gp.derive("input x[N]\noutput y[i] = max(x[i], 0)\nclaim dx[i] = where(x[i] > 0, dy[i], 0)").document
    assert "refuted It holds except where x[i] = 0." in prose(document, "Claims")


def test_every_comment_is_kept_in_its_place():
    document = gp.derive(
        "# one\ninput x[N]\n\n# two\n\n# three\noutput y[i] = x[i]  # four\n\n# five\n\nclaim y[i] = x[i]\n# six"
    ).document
    assert plain(document.blocks[0].text) == "one"
    assert prose(document, "Definitions").split() == ["two", "three", "four"]
    claims = prose(document, "Claims")
    assert claims.index("five") < claims.index("Claim 1") < claims.index("six")
