"""Layers as training uses them: with state, with gradients that they accumulate themselves, and on several ranks."""

import copy
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import gradproof as gp
from tests.checking.layers import BF16, F32, F64, randn, scaled, verdict
from tests.corpus.verdicts import result_of


class Recompute(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, net):
        ctx.x, ctx.net = x.detach(), net
        return net(x)

    @staticmethod
    def backward(ctx, dy):
        x = ctx.x.detach().requires_grad_()
        with torch.enable_grad():
            ctx.net(x).backward(dy)
        return x.grad, None


class Block(nn.Module):
    def __init__(self, run, factor):
        super().__init__()
        self.weight, self.run, self.factor = nn.Parameter(randn(3, 3)), run, factor

    def forward(self, x):
        return self.run(x, lambda x: (x @ scaled(torch.clone, self.factor)(self.weight)).tanh())


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("run", [Recompute.apply, lambda x, net: checkpoint(net, x, use_reentrant=True)])
@pytest.mark.parametrize("dtype", [F64, F32, BF16], ids=str)
@pytest.mark.parametrize(("factor", "expected"), [(1, "pass"), (2, "fail")])
def test_a_reentrant_backward_pass_is_judged_by_what_it_leaves_in_grad(run, dtype, factor, expected):
    block, x = Block(run, factor).to(dtype), randn(5, 3, dtype=dtype).requires_grad_()
    block.weight.grad = torch.ones_like(block.weight)
    assert verdict(block, x) == verdict(lambda x: block(x), x) == verdict(block, x, wrt=["weight"]) == expected
    assert block.weight.grad.eq(1).all() and x.grad is None


def fused(store):
    class Fused(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, weight):
            ctx.save_for_backward(x)
            ctx.weight = weight
            return x @ weight

        @staticmethod
        def backward(ctx, dy):
            return dy @ ctx.weight.T, store(ctx.weight, ctx.saved_tensors[0].T @ dy)

    return Fused.apply


def add_to_main_grad(weight, dw):
    weight.main_grad += dw


def add_and_return_a_dummy(weight, dw):
    weight.main_grad += dw
    weight.grad_added_to_main_grad = True
    return torch.empty_like(weight)


def add_to_grad(weight, dw):
    weight.grad = dw if weight.grad is None else weight.grad + dw


def add_if_there_is_a_grad(weight, dw):
    return dw if weight.grad is None else add_to_grad(weight, dw)


def add_to_the_grad_that_must_be_there(weight, dw):
    if weight.requires_grad:
        weight.grad += dw


def overwrite_main_grad(weight, dw):
    weight.main_grad.copy_(dw)


def overwrite_grad(weight, dw):
    weight.grad = dw


def add_once(weight, dw):
    if not weight.grad_added_to_main_grad:
        add_and_return_a_dummy(weight, dw)


def overwrite_a_grad_that_is_there(weight, dw):
    return dw if weight.grad is None else overwrite_grad(weight, dw)


RIGHT = [add_to_main_grad, add_and_return_a_dummy, add_to_grad, add_if_there_is_a_grad]
RIGHT += [add_to_the_grad_that_must_be_there]
WRONG = [overwrite_main_grad, overwrite_grad, add_once, overwrite_a_grad_that_is_there]


@pytest.mark.parametrize("store", RIGHT + WRONG)
@pytest.mark.parametrize("is_passed", [True, False])
@pytest.mark.parametrize("dtype", [F32, BF16], ids=str)
def test_fused_accumulation_is_judged_over_two_micro_batches(store, is_passed, dtype):
    x, weight, layer = randn(5, 4, dtype=dtype), nn.Parameter(randn(4, 3, dtype=dtype)), fused(store)
    weight.grad, weight.main_grad, weight.grad_added_to_main_grad = torch.ones_like(weight), torch.ones(4, 3), False
    result = result_of(layer, x, weight) if is_passed else result_of(lambda x: layer(x, weight), x)
    assert (result.verdict, result.findings["weight"].probe) == (
        ("pass", None) if store in RIGHT else ("fail", "micro_batches")
    )
    assert weight.grad.eq(1).all() and weight.main_grad.eq(1).all() and not weight.grad_added_to_main_grad


