"""The layer under `torch.vmap`, where it has a rule for that. The plain call is then one sample of a batch."""

import traceback
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch

from gradproof.checking.layers.base import LayerError
from gradproof.checking.layers.pytorch.catching.ops import op_of
from gradproof.checking.layers.pytorch.running.call import Call
from gradproof.checking.layers.pytorch.running.refusals import is_refusal
from gradproof.checking.layers.pytorch.values.nests import tensors_in
from gradproof.checking.numerics import policy
from gradproof.checking.numerics.tensors import Tensors, all_finite, as_native, as_real, is_inexact
from gradproof.checking.probes.base import Baseline, Failures

RUNS_A_RULE = "custom_function_call_vmap_helper"
"""The function of torch that unwraps the batch and calls a hand-written rule."""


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
