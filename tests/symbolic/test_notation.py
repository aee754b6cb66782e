"""Printed expressions read back as themselves."""

import pytest

from gradproof.symbolic.notation import show
from gradproof.symbolic.parse import parse
from tests.symbolic.random_formulas import RandomFormula

TEXTS = [RandomFormula(seed).text for seed in range(30)]
TEXTS += ["input x[N * K], a[N], b[K]\noutput y[i] = x[N * K - 1 - i * K] * a[i] / -(2 * b[0])^-2 - (1 - -a[i])"]


@pytest.mark.parametrize("text", TEXTS, ids=range(len(TEXTS)))
def test_a_definition_as_written_reads_back(text):
    formula = parse(text)
    declarations = [line for line in text.splitlines() if line.startswith(("input", "index", "const"))]
    lines = [
        f"output {each.name}{with_sizes(each.indices)} = {show(each.written, as_written=True)}"
        for each in formula.definitions
    ]
    assert [each.body for each in parse("\n".join(declarations + lines)).definitions] == [
        each.body for each in formula.definitions
    ]


def with_sizes(indices):
    return f"[{', '.join(f'{index} in {index.size}' for index in indices)}]" if indices else ""
