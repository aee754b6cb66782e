"""Typeset mathematics must mean what the formula means."""

import pytest

import gradproof as gp
from gradproof.symbolic.report.symbols import Symbols
from gradproof.symbolic.report.typesetter import Typesetter


def typeset(body):
    derivation = gp.derive(f"input x[N], S[N, N, N], a, b, c\noutput y[i in N] = {body}")
    math = Typesetter(derivation.formula, derivation.gradient).written(derivation.formula.definitions[0].written)
    return math.tex.source.replace(r" \, ", " ").replace(" /", "/")


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("a - (b - c)", "a - (b - c)"),
        ("a - -b", "a - (-b)"),
        ("a * -b", "a (-b)"),
        ("-(a + b) * c", "-(a + b) c"),
        ("-a^2", "-a^2"),
        ("(-a)^2", "(-a)^2"),
        ("(a^b)^c", "(a^b)^c"),
        ("a^b^c", "a^{b^c}"),
        ("(a * b)^2", "(a b)^2"),
        ("a / b / c", r"\frac{a}{b c}"),
        ("a / b * c", r"\frac{a}{b} c"),
        ("(a / b)^2", r"\biggl(\frac{a}{b}\biggr)^2"),
        ("a^(-1/2)", "a^{-1/2}"),
        ("a^(1 / (b * c))", "a^{1/(b c)}"),
        ("a^(1 / b * c)", r"a^{(1/b) \cdot c}"),
        ("2 * 3 * a", r"2 \cdot 3 a"),
        ("2 * (1 / 3)", r"2 \cdot \frac{1}{3}"),
        ("1.5e-3^a", r"(1.5 \cdot 10^{-3})^a"),
        ("sum(j, x[j]) * a", r"\Bigl(\sum_j x_j\Bigr) a"),
        ("sum(j, x[j])^2", r"\Bigl(\sum_j x_j\Bigr)^2"),
        ("sum(j, x[j] + a)", r"\sum_j (x_j + a)"),
        ("mean(j, x[j])", r"\frac{1}{N} \sum_j x_j"),
        ("sum(j in 3, j * a)", r"\sum_{j < 3} j a"),
        ("amax(j, x[j]) * a", r"\Bigl(\max_j x_j\Bigr) a"),
        ("x[N - 1 - i]", "x_{N - i - 1}"),
        ("abs(a)^2", r"\lvert a \rvert ^2"),
        ("prod(j, x[j]) * a", r"\Bigl(\prod_j x_j\Bigr) a"),
        ("x[floor(a) + 1]", r"x_{\lfloor a \rfloor  + 1}"),
        ("x[round(a)]", r"x_{\mathrm{round}(a)}"),
        ("x[floor((i + N - 1) / 2)]", r"x_{\lfloor (i + N - 1)/2 \rfloor }"),
        ("logdet(p, q, S[i, p, q])", r"\log \lvert \det S_i \rvert "),
        ("logdet(p, q, S[i, p, q])^2", r"(\log \lvert \det S_i \rvert )^2"),
        ("inv(p, q, S[i, p, q])[i, 0]", r"(S_i^{-1})_{i,0}"),
        ("inv(p, q, S[i, q, p])[i, i]", r"([S_{iqp}]_{pq}^{-1})_{ii}"),
        ("logdet(p, q, S[p, p, q])", r"\log \lvert \det [S_{ppq}]_{pq} \rvert "),
        ("logdet(p in 1, q in 1, S[i, p, q])", r"\log \lvert \det [S_{ipq}]_{p < 1,q < 1} \rvert "),
        (
            "where((a > 0 or b > 0) and c > 0, a, b)",
            r"\begin{cases} a & \text{if } (a > 0 \lor b > 0) \land c > 0 \\ b & \text{otherwise} \end{cases}",
        ),
        ("where(a > b and a < c, a, b)", r"\begin{cases} a & \text{if } b < a < c \\ b & \text{otherwise} \end{cases}"),
        ("where(a < b <= c, a, 0)", r"\begin{cases} a & \text{if } a < b \le c \\ 0 & \text{otherwise} \end{cases}"),
    ],
)
def test_brackets_are_where_the_meaning_needs_them(body, expected):
    assert typeset(body) == expected


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("gamma", r"\gamma"),
        ("γ", r"\gamma"),
        ("eps", r"\varepsilon"),
        ("Phi", r"\Phi"),
        ("xhat", r"\hat x"),
        ("mu_bar", r"\bar \mu"),
        ("beta1", r"\beta_1"),
        ("W_q", r"W^{\mathrm{q}}"),
        ("running_mean", r"\mathrm{running\_mean}"),
        ("größe_x", r"\mathrm{gr}\text{öß}\mathrm{e\_x}"),
    ],
)
def test_a_name_is_typeset(name, expected):
    assert Symbols([], arrays=["W_q"])[name].source == expected


def test_no_two_names_look_alike():
    names = ["gamma", "γ", "eps", "ε", "varepsilon", "xhat", "x_hat", "x1", "x_1", "δ", "π", "a" * 50, "a" * 51]
    symbols = Symbols(names, arrays=[])
    assert len({symbols[name].source for name in names} | {r"\delta", r"\pi"}) == len(names) + 2


def test_the_batch_index_takes_a_letter_that_is_free():
    assert "y[b] = " in gp.derive("input x[...]\noutput y[...] = x[...]").report()
    assert "y[t] = " in gp.derive("input b[...], A\noutput y[...] = A * b[...]").report()
