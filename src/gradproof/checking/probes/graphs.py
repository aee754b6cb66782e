"""Other graphs than the usual: used twice, with frozen inputs, or beside another."""

from contextlib import suppress

import torch

from gradproof.checking import messages
from gradproof.checking.layers.base import LayerError
from gradproof.checking.layers.pytorch.running.passes import Pass
from gradproof.checking.layers.pytorch.running.training import leaves_among
from gradproof.checking.layers.replicas import habits_of
from gradproof.checking.numerics import policy
from gradproof.checking.numerics.tensors import identical
from gradproof.checking.probes.base import Baseline, Failures


def backward_twice(plain: Baseline) -> Failures:
    """Saved tensors that the first backward pass consumes."""
    if isinstance(plain.start.second, LayerError):
        raise plain.start.second
    assert plain.start.second is not None
    if not plain.call.reusable:
        yield from plain.same_gradients("in a second backward pass", plain.start.second)


def partial_grads(plain: Baseline) -> Failures:
    """Gradients that go wrong when other inputs are frozen."""
    everything = list(range(len(plain.gradients)))
    # Reentrant code is reached only through its arguments, so it gives its weights nothing once those are frozen.
    weights = {k for k in everything if plain.call.variables[k].captured} if _is_reentrant(plain) else set()
    if reentered := {id(x) for each in habits_of(plain.start.hand_written) for x in each.reentered}:
        weights |= {k for k, slot in enumerate(plain.call.varied) if id(plain.start.run.fed[slot]) in reentered}
    for kept in plain.some(everything):
        frozen = [k for k in everything if k not in kept]
        run = plain.call.forward(frozen=frozen)
        when = f"with {', '.join(plain.call.variables[k].name for k in frozen[: policy.MOST_SUBSETS])} frozen"
        yield from plain.same_pass(when, run, [*frozen, *weights])


def _is_reentrant(plain: Baseline) -> bool:
    run, accumulated = plain.start.run, plain.start.accumulated
    in_graph = set(map(id, leaves_among(run.nodes))) if accumulated else set()
    return plain.call.as_step or any(id(run.leaves[k]) not in in_graph for k in accumulated)


def micro_batches(plain: Baseline) -> Failures:
    """A backward pass that adds to `.grad` or `main_grad` itself, but not on top of what is there."""
    call = plain.call
    has_weights = any(slot.captured or isinstance(slot.tensor, torch.nn.Parameter) for slot in call.variables)
    adds_on_ranks = any(each.adds_itself for each in habits_of(plain.start.hand_written))
    if not (plain.start.accumulated or adds_on_ranks or (has_weights and plain.start.hand_written)):
        return
    # The two add up to the plain cotangent.
    first, second = ([v if v is None else v * share for v in plain.cotangents] for share in (-1, 2))
    run = call.forward()
    run.backward(first, micro_batch=0)
    sources = dict(enumerate(call.given)) | dict(zip(call.varied, run.leaves, strict=True))
    is_spent = [
        x._version != version and not slot.captured
        for x, version, slot in zip(run.fed, run.versions, call.slots, strict=True)
    ]
    run = call.run(
        run.leaves, [sources[k].clone() if is_spent[k] else x for k, x in enumerate(run.fed)], follow_on=True
    )
    if all(map(identical, run.outputs, plain.outputs)):
        yield from plain.same_gradients("summed over two micro-batches", run.backward(second, micro_batch=1))
    else:
        plain.not_checked["micro_batches"] = "a second call gives other outputs"


def interleaved_calls(plain: Baseline) -> Failures:
    """State or buffers that calls share, or that outlive an update of the weights."""
    call = plain.call
    run = call.forward()
    other = _other_pass(plain)
    yield from plain.same_pass("with a second call between forward and backward", run)
    if other and _run_backward(plain, other):
        yield from plain.same_gradients("after the backward pass of a second call", plain.last)
    has_weights = any(slot.captured for slot in call.variables)
    yield from _after_update(plain, None if has_weights else other)
    yield from _with_new_weights(plain)


def _run_backward(plain: Baseline, run: Pass) -> bool:
    """Finish a pass at other values. It is not judged, so it may fail."""
    if [y.shape for y in run.outputs] != [y.shape for y in plain.outputs]:
        return False
    try:
        run.backward(plain.cotangents)
    except LayerError:
        return False
    return True


def _other_pass(plain: Baseline) -> Pass | None:
    """A pass with the same weights and other inputs: the given ones shuffled, or failing that, only scaled."""
    call = plain.call
    for shift in (1, 0):
        pairs = zip(call.variables, call.point, strict=True)
        point = [x if slot.captured else x.roll(shift).mul_(policy.OTHER_VALUES) for slot, x in pairs]
        try:
            return call.forward(point, draw=1, follow_on=True)
        except LayerError:
            continue
    plain.not_checked["interleaved_calls"] = "the layer refuses other values than the given ones"
    return None


def _after_update(plain: Baseline, before: Pass | None) -> Failures:
    """After a pass at other values, update its tensors in place to the given ones, as an optimiser would."""
    call = plain.call
    if before is None:
        try:
            before = call.forward([x * policy.OTHER_VALUES for x in call.point])
        except LayerError:
            return
        _run_backward(plain, before)
    if [x._version for x in before.fed] != before.versions:
        return  # The layer works in place, so its arguments are not weights.
    with torch.no_grad():
        for fed, given in zip(before.fed, call.given, strict=True):
            fed.copy_(given)
    yield from plain.same_pass("after an update in place", call.run(before.leaves, before.fed))


def _with_new_weights(plain: Baseline) -> Failures:
    """A cache that is filled once and never again agrees with itself, so only the truth can show that it is stale."""
    call = plain.call
    if not any(slot.captured for slot in call.variables) or all(
        type(module).__module__.startswith("torch.nn.") for module in call.state.modules
    ):
        return
    point = [
        x * policy.OTHER_VALUES if slot.captured else x for slot, x in zip(call.variables, call.point, strict=True)
    ]
    with suppress(LayerError):
        for found in plain.judge(call.at(point), range(len(point))).values():
            if found.failed:
                yield messages.prefixed(
                    found, f"after the parameters are updated to {policy.OTHER_VALUES} of their values"
                )
