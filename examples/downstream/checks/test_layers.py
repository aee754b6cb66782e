"""One source of truth each: a formula, a formula with a constant, finite differences, and plain PyTorch."""

import os
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from layers.affine_relu import affine_relu_backward, affine_relu_forward
from layers.scale_norm import ScaleNorm
from layers.softcap import softcap

import gradproof as gp
from reference import scale_norm

DERIVATIONS = Path(__file__).parents[1] / "derivations"

# Triton reads this when a kernel is defined.
if not torch.cuda.is_available():
    os.environ.setdefault("TRITON_INTERPRET", "1")


def test_scale_norm(device, dtype):
    x, weight = torch.randn(8, 33, device=device, dtype=dtype), torch.randn(33, device=device, dtype=dtype)
    gp.check(ScaleNorm.apply, x, weight, against=DERIVATIONS / "scale_norm.grad")


def test_softcap(device):
    gp.explore(softcap, against=DERIVATIONS / "softcap.grad", kwargs={"cap": 5.0}, devices=[device])


def test_affine_relu():
    layer = gp.from_numpy(affine_relu_forward, affine_relu_backward, cache=True)
    gp.check(layer, *(torch.randn(shape, dtype=torch.float64) for shape in [(4, 5), (5, 3), (3,)]))


def test_generated_reference():
    layer = gp.from_numpy(scale_norm.forward, scale_norm.backward)
    x, weight = torch.randn(4, 5, dtype=torch.float64), torch.randn(5, dtype=torch.float64)
    gp.check(layer, x, weight, against=lambda x, weight: F.rms_norm(x, weight.shape, weight, eps=1e-6))


@pytest.mark.gradproof(dtypes=["float32", "bfloat16"])
def test_swiglu(device, dtype):
    pytest.importorskip("triton", reason="Triton is not installed")
    if device == "cpu" and os.environ.get("TRITON_INTERPRET") != "1":
        pytest.skip("Triton runs on the CPU only under TRITON_INTERPRET=1")
    if device == "cpu" and dtype != torch.float32:
        pytest.skip("the bfloat16 of Triton's interpreter is wrong")
    from layers.swiglu import SwiGLU

    # More than one block, and not a whole number of them.
    gate, value = torch.randn(2, 5, 300, device=device, dtype=dtype)
    gp.check(SwiGLU.apply, gate, value, against=lambda gate, value: F.silu(gate) * value)
