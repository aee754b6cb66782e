import pytest
import torch

import gradproof as gp
from tests.symbolic.oracle import assert_agrees
from tests.symbolic.random_formulas import RandomFormula


@pytest.mark.parametrize("seed", [*range(40), 337, 413, 530])
def test_a_random_formula_agrees_with_loops_under_autograd(seed):
    formula = RandomFormula(seed)
    print(formula.text)
    arguments = formula.arguments(torch.Generator().manual_seed(seed))
    assert_agrees(gp.derive(formula.text), formula.evaluate, arguments, tolerance=1e-9)
