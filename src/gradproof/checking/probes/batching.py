"""The layer under `torch.vmap`, or its backward pass alone. The plain call is then one sample of a batch."""

import re
import traceback
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch._vmap_internals import _vmap

from gradproof.checking.evidence import Reading
from gradproof.checking.layers.base import LayerError
from gradproof.checking.layers.pytorch.catching.ops import op_of
from gradproof.checking.layers.pytorch.running.call import Call
from gradproof.checking.layers.pytorch.running.refusals import is_refusal
from gradproof.checking.layers.pytorch.values.nests import tensors_in
from gradproof.checking.messages import Wording
from gradproof.checking.numerics import policy
from gradproof.checking.numerics.tensors import Tensors, all_finite, as_native, as_real, is_inexact, narrow
from gradproof.checking.probes.base import Baseline, Failures

RUNS_A_RULE = "custom_function_call_vmap_helper"
"""The function of torch that unwraps the batch and calls a hand-written rule."""
NO_RULE = re.compile("^(Batching rule not implemented|vmap: )")
DENSE_ONLY = "batched=True is for PyTorch layers with dense arguments and dense outputs that require grad"
FACTORS = (2, -1, 1)
"""A batch of seeds is the plain one times these, which round nothing."""


def vmap(plain: Baseline) -> Failures:
    """A rule that assumes where the batch is or what has one, and a backward pass that mixes the samples."""
    call = plain.call
    passed = [k for k in call.varied if not call.slots[k].captured]
    if not passed or not any(map(_has_rule, plain.start.hand_written)):
        return
    # Beside a batch, the others are shared, as weights are.
    batches = [(passed, 0), (passed, -1), *(([k], 0) for k in passed[: policy.MOST_SUBSETS] if len(passed) > 1)]
    for batched, axis in batches:
        names = ", ".join(call.slots[k].name for k in batched[: policy.MOST_SUBSETS])
        when = f"under vmap over the {'last' if axis else 'first'} axis of {names}"
        run = None
        try:
            run = call.with_function(partial(_as_sample, call, batched, axis)).forward()
            yield from plain.same_pass(when, run)
            if not axis:
                yield from _per_sample(plain, passed, batched, f"per sample, {when}")
        except LayerError as error:
            # A forward pass that raises has told its caller; it has not given a wrong gradient.
            if run and _is_crash(error.error):
                raise LayerError("backward", error.error) from error.error
            plain.not_checked["vmap"] = f"{when}, the {error}"
    if not _adds_up_itself(plain) and _takes_a_batch(plain):
        yield from _under_functorch(plain, "vmap")


def batched_gradients(plain: Baseline, with_tangents: bool) -> list[Reading]:
    """A reading for each gradient, for a batch of cotangents through one graph. Then the same for forward mode."""
    if _adds_up_itself(plain):
        plain.not_checked["batched gradients"] = "the backward pass adds to `.grad` or `main_grad` itself"
        return []
    if plain.call.bridge or not _takes_a_batch(plain):
        plain.not_checked["batched gradients"] = DENSE_ONLY
        return []
    try:
        failures = list(_cotangent_batch(plain, _vmap, "with is_grads_batched=True"))
        failures = failures or list(_under_functorch(plain, "batched gradients under torch.vmap"))
        failures = failures or list(_tangent_batch(plain) if with_tangents else ())
    except LayerError as error:
        if NO_RULE.search(str(error.error)):  # torch refuses an operator, but the layer was to take the batch.
            vars(error.error)["is_refusal"] = False
        raise
    passes = [Wording(plain.subject, "gradient", k).passed() for k in range(len(plain.gradients))]
    return [*passes, *(replace(each, evidence=None) for each in reversed(failures))]


def _adds_up_itself(plain: Baseline) -> bool:
    return plain.call.as_step or bool(plain.start.accumulated)


def _takes_a_batch(plain: Baseline) -> bool:
    run = plain.start.run
    is_dense = all(x.layout == torch.strided for x in (*run.native, *run.fed))
    return is_dense and not plain.call.sparse and any(y.requires_grad for y in run.native)


def _under_functorch(plain: Baseline, key: str) -> Failures:
    """As `jacrev` does it. Unlike torch's older vmap, it calls the rules of the ops in the backward pass."""
    when = "under vmap over the cotangents alone"
    try:
        yield from _cotangent_batch(plain, torch.vmap, when)
    except LayerError as error:
        if _is_crash(error.error):
            raise
        plain.not_checked.setdefault(key, f"{when}, the {error}")


