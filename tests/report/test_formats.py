"""Whole reports in each format, from the command line and from a build."""

import base64
import io
import os
import re
import shutil
import subprocess
import sys
import unicodedata
from html.parser import HTMLParser

import pytest
from click.testing import CliRunner
from fontTools.ttLib import TTFont
from markdown_it import MarkdownIt

import gradproof as gp
from gradproof.build.reports import compared_reports, other_reports
from gradproof.cli import main
from gradproof.document.characters import GREEK
from gradproof.document.markdown import PAGE_BUDGET
from gradproof.generated import is_generated, write_all

MARKUP = [
    "<script>alert(1)</script> <img src=x onerror=alert(1)> </style> --> &amp;",
    r"\input{/nonexistent} \end{document} $x$ $`y`$ $$z$$ 100% a_b ^^5c ~ # & { \( \\",
    "- ![a](http://example.com/a.png) [b](c) **bold** `code` ```math | www.example.com [red]rich[/red] :smile:",
    "1. é ß γ ≤ 中文 שלום 🙂 -- '' !`",
]
HOSTILE = "\n\n".join(f"# {line}" for line in MARKUP) + (
    f"\n\n# \x1b[2J \u202e\ninput 重み[N], __x__[N], δ, größe, {'long' * 300}\nconst 𝛼 = 2\n"
    f"output _y_[π] = 重み[π] * __x__[π]^𝛼 / größe + δ * {'long' * 300}\nclaim _y_[π] = __x__[π]"
)
WIDE = "input x[N]\noutput y[i] = sqrt({0}) / ({0}) + where({0} > 0, 2^({0}), 1)".format(
    " + ".join(f"sin({n} * x[i])" for n in range(1, 9))
)

RICH = """
input x[T], S[T, T], U[M], gamma
xhat[t] = lgamma(x[t]) + where(t > 0 and gamma > 0 or t > 2, gamma * xhat[t - 1], 0)
output y[t] = prod(k, x[k]) * inv(p, q, S[p, q])[t, t] + U[floor(xhat[t])]
output Phi = logdet(p, q, S[p, q] + delta(p, q))
let mu_bar[t] = dy[t] * y[t]
claim mu_bar[t] = y[t] * dy[t] = y[t]
"""


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.references, self.text = set(), [], ""
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.references += [value for name, value in attributes if name in ("href", "src") or name.startswith("on")]

    def handle_data(self, data):
        self.text += data


@pytest.mark.parametrize("format", ["text", "markdown", "html", "latex", "notebook"])
def test_the_answer_comes_before_the_steps(format):
    derivation = gp.derive("softmax")
    text = derivation._repr_html_() if format == "notebook" else derivation.report(format).split("</nav>")[-1]
    places = [text.index(words) for words in ("Closed form", "Claims", "Claim 1", "Definitions", "Chain rule")]
    assert places == sorted(places)


def test_markup_stays_text_in_html():
    derivation = gp.derive(HOSTILE)
    for page in Page(derivation.report("html")), Page(derivation._repr_html_()):
        assert "math" in page.tags
        assert page.tags.isdisjoint(["script", "img", "merror"])
        assert all(reference.startswith(("#", "data:,")) for reference in page.references)
        assert all(line in page.text for line in MARKUP)


def test_a_page_holds_a_font_with_every_character_of_its_mathematics():
    derivations = [gp.derive(source) for source in ("batchnorm", "binary_stochastic", WIDE, RICH)]
    derivations.append(gp.derive(f"input ell\ndata {', '.join(GREEK)}, xtilde\noutput y = ell"))
    html = "".join(each.report("html") for each in derivations)
    (data,) = set(re.findall(r"url\(data:font/woff;base64,(.*?)\)", html))
    font = TTFont(io.BytesIO(base64.b64decode(data)))
    # A browser sets a single letter in italics, which are other characters.
    letters = set(re.findall(r"<mi>(\w)</mi>", html))
    italics = {unicodedata.normalize("NFKC", chr(code)) for code in font.getBestCmap() if code > 0x2100}
    assert {unicodedata.normalize("NFKC", letter) for letter in letters} <= italics
    others = set(Page("".join(re.findall("<math.*?</math>", re.sub(r"<mi>\w</mi>", "", html)))).text)
    assert others - set(map(chr, font.getBestCmap())) <= set("\u2061\u2062\u2063\ufe00"), "all but the invisible"
    stretchy = font["MATH"].table.MathVariants.VertGlyphCoverage.glyphs
    assert all(font.getBestCmap()[ord(sign)] in stretchy for sign in "()[]{|⌊⌋√∑∏")
    assert data in derivations[0]._repr_html_()


def test_markup_stays_text_in_markdown():
    text = gp.derive(HOSTILE).report("markdown")
    opening = text[text.index("\n# ") : text.index("## Closed form")]
    page = Page(MarkdownIt("commonmark").enable(["table", "strikethrough"]).render(opening))
    assert page.tags == {"h1", "p", "span"}
    assert all(line in page.text for line in MARKUP)
    assert "$" not in opening.replace("<span>$</span>", "")


