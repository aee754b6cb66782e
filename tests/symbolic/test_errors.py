"""Bad formulas get a short error with the place and the cause; files as people save them read as clean ones."""

import contextlib
import random
import re
import unicodedata
import warnings

import pytest

import gradproof as gp
from gradproof.catalogue import catalogue
from gradproof.errors import FormulaWarning
from gradproof.symbolic.parse import parse

HEAD = "input x[N, H], w[H]\n"
BAD = [
    ("output y[l] = sum(p, x[q, l])", "2:24: index q is not bound"),
    ("output y[n] = sum(h, x[n, h]) + w[j]", "2:35: index j is not bound"),
    ("output y[n] = x[n]", "2:15: x takes 2 subscripts, but has 1 here"),
    ("output y[n] = 2 * x", "2:19: x takes 2 subscripts, but has 0 here"),
    ("output y[i] = sum(j, x[i, j]) * w[i]", "2:35: index i has two sizes: N, and here H"),
    ("gamma[h] = w[h]\noutput y[h] = gama[h]", "3:15: unknown name gama.*Did you mean gamma"),
    ("output y[h] = exq(w[h])", "2:15: unknown function exq.*Did you mean exp"),
    ("output y[h] = w(h)", "2:15: unknown function w.*square brackets"),
    ("a = 1\na = 2", "3:1: a is defined twice.*line 2"),
    ("output w[h] = w[h]", "2:8: w is defined twice"),
    ("output y[h] = y[h] + w[h]", r"2:8: a circle within one step: y\[h\] reads y\[h\]"),
    ("y[h] = w[h]", "2:1: the formula has no output"),
    ("output dx[h] = w[h]", "2:8: x and dx are both declared"),
    ("output y[h] = dw[h]", "2:15: unknown name dw: a gradient can be named only in a claim"),
    ("output mean = sum(h, w[h])", "2:8: mean is reserved"),
    ("index[h] = w[h]", "2:1: index is a keyword"),
    ("output y[h, h] = w[h]", "2:13: index h is listed twice"),
    ("input z[...]\noutput y[..., b] = z[...] * z[b]", "3:8: y has ... twice"),
    ("output y[h, j] = w[h]", "2:13: index j has no size"),
    ("output y[n] = sum(h, where(n >= h, w[h] * x[n - h, 0], 0))", "2:10: index n has no size"),
    ("output y[N] = w[N]", "2:10: N is taken"),
    ("output y[h] = 2 w[h]", "2:17: unexpected 'w'.*A product needs"),
    ("output y[h] = w[h] +\n1", "2:21: the statement is not finished"),
    ("output y[h] = (w[h] + 1", r"2:15: this '\(' is never closed"),
    ("output y[h] = w[h] − 1", "2:20: unexpected character '−'.*Write - instead"),
    ("output y[h] = w[h] > 0", "2:20: a comparison is not a value"),
    ("output y[h] = where(w[h], 1, 0)", "2:21: expected a comparison"),
    ("output y[h] = max(w[h])", "2:15: max takes 2 arguments, not 1"),
    ("output y[h] = w[w[h]]", "2:17: w.h. cannot be a subscript"),
    ("output y[h] = w[h] - w[h - 1]", "2:8: the subscript h - 1 of w leaves its axis"),
    ("output y = w[-1]", "2:8: the subscript -1 of w leaves its axis"),
    ("index t[N] in H or -100\noutput y[n] = w[t[n]]", "3:8: .* is read where its subscript is -100"),
    ("index t[N] in C\noutput y[n] = w[t[n]]", "3:17: index t has two sizes: C, and here H"),
    ("index t[N] in C\noutput y[n] = t[n] * w[0]", "2:15: the size C does not follow"),
    ("output y[h] = expect(w[h])", "2:15: expect can be used only in a claim"),
    ("output y[h] = w[h] / 0", "is not a real number"),
    ("output y[h] = w[h] * sqrt(-1)", "is not a real number"),
    ("output y[h] = w[h] * 9^9^9^9", "an exponent"),
    ("output y[h] = w[h] * (9^999)^999", "too large"),
    ("output y[h] = w[h] * 1e999999999", "2:22: this number is too large"),
    ("output y[h] = __import__('os')", "2:26: unexpected character"),
    ("output y[h] = w[h]\nclaim dy[h] = dz[h]", "3:15: unknown name dz"),
    ("output y[h] = " + "(" * 500 + "w[h]" + ")" * 500, "nested more than 40 deep"),
    ("output y[h] = " + "-" * 500 + "w[h]", "nested more than 40 deep"),
    ("output y[h] = " + "w[h] + " * 1000 + "1", "more than 2,000 tokens"),
    ("output y[h] = (" + "w[h] + " * 1000 + "1)", "more than 2,000 tokens"),
    ("".join(f"a{n} = 1\n" for n in range(600)), "more than 500 statements"),
    ("output y[h] = " + " * ".join(f"(w[h] + {n})" for n in range(30)), "more than 24 factors"),
    ("output y[h] = " + "where(0 < w[h] < 1 < 2, 1, " * 30 + "2" + ")" * 30, "this where is too large"),
    ("output y[h] = w[h]\nclaim y[h] >= 0", r"3:12: .*cannot be an inequality.*where\(a >= b, 1, 0\) = 1"),
    ("output y[h] = w[h]\nclaim 0 = 0 * y[h] < 1", "3:20: .*cannot be an inequality"),
    ("output y[h] = w[h]\nclaim y[h] == w[h]", "3:12: a claim takes a single ="),
    ("output y[h] = w[h]\nclaim y[h]", "3:1: a claim has two sides"),
    ("output y[h] = w[h]\n  = 1", "3:3: unexpected '='.*Only a claim continues"),
    (r"output y = \sum_h w_h", "2:12: LaTeX is not read"),
    ("output y[h] = w[h]^{2}", "2:20: LaTeX is not read"),
    ("output y[h] = $w[h]$", "2:15: LaTeX is not read"),
    ("output y[h] = w[h] + \\\n 1", "2:22: unexpected character.*continues only inside open brackets"),
    ("output y[n] = sum(h, x_nh)", r"2:22: unknown name x_nh.*square brackets: x\[n, h\]"),
    ("output y = sum_h w[h]", r"2:18: unexpected 'w'.*Write sum\(h, \.\.\.\)"),
    ("output y = max_h(w[h])", r"2:12: unknown function max_h.*Write amax\(h, \.\.\.\)"),
    ("output y[h] = torch.exp(w[h])", "2:20: unexpected character '.'.*no modules"),
    ("output y[h] = w[h] if w[h] > 0 else 0", r"2:20: unexpected 'if'.*where\(test, a, b\)"),
    ("output y[h] = where(w[h] > 0 && h > 0, 1, 0)", "2:30: .*Write and instead"),
    ("output y[h] = where(not w[h] > 0, 1, 0)", "Turn the test round"),
    ("output y[h] = where(w[h] > 0 and w[h], 1, 0)", "2:34: expected a comparison"),
    ("output y[h] = w[h] > 0 or h > 0", "2:15: a comparison is not a value"),
    ("output y[h] = LogSumExp(w[h])", r"unknown function LogSumExp.*It is written log\(sum"),
    ("output y[h] = sinc(w[h])", "unknown function sinc.*Write it out"),
    ("output y[h] = sigmod(w[h])", "Did you mean sigmoid"),
    ("output y[h] = prod(w[h])", r"2:15: prod takes its indices, then its body.*prod\(i, x\[i\]\)"),
    ("output y = sum(w[h], h)", "2:12: sum takes its indices, then its body"),
    ("output y[h] = sum(j <= h, w[j])", r"2:19: a range takes no test.*sum\(j, where\(j <= i"),
    ("output y[h] = w[h] * prod(j in h, w[j])", r"2:27: .*cannot depend on an index.*prod\(j, where"),
    ("output y = sum(j in range(H), w[j])", "2:21: unknown function range.*its size alone"),
    ("output y = sum(w[h], axis=0)", "2:26: .*no keyword arguments"),
    ("output y[h] = e^w[h]", r"2:15: unknown name e.*exp\(x\)"),
    ("y[0] = w[0]\noutput y[h] = y[h - 1] + w[h]", "2:3: expected the name of an index.*all its entries at once"),
    ("output y[i, j] = inv(x)[i, j]", "2:18: inv takes the indices of a row and a column"),
    ("output y = logdet(p, w[p])", "2:12: logdet takes the indices of a row and a column"),
    ("output y = logdet(p, q, x[p, q])", "2:12: logdet needs a square matrix, not N by H"),
    ("output y = inv(p, q, w[p] * w[q])", "2:12: inv gives a matrix, which needs subscripts"),
    ("output y[h] = inv(p, q, w[p] * w[q])[h]", r"2:15: inv\(\.\.\.\) takes 2 subscripts, but has 1"),
    ("output y[h] = inv(p, q, w[p] * w[q])[h, h + 1]", "the subscript h . 1 of inv.* leaves its axis"),
    ("output y[n] = x[n, 0] * inv(p, q, w[p] * w[q])[n, n]", "2:48: index n has two sizes"),
    ("output y[h] = exp(w[h])[h]", r"2:15: exp\(\.\.\.\) is one number"),
    ("output y[n, h] = x[n][h]", "2:22: .*in one pair of brackets"),
    ("output y[h] = polygamma(w[h], 1)", "2:15: the order of polygamma is a numeral"),
    ("output y[h] = w[floor(w[h]) / 2]", "2:17: .* cannot be a subscript"),
    ("j[h in H] = H - 1 - h\noutput y[h] = w[j[h]]", r"3:17: j\[h\] cannot be a subscript"),
    ("const P = -1\noutput y[h] = w[h] * w[P]", "2:7: P is used in a size or a subscript"),
    ("output y[h] = z[h]\nz[h] = w[h]", "2:15: unknown name z: it is not defined before this; see line 3"),
    ("let s = sum(h, dw[h])\noutput y[h] = s * w[h]", "3:15: unknown name s: it is a let"),
    ("output y[h] = w[h]\nlet dw[h] = dy[h]", "3:5: w and dw are both declared"),
    ("output y[h] = w[h]\nlet s[h] = y[h]\nclaim diff(y[h], s[h]) = 1", "4:18: diff needs an entry of an input"),
    (
        "output a0 = w[0]\n" + "".join(f"let a{n + 1} = a{n} * sin(a{n})\n" for n in range(40)),
        "with its lets written out, this is too large",
    ),
    ("output y[h] = where(" + " or ".join(["h > 1"] * 400) + ", 1, w[h])", "this where is too large"),
    ("#" * 100_001, "longer than 100,000 characters"),
]


