"""The first pass through a PyTorch call, from which the verdict and the probes start."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch.autograd.function import BackwardCFunction

from gradproof.checking.layers.base import LayerError
from gradproof.checking.layers.pytorch.adapter import TorchLayer
from gradproof.checking.layers.pytorch.preparing.against import ReferenceCall
from gradproof.checking.layers.pytorch.running.call import Call
from gradproof.checking.layers.pytorch.running.passes import Pass
from gradproof.checking.layers.pytorch.running.refusals import require_memory
from gradproof.checking.layers.pytorch.running.training import is_hand_written
from gradproof.checking.numerics.tensors import Cotangents, Draws, Tensors, all_finite, as_real, identical
from gradproof.checking.options import Options
from gradproof.checking.subject import Claim, Subject
from gradproof.checking.truth.entries import Truth
from gradproof.errors import UsageError


@dataclass(frozen=True)
class Start:
    call: Call
    run: Pass
    subject: Subject
    claim: Claim
    second: Tensors | LayerError | None
    """What a second backward pass through the first graph gave, before any other call could disturb it."""
    writes: bool
    """Whether the pass was seen to change an argument or a cotangent."""
    accumulated: set[int]
    """The variables whose gradient it added to `.grad` or `main_grad` itself."""

    @cached_property
    def hand_written(self) -> list[Any]:
        """The nodes of the graph that are not torch's own."""
        return list(filter(is_hand_written, self.run.nodes))

    def detached(self, reference: ReferenceCall) -> list[int]:
        """The outputs that only the reference differentiates, unless an `autograd.Function` may have declared so."""
        nodes = [y.grad_fn for y in self.run.native]
        if all(self.subject.used) or any(
            isinstance(node, BackwardCFunction) and len(getattr(node, "_input_metadata", ())) > 1 for node in nodes
        ):
            return []
        return [k for k, y in enumerate(reference.graph().native) if y.requires_grad and not self.subject.used[k]]


def begin_as_needed(call: Call, begun: Callable[[], Start]) -> Start:
    """Begin, and see whether the layer needs a whole training step, or all its state put back for each pass."""
    try:
        start = begun()
    except LayerError as error:
        if error.stage == "forward" or not (found := _as_step(call, begun)):
            raise
        start = found
    if any(call.variables[k].captured for k in start.subject.missing) and not call.as_step:
        found = _as_step(call, begun)
        call.as_step = bool(found and found.subject.missing < start.subject.missing)
        start = found if found and call.as_step else start
    if call.state.snapshot and call.state.snapshot.has_changed():
        with suppress(LayerError):
            if all(map(identical, call.forward().outputs, start.subject.outputs)):
                return start
        call.state.rewinds_all = True
    return start


def _as_step(call: Call, begun: Callable[[], Start]) -> Start | None:
    call.as_step = True
    with suppress(LayerError):
        return begun()
    call.as_step = False
    return None


def begin(
    call: Call,
    options: Options,
    output_names: Sequence[str] = (),
    twice: bool = False,
    watch: bool = False,
    uses_all: bool = False,
) -> Start:
    """With `twice` and `watch`, the pass also gathers what two of the probes need."""
    call.takes_leaves = True
    run = call.forward()
    require_memory(call.name, run)
    call.takes_leaves = [x._version for x in run.fed] == run.versions
    outputs = [y.clone() for y in run.outputs]
    if any(y.element_size() < 2 for y in outputs):
        raise UsageError(f"{call.name} returns a float8 tensor; cast it wider in the layer")
    if not outputs:
        raise UsageError(f"{call.name} returned no floating tensor, so it has no gradient to check")
    # An output without a graph is declared constant, unless all are: then the gradient is missing.
    tracked = [y.requires_grad for y in run.native]
    used = tracked if any(tracked) and not uses_all else [True] * len(tracked)
    names = [slot.name for slot in call.variables]
    subject = Subject(TorchLayer(call), names, outputs, used, Draws(options.seed), options.approx, output_names)
    start = _backward(call, run, subject, twice, watch)
    if (scaled := subject.loss_scaled(start.claim)) is not subject:
        again = _backward(call, call.forward(), scaled, twice, watch)
        return again if all(map(all_finite, again.claim.gradients)) else start
    return start


def _backward(call: Call, run: Pass, subject: Subject, twice: bool, watch: bool) -> Start:
    cotangents = subject.cotangents()
    second: Tensors | LayerError | None = None
    try:
        gradients = run.backward(cotangents, retain=twice)
    except LayerError as error:
        if not twice:
            raise
        run, second = call.forward(), error  # Compiled code may refuse to keep its graph.
        gradients = run.backward(cotangents)
    gradients = [g.detach().clone() for g in gradients]
    subject.missing.update(run.missing)
    accumulated = run.accumulated
    run.list_strangers()
    writes = watch and _writes(call, run, cotangents)
    if twice and second is None:
        try:
            second = run.backward(cotangents)
        except LayerError as error:
            second = error
        else:
            call.reusable = all(map(identical, second, gradients))
            second = gradients if call.reusable else [g.clone() for g in second]
    return Start(call, run, subject, Claim(cotangents, gradients), second, writes, accumulated)


def _writes(call: Call, run: Pass, cotangents: Cotangents) -> bool:
    sent = [(as_real(a), b) for a, b in zip(run.sent, cotangents, strict=True) if a is not None]
    fed = [pair for pair in zip(run.fed, call.given, strict=True) if pair[1].layout == torch.strided]
    return not all(b is None or identical(a, b) for a, b in (*fed, *sent))


def reference_truth(start: Start, reference: ReferenceCall) -> Truth:
    """The reference as a truth, once it is seen to fit the call."""
    try:
        run = reference.graph()
    except LayerError as error:
        raise UsageError(f"the {reference.name} must run in float64, but its {error}") from error.error
    ours, theirs = ([list(y.shape) for y in outputs] for outputs in (start.subject.outputs, run.outputs))
    if ours != theirs:
        raise UsageError(f"the layer's floating outputs have shapes {ours}, but the {reference.name} gives {theirs}")
    try:
        reference.backward(start.claim.cotangents)
    except LayerError as error:
        raise UsageError(f"the {reference.name} must be differentiable, but its {error}") from error.error
    layer, *others = map(TorchLayer, reference.conventions)
    return Truth(reference.name, layer, fixed=frozenset(reference.fixed), conventions=others)
