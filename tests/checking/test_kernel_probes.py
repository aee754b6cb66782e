"""Probes for the faults of fused kernels. tests/corpus/reported has one more of each."""

import pytest
import torch
import torch.nn.functional as F

import gradproof as gp
from tests.checking.layers import BF16, F32, F64, custom, randn, scaled, verdict
from tests.checking.test_probes import failed_probe
from tests.corpus.forms import unseen
from tests.corpus.verdicts import result_of


def load(tensor, offsets):
    """As a kernel does, from the tensor's first entry."""
    memory = tensor.as_strided((tensor.untyped_storage().nbytes() // tensor.itemsize,), (1,), 0)
    return memory[(offsets.long() + tensor.storage_offset()).clamp(0, len(memory) - 1)]


def test_a_workspace_that_is_taken_to_be_zero_fails_in_a_custom_op_too():
    @torch.library.custom_op("gradproof_tests::twice", mutates_args=())
    def twice(x: torch.Tensor) -> torch.Tensor:
        return torch.empty_like(x).mul_(0).add_(2 * x)

    with pytest.raises(gp.GradientError):
        gp.check(custom(lambda x: 2 * x, lambda dy, x: twice(dy)), randn(3), probes=["unwritten_memory"])


@pytest.mark.parametrize("shift", [-1, 1])
def test_a_load_outside_the_cotangent_fails(shift):
    def backward(dy, x):
        dy = dy.contiguous()
        return dy + 0 * load(dy, torch.arange(len(dy)) + shift)

    assert failed_probe(custom(torch.clone, backward), randn(5)) == "out_of_bounds"


def strided_copy(tensor, dtype):
    rows, columns = (torch.arange(size, dtype=dtype) for size in tensor.shape)
    return load(tensor, rows[:, None] * tensor.stride(0) + columns * tensor.stride(1))


@pytest.mark.parametrize("dtype", [F64, BF16], ids=str)
def test_offsets_in_32_bits_fail_for_arguments_and_cotangents(dtype):
    def layer(for_x, for_dy):
        return custom(torch.sin, lambda dy, x: strided_copy(dy, for_dy) * strided_copy(x, for_x).cos())

    x = randn(5, 8, dtype=dtype)
    assert "large_offsets" in gp.check(layer(torch.int64, torch.int64), x).probes
    assert failed_probe(layer(torch.int32, torch.int64), x) == "large_offsets"
    assert failed_probe(layer(torch.int64, torch.int32), x) == "large_offsets"


def test_code_that_would_touch_the_memory_between_far_rows_is_stopped():
    layer = scaled(torch.clone, 1)
    result = gp.check(lambda x: layer(x.as_strided(x.shape, x.stride())), randn(5, 8))
    assert "would touch all the memory" in result.not_checked["large_offsets"]


def linear(cast):
    return custom(torch.mm, lambda dy, x, w: (dy @ cast(w, dy).T, cast(x, dy).T @ dy))


ARGS = randn(6, 8, dtype=F32), randn(8, 4, dtype=F32, seed=1)


def test_autocast_is_tried_in_both_dtypes():
    assert "autocast" in gp.check(linear(lambda x, dy: x.to(dy.dtype)), *ARGS).probes
    reinterprets = linear(lambda x, dy: x if dy.dtype == F32 else x.bfloat16().view(dy.dtype))
    with pytest.raises(gp.GradientError, match="under autocast to float16"):
        gp.check(reinterprets, *ARGS)


def test_raising_under_autocast_fails_only_a_layer_that_was_called_there():
    uncast = linear(lambda x, dy: x)
    assert "custom_fwd" in gp.check(uncast, *ARGS).not_checked["autocast"]
    with torch.autocast("cpu"):
        assert failed_probe(uncast, *ARGS) == "autocast"
        gp.check(linear(lambda x, dy: x.to(dy.dtype)), *ARGS)


def scale_rows(rule=None, sum_rows=lambda x: x.sum(0)):
    class ScaleRows(torch.autograd.Function):
        generate_vmap_rule = rule is None

        @staticmethod
        def forward(x, w):
            return x * w

        @staticmethod
        def setup_context(ctx, inputs, output):
            ctx.save_for_backward(*inputs)

        @staticmethod
        def backward(ctx, dy):
            x, w = ctx.saved_tensors
            return dy * w, sum_rows(dy * x)

    if rule:
        ScaleRows.vmap = staticmethod(rule)
    return ScaleRows.apply


def test_a_vmap_rule_is_tried_with_shared_and_batched_arguments():
    def rule(info, axes, x, w):
        x = x if axes[0] is None else x.movedim(axes[0], 0)
        return x * (w if axes[1] is None else w.movedim(axes[1], 0)[:, None]), 0

    def first_weight_for_all(info, axes, x, w):
        return (
            rule(info, axes, x, w)
            if axes[1] is None
            else (rule(info, axes, x, w.select(axes[1], 0).unsqueeze(axes[1]))[0].expand(2, -1, -1), 0)
        )

    args = randn(3, 4), randn(4, seed=1)
    assert all("vmap" in gp.check(layer, *args).probes for layer in (scale_rows(), scale_rows(rule)))
    assert failed_probe(scale_rows(first_weight_for_all), *args) == "vmap"


def sum_rows_by(rule):
    class SumRows(torch.autograd.Function):
        @staticmethod
        def forward(x):
            return x.sum(0)

        @staticmethod
        def setup_context(*_):
            pass

    if rule:
        SumRows.vmap = staticmethod(rule)
    return SumRows.apply


def test_per_sample_gradients_are_tried():
    over_the_batch_too = sum_rows_by(lambda info, axes, x: (x.sum((0, 1)), None))
    with pytest.raises(gp.GradientError, match="per sample"):
        gp.check(scale_rows(sum_rows=over_the_batch_too), randn(3, 4), randn(4, seed=1))


def test_a_backward_pass_that_crashes_in_a_vmap_rule_fails():
    crashing = sum_rows_by(lambda info, axes, x: (x.sum(3), 0))
    assert failed_probe(scale_rows(sum_rows=crashing), randn(3, 4), randn(4, seed=1)) == "vmap"


def refuse(*_):
    raise ValueError("a batch is not supported")


@pytest.mark.parametrize(
    "sum_rows",
    [
        sum_rows_by(None),
        sum_rows_by(refuse),
        lambda x: torch.from_numpy(x.detach().numpy().sum(0)),
        lambda x: torch.zeros(4, dtype=x.dtype).add_(x.sum(0)),
        lambda x: x.sum(0) if x.isfinite().all() else x[0],
    ],
)
def test_a_backward_pass_without_support_for_vmap_is_not_checked_there(sum_rows):
    assert "vmap" in gp.check(scale_rows(sum_rows=sum_rows), randn(3, 4), randn(4, seed=1)).not_checked


def test_the_vmap_rule_of_a_custom_op_is_tried():
    @torch.library.custom_op("gradproof_tests::centred", mutates_args=())
    def centred(x: torch.Tensor) -> torch.Tensor:
        return x - x.mean(0)

    centred.register_autograd(lambda ctx, dy: dy - dy.mean(0))
    assert gp.check(centred, randn(3, 4)).passed
    centred.register_vmap(lambda info, axes, x: (centred(x), axes[0]))
    assert failed_probe(centred, randn(3, 4)) == "vmap"


def autotuned(stage):
    """Its first call at a shape runs the kernel three times on one buffer."""
    tuned = set()

    def accumulate(name, value):
        runs = 1 if name != stage or value.shape in tuned else 3
        tuned.update([value.shape] * (name == stage))
        return runs * value

    return custom(
        lambda x, w: accumulate("forward", x @ w), lambda dy, x, w: (dy @ w.T, accumulate("backward", x.T @ dy))
    )


@pytest.mark.parametrize("stage", ["forward", "backward"])
def test_what_the_first_call_leaves_behind_fails(stage):
    assert failed_probe(autotuned(stage), *ARGS) == "first_call"
    layer, w = autotuned(stage), ARGS[1].clone().requires_grad_()
    assert failed_probe(lambda x: layer(x, w), ARGS[0]) == "first_call"


@pytest.mark.parametrize("stage", ["forward", "backward"])
def test_explore_finds_it_at_a_new_shape(stage):
    layer = autotuned(stage)
    layer(*(x.clone().requires_grad_() for x in ARGS)).sum().backward()
    with pytest.raises(gp.GradientError, match="first call"):
        gp.explore(layer, *ARGS, shapes="N H, H K")


@pytest.mark.parametrize(
    ("layer", "dtype"),
    [(torch.linalg.eigvalsh, F32), (torch.linalg.eigvalsh, torch.complex128), (torch.linalg.cholesky, F64)],
)
def test_a_symmetric_matrix_of_which_one_triangle_is_read(layer, dtype):
    a = torch.randn(4, 4, dtype=dtype, generator=torch.Generator().manual_seed(0))
    a = a @ a.mH + torch.eye(4)
    assert "the truth is the symmetrised gradient" in str(gp.check(layer, a))
    held = torch.nn.Parameter(a + a.mH)
    assert [verdict(lambda k=k: scaled(layer, k)(held)) for k in (1, 2)] == ["pass", "fail"]
    assert verdict(scaled(layer, 2), a) == "fail"
    assert verdict(layer, a + torch.ones(4, 4).triu(1)) == "fail"


def test_a_symmetric_example_excuses_nothing_else():
    a = torch.ones(3, 3, dtype=F64)
    symmetrising = custom(torch.tril, lambda dy, x: (dy.tril() + dy.tril().T) / 2)
    assert verdict(symmetrising, torch.eye(3)) == "inconclusive"
    assert not result_of(torch.tril, a).notes
    assert verdict(custom(torch.tril, lambda dy, x: dy.tril().T), a) == "fail"
    assert verdict(custom(F.silu, lambda dy, x: torch.ops.aten.silu_backward((dy + dy.T) / 2, x)), a) == "fail"


@pytest.mark.parametrize(
    ("error", "is_refusal"),
    [
        (NotImplementedError(), True),
        (ValueError("frozen weights are not supported"), True),
        (RuntimeError("this kernel requires both gradients"), True),
        (ValueError("internal error: 1 saved tensors, not 2"), False),
        (AssertionError(), False),
        (ValueError("Expected a dense tensor"), True),
    ],
)
def test_only_a_clear_refusal_leaves_a_probe_not_checked(error, is_refusal):
    def backward(dy, x, w):
        if not w.requires_grad:
            raise error
        return dy * w, dy * x

    result = result_of(custom(torch.mul, backward), randn(3), randn(3, seed=1))
    assert (result.passed, "partial_grads" in result.not_checked) == (is_refusal, is_refusal)


def test_a_slip_that_python_calls_unsupported_is_a_crash():
    layer = custom(torch.mul, lambda dy, x, w: (dy * w, dy * (x if x.requires_grad else None)))
    assert verdict(layer, randn(3), randn(3)) == "fail"


def test_a_layer_that_frees_its_argument_is_refused():
    def forward(x):
        y = 2 * x
        x.untyped_storage().resize_(0)
        return y

    with pytest.raises(gp.UsageError, match="frees the memory"):
        gp.check(custom(forward, lambda dy, x: 2 * dy), randn(3))


def test_a_kernel_that_takes_float64_and_rounds_to_float32_is_no_staircase():
    def inside(function, x):
        with unseen():
            return function(x.float()).to(x.dtype)

    layer = custom(
        lambda x: inside(torch.sigmoid, x), lambda dy, x: dy * inside(lambda x: 0.25 / (x / 2).cosh() ** 2, x)
    )
    assert {verdict(layer, randn(3, 8, dtype=F32, seed=seed), seed=seed, probes=[]) for seed in range(20)} == {"pass"}
