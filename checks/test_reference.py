"""Every module of reference/ against finite differences and PyTorch autograd."""

import importlib

import pytest
import torch

import gradproof as gp
from checks.truths import NAMES, against_autograd, against_differences, as_layer, hold, longest


@pytest.fixture(params=NAMES)
def name(request):
    return request.param


@pytest.fixture
def module(name):
    return importlib.import_module(f"reference.{name}")


def test_against_autograd(name, module, device):
    hold(against_autograd, name, module, device)


def test_against_finite_differences(name, module):
    hold(against_differences, name, module, max_size=longest(name))


def test_fake_quantize_is_torchs_own_operator(device):
    """On a grid that float32 holds exactly, ties and both ends included."""
    x = (torch.arange(-200, 2100, device=device) / 32).requires_grad_()
    layer = as_layer("fake_quantize", importlib.import_module("reference.fake_quantize"))
    gp.check(
        layer, x, 0.25, 8, against=lambda x, scale, zero: torch.fake_quantize_per_tensor_affine(x, scale, zero, 0, 255)
    )
