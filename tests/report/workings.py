"""Reads a report's equations back from their text, so that the prover can judge what a reader sees."""

import re
from itertools import pairwise

from gradproof.document.model import Equation, Heading
from gradproof.symbolic.report.vocabulary import Vocabulary

DERIVED = ("Chain rule", "Jacobian", "Mean and variance", "Closed form")


def sections(document):
    found = {}
    for block in document.blocks:
        if isinstance(block, Heading) and block.level == 2:
            found[block.text[0]] = []
        elif found:
            found[next(reversed(found))].append(block)
    return found


def equations(document, *titles):
    """Each as its left side and its lines, in the formula language."""
    blocks = [block for title in titles for block in sections(document).get(title, ())]
    return [
        [each.left.text, *(line.right.text for line in each.lines)] for each in blocks if isinstance(each, Equation)
    ]


def verdicts(derivation):
    """A proof for each line against the one above. The language has no local derivative, so those are passed over."""
    batch = Vocabulary(derivation.formula, derivation.gradient).batch.upper()
    for sides in equations(derivation.document, *DERIVED):
        sides = [re.sub(r"(\w)'", r"\1_prime", side) for side in sides]
        sides = [re.sub(rf"\b{batch}\b", "sum(..., 1)", side.replace(f" in {batch}", " in ...")) for side in sides]
        # The entries on the left give their sizes to indices that a line has only in deltas.
        anchor = "".join(f" + 0 * {entry}" for entry in re.findall(r"\w+\[[^][]*\]", sides[0].replace("_total", "")))
        for above, line in pairwise(side for side in sides if "∂" not in side and "_total" not in side):
            yield derivation.prove(f"{above}{anchor} = {line}")
