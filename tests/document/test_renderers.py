import re

import pytest

from gradproof.document.layout import broken
from gradproof.document.markdown import PAGE_BUDGET, markdown
from gradproof.document.model import Document, Equation, Heading, Line, Math, Tex
from gradproof.document.pictures import Axis
from gradproof.document.terminal import terminal


def equation(source, text):
    return Equation(Math(Tex("y", 1), "y"), [Line(Math(Tex(source, 1), text), "simplify")])


def test_past_githubs_budget_the_dearest_equations_become_text():
    blocks = [equation("{x}" * count, f"x{count}") for count in (900, 10, 800, 1200, 700)]
    text = markdown(Document("title", blocks))
    assert re.findall(r"```text\ny = (\w+)", text) == ["x900", "x1200"]
    assert text.count("{") < PAGE_BUDGET


def test_the_first_section_is_typeset_however_dear_it_is():
    later = [equation("{x}" * 600, f"step{n}") for n in range(3)]
    text = markdown(Document("title", [Heading(2, ["a"]), equation("{x}" * 900, "answer"), Heading(2, ["b"]), *later]))
    assert "answer" not in text
    assert 900 <= text.count("{") < PAGE_BUDGET


def test_a_part_moves_whole_if_it_can_and_is_split_if_it_cannot():
    def group(letters):
        return Tex(" ".join(letters), len(letters), tuple(Tex(letter, 1) for letter in letters))

    assert broken(Tex("", 10, (group("abcde"), group("fghij"))), 8, 0) == ["a b c d e", "f g h i j"]
    assert broken(Tex("", 11, (group("ab"), group("cdefghijk"))), 8, 0) == ["a b c d e f g h", "i j k"]


@pytest.mark.parametrize("columns", [50, 80, 120])
def test_the_terminal_breaks_between_terms_and_loses_nothing(columns):
    text = " + ".join(f"a{n} * (x[i, j] - mu[j])" for n in range(12))
    rows = terminal(Document("title", [equation("", text)]), columns=columns).splitlines()[2:]
    assert max(map(len, rows)) <= columns
    assert all(row.lstrip().startswith("+ ") for row in rows[1:])
    assert " ".join(" ".join(rows).replace("simplify", "").split()) == f"y = {text}"


def test_colour_comes_only_on_request():
    document = Document("title", [equation("", "sum(i, x[i])")])
    assert "\x1b[" in terminal(document, colour=True)
    assert "\x1b[" not in terminal(document)


@pytest.mark.parametrize(("low", "high"), [(-1.25, 1.25), (0, 1e-7), (20, 30), (-0.125, 1.125), (3e50, 9e50)])
def test_an_axis_has_a_few_ticks_within_it(low, high):
    ticks = Axis(low, high).ticks
    assert 2 <= len(ticks) <= 5
    assert low <= ticks[0] < ticks[-1] <= high * (1 + 1e-12)
