"""The checks can fail: each fault here is planted in a copy of a reference module, and must be caught."""

import types
from pathlib import Path

import pytest

import gradproof as gp
from checks.truths import against_autograd, against_differences, hold

# These copies must not count towards the real layers in the summary.
pytestmark = pytest.mark.gradproof(ignore=True)

REFERENCE = Path(__file__).parents[1] / "reference"
FAULTS = {
    "a dropped term": ("batchnorm", "dx -= dbeta / N", "pass"),
    "N - 1 for N": ("batchnorm", "sum_dy_x / N", "sum_dy_x / max(N - 1, 1)"),
    "Sign(0) = 0": ("binary_deterministic", "return wb.reshape(", "return (wb * (w != 0)).reshape("),
}


def planted(name, right, wrong):
    source = (REFERENCE / f"{name}.py").read_text(encoding="utf-8")
    assert right in source, "the generated code has changed: plant this fault anew"
    module = types.ModuleType(name)
    exec(source.replace(right, wrong), vars(module))
    return module


@pytest.mark.parametrize("fault", FAULTS)
def test_autograd_catches(fault):
    with pytest.raises(gp.GradientError):
        hold(against_autograd, FAULTS[fault][0], planted(*FAULTS[fault]))


@pytest.mark.parametrize("fault", ["a dropped term", "N - 1 for N"])
def test_finite_differences_catch(fault):
    with pytest.raises(gp.GradientError):
        hold(against_differences, FAULTS[fault][0], planted(*FAULTS[fault]))
