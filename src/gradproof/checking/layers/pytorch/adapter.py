"""A `Call` as a `Layer`."""

from contextlib import nullcontext
from functools import cached_property, partial

import torch
from torch import Tensor

from gradproof.checking.layers.base import Kind, LayerError, Noise
from gradproof.checking.layers.pytorch.running.call import Call, GradientCall
from gradproof.checking.layers.pytorch.state.isolation import State, without_autocast
from gradproof.checking.layers.pytorch.tape.noise import DISTURBERS, Results, Terms
from gradproof.checking.layers.pytorch.tape.operators import KINKED, ROUNDING, traits
from gradproof.checking.layers.pytorch.tape.record import Recorder, Tape
from gradproof.checking.layers.pytorch.tape.replay import Program, predicts
from gradproof.checking.layers.pytorch.values.nests import tensors_in
from gradproof.checking.numerics import policy
from gradproof.checking.numerics.precision import DOUBLE, Precision, coarsest, precision_of
from gradproof.checking.numerics.tensors import Cotangents, Draws, Tensors, identical, moved, narrow, wide


class TorchLayer:
    has_steps, is_pinned = True, False

    def __init__(self, call: Call) -> None:
        self.call = call
        self._backward: tuple[Cotangents, TorchLayer] | None = None

    @property
    def point(self) -> Tensors:
        return self.call.point

    def at(self, point: Tensors) -> "TorchLayer":
        return TorchLayer(self.call.at(list(map(narrow, point, self.point))))

    def widened(self, dtype: torch.dtype) -> "TorchLayer":
        return TorchLayer(self.call.widened(dtype))

    def backward_layer(self, cotangents: Cotangents) -> "TorchLayer":
        if not self._backward or self._backward[0] is not cotangents:
            self._backward = (cotangents, TorchLayer(GradientCall(self.call, cotangents, differentiable=False)))
        return self._backward[1]

    def evaluate(
        self,
        kind: Kind,
        seeds: Cotangents = (),
        point: Tensors | None = None,
        noise: Noise | None = None,
        draw: int = 0,
    ) -> Tensors:
        call = self._call_for(point, noise)
        mode = DISTURBERS[noise.where](noise, call.state.is_pure) if noise else None
        if mode:
            seeds = [seed if seed is None else mode.disturb(wide(seed)) for seed in seeds]
        if isinstance(mode, Terms):
            return call.backward(seeds, within=mode.following) if kind == "gradient" else call.tangents(None, seeds)
        if mode and noise:
            point = [x if k in noise.still else mode.disturb(wide(x)) for k, x in enumerate(point or self.point)]
        if point is None and not draw and kind != "tangent":
            return call.graph().outputs if kind == "forward" else call.backward(seeds)
        point = point and list(map(narrow, point, self.point))
        with mode or nullcontext():
            if kind == "tangent":
                return call.tangents(point, seeds)
            run = call.forward(point, draw=draw)
            return run.outputs if kind == "forward" else run.backward(seeds)

    def _call_for(self, point: Tensors | None, noise: Noise | None) -> Call:
        return self.call

    def _record(self, point: Tensors | None = None) -> tuple[Recorder, Tensors, Tensors]:
        """A recorded pass, its inputs as they were before it, and its outputs."""
        recorder, inputs = Recorder(), list[Tensor]()

        def recording(fed: Tensors) -> Tensors:
            nonlocal recorder
            recorder, inputs[:] = Recorder(), [x.detach().clone() for x in fed]
            return recorder.record(lambda: tensors_in(self.call.function(fed)), fed)

        outputs = self.call.with_function(recording).forward(point).outputs
        return recorder, inputs, outputs

    @cached_property
    def _recorded(self) -> tuple[Tape, Tensors] | None:
        try:
            recorder, _, outputs = self._record()
        except LayerError:
            return None
        return recorder.tape, [y.clone() for y in outputs]

    def precisions(self, kind: Kind, seeds: Cotangents) -> tuple[list[Precision], Precision]:
        if not self._recorded:
            return [], DOUBLE
        forward = self._recorded[0]
        if kind != "gradient":
            return forward.precisions, forward.coarsest
        used = coarsest(
            DOUBLE, *(each for each, v in zip(forward.precisions, seeds, strict=True) if v is not None and v.any())
        )
        found, anywhere = self.backward_layer(seeds).precisions("forward", ())
        # Underflow in a format that only the backward pass chose is not forced on the layer.
        return [used.join(each._replace(underflow=0.0)) for each in found], forward.coarsest.join(anywhere)

    def replay(self, results: Tensors | None = None) -> "Replay | None":
        if not self._recorded:
            return None
        tape, outputs = self._recorded
        is_shown = self.call.bridge and self.call.bridge.is_shown
        if tape.leaks or not (is_shown or all(map(identical, results or (), outputs))):
            return None
        if results is None and tape.branches > policy.MOST_BRANCHES:
            return None
        near = (self._is_predicted(tape, step) for step in policy.REPLAY_STEPS)
        if not next((found for found in near if found is not None), False):
            return None
        # A hidden value may round to the same number nearby, as a loss in half precision does.
        if tape.may_hide and self._is_predicted(tape, policy.REPLAY_LEAP) is False:
            return None
        return Replay(self.call, tape, results is not None)

    def _is_predicted(self, tape: Tape, step: float) -> bool | None:
        """Whether the tape predicts the layer at other values. None if it refuses them, or takes another path."""
        draws, point = Draws(0), []
        for x in self.point:
            inward = draws.inward(x)
            if step > 1:  # Outwards, and at least as far as 1 is.
                point.append(moved(x, inward.abs_().add_(draws.spread(x).abs()).copysign_(wide(x)), step))
            else:
                point.append(moved(x, inward, max(step, precision_of(x.dtype).reach)))
        try:
            other, inputs, _ = self._record(point)
        except LayerError:
            return None
        if [each.operator for each in other.tape.steps] != [
            each.operator for each in tape.steps
        ] or other.tape.shapes != tape.shapes:
            return None
        try:
            return bool(without_autocast(partial(predicts, tape, other), inputs))
        except Exception:  # Whatever stops a tape from running, another truth takes over.
            return False


