import pytest
import torch

import gradproof as gp
from gradproof.catalogue import catalogue
from gradproof.checking.explore.makers import after_formula
from tests.diagnose.mutants import mutants


def points(formula):
    """Well-conditioned arguments; then larger and smaller ones, which reach the branches past a threshold."""
    steps = {"T": 3} if formula.formula.recurrences else None
    maker = after_formula(formula, torch.empty(0, dtype=torch.float64), steps)
    first = next(argument.name for argument in formula.arguments if argument.kind == "input")
    return [maker.make(maker.ordinary.with_kinds({first: kind})) for kind in ("ordinary", "large", "small")]


@pytest.mark.parametrize("name", catalogue())
def test_each_term_dropped_doubled_or_negated_fails_and_is_named(name):
    sample = list(mutants(name))
    assert bool(sample) == (name != "binary_sign"), "only a gradient of zero has no terms"
    if sample and sample[0].formula.formula.recurrences:
        # Loops are slow, so their terms take the three changes in turn. benchmarks/explore_corpus.py runs all.
        sample = [sample[first + first // 3 % 3] for first in range(0, len(sample), 3)]
    for mutant in sample:
        arguments = next((point for point in points(mutant.formula) if mutant.changes(point)), None)
        if arguments is None:
            # Such a term is zero by an identity: the sum of deviations from the mean.
            assert "mu[" in mutant.term.text
            continue
        with pytest.raises(gp.GradientError) as caught:
            gp.check(mutant.layer, *arguments, against=mutant.formula, wrt=[mutant.name], probes=[])
        named = mutant.judge(caught.value.result, mutant.equals(arguments))
        assert named == "right", f"{mutant.factor} x {mutant.term.text}\n{caught.value}"
