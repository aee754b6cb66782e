import json
import subprocess
import sys

import numpy as np
import pytest
import torch
from click.testing import CliRunner

import gradproof as gp
from gradproof.catalogue import catalogue
from gradproof.checking.layers.pytorch.preparing.prepare import prepare
from gradproof.checking.layers.pytorch.state.isolation import isolated
from gradproof.checking.reading.signature import Signature
from gradproof.cli import main
from gradproof.symbolic.notation import show_formula
from gradproof.symbolic.reading.reader import Reader, settled
from tests.corpus.verdicts import result_of
from tests.reading.layers import LAYERS, batch_norm, function, randn

SOURCE = """
import torch

class Square(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x * x

    @staticmethod
    def backward(ctx, dy):
        return 2 * dy * ctx.saved_tensors[0]

class Hidden(Square):
    @staticmethod
    def backward(ctx, dy):
        return dy * torch.from_numpy(2 * ctx.saved_tensors[0].detach().numpy())

class Narrow(Square):
    @staticmethod
    def backward(ctx, dy):
        (x,) = ctx.saved_tensors
        return 2 * dy * x * ((x < 7.31) | (x > 7.3101))

def test_ops():
    x = torch.randn(3, dtype=torch.float64, requires_grad=True)
    (Square.apply(x) + Hidden.apply(x)).sum().backward()
"""
# Between them, these use every row of the table but those for positions.
OPS = """
_unsafe_masked_index acosh all aminmax asinh atanh bfloat16 bitwise_not bitwise_xor bmm ceil clamp_max column_stack cos
cosh cumprod cumsum erfc exp2 flip floor floor_divide ge index_copy int log log10 log2 logaddexp logcumsumexp
logical_and logical_xor logspace masked.logsumexp masked.normalize masked.softmax max min mm nan_to_num
nn.functional.conv_transpose1d nn.functional.cross_entropy nn.functional.elu nn.functional.hardsigmoid
nn.functional.layer_norm nn.functional.local_response_norm nn.functional.logsigmoid nn.functional.mish
nn.functional.multi_margin_loss nn.functional.relu nn.functional.relu6 nn.functional.rms_norm nn.functional.softplus
reciprocal remainder round sign special.ndtr sqrt tan trace trunc unfold_copy
acos asin atan digamma lgamma polygamma prod
"""


def test_the_text_has_the_codes_own_names():
    assert gp.trace(batch_norm, shapes="B C, C, C").text.splitlines() == [
        "input x[B, C], gamma[C], beta[C]",
        "",
        "mu[c] = sum(b, x[b, c]) / B",
        "var[c] = sum(b, (x[b, c] - mu[c])^2) / B",
        "rstd[c] = 1 / sqrt(var[c] + 1e-05)",
        "xhat[b, c] = (x[b, c] - mu[c]) * rstd[c]",
        "output y[b, c] = beta[c] + gamma[c] * xhat[b, c]",
    ]


@pytest.mark.parametrize("written", LAYERS.values(), ids=LAYERS)
def test_a_traced_formula_parses_back_and_holds_at_other_sizes(written):
    traced = gp.trace(written.against or written.forward, *written.args())
    derived = gp.derive(traced.text)
    assert derived.formula.definitions == traced.formula.definitions
    gp.check(function(written.forward, written.backward), *written.args(N=3, H=6), against=derived, probes=[])


def test_the_text_of_each_formula_of_the_catalogue_reads_back():
    for formula in (gp.derive(name).formula for name in catalogue()):
        again = gp.derive(show_formula(formula)).formula
        parts = ("arguments", "definitions", "outputs", "constants", "assumptions")
        assert [getattr(again, each) for each in parts] == [getattr(formula, each) for each in parts]
        assert [each.written for each in again.claims] == [each.written for each in formula.claims]


def test_a_branch_on_a_size_becomes_an_assumption():
    traced = gp.trace(lambda x: x[:, :4].sum(1) if len(x) > 2 else x[0], randn(3, 6))
    assert traced.admits(np.ones((5, 4))) and not traced.admits(np.ones((2, 6)))


def rounded_through_data(x):
    y = x * x
    y.data = y.data.round()
    return y * x


AS_AUTOGRAD = {
    "an output that is only detached": lambda x: (x * 2, x.detach()[0]),
    "a new leaf": lambda x: x * torch.nn.Parameter(x.detach())[0],
    "a view without a graph": lambda x: x * torch.no_grad()(lambda: x[0])(),
    "new data": rounded_through_data,
}


