"""`check` on the stand-in device. test_standin.py runs this."""

from collections import Counter

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import gradproof as gp
from gradproof.checking.layers.pytorch.running.passes import Pass
from tests.checking.layers import BF16, F32, F64, randn, scaled, verdict
from tests.devices.standin import COUNT, DEVICE

MIXED = {
    "a scalar on the CPU": (lambda x, t: (x * t).tanh(), lambda x: (x.to(DEVICE), x.new_tensor(0.7))),
    "the layer moves its argument": (lambda x: x.to(DEVICE).relu(), lambda x: (x.round(),)),
    "outputs on both": (lambda x: (x.cpu().tanh(), x.sin()), lambda x: (x.to(DEVICE),)),
    "noise drawn on the device": (lambda x: F.dropout(x.to(DEVICE)).cpu(), lambda x: (x,)),
}


@pytest.mark.parametrize("name", MIXED)
@pytest.mark.parametrize("dtype", [F64, BF16], ids=str)
def test_tensors_on_two_devices(name, dtype):
    layer, arguments = MIXED[name]
    args, before = arguments(randn(4, 3, dtype=dtype)), torch.gpu.get_rng_state()
    assert [verdict(scaled(layer, factor), *args) for factor in (1, 2)] == ["pass", "fail"]
    assert torch.equal(torch.gpu.get_rng_state(), before)


def waits(monkeypatch, depth, width, **options):
    """How often the host waits for the device, and the number of backward passes."""
    torch.manual_seed(0)
    layer = nn.Sequential(*(each for _ in range(depth) for each in (nn.Linear(width, width), nn.Tanh()))).to(DEVICE)
    x, counts, backward = randn(width, width, dtype=F32).to(DEVICE), Counter(), Pass.backward
    with monkeypatch.context() as patch:
        patch.setattr(Pass, "backward", lambda *args, **how: counts.update(["passes"]) or backward(*args, **how))
        COUNT.clear()
        gp.check(layer, x, **options)
    return COUNT["sync"], counts["passes"]


@pytest.mark.parametrize(("depth", "width"), [(1, 8), (1, 128), (6, 8)])
def test_the_host_waits_a_few_times_for_each_pass_and_for_each_verdict(monkeypatch, depth, width):
    (judging, first), (total, passes) = waits(monkeypatch, depth, width, probes=[]), waits(monkeypatch, depth, width)
    print(depth, width, judging, first, total, passes)
    assert total - judging <= 8 * (passes - first)
    assert judging <= 16 * first * (2 * depth + 1)
