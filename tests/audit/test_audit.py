"""`gp.audit`, and `check` on a whole model."""

import re
from functools import partial
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.autograd.function import _SingleLevelFunction
from torch.utils.checkpoint import checkpoint

import gradproof as gp
from gradproof.checking.numerics import policy
from tests.audit import model as ops
from tests.audit.model import FAULTS, SwiGLU, built
from tests.checking.layers import BF16, F32, custom, randn, scaled


@pytest.fixture(autouse=True)
def saved_arguments_go_to(tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))


def step(model, batch):
    (loss := model(batch)).backward()
    return loss


def failure(run, model=None, **options):
    with pytest.raises((gp.GradientError, gp.Inconclusive)) as caught, gp.audit(model, **options) as audit:
        run()
    return caught.value, audit


@pytest.mark.parametrize("dtype", [F32, BF16], ids=str)
def test_a_correct_model_passes(dtype):
    model, batch = built(dtype=dtype)
    with gp.audit(model) as audit:
        step(model, batch)
        step(model, batch)
    assert str(audit) == "3 ops in 36 calls, 18 of them distinct: 3 pass"


@pytest.mark.parametrize("dtype", [F32, BF16], ids=str)
def test_each_fault_is_named_with_its_module_and_its_line(dtype):
    model, batch = built(*FAULTS, dtype=dtype)
    error, audit = failure(partial(step, model, batch), model)
    assert {each.notes[0].split()[1][:-1]: each.layer for each in audit.results if not each.passed} == FAULTS
    assert str(error).startswith("FAIL RMSNorm: dx is wrong") and "also wrong: SwiGLU, in blocks.3.mlp" in str(error)
    assert re.search(r"in blocks.1.norm; backward at \S*model.py:16", str(error))


@pytest.mark.parametrize("path", FAULTS)
def test_the_call_that_is_printed_reproduces_the_failure_under_autocast(path):
    model, batch = built(path, depth=5)
    with torch.autocast("cpu"):
        error, _ = failure(partial(model, batch))
    (call,) = (note.removeprefix("reproduce: ") for note in error.result.notes if note.startswith("reproduce"))
    with pytest.raises(gp.GradientError) as again:
        exec(call, {**vars(ops), "gp": gp})
    assert path in str(error) and again.value.result.findings == error.result.findings


@pytest.mark.parametrize("use_reentrant", [True, False])
def test_under_checkpointing_the_code_computes_what_it_would_have(use_reentrant):
    def outcome(context):
        model, batch = built("blocks.1.mlp", depth=2, dropout=0.2)
        model.run = partial(checkpoint, use_reentrant=use_reentrant)
        found = []
        context(lambda: found.append(step(model, batch)), model)
        return found, [each.grad for each in model.parameters()], torch.get_rng_state()

    errors = []
    audited = outcome(lambda run, model: errors.append(failure(run, model)[0]))
    torch.testing.assert_close(audited, outcome(lambda run, _: run()), rtol=0, atol=0)
    assert "in blocks.1.mlp;" in str(errors[0])


def test_an_op_inside_another_is_seen():
    def backward(dy, x):
        with torch.enable_grad():
            return torch.autograd.grad(SwiGLU.apply(x := x.detach().requires_grad_(), x, True), x, dy)

    outer = custom(lambda x: SwiGLU.apply(x, x, True), backward)
    _, audit = failure(lambda: outer(randn(4).requires_grad_()).sum().backward())
    assert {result.layer: result.verdict for result in audit.results} == {"Custom": "fail", "SwiGLU": "fail"}


def test_a_custom_op_that_takes_a_list():
    @torch.library.custom_op("audited::total", mutates_args=())
    def total(parts: list[torch.Tensor]) -> torch.Tensor:
        return parts[0] + 2 * parts[1]

    total.register_autograd(lambda ctx, dy: [dy, dy])
    error, _ = failure(lambda: total([randn(3).requires_grad_(), randn(3).requires_grad_()]))
    assert str(error).startswith("FAIL audited::total: d(")


def test_everything_is_put_back_after_an_exception():
    with pytest.raises(KeyError), gp.audit():
        raise KeyError
    assert "apply" not in vars(_SingleLevelFunction)


def test_an_audit_that_saw_no_op_is_inconclusive():
    model, batch = built(depth=1)
    assert "it saw no op" in str(failure(partial(torch.no_grad()(model), batch))[0])
    error, _ = failure(partial(torch.compile(model, backend="aot_eager"), batch))
    assert isinstance(error, gp.Inconclusive) and "torch.compile hides the ops" in str(error)


class RoundSTE(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.round())
    backward = staticmethod(lambda ctx, dy: dy)


def plain_round(x):
    return x + (x.round() - x).detach()