@pytest.mark.parametrize(("text", "message"), BAD, ids=[message[:40] for _, message in BAD])
def test_the_error_names_place_and_cause(text, message, tmp_path):
    path = tmp_path / "bad.grad"
    path.write_text(HEAD + text, encoding="utf-8")
    with pytest.raises(gp.FormulaError, match=re.compile(message, re.DOTALL)) as caught:
        gp.derive(path)
    assert str(caught.value).startswith(f"{path}:")
    assert len(str(caught.value).splitlines()) <= 4


def test_max_of_an_index_and_a_value_warns_and_keeps_its_meaning():
    with pytest.warns(FormulaWarning, match="2:15: max compares the number i with a value.*use amax"):
        assert gp.derive("input x[N]\noutput y[i] = max(i, x[i])").forward([0.5, 0.5]).tolist() == [0.5, 1]
    with warnings.catch_warnings(action="error"):
        parse("input x[N]\nindex t[N] in N\noutput y[i] = max(x[i], i) + x[min(i, t[i])] + max(i, 1)")


CLEAN = "# Scale.\ninput é[N], γ\noutput y[i] = (γ *  # twice\n    é[i])\n"


@pytest.mark.parametrize(
    "saved",
    [
        "\ufeff" + CLEAN,
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace(" ", "\t"),
        CLEAN.replace(" ", "\xa0"),
        CLEAN.rstrip(),
        "\n\n" + CLEAN.replace("\n", "  \n\n"),
        unicodedata.normalize("NFD", CLEAN),
    ],
)
def test_a_file_as_people_save_it_reads_as_a_clean_one(saved, tmp_path):
    path = tmp_path / "formula.grad"
    path.write_bytes(saved.encode())
    assert gp.derive(path).source() == gp.derive(CLEAN).source()


