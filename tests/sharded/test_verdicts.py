"""The layers of examples/sharded, and faults on one rank. benchmarks/sharded.py has the whole matrix."""

import itertools
import json
from dataclasses import replace
from functools import partial

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn, randn
from torch.distributed.tensor import Partial, Replicate, Shard, init_device_mesh
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.utils.checkpoint import checkpoint

import gradproof as gp
from benchmarks import gpu, sharded
from benchmarks.sharded import checked
from examples.sharded.collectives import enter, leave, paired, summed
from examples.sharded.layers import FAMILIES, column_parallel, rms_norm

COLUMNS = {"inputs": [Replicate(), Shard(0)], "outputs": Shard(1)}
ROWS = {"inputs": Shard(0), "outputs": Shard(0)}
WHOLE = {"inputs": Replicate(), "outputs": Replicate()}
WEIGHT = randn(3)


def last():
    return dist.get_rank() == dist.get_world_size() - 1


def failure(whole, *args, **options):
    with pytest.raises(gp.GradientError) as caught:
        gp.check(whole, *args, **options)
    return str(caught.value)


@pytest.mark.parametrize(("name", "ranks"), list(zip(FAMILIES, itertools.cycle((3, 2)))))
def test_each_twin_passes_and_each_fault_fails(name, ranks):
    family = FAMILIES[name]
    args, places = family.args(torch.float32), {"inputs": family.inputs, "outputs": family.outputs}
    with gp.sharded(family.right, ranks=ranks, **places) as whole:
        assert gp.check(whole, *args, probes=["grad_output_layout"]).passed
    for bug, layer in family.bugs.items():
        with gp.sharded(layer, **places) as whole:
            result = checked(whole, args, family.plain)
        assert result.verdict == "fail", bug
        assert bug != "a mean in place of a sum" or "2x too small (there are 2 ranks)" in str(result)


def test_the_step_of_make_gpu_on_gloo(tmp_path, monkeypatch):
    family = FAMILIES["row-parallel linear"]
    bugs = {"no all-reduce": family.bugs["no all-reduce"]}
    monkeypatch.setattr(sharded, "FAMILIES", {"row": replace(family, bugs=bugs)})
    monkeypatch.setattr(gpu, "RANKS", (2,))
    monkeypatch.setattr(gpu, "DTYPES", (torch.float32,))
    assert gpu.main(["sharded", "--device", "cpu", "--out", str(tmp_path)]) == 0
    step = json.loads((tmp_path / "run.json").read_text())["steps"]["sharded"]
    assert step["verdicts"] == {"twin: pass": 2, "fault: fail": 2}


def test_four_ranks_with_an_empty_shard_against_a_formula():
    with gp.sharded(
        lambda x, w: rms_norm(x, enter(w)), ranks=4, inputs=[Shard(0), Replicate()], outputs=Shard(0)
    ) as whole:
        formula = gp.derive("rmsnorm", eps=1e-5)
        result = gp.check(whole, randn(5, 4), randn(4), against=formula)
    assert not result.not_checked
    assert {"input_layout", "unwritten_memory", "large_offsets", "autocast"} <= set(result.probes)


def test_a_row_that_is_wrong_on_one_rank_names_it():
    def layer(x, w, factor):
        def backward(dy):
            (dx := summed(dy))[2] *= factor if last() else 1
            return dx

        return column_parallel(x, w, paired(torch.clone, backward))

    x, w = randn(16, 16).bfloat16(), randn(16, 16).bfloat16()
    with gp.sharded(layer, ranks=3, **COLUMNS) as whole:
        assert gp.check(whole, x, w, 1, probes=[]).passed
        for factor in (0, 2):
            assert "rank 2 disagrees with rank 0 on dx" in failure(whole, x, w, factor)


def test_a_wrong_row_in_one_shard_fails_without_a_reference():
    def backward(dy):
        return dy * torch.tensor([[1], [2 if last() else 1]])

    with gp.sharded(lambda x: paired(torch.clone, backward)(x).tanh(), **ROWS) as whole:
        assert "dx[3, " in failure(whole, randn(4, 3).bfloat16())


