import shlex
import sys

import pytest
from click.testing import CliRunner

from gradproof.cli import main

LAYERS = """
import torch

class Sine(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x.sin()

    @staticmethod
    def backward(ctx, dy):
        (x,) = ctx.saved_tensors
        return dy * x.cos() * (torch.arange(x.shape[-1]) < 32)

class Net(torch.nn.Linear):
    def __init__(self):
        super().__init__(3, 2)

def positive(N):
    return torch.rand(N, dtype=torch.float64) + 1

def refuses(x):
    raise ValueError("no")
"""


@pytest.fixture
def run(tmp_path, monkeypatch):
    (tmp_path / "my_layers.py").write_text(LAYERS)
    (tmp_path / "broken.py").write_text("1 / 0")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield lambda line: CliRunner().invoke(main, ["explore", *shlex.split(line)])
    for name in ("my_layers", "broken"):
        sys.modules.pop(name, None)


def test_a_failure_is_printed_and_can_be_replayed(run):
    found = run("my_layers.py:Sine --shapes 'N H'")
    assert found.exit_code == 1 and "fails only when H is above 32" in found.output
    (flags,) = (line.partition(" with ")[2] for line in found.output.splitlines() if "reproduce:" in line)
    again = run(f"my_layers.py:Sine --shapes 'N H' {flags}")
    assert again.exit_code == 1 and again.output.splitlines()[:2] == found.output.splitlines()[:2]


@pytest.mark.parametrize(
    "line",
    [
        "my_layers:Sine --shapes 'N H' --size H=1-32 --against torch:sin --dtype float32",
        "my_layers.py:Net --shapes 'N 3' --dtype float64",
        "torch:log --inputs my_layers.py:positive --size N=2,9",
        "torch:softmax --against softmax --kwarg dim=1 --shapes 'N C'",
        "torch.nn.functional:embedding --against embedding",
    ],
)
def test_correct_layers_pass(run, line):
    done = run(f"{line} --max-examples 16")
    assert (done.exit_code, done.output[:4]) == (0, "PASS"), done.output


def test_a_layer_that_refuses_everything_is_inconclusive(run):
    done = run("my_layers.py:refuses --shapes N --max-examples 8")
    assert done.exit_code == 3 and "ValueError: no" in done.output


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("my_layers.py:Sine", "say what the layer takes"),
        ("my_layers.py --shapes N", "expected FILE_OR_MODULE:NAME"),
        ("absent.py:Sine --shapes N", "there is no file absent.py"),
        ("broken.py:Sine --shapes N", "importing broken.py raised ZeroDivisionError"),
        ("my_layers.py:Cosine --shapes N", "has no Cosine"),
        ("torch.nn:Linear --shapes N", "name an instance"),
        ("torch:sin --shapes N --size N=x", "--size takes sizes"),
        ("torch:sin --against sofmax", "Did you mean softmax?"),
        ("torch:sin --against softmax --shapes 'N, N'", "takes (x)"),
    ],
)
def test_bad_usage_gets_a_short_error(run, line, message):
    done = run(line)
    assert done.exit_code == 2 and message in done.output and "Traceback" not in done.output
