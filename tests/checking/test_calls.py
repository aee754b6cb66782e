"""Real calls: what may be passed, and that it is left as it was."""

import json
import pickle
import random
import subprocess
import sys
import weakref
from dataclasses import dataclass

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import gradproof as gp
from gradproof import results
from tests.checking.layers import BF16, DTYPES, F32, F64, custom, pointwise, randn, scaled, verdict
from tests.corpus.verdicts import result_of


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 5), nn.BatchNorm1d(5), nn.ReLU(inplace=True), nn.Dropout(0.2))


def test_a_module_is_checked_in_its_inputs_and_parameters():
    result = gp.check(network(), randn(8, 4, dtype=F32))
    assert list(result.findings) == ["input", "0.weight", "0.bias", "1.weight", "1.bias"]


def test_a_module_or_a_function_as_the_reference_gets_the_layers_parameters():
    layer, x = nn.Linear(4, 5).to(BF16), randn(8, 4, dtype=BF16)
    gp.check(layer, x, against=nn.Linear(4, 5), order=2, jvp=True)
    gp.check(layer, x, against=F.linear)
    with pytest.raises(gp.UsageError, match=r"weight\[5, 4\].*weight\[6, 4\]"):
        gp.check(layer, x, against=nn.Linear(4, 6))
    with pytest.raises(gp.UsageError, match=r"takes \(x\), but the call has \(input\[8, 4\], weight"):
        gp.check(layer, x, against=lambda x: x)


def snapshot(module, x):
    tensors = [x, *module.parameters(), *module.buffers()]
    return (
        [(id(t), t.data_ptr(), t._version, t.requires_grad, t.tolist()) for t in tensors],
        [None if t.grad is None else t.grad.tolist() for t in tensors],
        torch.get_rng_state().tolist(),
        pickle.dumps(np.random.get_state()),
        random.getstate(),
        torch.is_grad_enabled(),
    )


@pytest.mark.parametrize("interrupt_at", [None, 4])
@pytest.mark.parametrize("closure", [False, True])
def test_everything_is_as_it_was_afterwards(interrupt_at, closure):
    module, x, calls = network(), randn(8, 4, dtype=F32).requires_grad_(), []
    loss = module(x).sum()
    loss.backward(retain_graph=True)
    np.random.randn()  # Leaves a spare Gaussian in the generator.

    def interrupt(_, args, y):
        calls.append(None)
        if len(calls) == interrupt_at:
            raise KeyboardInterrupt
        return y * np.random.rand() * random.random()

    module.register_forward_hook(interrupt)
    with torch.no_grad():
        before = snapshot(module, x)
        try:
            gp.check((lambda x: module(x)) if closure else module, x)
        except KeyboardInterrupt:
            assert interrupt_at
        assert snapshot(module, x) == before
    loss.backward()  # The user's own graph is still valid.


def test_the_layer_sees_only_its_own_dtype():
    seen = set()
    gp.check(lambda x: seen.add(x.dtype) or x.sin(), randn(4, 6, dtype=BF16), against=torch.sin)
    gp.check(lambda x: seen.add(x.dtype) or x.sin(), randn(4, 6, dtype=BF16))
    assert seen == {BF16}


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("against", [None, torch.relu])
def test_nothing_assumes_the_default_device(dtype, against):
    x = randn(6, 8, dtype=dtype).round()
    with torch.device("meta"):
        assert verdict(torch.relu, x, against=against, order=2, jvp=True) == "pass"
        assert verdict(scaled(torch.relu, 3), x, against=against) == "fail"


@dataclass
class Output:
    total: torch.Tensor
    count: int


def test_nested_arguments_keywords_and_outputs():
    def layer(batch, mask, nothing, *, gain, power):
        y = scaled(torch.sin, power)(batch["b"][0]) * gain * mask
        return {"y": y, "rest": Output(batch["a"].sum(), 3), "index": y.argmax()}

    args = ({"b": [randn(3)], "a": randn(2, dtype=F32)}, torch.tensor([True, False, True]), None)
    result = gp.check(layer, *args, kwargs={"gain": randn(3), "power": 1})
    assert list(result.findings) == ["batch['b'][0]", "batch['a']", "gain"]
    findings = result_of(layer, *args, kwargs={"gain": randn(3), "power": 2}).findings
    assert [name for name, finding in findings.items() if finding.verdict == "fail"] == ["batch['b'][0]"]