def test_ranks_may_differ_by_rounding_but_each_is_judged():
    def layer(x, w):
        def backward(dy):
            parts = [dy.new_empty(dy.shape) for _ in range(3)]
            dist.all_gather(parts, dy.contiguous())
            return sum(parts[dist.get_rank() :] + parts[: dist.get_rank()])

        return column_parallel(x, w, paired(torch.clone, backward))

    with gp.sharded(layer, ranks=3, **COLUMNS) as whole:
        assert gp.check(whole, randn(4, 5).bfloat16(), randn(6, 5).bfloat16(), against=F.linear, probes=[]).passed
    only_strided = paired(torch.clone, lambda dy: dy * (2 if last() and not dy.is_contiguous() else 1))
    with gp.sharded(only_strided, **WHOLE) as whole:
        assert "on rank 1: with a transposed cotangent" in failure(whole, randn(3, 4), probes=["grad_output_layout"])


def test_outputs_that_differ_by_rank():
    def layer(x, integers):
        return (x.tanh(), x.argmax() + last()) if integers else x.tanh() + 1e-4 * last()

    with gp.sharded(layer, **WHOLE) as whole:
        assert "rank 1 disagrees with rank 0 on y " in failure(whole, randn(4), False)
        assert "rank 1 has other integers" in failure(whole, randn(4), True)


@pytest.mark.parametrize(("grad", "verdict"), [(Partial(), "pass"), (Partial("avg"), "fail")])
def test_a_gradient_that_the_trainer_reduces(grad, verdict):
    with gp.sharded(rms_norm, inputs=[Shard(0), Replicate()], outputs=Shard(0), grads=[None, grad]) as whole:
        assert checked(whole, [randn(5, 4), randn(4)], rms_norm).verdict == verdict


def test_summands_are_exact_and_in_no_proportion():
    with gp.sharded(
        lambda x, early: leave(x.relu()) if early else leave(x).relu(), ranks=3, inputs=Partial(), outputs=Replicate()
    ) as whole:
        for dtype in (torch.float16, torch.bfloat16, torch.float64):
            x = torch.cat([randn(500) * 100 ** randn(500).clamp(-2, 2), torch.tensor([0, 1, torch.inf])]).to(dtype)
            assert torch.equal(whole(x, False), x.relu())
        assert "disagree" in failure(whole, randn(8).abs(), True)


def test_hooks_and_main_grad_count():
    def layer(x, w, how):
        if how == "hook":
            w.register_post_accumulate_grad_hook(lambda w: dist.all_reduce(w.grad))
            return x * w

        def backward(dw):
            (w.main_grad.add_ if how == "added" else w.main_grad.copy_)(summed(dw))
            w.grad_added_to_main_grad = True
            return torch.full_like(dw, 7)

        return x * paired(torch.clone, backward)(w)

    x, w = randn(5, 3), nn.Parameter(randn(3))
    with gp.sharded(layer, inputs=[Shard(0), Replicate()], outputs=Shard(0)) as whole:
        assert gp.check(whole, x, w, "hook", against=lambda x, w: x * w, probes=["micro_batches"]).passed
        w.main_grad = torch.zeros(3)
        assert gp.check(whole, x, w, "added", probes=["micro_batches", "backward_twice"]).passed
        assert "under the micro_batches probe" in failure(whole, x, w, "copied")
    assert not w.main_grad.any()


def test_a_module_that_is_built_on_each_rank():
    def build():
        module = nn.Linear(4, 3)
        module.bias.register_hook(summed)
        module.register_forward_pre_hook(lambda _, args: enter(args[0]))
        return module

    def plain(x, weight, bias):
        return F.linear(x, weight, bias.repeat(2))

    with gp.sharded(build=build, inputs=[Replicate(), Shard(0), Replicate()], outputs=Shard(1)) as whole:
        assert list(gp.check(whole, randn(2, 4), randn(6, 4), randn(3), against=plain).shapes) == [
            "input",
            "weight",
            "bias",
        ]
        with pytest.raises(gp.UsageError, match=r"rank 1 has weight\[3, 4\], but its part .* is \[2, 4\]"):
            gp.check(whole, randn(2, 4), randn(5, 4), randn(3))


