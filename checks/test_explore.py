"""`explore` on every module of reference/, to second order, with the edge sizes and values that it tries first."""

import importlib

import pytest

import gradproof as gp
from checks.layers import CONSTANTS, TWICE_DIFFERENTIABLE
from checks.truths import NAMES, as_layer, formula, longest
from gradproof import settings


def explore(name, **options):
    layer = as_layer(name, importlib.import_module(f"reference.{name}"))
    options |= {"kwargs": CONSTANTS.get(name), "order": 2, "probes": [], "max_examples": settings.active.examples(16)}
    return gp.explore(layer, shapes=formula(name), dtypes=["float64"], **options)


@pytest.mark.parametrize("name", NAMES)
def test_against_autograd(name, device):
    steps = {"T": range(1, 66)} if formula(name).formula.recurrences else None
    explore(name, against=TWICE_DIFFERENTIABLE[name], devices=[device], sizes=steps)


# With a surrogate, the function to take differences of depends on the point: test_reference.py does that.
@pytest.mark.parametrize("name", [name for name in NAMES if not formula(name).surrogate_inputs])
def test_against_finite_differences(name):
    short = longest(name) and dict.fromkeys(formula(name).size_names, range(1, longest(name) + 1))
    explore(name, jvp=True, sizes=short)
