import hypothesis
import pytest
import torch

import gradproof as gp

ORDERED = "input a[N], b[N]\ndata s\nassume a > b\nassume s > 0\nassume s < 1\noutput y[n] = s * log(a[n] - b[n])"


def sample(strategy, count, seed):
    found = []

    @hypothesis.seed(seed)
    @hypothesis.settings(
        max_examples=count, database=None, deadline=None, suppress_health_check=list(hypothesis.HealthCheck)
    )
    @hypothesis.given(strategy)
    def collect(example):
        found.append(example)

    collect()
    return found


@pytest.mark.parametrize("dtype", [torch.float64, torch.float16])
@pytest.mark.parametrize("source", ["cross_entropy", "fake_quantize", "weightnorm", "binary_stochastic", ORDERED])
def test_arguments_fit_the_formula_and_keep_to_its_assumptions(source, dtype):
    formula = gp.derive(source)
    examples = sample(gp.strategies.formula_arguments(formula, dtype=dtype), 25, seed=0)
    assert len(examples) == 25
    for tensors in examples:
        assert [x.requires_grad for x in tensors] == [each.kind == "input" for each in formula.arguments]
        arrays = [(x.detach().double() if x.is_floating_point() else x).numpy() for x in tensors]
        assert formula.admits(*arrays)
        formula.forward(*arrays)


def test_ranks_sentinels_and_repeats_all_occur():
    targets = [target for _, target in sample(gp.strategies.formula_arguments("cross_entropy"), 60, seed=0)]
    assert {target.ndim for target in targets} == {0, 1, 2, 3}
    assert any((target == -100).any() for target in targets)
    assert any(len(target.unique()) < target.numel() for target in targets)


def test_arguments_like_an_example():
    example = torch.ones(3, 4, requires_grad=True), "mode", torch.ones(4)
    found = sample(gp.strategies.arguments_like(*example, shapes="N H, H", max_size=5, sizes={"H": [4, 16]}), 30, 0)
    assert all(x.requires_grad and mode == "mode" and w.shape == x.shape[1:] for x, mode, w in found)
    assert {len(x) for x, _, _ in found} == {1, 2, 3, 4, 5} and {len(w) for *_, w in found} == {4, 16}