def test_a_module_with_dtensor_parameters():
    def build():
        mlp = nn.Sequential(nn.Linear(3, 6), nn.Tanh(), nn.Linear(6, 3))
        return parallelize_module(mlp, init_device_mesh("cpu", (2,)), {"0": ColwiseParallel(), "2": RowwiseParallel()})

    inputs = [Replicate(), Shard(0), Shard(0), Shard(1), Replicate()]
    with gp.sharded(build=build, inputs=inputs, outputs=Replicate()) as whole:
        result = gp.check(whole, randn(2, 3), randn(6, 3), randn(6), randn(3, 6), randn(3), probes=[])
    assert len(result.findings) == 5 and result.truth == "finite differences in float64"


def test_a_hook_on_the_accumulator_outlasts_a_check():
    def build():
        module = nn.Linear(3, 2, bias=False)
        module.node = torch.autograd.graph.get_gradient_edge(module.weight).node
        module.node.register_hook(lambda *_: dist.all_reduce(module.weight.grad))
        return module

    with gp.sharded(build=build, inputs=[Shard(0), Replicate()], outputs=Shard(0)) as whole:
        with pytest.raises(gp.UsageError, match="it must be float32"):
            gp.check(whole, randn(4, 3).double(), randn(2, 3).double())
        assert gp.check(whole, randn(4, 3), randn(2, 3), probes=[]).passed


def test_reentrant_checkpoints_and_a_gradient_that_is_sent_in_bfloat16():
    narrowly = paired(torch.clone, lambda dy: summed(dy.bfloat16()).to(dy.dtype))

    def layer(x, w):
        return checkpoint(lambda x: column_parallel(x, w, narrowly), x, use_reentrant=True)

    with gp.sharded(layer, **COLUMNS) as whole:
        result = gp.check(whole, randn(4, 3), randn(5, 3), against=F.linear, probes=["partial_grads"])
    assert result.precision == "bfloat16" and result.findings["w"].resolution < 1e-5


def past_the_end(dy):
    beyond = dy.storage_offset() + dy.numel()
    has_more = dy.is_contiguous() and beyond < dy.untyped_storage().nbytes() // dy.itemsize
    return dy + 0 * dy.as_strided((), (), beyond) if has_more and last() else dy


PROBED = {
    "mutation": paired(torch.clone, lambda dy: dy.mul_(2) / 2 if last() else dy),
    "input_layout": paired(lambda x: x.as_strided(x.shape, (x.shape[1], 1)).clone(), torch.clone),
    "out_of_bounds": paired(torch.clone, past_the_end),
    "unwritten_memory": paired(torch.clone, lambda dy: dy + torch.empty_like(dy).isnan().all() * last()),
    "autocast": lambda x: paired(torch.clone, partial(torch.mul, 1 + torch.is_autocast_enabled("cpu")))(x),
}


@pytest.mark.parametrize("probe", PROBED)
def test_probes_act_on_the_ranks(probe):
    with gp.sharded(PROBED[probe], **ROWS) as whole:
        assert f"under the {probe} probe" in failure(whole, randn(4, 3), against=torch.clone, probes=[probe])


def finish(how, work, dx):
    if how == "barrier":
        dist.barrier()
    elif how == "future":
        return work.get_future().wait()[0]
    elif how == "divided early":
        dx.div_(2), work.wait(), dx.mul_(2)
    elif how == "read early on one rank" and last():
        dx = dx.clone()
    elif how == "polled":
        while not work.is_completed():
            pass
    if how.startswith(("read", "waited")):
        work.wait()
    return dx