def test_a_straight_through_op_says_what_to_add_and_passes_with_it(tmp_path, monkeypatch):
    run = partial(RoundSTE.apply, randn(8).requires_grad_())
    assert 'add to [tool.gradproof.ops]:  RoundSTE = { against = "' in str(failure(run)[0])
    with gp.audit(ops={"RoundSTE": {"against": plain_round}}):
        run()
    assert "not checked: RoundSTE: by design" in str(failure(run, ops={"RoundSTE": {"skip": "by design"}})[0])
    monkeypatch.chdir(tmp_path)
    (tmp_path / "pyproject.toml").write_text(f'[tool.gradproof.ops]\nRoundSTE = {{against = "{__name__}:plain_round"}}')
    with gp.audit() as audit:
        run()
    assert audit.results[0].truth == "reference plain_round"
    with pytest.raises(gp.UsageError, match="ops must be a table for each op"):
        gp.audit(ops={"RoundSTE": {"agianst": plain_round}})


def test_what_is_kept_is_bounded_and_the_rest_is_listed(monkeypatch):
    monkeypatch.setattr(policy, "MOST_CALLS_AT_A_PLACE", 2)
    monkeypatch.setattr(policy, "LARGEST_SAVED", 100)
    layer = scaled(torch.sin, 1)
    with gp.audit() as audit:
        for size in range(1, 9):
            layer(randn(size).requires_grad_())
    assert len(audit.results) == 2 and "not checked: some calls of Custom: at most 2" in str(audit)
    assert "no call of it could be kept" in str(failure(partial(layer, randn(101).requires_grad_()))[0])


def test_explore_finds_what_the_real_values_hide():
    run = partial(custom(torch.abs, lambda dy, x: dy), randn(6).abs().requires_grad_())
    with gp.audit():
        run()
    assert isinstance(failure(run, explore=True)[0], gp.GradientError)


def test_check_on_a_model_names_the_op_or_else_the_parameter_nearest_the_loss():
    with pytest.raises(gp.GradientError, match=r"the op at fault is SwiGLU, in blocks.1.mlp; backward at"):
        gp.check(*built("blocks.1.mlp", depth=2, width=4, tokens=(1, 4)))
    layers = nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 3, bias=False), nn.Tanh(), nn.Linear(3, 3))
    layers[2].register_forward_hook(lambda _, args, y: 2 * y - y.detach())
    with pytest.raises(gp.GradientError, match=r"nearest the loss is d\(1.weight\)"):
        gp.check(layers, randn(4, 3, dtype=F32))


class Scale(torch.autograd.Function):
    """Right only while the gain is 1."""

    @staticmethod
    def forward(ctx, x, options):
        return x * options.gain

    backward = staticmethod(lambda ctx, dy: (dy, None))


@pytest.mark.parametrize("gains", [(1.0, 2.0, 1.0), (torch.ones(3), torch.full((3,), 2.0))], ids=["number", "latest"])
def test_calls_differ_by_the_values_in_objects_and_the_latest_is_checked_too(gains):
    x = randn(3, dtype=F32).requires_grad_()
    error, _ = failure(lambda: [Scale.apply(x, SimpleNamespace(gain=gain)) for gain in gains])
    assert isinstance(error, gp.GradientError)


def test_a_switch_that_was_reset_before_the_check_leaves_no_verdict():
    factor = [3]
    layer = custom(lambda x: 2 * x, lambda dy, x: factor[0] * dy)

    def run():
        layer(randn(3).requires_grad_()).sum().backward()
        factor[0] = 2

    assert "the audited run got another" in str(failure(run)[0])


def test_a_second_derivative_is_checked_where_the_code_builds_one():
    square, x = custom(torch.square, lambda dy, x: 2 * x.detach() * dy), randn(3).requires_grad_()
    with gp.audit():
        square(x).sum().backward()
    assert "(order 2) is wrong" in str(failure(lambda: torch.autograd.grad(square(x).sum(), x, create_graph=True))[0])


def test_a_call_that_raises_does_not_count_and_odd_arguments_do_not_stop_the_code():
    class Doubling(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x, extra: 2 * x)
        backward = staticmethod(lambda ctx, dy: (2 * dy, None))

    (cycle := []).append(cycle)
    x, quantised = randn(3).requires_grad_(), torch.quantize_per_tensor(torch.ones(2), 0.1, 0, torch.qint8)
    with gp.audit() as audit:
        Doubling.apply(x, quantised)
        Doubling.apply(x, cycle)
        with pytest.raises(RuntimeError):
            SwiGLU.apply(x, randn(4), False)
    assert str(audit).startswith("1 op in 2 calls") and "not checked: some calls of Doubling" in str(audit)
