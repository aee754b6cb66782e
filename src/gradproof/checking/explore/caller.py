"""Calling the layer at a draw: for a check, or for a glance, which is one pass with no verdict."""

import itertools
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gradproof.checking.explore.draw import Draw
from gradproof.checking.explore.guard import Guard, may_compile
from gradproof.checking.explore.signs import Sign
from gradproof.checking.explore.spaces import Space
from gradproof.checking.judge import Report, judge
from gradproof.checking.layers.base import LayerError
from gradproof.checking.layers.pytorch.preparing.against import reference_for
from gradproof.checking.layers.pytorch.preparing.prepare import LayerCall
from gradproof.checking.layers.pytorch.running.call import Call
from gradproof.checking.layers.pytorch.state.isolation import isolated
from gradproof.checking.numerics.tensors import Tensors, identical
from gradproof.checking.options import Options

ALIKE = 1 / 16
"""Glances that differ by less than this share of their peak are alike. It is above the rounding of bfloat16."""


class Glance(NamedTuple):
    outputs: Tensors
    gradients: dict[str, Tensor]
    """By variable; none if the backward pass raised."""
    error: Exception | None = None
    """What it raised."""

    def equals(self, other: "Glance") -> bool:
        ours, theirs = ([*each.outputs, *each.gradients.values()] for each in (self, other))
        return [x.shape for x in ours] == [x.shape for x in theirs] and all(map(identical, ours, theirs))


def alike(a: Tensor, b: Tensor) -> bool:
    if a.shape != b.shape or not a.numel():
        return a.shape == b.shape
    a, b = (x.to_dense().float().nan_to_num(0, 0, 0) for x in (a, b))
    return bool((a - b).abs().max() <= ALIKE * a.abs().max())


def _cotangent(y: Tensor) -> Tensor:
    """The same in each row, but not constant, for which a softmax has no gradient."""
    row = torch.arange(y.shape[-1] if y.ndim else 1, device=y.device).cos() + 0.5
    return (row if y.ndim else row[0]).to(y.dtype) * y.to_dense().isfinite()


def _fed(call: Call, change: Callable[[int, Tensor], Tensor]) -> Call:
    return call.with_function(lambda tensors: call.function(list(itertools.starmap(change, enumerate(tensors)))))


def _eagerly() -> AbstractContextManager[Any]:
    return torch.compiler.set_stance("force_eager") if may_compile() else nullcontext()


class Caller:
    def __init__(self, space: Space, options: Options) -> None:
        self.space, self.options = space, options
        self._guard = Guard() if torch.accelerator.is_available() else None  # type: ignore[no-untyped-call]

    @contextmanager
    def call(self, draw: Draw) -> Iterator[LayerCall]:
        """Within this, no operator of torch's reaches a device with arguments outside its domain."""
        with self._guard or nullcontext(), self.space.call(draw) as call:
            yield call

    def judge(self, call: LayerCall, options: Options) -> Report:
        """The guard cannot see into compiled code, so that runs only where the eager form has stayed inside."""
        if self._guard and may_compile():
            before = self._guard.refusals
            with _eagerly():
                report = judge(call, options)
            if self._guard.refusals > before:
                why = "the check left an operator's domain, so it ran without torch.compile"
                report.not_checked["any compiled code"] = why
                return report
        report = judge(call, options)
        if self._guard and not self._guard.saw_device:
            self._guard = None
        return report

    def layer(self, draw: Draw, within: AbstractContextManager[Any] | None = None) -> Glance | None:
        """None if the draw cannot be made, or the forward pass raises."""
        return self._glance(draw, None, within)

    def truth(self, draw: Draw, within: AbstractContextManager[Any] | None = None) -> Glance | None:
        """The same of the reference, or without one of the layer."""
        return self._glance(draw, self.options.against, within)

    def takes(self, draw: Draw) -> bool:
        """Whether the forward passes of the truth and the layer both run."""
        return self.truth(draw) is not None and (self.options.against is None or self.layer(draw) is not None)

    def clamped(self, draw: Draw, least: float) -> Glance | None:
        """Of the layer, with `least` in place of -inf."""
        with suppress(Exception), self.call(draw) as call:
            return self._once(
                _fed(call, lambda _, x: x.nan_to_num(torch.nan, torch.inf, least) if x.is_floating_point() else x)
            )
        return None

    def shows(self, draw: Draw, sign: Sign, against: Any = None) -> bool:
        """Whether the forward pass of the layer shows the sign; or that of `against`, in the layer's dtypes."""
        with suppress(Exception), self.call(draw) as call:
            shown: Call = call
            if against is not None:
                shown = _fed(reference_for(call, against), lambda k, x: x.to(call.given[k].dtype))
            with isolated(self.options.seed, shown), _eagerly():
                shown.within(lambda: sign).forward()
        return sign.seen

    def _glance(self, draw: Draw, against: Any, within: AbstractContextManager[Any] | None) -> Glance | None:
        with suppress(Exception), self.call(draw) as call:
            return self._once(call if against is None else reference_for(call, against), within)
        return None

    def _once(self, call: Call, context: AbstractContextManager[Any] | None = None) -> Glance:
        within = context or nullcontext()
        with isolated(self.options.seed, call), _eagerly():
            run = call.within(lambda: within).forward()
            outputs = [y.clone() for y in run.outputs]
            cotangents = list(map(_cotangent, outputs))
            try:
                gradients = run.backward(cotangents, within=lambda _: within)
            except LayerError as error:
                return Glance(outputs, {}, error.error)
            return Glance(outputs, {slot.name: g.clone() for slot, g in zip(call.variables, gradients, strict=True)})