@pytest.mark.parametrize(
    ("how", "message"),
    [
        *[(how, "PASS") for how in ("waited", "polled", "barrier", "future")],
        ("read early on one rank", "on rank 1: when an asynchronous collective delivers only at its wait()"),
        ("forgotten", "dx is wrong under the async_collectives probe"),
        ("divided early", "is written to before its wait()"),
    ],
)
def test_an_asynchronous_all_reduce_that_is_always_done_in_time(how, message):
    def backward(dy):
        work = dist.all_reduce(dx := dy.clone(memory_format=torch.contiguous_format), async_op=True)
        getattr(work, "_work", work).wait()  # The race is won, though not by the layer's own doing.
        return finish(how, work, dx)

    with gp.sharded(partial(column_parallel, enter=paired(torch.clone, backward)), **COLUMNS) as whole:
        assert message in str(checked(whole, [randn(2, 3), randn(4, 3)], F.linear, probes=["async_collectives"]))


def test_a_backward_pass_that_sets_the_grad_of_its_weight():
    def layer(x, w, adds):
        def backward(dw):
            w.grad = summed(dw) + (w.grad if adds and w.grad is not None else 0)

        return x * paired(torch.clone, backward)(w)

    x, w = randn(5, 3), nn.Parameter(randn(3))
    with gp.sharded(layer, inputs=[Shard(0), Replicate()], outputs=Shard(0)) as whole:
        assert gp.check(whole, x, w, True, probes=["micro_batches"]).passed
        assert "under the micro_batches probe" in failure(whole, x, w, False, probes=["micro_batches"])


def test_writes_to_an_argument():
    def in_place(x):
        dist.all_reduce(x.data)
        return x.clone()

    with gp.sharded(paired(in_place, torch.clone), inputs=Partial(), outputs=Replicate()) as whole:
        assert "x is overwritten" in failure(whole, randn(4), against=torch.clone)
    with gp.sharded(lambda x: x.tanh_(), **ROWS) as whole:
        assert gp.check(whole, randn(4), probes=["mutation"]).passed


def test_nested_values_random_numbers_and_what_a_test_defines():
    def layer(batch, *, p):
        return {"kept": F.dropout(batch["x"] * WEIGHT, p), "none": None, "count": leave(batch["x"].new_ones(()))}

    with gp.sharded(layer, **WHOLE) as whole:
        x, state = randn(8, 3), torch.get_rng_state()
        found = whole({"x": x}, p=0.0)
        assert torch.equal(found["kept"], x * WEIGHT) and found["none"] is None and found["count"] == 2
        assert torch.equal(state, torch.get_rng_state())
        assert not torch.equal(whole({"x": x}, p=0.5)["kept"], whole({"x": x}, p=0.5)["kept"])
        assert gp.check(whole, {"x": x}, kwargs={"p": 0.5}, probes=[]).passed


def test_a_weight_that_is_not_passed_is_listed():
    weight = nn.Parameter(randn(3))
    with gp.sharded(lambda x: x * weight, **ROWS) as whole:
        assert "the gradient of a tensor[3]" in gp.check(whole, randn(4, 3), probes=[]).not_checked


def test_explore_finds_what_only_uneven_shards_show():
    def layer(x, refuses):
        rows = summed(torch.tensor(len(x)))
        assert not refuses or rows % 2 == 0, "the rows must divide evenly"
        return paired(lambda x: summed(x.sum(0)) / rows, lambda dy: dy.expand_as(x) / (2 * len(x)))(x)

    options = {"shapes": "N H", "against": lambda x: x.mean(0), "probes": [], "max_examples": 16}
    with gp.sharded(layer, inputs=Shard(0), outputs=Replicate()) as whole:
        with pytest.raises(gp.GradientError) as caught:
            gp.explore(lambda x: whole(x, False), randn(8, 2), sizes={"N": [8, 7], "H": 2}, **options)
        assert caught.value.result.sizes["N"] == 7
        assert gp.explore(lambda x: whole(x, True), randn(8, 2), sizes={"N": [8, 7], "H": 2}, **options).draws[
            "refused"
        ]