class Replay(TorchLayer):
    """At the recorded point it takes the side of each kink that the layer took, and elsewhere finds its own."""

    def __init__(self, recorded: Call, tape: Tape, as_rounded: bool) -> None:
        self._program, self._as_rounded = Program(tape), as_rounded
        self._free = Call(recorded.name, self._running(), recorded.float64_slots(), State(None, ()))
        self._free.reusable, self._free.only_reads = True, not self._program.writes
        selecting = {traits(step.operator).name for step in tape.steps if step.selected}
        super().__init__(self._free.with_function(self._running(pinned=True)) if selecting else self._free)
        self.has_steps, self.is_pinned = bool(selecting - (KINKED - ROUNDING)), bool(selecting)

    def _running(self, **how: object) -> partial[Tensors]:
        return partial(without_autocast, partial(self._program, **how))  # type: ignore[arg-type]

    def _call_for(self, point: Tensors | None, noise: Noise | None) -> Call:
        return self.call if point is None and (noise is None or noise.where == "terms") else self._free

    def evaluate(
        self,
        kind: Kind,
        seeds: Cotangents = (),
        point: Tensors | None = None,
        noise: Noise | None = None,
        draw: int = 0,
    ) -> Tensors:
        if self._as_rounded:
            how = {"around": Results(noise, is_ours=True).as_recorded} if noise else {"pinned": True}
            with torch.no_grad():
                return self._free.with_function(self._running(**how)).forward().outputs
        is_usual = point is self.point and not self.is_pinned  # Then the graph at the point serves.
        return super().evaluate(kind, seeds, None if is_usual else point, noise, draw)