@pytest.mark.parametrize("encoding", ["utf-16", "cp1252"])
def test_another_encoding_is_named(encoding, tmp_path):
    path = tmp_path / "formula.grad"
    path.write_bytes("input é\noutput y = é".encode(encoding))
    with pytest.raises(gp.FormulaError, match="not UTF-8"):
        gp.derive(path)


def test_an_unknown_name_or_file_is_a_usage_error():
    with pytest.raises(gp.UsageError, match="Did you mean batchnorm"):
        gp.derive("batch_norm")
    with pytest.raises(gp.UsageError, match=r"cannot read missing\.grad"):
        gp.derive("missing.grad")


def test_mangled_formulas_parse_or_raise_formula_error():
    texts = [re.sub("#.*", "", path.read_text(encoding="utf-8")) for path in catalogue().values()]
    formulas = [re.findall(r"\w+|\.\.\.|\S|\n", text) for text in texts]
    vocabulary = sorted(
        {token for tokens in formulas for token in tokens} | {"or", "and", "let", "inv", "=", "0", "stop", "\0", "∑"}
    )
    generator, parsed = random.Random(0), 0
    for _ in range(600):
        tokens = list(generator.choice(formulas))
        for _ in range(generator.randint(1, 2)):
            start = generator.randrange(len(tokens))
            pool = generator.choice([vocabulary, tokens])
            tokens[start : start + generator.randint(0, 2)] = generator.choices(pool, k=generator.randint(0, 1))
        with contextlib.suppress(gp.FormulaError):
            parse(" ".join(tokens))
            parsed += 1
    assert 0 < parsed < 600