@pytest.mark.parametrize("layer", AS_AUTOGRAD.values(), ids=AS_AUTOGRAD)
def test_a_traced_formula_has_the_gradient_that_autograd_gives(layer):
    outputs = layer((x := randn(3, 4)).clone())
    outputs = outputs if isinstance(outputs, tuple) else (outputs,)
    seeds = [torch.randn_like(y) for y in outputs]
    (expected,) = torch.autograd.grad(outputs[0], x, seeds[0])
    found = gp.trace(layer, x).backward(*(each.detach().numpy() for each in (*seeds, x)))
    np.testing.assert_allclose(np.reshape(found, x.shape), expected)


def test_memory_with_two_gradients_is_not_read():
    with pytest.raises(gp.UsageError, match="detached from another"):
        gp.trace(lambda x: (y := 2 * x).detach().add_(x * x) + y, randn(3))


def test_what_cannot_be_read_is_named():
    with pytest.raises(
        gp.UsageError, match=r"cannot be read as a formula: .*i0: it has no rule at .*test_trace.py:\d+"
    ):
        gp.trace(lambda x: x.i0(), randn(3))


@pytest.mark.reads_failures
def test_a_failure_that_cannot_be_read_keeps_its_verdict_and_cause():
    result = result_of(function(torch.i0, lambda dy, x: 2 * dy * torch.special.i1(x)), randn(3, 4))
    assert (result.verdict, result.correction) == ("fail", []) and "2x too large" in str(result)


@pytest.mark.parametrize(
    ("command", "status", "text"),
    [
        ("prove {}:Square --shapes N --max-examples 16", 0, "PROVED Square"),
        ("prove {}:Hidden --shapes N --max-examples 16", 3, "dx is not proved"),
        ("prove {}:Narrow --shapes N --max-examples 16", 1, "found by the prover"),
        ("derive {}:Square --shapes N --emit formula", 0, "output y[n] = x[n]^2"),
        ("derive {}:Square", 2, "say what the layer takes"),
        ("derive relu --shapes N", 2, "are for a layer"),
    ],
)
def test_the_commands(command, status, text, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", [*sys.path])
    (file := tmp_path / "proved_layers.py").write_text(SOURCE)
    ran = CliRunner().invoke(main, command.format(file).split())
    assert ran.exit_code == status and text in ran.output


def test_the_gate_tells_proved_from_passed(tmp_path):
    (tmp_path / "test_ops.py").write_text(SOURCE)
    command = [sys.executable, "-m", "gradproof", "audit", "--prove"]
    ran = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True)
    assert "2 layers: 1 pass, 1 proved" in ran.stdout and "not checked: a proof: it cannot be read" in ran.stdout


def test_each_row_of_the_table_agrees_with_torch():
    command = [sys.executable, "-m", "tests.reading.opinfo", "1", *OPS.split()]
    found = json.loads(subprocess.run(command, capture_output=True, text=True, check=True).stdout)
    assert (found["faults"], found["rows not used"]) == ([], ["argmax", "argmin", "sort", "topk"])


@pytest.mark.parametrize("dim", [0, 1, -1])
@pytest.mark.parametrize("name", ["argmax", "argmin", "max", "min", "sort", "topk"])
def test_the_rows_for_positions_agree_with_torch(name, dim):
    """Only a proof reads these, and takes the positions as an argument. Here that holds torch's."""

    def found(x):
        results = getattr(x, name)(*[2] * (name == "topk"), dim=dim)
        return results if isinstance(results, tuple) else (results.double(), results)

    def read(draft):
        reader = Reader(program, draft, {})
        reader.arguments()
        reader.run(program.forward)
        draft.output("y", reader.array(*program.outputs))
        return gp.Derivation(draft.builder.formula())

    x = randn(3, 4, 5).detach()
    call = prepare(lambda x: found(x)[0] + found(x)[1], [x])
    with isolated(0, call):
        program = (signature := Signature(call)).program(call, signature.whole, signature.example)
    values, positions = found(x)
    given = positions.movedim(dim, -1) if positions.ndim == x.ndim else positions
    derived = settled(signature.whole, [program], read, for_proof=True)
    np.testing.assert_allclose(derived.forward(x.numpy(), given.numpy()), values + positions)