def test_wrt_takes_names_positions_and_tensors():
    x, w, held = randn(3), randn(3, seed=1), randn(3, seed=2).requires_grad_()

    def layer(x, w):
        return scaled(torch.sin, 2)(x) * w * held

    assert verdict(layer, x, w) == "fail"
    for wrt in (["w"], [1], [w]):
        assert list(gp.check(layer, x, w, wrt=wrt).findings) == ["w"]
    assert list(gp.check(layer, x, w.clone().requires_grad_()).findings) == ["w", "held"]
    assert gp.check(layer, x, w, wrt=[held]).resolution < 1e-4


def test_one_tensor_passed_twice_is_one_variable():
    x = randn(3, 3)
    assert list(gp.check(lambda a, b: a @ b if a is b else None, x, x).findings) == ["a"]


def test_sparse_gradients_declared_writes_views_and_running_statistics():
    gp.check(nn.Embedding(10, 4, sparse=True), torch.tensor([1, 1, 7]), against=nn.Embedding(10, 4))
    gp.check(lambda x: x.mul_(2).tanh_(), randn(4, 6))
    gp.check(torch.sin, randn(1, 6).expand(4, 6))
    gp.check(torch.sin, randn(4, 6).T[1:])
    statistics = (torch.zeros(4), torch.ones(4))
    gp.check(lambda x, *s: F.batch_norm(x, *s, training=True), randn(8, 4, dtype=F32).requires_grad_(), *statistics)
    assert not statistics[0].any()


def test_a_custom_op():
    @torch.library.custom_op("gradproof_tests::cube", mutates_args=())
    def cube(base: torch.Tensor) -> torch.Tensor:
        return base**3

    cube.register_autograd(
        lambda ctx, dy: 2 * dy * ctx.saved_tensors[0] ** 2,
        setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs),
    )
    with pytest.raises(gp.GradientError, match="cube: dbase is wrong"):
        gp.check(cube, randn(4, dtype=F32))


def test_a_module_within_the_callers_autocast():
    with torch.autocast("cpu"):
        assert gp.check(nn.Linear(8, 8), randn(8, 8, dtype=F32)).precision == "bfloat16"


@pytest.mark.filterwarnings("ignore")
def test_a_compiled_module():
    module = nn.Sequential(nn.Linear(4, 4), nn.Tanh())
    compiled = torch.compile(module, backend="aot_eager", fullgraph=True)
    assert "0.weight" in gp.check(compiled, randn(3, 4, dtype=F32), probes=["backward_twice", "mutation"]).findings


def test_a_generator_of_the_layers_own_is_rewound_and_an_unseeded_one_is_named():
    generator = torch.Generator().manual_seed(5)
    before = generator.get_state()
    gp.check(lambda x: x * torch.rand(x.shape, generator=generator), randn(6))
    assert torch.equal(generator.get_state(), before)
    unseeded = result_of(lambda x: x * torch.from_numpy(np.random.default_rng().random(6)), randn(6))
    assert unseeded.cause == "not repeatable"


def test_the_same_call_gives_the_same_result():
    first, second = (result_of(scaled(lambda x: F.dropout(x, 0.5), 2), randn(20)) for _ in range(2))
    assert first.findings == second.findings


def test_a_missing_graph_is_a_missing_gradient_and_a_constant_output_is_listed():
    with pytest.raises(gp.GradientError, match="gave None"):
        gp.check(lambda x: x.detach().sin(), randn(4))
    assert "the gradient of output 1" in gp.check(lambda x: (x.sin(), x.detach()), randn(4)).not_checked


def test_a_backward_pass_that_crashes_fails():
    with pytest.raises(gp.GradientError, match="the backward pass raises"):
        gp.check(custom(torch.sin, lambda dy, x: dy[:2]), randn(4))


