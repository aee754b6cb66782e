"""`explore` on the stand-in device. test_standin.py runs this."""

import pytest
import torch
import torch.nn.functional as F

import gradproof as gp
from tests.devices import standin
from tests.explore.dormant import function

ON = {"dtype": torch.float64, "device": standin.DEVICE}
FEW = {"max_examples": 16, "probes": []}


@pytest.fixture(autouse=True)
def fresh_device():
    torch.manual_seed(0)
    yield
    standin.COUNT.clear()


def positions(*values):
    return torch.tensor(values, device=standin.DEVICE)


def test_an_index_out_of_range_ends_the_use_of_the_device():
    x = torch.ones(2, **ON)
    with pytest.raises(IndexError):
        x[positions(2)]
    with pytest.raises(RuntimeError, match="device-side assert"):
        x + 1


def moved_loss(p):
    return F.binary_cross_entropy(p.to(**ON), torch.ones(6, **ON)).cpu()


LAYERS = {
    "probabilities": lambda: (F.binary_cross_entropy, torch.rand(6, **ON).requires_grad_(), torch.rand(6, **ON), None),
    "sampled gate": lambda: (lambda p: p * torch.bernoulli(p.detach()), torch.rand(6, **ON), None),
    "classes": lambda: (F.cross_entropy, torch.randn(4, 10, **ON), positions(0, 1, 2, 3), "N C, N"),
    "tokens": lambda: (F.embedding, positions(0, 2, 1, 4, 3), torch.randn(5, 3, **ON), "T, V H"),
    "computed index": lambda: (lambda x, at: x[at.long()] * at, torch.randn(2, **ON), torch.rand(2, **ON), None),
    "moved by the layer": lambda: (moved_loss, torch.rand(6, dtype=torch.float64), None),
}


@pytest.mark.parametrize("name", LAYERS)
def test_no_operator_leaves_its_domain(name):
    *call, shapes = LAYERS[name]()
    result = gp.explore(*call, shapes=shapes, **FEW)
    assert result.draws["refused"] and not standin.COUNT["assert"]


def test_compiled_code_runs_and_stays_inside_too():
    runs = []

    def backend(graph, _):
        def run(*args):
            runs.append(len(args))
            with torch.utils._python_dispatch._disable_current_modes():  # As a generated kernel is hidden.
                return graph(*args)

        return run

    layer = torch.compile(lambda at: at * torch.ones(3, **ON)[at.long()], backend=backend)
    result = gp.explore(layer, torch.rand(6, **ON), **FEW)
    assert len(runs) > 2 and result.draws["refused"] and not standin.COUNT["assert"]


def test_a_backward_pass_that_leaves_the_domain_fails_as_on_the_cpu():
    layer = function(lambda x, at: x[at], lambda dy, x, at: (torch.zeros_like(x).index_add(0, at + 1, dy), None))
    with pytest.raises(gp.GradientError, match="out of"):
        gp.explore(layer, torch.randn(3, **ON), positions(2, 0), **FEW)
    assert not standin.COUNT["assert"]
