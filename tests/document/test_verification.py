import subprocess
import sys
from dataclasses import replace
from xml.etree import ElementTree

from gradproof.document.svg import SHADES
from gradproof.document.verification import verification_files
from gradproof.results import Finding, Result

PASS = Result("norm", "formula norm", "float32", "cpu", "pass", margin=0.02, resolution=1e-5)
WRONG = Finding("dx", "fail", "2 of 6 entries", error_map=[[0.1, 0.0, 5.0], [0.2, 0.0, float("nan")]])
FAIL = replace(PASS, verdict="fail", margin=5.0, findings={"x": WRONG})


def markdown(results, not_run=None):
    return verification_files(results, {"torch": "2.13"}, not_run)["verification.md"]


def test_a_row_shows_the_worst_of_its_checks():
    text = markdown([PASS, replace(PASS, margin=0.5), replace(PASS, dtype="float16"), replace(FAIL, dtype="float16")])
    assert "| norm | formula norm | float32 | cpu | **pass** | 0.5 | 1e-05 | 2 |" in text
    assert "| norm | formula norm | float16 | cpu | **fail** | 5 | – | 2 |" in text
    assert "- torch: 2.13" in text


def test_what_was_not_run_is_listed_and_never_counted_as_a_pass():
    result = replace(PASS, waived={"mutation": "in place"}, not_checked={"jvp": "not implemented"})
    text = markdown([result], {"cuda": "no device"})
    assert "**1 pass** and **some not run**" in text
    for row in "| cuda | no device | – |", "| jvp | not implemented | norm |", "| mutation | waived: in place | norm |":
        assert row in text
    assert "nothing is verified" in markdown([])


def test_a_failure_has_a_picture_of_where_it_lies():
    files = verification_files([FAIL], {})
    assert "(plots/failure-1.svg)" in files["verification.md"]
    assert "<svg" in files["verification.html"]
    shapes = ElementTree.fromstring(files["plots/failure-1.svg"]).findall(".//{*}rect")[: -len(SHADES)]
    right, slightly, _, badly = (colour for _, colour, _ in SHADES)
    assert [(int(each.get("x")) > 0, each.get("fill")) for each in shapes] == [
        (False, right),
        (True, slightly),
        (False, right),
        (True, badly),
    ]


def test_a_name_cannot_break_out_of_its_cell_or_listing():
    files = verification_files([replace(FAIL, layer="<b>a|b</b>\n```\n# x")], {})
    assert r"| &lt;b&gt;a\|b&lt;/b&gt; \`\`\` \# x |" in files["verification.md"]
    assert "````text" in files["verification.md"]
    assert "<b>" not in files["verification.html"]


def test_the_page_needs_no_heavy_library():
    script = "import sys, gradproof.document.verification; assert not {'torch', 'sympy', 'numpy'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", script], check=True)
