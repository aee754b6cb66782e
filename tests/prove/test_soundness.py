"""Whatever the algebra proves must hold numerically. These tests go around the search, which would mask a fault."""

import random
import re

from gradproof.errors import FormulaError
from gradproof.symbolic.algebra.budget import budget
from gradproof.symbolic.algebra.derivatives import Derivatives
from gradproof.symbolic.algebra.identities import attempt
from gradproof.symbolic.algebra.theory import theory_of
from gradproof.symbolic.parse import parse_claim
from gradproof.symbolic.prove.search import Search
from tests.prove.cases import CORPUS, FURTHER, formula
from tests.prove.lookalikes import FORMULA, lookalikes

STEPS = 25_000
SLIPS = [
    (r" \+ ", " - "),
    (r" - ", " + "),
    (r" \* ", " / "),
    (r"<=", "<"),
    (r">=", ">"),
    (r" < ", " <= "),
    (r" > ", " >= "),
    (r"\b(\d)\b", r"(\1 + 1e-30)"),
    (r"\bN\b", "max(N, 2)"),
    (r"\bN\b", "min(N, 3)"),
    (r"\bsum\b", "mean"),
    (r"\bmax\b", "min"),
    (r"\babs\b", ""),
    (r"\[(\w), (\w)\]", r"[\2, \1]"),
    (r"\[i\]", "[j]"),
    (r"delta\(\w, \w\)", "1"),
    (r"(\w+\[[\w, ]+\])", r"abs(\1)"),
    (r"(\w+\[[\w, ]+\])", r"sqrt(\1^2)"),
    (r"(\w+\[[\w, ]+\])", r"where(\1 == 0, 1, \1)"),
    (r"(\w+\[[\w, ]+\])", r"(max(\1, 0) + min(\1, 0))"),
]


def perturbed(rng, claim):
    match, replacement = rng.choice([(m, new) for old, new in SLIPS for m in re.finditer(old, claim)])
    return claim[: match.start()] + match.expand(replacement) + claim[match.end() :]


def test_a_perturbed_claim_is_proved_only_if_it_holds_numerically():
    rng, proved, unproved = random.Random(0), 0, 0
    true = [(text, claim) for _, text, claim, label in CORPUS + FURTHER if label == "true" and "[" in claim]
    for text, claim in rng.sample(true, 130):
        try:
            slip = parse_claim(perturbed(rng, claim), formula(text))
        except FormulaError:
            continue
        theory = theory_of(formula(text))
        outcome = attempt(theory, *slip.written, STEPS)
        proved, unproved = proved + outcome.proved, unproved + (not outcome.proved)
        if outcome.proved:
            with budget(100_000):
                assert Search(Derivatives(theory), slip).run(24, 12_000) is None, slip.place
    assert proved > 15
    assert unproved > 50


def test_expressions_that_differ_only_in_a_corner_are_never_proved_equal():
    read, verdicts = formula(FORMULA), []
    for claim, fails in lookalikes(seed=1, count=250):
        try:
            outcome = attempt(theory_of(read), *parse_claim(claim, read).written, STEPS)
        except FormulaError:
            continue
        assert not (outcome.proved and fails), claim
        verdicts.append((fails, outcome.proved))
    identities = [proved for fails, proved in verdicts if not fails]
    assert len(verdicts) - len(identities) > 20
    assert sum(identities) > 0.9 * len(identities)