class Tracker(nn.Module):
    def __init__(self):
        super().__init__()
        self.in_place, self.rebound, self.history = torch.zeros(4), torch.ones(4), []

    def forward(self, x):
        self.in_place.lerp_(x.detach().mean(0).float(), 0.1)
        self.history.append(x.detach())
        y, self.rebound = x.tanh() * self.rebound, self.rebound * 1.5
        return y


class Trainer:
    def __init__(self):
        self.norms, self.statistics = [nn.BatchNorm1d(4)], {"mean": torch.zeros(4), "var": torch.ones(4)}
        self.inner, self.last, self.calls = SimpleNamespace(tracker=Tracker()), None, []

    def step(self, x):
        self.calls.append(None)
        return self.normalise(self.inner.tracker(self.norms[0](x)))

    def normalise(self, x):
        self.last = x.detach()
        return F.batch_norm(x, self.statistics["mean"], self.statistics["var"], training=True)


def test_all_that_the_layer_touches_is_put_back():
    trainer = Trainer()
    before = copy.deepcopy(trainer)
    gp.check(trainer.step, randn(8, 4, dtype=F32))

    def state(each):
        tracker = each.inner.tracker
        return each.norms[0].state_dict(), each.statistics, tracker.in_place, tracker.rebound

    torch.testing.assert_close(state(trainer), state(before), rtol=0, atol=0)
    assert trainer.last is None and not trainer.inner.tracker.history and trainer.norms[0].weight.grad is None
    assert trainer.calls  # What is only noted stays.


class Shelf:
    def __init__(self, *held):
        self.held = held

    def __getitem__(self, position):
        return self.held[position]


def test_state_is_found_behind_methods_and_computed_names_and_in_caches():
    shelf, named, cache, totals = Shelf(nn.BatchNorm1d(3)), SimpleNamespace(n0=nn.BatchNorm1d(3)), [], {"mean": 0.0}

    def layer(x, k):
        cache.append(getattr(named, f"n{k}")(shelf[k](x)))
        totals["mean"] += x.detach().mean()
        return torch.cat(cache)

    gp.check(layer, randn(4, 3, dtype=F32), 0)
    assert (shelf[0].num_batches_tracked, named.n0.num_batches_tracked, cache, totals) == (0, 0, [], {"mean": 0.0})


def test_an_optimiser_in_a_hook_takes_no_step():
    block = Block(lambda x, net: net(checkpoint(net, x, use_reentrant=True)), 1)
    optimiser = torch.optim.Adam(block.parameters())
    block.weight.register_post_accumulate_grad_hook(lambda _: optimiser.step())
    gp.check(block, randn(5, 3))
    assert not optimiser.state
    block(randn(5, 3)).sum().backward()
    assert optimiser.state


RANKS = """
import sys, torch, torch.distributed as dist, gradproof as gp
from torch.distributed._functional_collectives import all_reduce
from torch.testing._internal.distributed.fake_pg import FakeStore
from tests.checking.layers import custom

dist.init_process_group("fake", rank=0, world_size=2, store=FakeStore())
alone, x = dist.new_group([0]), torch.randn(3)

def summed(x, group=None):
    dist.all_reduce(x := x.clone(), group=group)
    return x

gp.check(custom(lambda x: summed(x, alone), lambda dy, x: dy), x)
functional = custom(lambda x: all_reduce(x, "sum", dist.group.WORLD) + 0, lambda dy, x: dy)
for layer in (custom(summed, lambda dy, x: dy), custom(torch.clone, lambda dy, x: summed(dy)), functional):
    for checker in (gp.check, gp.explore):
        try:
            sys.exit(str(checker(layer, x)))
        except gp.UsageError as error:
            assert "on more than one rank" in str(error) and "gp.sharded" in str(error), error
"""


def test_a_collective_on_several_ranks_is_refused_before_it_starts():
    subprocess.run([sys.executable, "-c", RANKS], check=True)