def test_markup_stays_text_in_the_terminal():
    text = " ".join(gp.derive(HOSTILE).report().split())
    assert all(line in text for line in MARKUP)


@pytest.mark.parametrize("format", ["text", "markdown", "html", "latex"])
def test_no_control_character_gets_through(format):
    assert {"\x1b", "\u202e"}.isdisjoint(gp.derive(HOSTILE).report(format))


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="pdflatex is not installed")
@pytest.mark.parametrize(
    "source", ["batchnorm", "binary_stochastic", HOSTILE, WIDE, RICH], ids=lambda source: source[:9]
)
def test_latex_compiles_and_its_equations_fit(source, tmp_path):
    (tmp_path / "report.tex").write_text(gp.derive(source).report("latex"), "ascii")
    command = ["pdflatex", "-no-shell-escape", "-halt-on-error", "-interaction=nonstopmode", "-draftmode", "report.tex"]
    run = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, errors="replace")
    assert run.returncode == 0, run.stdout[-2000:]
    assert source is HOSTILE or "Overfull" not in run.stdout


@pytest.mark.parametrize("source", ["batchnorm", "binary_stochastic", WIDE, RICH], ids=lambda source: source[:9])
def test_markdown_keeps_to_what_github_renders(source):
    text = gp.derive(source).report("markdown")
    pattern = re.compile(r"^```math\n(.*?)\n```$|(?<=[ (])\$`([^`\n]*)`\$(?!\w)", re.DOTALL | re.MULTILINE)
    maths = ["".join(found) for found in pattern.findall(text)]
    assert "$" not in pattern.sub("", text)
    assert 0 < sum(1 + each.count("{") for each in maths) <= PAGE_BUDGET
    assert not any(re.search(r"\\(operatorname|[hv]?phantom|newcommand)|\\\\$|<\w", each, re.M) for each in maths)
    assert "```text" not in text


def test_markdown_on_its_own_refers_to_no_plot():
    text = gp.derive("relu").report("markdown")
    assert "Plots" not in text
    assert ".svg" not in text


def test_a_build_marks_its_files_and_leaves_no_link_dangling(tmp_path):
    for name in "index", "readme":
        (tmp_path / f"{name}.grad").write_text("input x[N]\noutput y[i] = abs(x[i])")
    derivations = [gp.derive(path) for path in sorted(tmp_path.glob("*.grad"))]
    files = compared_reports(derivations) | other_reports(derivations)
    assert len({name.casefold() for name in files}) == 3 + 4 * len(derivations)
    assert [name for name, text in files.items() if "@font-face" in text] == ["html/math-font.css"]
    write_all({tmp_path / name: text for name, text in files.items()})
    for name, text in files.items():
        assert is_generated(tmp_path / name)
        html = MarkdownIt("commonmark").render(text) if name.endswith(".md") else text
        for reference in Page(html).references:
            assert reference.startswith(("#", "data:,")) or ((tmp_path / name).parent / reference).is_file()


def test_the_bytes_depend_on_neither_hash_seed_nor_locale_and_torch_is_not_loaded():
    script = (
        "import sys; from gradproof.cli import main\n"
        "for name in 'groupnorm', 'learned_step_size':\n"
        "    main(['derive', name, '--emit', 'markdown'], standalone_mode=False)\n"
        "main(['derive', 'relu'], standalone_mode=False); assert 'torch' not in sys.modules"
    )
    expected = "".join(gp.derive(name).report("markdown") for name in ("groupnorm", "learned_step_size"))
    for seed, encoding in ("1", "ascii"), ("2", "cp1252"):
        environment = {**os.environ, "PYTHONHASHSEED": seed, "PYTHONIOENCODING": encoding, "COLUMNS": "100"}
        run = subprocess.run([sys.executable, "-c", script], env=environment, capture_output=True, check=True)
        assert run.stdout.decode() == expected + gp.derive("relu").report()


@pytest.mark.parametrize("emit", [[], ["--emit", "latex"]])
@pytest.mark.parametrize(("claim", "status"), [("y[i] = x[i] * x[i]", 0), ("y[i] = x[i]", 1), ("y[i] = ", 2)])
def test_derive_exits_by_its_claims(claim, status, emit, tmp_path):
    path = tmp_path / "square.grad"
    path.write_text(f"input x[N]\noutput y[i] = x[i]^2\nclaim {claim}")
    result = CliRunner().invoke(main, ["derive", str(path), *emit])
    assert result.exit_code == status
    assert ["proved", "refuted", "square.grad:3"][status] in result.output


def test_an_unknown_format_is_refused():
    with pytest.raises(gp.UsageError, match="markdown, html, latex"):
        gp.derive("relu").report("pdf")
