import itertools
import os
import re
import subprocess
import sys
from functools import partial

import numpy as np
import pytest
import torch
from gradproof.reference import attention, batchnorm, cross_entropy, embedding, groupnorm, layernorm, linear
from torch.utils.flop_counter import FlopCounterMode

import gradproof as gp
from tests.symbolic.oracle import as_tuple, example, peak_bytes

ONES = np.ones((4, 3)), np.ones(3), np.ones(3)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (
            lambda: batchnorm.forward(ONES[0], np.ones(1), ONES[2]),
            r"size H disagrees: x\[N, H\] has shape \(4, 3\), but gamma",
        ),
        (
            lambda: batchnorm.forward(np.ones(3), *ONES[1:]),
            r"x\[N, H\] has shape \(3,\), which is the wrong number of axes",
        ),
        (lambda: batchnorm.backward(np.ones((1, 3)), *ONES), r"size N disagrees: dy.*but x"),
        (lambda: layernorm.backward(np.ones((2, 2, 3)), *ONES), r"size \.\.\. disagrees: dy.*but x"),
        (lambda: groupnorm.forward(*ONES, G=2), "3 is not a multiple of 2"),
        (lambda: groupnorm.forward(*ONES, G=0), "G to be a positive whole number"),
        (lambda: embedding.forward(np.array([4]), ONES[0]), r"token holds 4, which is not in range\(4\)"),
        (lambda: cross_entropy.forward(ONES[0], np.array([0, -100, -1, 2])), "target holds -1"),
        (lambda: gp.derive("input x[N]\noutput y = x[3]").forward(np.ones(3)), "needs N > 3"),
    ],
)
def test_arguments_that_disagree_are_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_wrong_dtypes_are_named():
    with pytest.raises(TypeError, match="token must hold integers"):
        embedding.forward(np.array([1.0]), ONES[0])
    with pytest.raises(TypeError, match="x must hold reals"):
        batchnorm.forward(1j * ONES[0], *ONES[1:])


@pytest.mark.parametrize(
    ("module", "shapes", "most_arrays"),
    [
        (batchnorm, [(300, 300), (300, 300), 300, 300], 1.2),
        (layernorm, [(300, 300), (300, 300), 300, 300], 2.2),
        (linear, [(300, 300), (300, 300), (300, 300), 300], 2.2),
        (attention, [(300, 300)] * 4, 7.2),
    ],
)
def test_backward_holds_few_arrays(module, shapes, most_arrays):
    assert peak_bytes(module.backward, *map(np.ones, shapes)) < most_arrays * 300 * 300 * 8


def test_the_gradient_of_a_gather_builds_no_one_hot_matrix():
    assert peak_bytes(embedding.backward, np.ones((2000, 4)), np.arange(2000), np.ones((2000, 4))) < 5 * 2000 * 4 * 8


def test_numpy_settings_are_left_as_they_were():
    before = np.getbufsize(), np.geterr()
    batchnorm.forward(*ONES)
    assert (np.getbufsize(), np.geterr()) == before


def test_the_source_does_not_depend_on_the_hash_seed():
    script = "import gradproof as gp, sys; print([gp.derive(name).source() for name in sys.argv[1:]])"
    names = ["groupnorm", "causal_attention", "cross_entropy", "rotary"]
    environment = os.environ | {"PYTHONHASHSEED": "7"}
    printed = subprocess.check_output([sys.executable, "-c", script, *names], env=environment, text=True)
    assert printed.strip() == str([gp.derive(name).source() for name in names])


def test_comments_and_file_names_stay_out_of_the_code(tmp_path):
    path = tmp_path / 'a"""+1\\.grad'
    path.write_text('# """\n# \x0craise SystemExit\ninput x  # coding: rot13\noutput y = x  # \\\n')
    namespace = {}
    exec(gp.derive(path).source(), namespace)
    assert namespace["forward"](2.0) == 2


@pytest.mark.parametrize("name", ["layernorm", "cross_entropy", "rotary", "add_rmsnorm"])
def test_the_torch_module_is_a_ready_function(name):
    derivation, namespace = gp.derive(name), {}
    exec(derivation.source("torch"), namespace)
    arguments = [each.requires_grad_(each.is_floating_point()) for each in example(derivation, T=2, D=2)]
    assert torch.autograd.gradcheck(namespace["apply"], arguments, check_forward_ad=True, fast_mode=True)
    assert torch.autograd.gradgradcheck(namespace["apply"], arguments, fast_mode=True)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_torch_layer_keeps_dtype_and_device_and_may_be_written_to(dtype):
    q = torch.ones(2, 3, 4, dtype=dtype, requires_grad=True)
    with torch.device("meta"):
        output = gp.derive("causal_attention").apply(q, q, q)
        output.mul_(2).sum().backward()
    assert (output.dtype, output.device, q.grad.dtype) == (dtype, q.device, dtype)


