"""Running a tape again: as it was, to see that nothing is hidden from it, and in float64 under autograd."""

from collections.abc import Callable
from contextlib import nullcontext
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor

from gradproof.checking.layers.pytorch.tape.operators import each, poison, tensors_among, traits
from gradproof.checking.layers.pytorch.tape.record import Recorder, Step, Tape, Value
from gradproof.checking.layers.pytorch.values.sparse import stored
from gradproof.checking.numerics import policy
from gradproof.checking.numerics.tensors import Tensors, as_real, finite, identical, is_inexact, peak, wide, widen

aten = torch.ops.aten
Around = Callable[[Step, Callable[[], Any]], Any]
"""Runs a step by calling the function, and returns its results."""


def _wide(value: Any) -> Any:
    """A tensor or a dtype in double precision, if it is floating."""
    if isinstance(value, torch.dtype):
        return torch.complex128 if value.is_complex else torch.float64 if value.is_floating_point else value
    return widen(value) if isinstance(value, Tensor) else value


def _scaled_mm(
    a: Tensor, b: Tensor, scale_a: Tensor, scale_b: Tensor, bias: Any = None, *_: Any, **rest: Any
) -> Tensor:
    bias = rest.get("bias", bias)
    return (a * scale_a) @ (b * scale_b) + (0 if bias is None else bias)


IN_FLOAT64: dict[Any, Callable[..., Any]] = {
    aten._scaled_mm.default: _scaled_mm,
    aten._softmax.default: lambda x, dim, _: aten._softmax.default(x, dim, False),
    aten._log_softmax.default: lambda x, dim, _: aten._log_softmax.default(x, dim, False),
}
"""Operators, or options of them, that exist only for narrow dtypes."""


def predicts(tape: Tape, other: Recorder, inputs: Tensors) -> bool:
    """Whether the tape gives every floating value of another run with the same operators, from its inputs.

    Whatever went round torch on the way, through a kernel, NumPy or `.item()`, has kept its old value on the tape.
    """
    values = _start(tape, inputs, torch.clone)
    with torch.no_grad():
        for step in tape.steps:
            _keep(values, step, _run(step, values, lambda value: value, step.operator))
    return all(_matches(value, other.tensors[number]) for number, value in values.items() if is_inexact(value))


def _matches(ours: Tensor, theirs: Tensor) -> bool:
    if ours.shape != theirs.shape or ours.dtype != theirs.dtype:
        return False
    ours, theirs = (as_real(stored(x).float() if x.element_size() == 1 else stored(x)) for x in (ours, theirs))
    if identical(ours, theirs):
        return True
    return not ours.is_cpu and peak(wide(ours) - wide(theirs)) <= policy.REPLAY_MATCH * peak(finite(theirs))


def _start(tape: Tape, inputs: Tensors, prepare: Callable[[Tensor], Tensor]) -> dict[Value, Tensor]:
    return dict(zip(tape.inputs, inputs, strict=True)) | {k: prepare(x) for k, x in tape.constants.items()}


def _run(step: Step, values: dict[Value, Tensor], convert: Callable[[Any], Any], operator: Any) -> Any:
    def fetch(value: Any) -> Any:
        return values[value] if type(value) is Value else convert(value)

    returned = operator(*each(fetch, step.args), **{name: each(fetch, value) for name, value in step.kwargs.items()})
    poison(traits(step.operator), returned)
    return returned


def _keep(values: dict[Value, Tensor], step: Step, returned: Any) -> None:
    values.update(zip(step.results, tensors_among(returned), strict=False))


class Program:
    """A tape as a float64 function of its inputs."""

    def __init__(self, tape: Tape) -> None:
        self.tape = tape
        self.writes = any(traits(step.operator).writes for step in tape.steps)

    @cached_property
    def _last_uses(self) -> dict[int, list[Value]]:
        last: dict[Any, int] = {}
        for position, step in enumerate(self.tape.steps):
            mentioned: list[Any] = []
            each(mentioned.append, [step.args, step.results, list(step.kwargs.values())])
            last.update((value, position) for value in mentioned if type(value) is Value)
        uses: dict[int, list[Value]] = {}
        for value in last.keys() - self.tape.outputs:
            uses.setdefault(last[value], []).append(value)
        return uses

    def __call__(self, inputs: Tensors, pinned: bool = False, around: Around = lambda _, run: run()) -> Tensors:
        """With `pinned`, each operator with a kink or a jump sees the values that it saw in the layer, and so takes
        the same side."""
        values = _start(self.tape, inputs, lambda x: widen(x).clone())
        # A forward pass without autograd may overwrite what a derivative needs.
        with torch.autograd.graph.saved_tensors_hooks(_snapshot, _same) if self.writes else nullcontext():
            for position, step in enumerate(self.tape.steps):
                operands = _pin(step, values) if pinned and step.selected else values
                returned = around(step, partial(_run, step, operands, _wide, _differentiable(step)))
                _keep(values, step, each(_wide, returned))
                for value in self._last_uses.get(position, ()):
                    values.pop(value, None)
        return [values[number] for number in self.tape.outputs]


def _snapshot(tensor: Tensor) -> Tensor:
    return tensor.detach().clone()


def _same(tensor: Tensor) -> Tensor:
    return tensor


def _pin(step: Step, values: dict[Value, Tensor]) -> dict[Value, Tensor]:
    pinned = dict(values)
    for number, seen in step.selected:
        if not (traits(step.operator).writes and number == step.args[0]):
            pinned[number] = values[number].clone()
        pinned[number].data.copy_(seen)
    return pinned


def _differentiable(step: Step) -> Any:
    if "out" not in step.kwargs:
        return IN_FLOAT64.get(step.operator, step.operator)

    def into(*args: Any, out: Tensor, **kwargs: Any) -> Tensor:  # Autograd refuses `out=`.
        result: Tensor = step.operator.overloadpacket(*args, **kwargs)
        return out.copy_(result) if out.shape == result.shape else result

    return into