@pytest.mark.parametrize(
    ("layer", "args", "options", "message"),
    [
        (3, [randn(2)], {}, "must be a function"),
        (nn.Linear, [randn(2)], {}, "module instance"),
        (torch.sin, [torch.arange(3)], {}, "no gradient to check"),
        (torch.argmax, [randn(2)], {}, "no floating tensor"),
        (torch.matmul, [randn(2), randn(3)], {}, "its forward raised RuntimeError"),
        (torch.sin, [randn(2)], {"order": 3}, "order must be"),
        (torch.sin, [randn(2)], {"probes": ["layout"]}, "there is no probe 'layout'"),
        (torch.sin, [randn(2)], {"waive": ["mutation"]}, "needs a reason"),
        (torch.sin, [randn(2)], {"approx": 1}, "approx must be"),
        (torch.sin, [randn(2)], {"wrt": ["y"]}, "none of the floating tensors of the call: x"),
        (torch.sin, [randn(2)], {"against": torch.sum}, r"shapes \[\[2\]\], but the reference sum gives"),
        (torch.sin, [randn(2, dtype=F32)], {"against": nn.Linear(2, 2).forward}, "must run in float64"),
        (pointwise(torch.sin, torch.cos), [randn(2)], {"jvp": True}, "jvp"),
    ],
)
def test_a_call_that_cannot_be_checked_says_why(layer, args, options, message):
    with pytest.raises(gp.UsageError, match=message):
        gp.check(layer, *args, **options)


def test_results_are_published_as_plain_data_and_errors_pickle(monkeypatch):
    seen = []
    monkeypatch.setattr(results, "listeners", [seen.append])
    with pytest.raises(gp.GradientError) as caught:
        gp.check(pointwise(torch.sin, lambda x: x / 0), randn(40, 50), against=torch.sin)
    assert seen == [caught.value.result]
    assert gp.Result.from_dict(json.loads(json.dumps(seen[0].to_dict(), allow_nan=False))) == seen[0]
    assert np.shape(seen[0].findings["x"].error_map) == (32, 32)
    copy = pickle.loads(pickle.dumps(caught.value))
    assert (copy.result, str(copy)) == (seen[0], str(caught.value))
    assert isinstance(copy, AssertionError) and not isinstance(copy, gp.Inconclusive)


def test_a_failure_of_many_arguments_stays_short():
    result = result_of(lambda xs: sum(map(scaled(torch.sin, 2), xs)), [randn(2, seed=k) for k in range(20)], probes=[])
    assert len(str(result).splitlines()) <= 15 and "16 more are wrong" in str(result)


def test_a_check_without_a_formula_does_not_load_sympy():
    code = "import sys, torch, gradproof as gp; gp.check(torch.sin, torch.ones(3)); sys.exit('sympy' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_numpy_arguments_and_complex_tensors():
    assert gp.check(torch.sin, np.linspace(0, 1, 4)).dtype == "float64"
    z = torch.complex(randn(6, dtype=F32), randn(6, dtype=F32, seed=1))
    gp.check(lambda z, x: z.conj().exp() * x, z, randn(6, dtype=F64), order=2, jvp=True)


def test_gradients_that_the_default_leaves_out_are_listed():
    x, w = randn(3).requires_grad_(), randn(3, seed=1)
    assert list(gp.check(lambda x, w: x * w, x, w).not_checked) == ["the gradient of w"]
    assert not gp.check(lambda x, w: x * w, x, w, wrt=["x"]).not_checked
    module = nn.Linear(3, 2).double()
    held = weakref.ref(module)
    assert list(gp.check(lambda x: held()(x), x).not_checked) == ["the gradient of a tensor[2, 3], a tensor[2]"]
    assert not gp.check(module, x).not_checked
    assert list(gp.check(lambda a, b: a * b, x, x).not_checked) == ["the gradients of a and b apart"]


def test_a_refusal_says_what_to_try():
    x = randn(4, 3)
    with pytest.raises(gp.UsageError, match="unpack it"):
        gp.check(lambda a, b: a * b, (x, x + 1))
    with pytest.raises(gp.UsageError, match=r"pass wrt=\['input'\]"):
        gp.check(F.batch_norm, x, randn(3), randn(3).exp())