def test_a_derivative_that_was_not_derived_is_an_error_and_never_zero():
    layer, x = gp.derive("input x\noutput y = x^4").apply, torch.tensor(2.0, requires_grad=True)

    def slope(x):
        return torch.func.jvp(layer, (x,), (torch.ones(()),))[1]

    (first,) = torch.autograd.grad(layer(x), x, create_graph=True)
    (second,) = torch.autograd.grad(first, x, create_graph=True)
    assert (first, second, slope(x), torch.func.jacrev(layer)(x)) == (32, 48, 32, 32)
    for further in (
        lambda: torch.autograd.grad(second + x, x),
        lambda: torch.func.grad(slope)(x),
        lambda: torch.func.jvp(slope, (x,), (x,)),
        lambda: torch.func.hessian(layer)(x),
    ):
        with pytest.raises(NotImplementedError, match="no further derivative"):
            further()


def test_a_segment_softmax_builds_no_table_of_segments_by_entries():
    derivation = gp.derive("""
        input s[E], w[N]
        index t[E] in N
        z[n] = sum(e, delta(n, t[e]) * exp(s[e]))
        output y[e] = exp(s[e]) / z[t[e]] * w[t[e]] + sum(n, where(t[e] == n, w[n], 0))""")
    arguments = np.ones(2000), np.ones(2000), np.ones(2000), np.arange(2000)
    derivation.backward(*arguments)
    assert peak_bytes(derivation.backward, *arguments) < 30 * 2000 * 8


@pytest.mark.parametrize("name", ["relu", "batchnorm", "cross_entropy"])
def test_a_module_starts_with_forward_and_backward_and_uses_each_of_its_helpers(name):
    source = gp.derive(name).source()
    functions = re.findall(r"^def (\w+)", source, re.MULTILINE)
    assert functions[:2] == ["forward", "backward"]
    assert all(source.count(f"{helper}(") > 1 for helper in functions if helper.startswith("_"))


def test_values_are_named_after_the_formula():
    assert "    x_minus_mu = x - mu\n" in gp.derive("batchnorm").source()


def test_a_formula_may_use_the_names_that_generated_code_has_for_itself():
    text = """input real[...], sizes, batch_size
        const dtype = 2
        output batch[...] = dtype * real[...] * sizes / sqrt(sum(..., 1)) + batch_size"""
    derivation, x = gp.derive(text), torch.ones(2, 2)
    assert derivation.forward(x.numpy(), 3.0, 1.0, dtype=4).tolist() == derivation.apply(x, 3.0, 1.0, dtype=4).tolist()
    assert derivation.forward(x.numpy(), 3.0, 1.0).tolist() == [[4, 4], [4, 4]]


@pytest.mark.parametrize("name", ["layernorm", "attention", "gru", "selective_scan", "learned_step_size"])
def test_backward_gives_just_the_gradients_that_are_wanted(name):
    derivation = gp.derive(name)
    arguments, inputs = (
        [each.numpy() for each in example(derivation)],
        [each.name for each in derivation.formula.inputs],
    )
    cotangents = as_tuple(derivation.forward(*arguments))
    every = derivation.backward(*cotangents, *arguments)
    for wanted in (each for count in range(3) for each in itertools.combinations(inputs, count)):
        expected = [gradient if name in wanted else None for name, gradient in zip(inputs, every, strict=True)]
        np.testing.assert_equal(derivation.backward(*cotangents, *arguments, wanted=wanted), expected)


def test_a_gradient_that_is_not_wanted_is_not_computed():
    derivation, x, w = gp.derive("linear"), np.ones((2000, 50)), np.ones((2, 50))
    arguments = np.ones((2000, 2)), x, w, np.ones(2)
    derivation.backward(*arguments)
    assert peak_bytes(partial(derivation.backward, wanted="weight"), *arguments) < x.nbytes / 10
    with pytest.raises(ValueError, match="'w' has no gradient: the inputs are x, weight, bias"):
        derivation.backward(*arguments, wanted=["w"])
    weight = torch.tensor(w, requires_grad=True)
    loss = derivation.apply(torch.tensor(x), weight, torch.ones(2)).square().sum()
    with FlopCounterMode(display=False) as counter:
        (gradient,) = torch.autograd.grad(loss, weight, create_graph=True)
    assert counter.get_total_flops() == 2 * 2000 * 50 * 2
    assert torch.autograd.grad(gradient.sum(), weight)[0].unique().tolist() == [2 * 2000 * 50]


def test_a_constant_keeps_the_keyword_wanted():
    derivation = gp.derive("input a, b\nconst wanted = 2\noutput y = wanted * a * b")
    assert derivation.backward(1.0, 3.0, 5.0, wanted=10, wanted_2="b") == (None, 30)
    a = torch.tensor(3.0, requires_grad=True)
    assert torch.autograd.grad(derivation.apply(a, 5.0, wanted=10), a) == (50,)


def test_a_loop_leaves_the_name_range_to_the_formula():
    text = "input x[T]\nconst range = 2\noutput h[t] = x[t] + range * where(t > 0, h[t - 1], 0)"
    for target, x in ("numpy", np.ones(3)), ("torch", torch.ones(3)):
        exec(gp.derive(text).source(target), namespace := {})
        assert namespace["backward"](x, x, range=3)[0].tolist() == [13, 4, 1]
