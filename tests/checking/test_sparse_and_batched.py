"""The rest of `gradcheck`: sparse arguments, and a batch of cotangents through one graph."""

import pytest
import torch
from torch import nn, randn

import gradproof as gp
from tests.checking.layers import custom

pytestmark = pytest.mark.filterwarnings("ignore:Sparse")
LAYOUTS = pytest.mark.parametrize("layout", [torch.sparse_coo, torch.sparse_csr], ids=str)


def sparse(layout, dtype=torch.float32):
    torch.manual_seed(0)
    return (randn(5, 4) * (randn(5, 4) > -0.3)).to(dtype).to_sparse(layout=layout)


def product(da):
    return custom(lambda a, b: a.to_dense() @ b, lambda dy, a, b: (da(dy @ b.T, a), a.to_dense().T @ dy))


def masked(dense, a):
    return dense.sparse_mask(a.detach())


@LAYOUTS
@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16], ids=str)
def test_a_sparse_argument_is_judged_on_its_pattern(layout, dtype):
    a, b = sparse(layout, dtype), randn(4, 3).to(dtype)
    for da in (masked, lambda dense, a: dense):
        result = gp.check(product(da), a, b)
        assert len(result.findings) == 2 and "judged on its pattern" in str(result)
    for factor in (0, 2):
        rows = torch.tensor([1, 1, factor, 1, 1])[:, None]
        with pytest.raises(gp.GradientError) as caught:
            gp.check(product(lambda dense, a, rows=rows: masked(dense * rows, a)), a, b)
        wrong, right = caught.value.result.findings.values()
        assert right.verdict == "pass" and a.to_sparse_coo().indices()[0, wrong.worst[0]] == 2


@LAYOUTS
def test_references_get_the_sparse_tensor_and_formulas_a_dense_one(layout):
    a, b = sparse(layout).requires_grad_(), randn(4, 3, requires_grad=True)
    formula = "input a[N, K], b[K, M]\noutput y[i, j] = sum(k, a[i, k] * b[k, j])"
    for against in (None, lambda a, b: a.to_dense() @ b, formula):
        assert gp.check(torch.sparse.mm, a, b, against=against).passed
        with pytest.raises(gp.GradientError, match="2x too large"):
            gp.check(product(lambda dense, a: masked(2 * dense, a)), a, b, against=against)
    assert a.grad is None


def test_repeated_indices_and_stored_zeros_are_variables():
    a = torch.sparse_coo_tensor([[1, 0, 1, 2], [2, 0, 2, 1]], [1.0, 0.0, -2.0, 3.0], (3, 3), check_invariants=True)
    assert gp.check(torch.sparse.mm, a, randn(3, 2)).passed
    with pytest.raises(gp.GradientError, match=r"1 of 4 entries; worst \w+\[1\]"):
        gp.check(product(lambda dense, a: dense * (a.to_dense() != 0)), a, randn(3, 2))


def test_a_sparse_output_gets_its_cotangent_on_its_pattern():
    def like(a, values):
        return torch.sparse_coo_tensor(a.indices(), values, a.shape, check_invariants=True, is_coalesced=True)

    def squares(factor):
        return custom(lambda a: like(a, a.values() ** 2), lambda dy, a: like(a, factor * a.values() * dy._values()))

    assert gp.check(squares(2), sparse(torch.sparse_coo)).passed
    with pytest.raises(gp.GradientError):
        gp.check(squares(1), sparse(torch.sparse_coo))


def test_a_sparse_output_of_dense_arguments_is_judged_beyond_its_pattern():
    x = randn(4, 4).relu()
    result = gp.check(custom(torch.Tensor.to_sparse, lambda dy, _: dy.to_dense()), x, batched=True)
    assert "batched gradients" in result.not_checked and len(result.findings) == 1
    with pytest.raises(gp.GradientError):
        gp.check(custom(torch.Tensor.to_sparse, lambda dy, x: dy.to_dense() * (x != 0)), x)


def test_a_huge_pattern_is_never_made_dense():
    a = torch.sparse_coo_tensor([[0, 5, 10**6 - 1], [7, 1, 3]], randn(3), (10**6, 10**6), check_invariants=True)
    assert gp.check(lambda a: a.coalesce().values().tanh(), a).truth == "a float64 replay"


def test_explore_varies_the_stored_values():
    a, b = sparse(torch.sparse_csr).abs(), randn(4, 3)
    assert gp.explore(product(masked), a, b, shapes="_ _, _ M", max_examples=16).passed
    square = custom(lambda a: a.to_dense() ** 2, lambda dy, a: 2 * a.to_dense().abs() * dy)
    with pytest.raises(gp.GradientError, match="replay="):
        gp.explore(square, a)
    with pytest.raises(gp.UsageError, match="inputs="):
        gp.explore(square, a, shapes="N M")


def test_a_sparse_parameter_and_higher_orders_are_refused():
    with pytest.raises(gp.UsageError, match="first order only"):
        gp.check(torch.sparse.mm, sparse(torch.sparse_coo), randn(4, 2), order=2)
    module = nn.Linear(4, 5, bias=False)
    module.weight = nn.Parameter(sparse(torch.sparse_coo))
    with pytest.raises(gp.UsageError, match="pass it as an argument"):
        gp.check(module, randn(2, 4))


def test_batched_gradients_of_each_order_and_mode():
    result = gp.check(lambda x, w: (x @ w).tanh(), randn(3, 4), randn(4, 2), batched=True, order=2, jvp=True)
    assert {"x (batched)", "dy (order 2) (batched)"} <= result.findings.keys() and not result.not_checked


@pytest.mark.parametrize("last", [lambda dx: torch.empty(4, dtype=dx.dtype).copy_(dx), lambda dx: dx * bool(dx.any())])
def test_a_backward_pass_that_cannot_take_a_batch_fails_only_if_asked(last):
    layer = custom(torch.sin, lambda dy, x: last(dy * x.cos()))
    assert not gp.check(layer, randn(4)).not_checked
    with pytest.raises(gp.GradientError, match="the batched backward pass raises"):
        gp.check(layer, randn(4), batched=True)


def doubling(rule):
    class Double(torch.autograd.Function):
        forward = staticmethod(lambda x: 2 * x)
        setup_context = staticmethod(lambda ctx, inputs, output: None)
        backward = staticmethod(lambda ctx, dy: 2 * dy)
        vmap = staticmethod(lambda info, axes, x: (rule(2 * x, axes[0]), axes[0]))

    return custom(lambda x: 2 * x, lambda dy, x: Double.apply(dy))


def test_a_rule_in_the_backward_pass_that_swaps_the_samples():
    assert gp.check(doubling(lambda y, axis: y), randn(4), batched=True).passed
    with pytest.raises(gp.GradientError, match=r"batched d\w+ is wrong.*\n.*over the cotangents alone"):
        gp.check(doubling(lambda y, axis: y.flip(axis)), randn(4), batched=True)


def test_forward_mode_that_cannot_take_a_batch():
    class Sine(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.cos = x.cos()
            return x.sin()

        backward = staticmethod(lambda ctx, dy: dy * ctx.cos)
        jvp = staticmethod(lambda ctx, t: ctx.cos.clone().mul_(t))

    assert gp.check(Sine, randn(4), jvp=True).passed
    with pytest.raises(gp.GradientError, match="batched forward mode"):
        gp.check(Sine, randn(4), jvp=True, batched=True)
