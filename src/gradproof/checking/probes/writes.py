"""Writes to tensors that belong to the caller."""

import torch

from gradproof.checking import messages
from gradproof.checking.layers.pytorch.running.passes import Pass
from gradproof.checking.numerics.tensors import as_real, identical
from gradproof.checking.probes.base import Baseline, Failures


def mutation(plain: Baseline) -> Failures:
    """Undeclared writes. Values are compared, because kernels skip the version counter."""
    if not plain.start.writes:
        return
    call = plain.call
    call.takes_leaves = False  # A declared write shows in the node of our copy.
    run = call.forward()
    after_forward = [x.detach().clone() for x in run.fed]
    run.backward(plain.cotangents)
    for position, (slot, given, after) in enumerate(zip(call.slots, call.given, after_forward, strict=True)):
        if given.layout != torch.strided:
            continue
        fed = run.fed[position]
        in_forward = not identical(after, given) and not _is_declared(plain, run, position)
        if in_forward or not identical(fed.detach(), after):
            yield messages.overwritten(slot.name, is_cotangent=False)
    for index, (sent, cotangent) in enumerate(zip(run.sent, plain.cotangents, strict=True)):
        if sent is not None and cotangent is not None and not identical(as_real(sent), cotangent):
            yield messages.overwritten(f"d{plain.subject.output_name(index)}", is_cotangent=True)


def _is_declared(plain: Baseline, run: Pass, position: int) -> bool:
    """Whether autograd was told of a write in the forward pass, or the tensor is only a running statistic."""
    fed, slot = run.fed[position], plain.call.slots[position]
    if slot.varies and not slot.captured:
        # A declared write puts its own node in place of that of our copy.
        return fed.grad_fn is not None and fed.grad_fn.name() not in (
            "CloneBackward0",
            "torch::autograd::CopyBackwards",
        )
    if fed._version != run.versions[position]:
        return True
    written = fed.detach()
    again = plain.call.forward(arrange=lambda k, x: written.clone() if k == position else x.clone())
    return not slot.varies and fed.is_floating_point() and all(map(identical, again.outputs, plain.outputs))