def _cotangent_batch(plain: Baseline, mapping: Callable[..., Any], when: str) -> Failures:
    run = plain.call.forward()
    used = [k for k, v in enumerate(plain.cotangents) if v is not None and run.native[k].requires_grad]
    seeds = [as_native(v, run.native[k]) for k, v in enumerate(plain.cotangents) if v is not None and k in used]

    def backward(*sent: torch.Tensor) -> tuple[torch.Tensor, ...]:
        return torch.autograd.grad([run.native[k] for k in used], run.leaves, sent, materialize_grads=True)

    for found in _samples(mapping(backward), seeds, "backward"):
        yield from plain.same_gradients(when, found)


def _tangent_batch(plain: Baseline) -> Failures:
    call = plain.call
    tangents = [narrow(plain.subject.draws.signed(x), x) for x in call.point]
    expected = [t.clone() for t in call.tangents(None, tangents)]
    for found in _samples(_vmap(lambda *sent: tuple(call.tangents(None, sent))), tangents, "forward mode"):
        failures = plain.same("with a batch of tangents", "tangent", found, expected, tangents)
        yield from (each.renamed("jvp", "jvp") for each in failures)


def _samples(mapped: Callable[..., Any], seeds: Tensors, stage: str) -> list[Tensors]:
    """What it gives for each sample of a batch, divided by that sample's factor."""
    try:
        results = mapped(*(torch.stack([seed * factor for factor in FACTORS]) for seed in seeds))
    except Exception as error:
        cause = error.error if isinstance(error, LayerError) else error
        raise LayerError(f"batched {stage}", cause) from cause
    return [[as_real(x[k].detach()) / factor for x in results] for k, factor in enumerate(FACTORS)]


def _has_rule(node: Any) -> bool:
    kind = getattr(node, "_forward_cls", torch.autograd.Function)
    if kind.generate_vmap_rule or kind.vmap is not torch.autograd.Function.vmap:
        return True
    op = op_of(kind)
    return bool(op and op.definition is not kind and op.definition.has_kernel_for_dispatch_key("FuncTorchBatched"))


def _is_crash(error: Exception) -> bool:
    """Of code that was given plain tensors, as a rule is. What raises on batched ones only has no support for them."""
    frames = [frame.f_code for frame, _ in traceback.walk_tb(error.__traceback__)]
    transforms = [code.co_name for code in frames if "_functorch" in Path(code.co_filename).parts]
    return transforms[-1:] in ([], [RUNS_A_RULE]) and not is_refusal(error)


def _batch(tensors: Tensors, batched: Sequence[int], axis: int) -> tuple[Tensors, list[int | None]]:
    """The given values are the middle one of three samples."""
    stacked = [
        torch.stack([x.detach() * policy.OTHER_VALUES, x, x.detach() * policy.OTHER_VALUES**2], axis)
        if k in batched
        else x
        for k, x in enumerate(tensors)
    ]
    return stacked, [axis % x.ndim if k in batched else None for k, x in enumerate(stacked)]


def _as_sample(call: Call, batched: Sequence[int], axis: int, tensors: Tensors) -> Tensors:
    stacked, axes = _batch(tensors, batched, axis)
    outputs = torch.vmap(lambda fed: tensors_in(call.function(fed)), (axes,))(stacked)
    if not all(all_finite(as_real(y.detach())) for y in outputs if is_inexact(y)):  # It would reach what is shared.
        raise NotImplementedError("the other samples leave its domain")
    return [y[1] for y in outputs]


def _per_sample(plain: Baseline, passed: list[int], batched: Sequence[int], when: str) -> Failures:
    call, used = plain.call, [k for k, v in enumerate(plain.cotangents) if v is not None]
    seeds = [as_native(v, y) for v, y in zip(plain.cotangents, plain.start.run.native, strict=True) if v is not None]

    def gradients_of(fed: Tensors, sent: Tensors) -> Tensors:
        def forward(*varied: torch.Tensor) -> Tensors:
            given = dict(enumerate(fed)) | dict(zip(passed, varied, strict=True))
            outputs = list(filter(is_inexact, tensors_in(call.function(list(given.values())))))
            return [outputs[k] for k in used]

        return list(torch.func.vjp(forward, *(fed[k] for k in passed))[1](sent))

    def function(tensors: Tensors) -> Tensors:
        (stacked, axes), (sent, _) = _batch(tensors, batched, 0), _batch(seeds, range(len(seeds)), 0)
        return [g[1] for g in torch.vmap(gradients_of, (axes, 0))(stacked, sent)]

    found = dict(zip(passed, call.with_function(function).forward().native, strict=True))
    gradients = [
        as_real(found[slot].detach()) if slot in found else g
        for slot, g in zip(call.varied, plain.gradients, strict=True)
    ]
    if [g.shape for g in gradients] == [g.shape for g in plain.gradients]:
        yield from plain.same_gradients(when, gradients)
