"""The shapes of a call in terms of named sizes, and the same call at other sizes."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from gradproof.checking.layers.pytorch.preparing.prepare import LayerCall
from gradproof.checking.layers.pytorch.running.call import Call
from gradproof.checking.layers.pytorch.tracing.run import traced
from gradproof.checking.numerics.tensors import is_inexact
from gradproof.symbolic.nodes import Compare
from gradproof.symbolic.reading.gradients import Point
from gradproof.symbolic.reading.program import Program
from gradproof.symbolic.reading.sizes import Region, Sizes, as_test, fresh_size, multiple_test, size_test

Length = tuple[int, str]
"""A multiple of a named size, or without a name a constant."""


class Signature:
    def __init__(self, call: LayerCall, lengths: Mapping[int, Sequence[Length | None]] | None = None) -> None:
        """`lengths` are the user's, by slot. Every other axis of a passed tensor gets a size of its own."""
        self.call, lengths = call, lengths or {}
        self.named = list(dict.fromkeys(each[1] for axes in lengths.values() for each in axes if each and each[1]))
        self.example: dict[str, int] = dict.fromkeys(self.named, 0)
        self.lengths: list[list[Length]] = []
        for position, (slot, x) in enumerate(zip(call.slots, call.given, strict=True)):
            self.lengths.append(axes := [])
            for given, length in zip(lengths.get(position, [None] * x.ndim), x.shape, strict=True):
                is_fixed = slot.captured or length < 2
                fresh = fresh_size([*self.example, *(each.name for each in call.slots)])
                axes.append(axis := given or ((length, "") if is_fixed else (1, fresh)))
                self.example |= {axis[1]: length // axis[0]} if axis[1] else {}
        self.whole = Region(tuple(self.example))

    def shapes(self, region: Region, sizes: Mapping[str, Any]) -> list[list[Any]]:
        """From the region's free sizes, which may be symbols."""
        return [
            [times * region.length(name, sizes) if name else times for times, name in each] for each in self.lengths
        ]

    def ties(self, program: Program) -> Iterator[Compare]:
        """Unnamed axes that an operator fits together stay equal, or divisible, as in the example."""
        for test in (as_test(guard.test, program.symbols) for guard in program.guards if guard.is_fit):
            for name, divisor in self.whole.divisions(test) if test.operator in ("==", "!=") else ():
                if name not in self.named and self.example[name] % divisor == 0:
                    yield multiple_test(name, divisor)
            names = self.whole.sizes_in(test)
            is_equal = len(names) == 2 and len({self.example.get(name, name) for name in names}) == 1
            if is_equal and not set(names) <= set(self.named):
                yield size_test(names[0], "==", names[1])

    def text(self, region: Region) -> str:
        pairs = zip(self.call.slots, self.lengths, strict=True)
        shapes = [
            f"{slot.name}[{', '.join(region.text(*each) for each in axes)}]"
            for slot, axes in pairs
            if axes and not slot.captured
        ]
        return ", ".join(shapes or ["no axes that vary"]) + f" with {', '.join(region.conditions)}" * bool(region.tests)

    @property
    def options(self) -> list[str]:
        """The arguments that are read as they stand."""
        named = zip(self.call.arguments.names, self.call.arguments.leaves, strict=True)
        return [f"{name} = {leaf!r}" for name, leaf in named if isinstance(leaf, int | float | str)]

    def is_like_the_example(self, region: Region, point: Point) -> bool:
        """A mask, a label or a length has a domain that the code need not test: only its example tells of that."""
        is_resized = self.shapes(region, point.sizes) != [list(x.shape) for x in self.call.given]
        for slot, x in zip(self.call.slots, self.call.given, strict=True):
            if slot.varies or x.dtype == torch.bool or slot.name in (point.limits or {}):
                continue
            known = set(x.unique().tolist())
            is_discrete = not is_inexact(x) or all(each == round(each) for each in known if math.isfinite(each))
            if is_discrete and (
                (is_resized and not is_inexact(x)) or {*point.values.get(slot.name, {}).values()} - known
            ):
                return False
        return True

    def program(
        self, call: Call, region: Region, sizes: Sizes, order: int = 0, *, as_autograd: bool = False
    ) -> Program:
        """Of the layer or its reference."""
        return traced(call, lambda symbols: self.shapes(region, symbols), sizes, order, as_autograd=as_autograd)

    def resized(
        self,
        region: Region,
        sizes: Sizes,
        values: Mapping[str, Mapping[int, float]] | None = None,
        limits: Mapping[str, int] | None = None,
    ) -> LayerCall:
        """With the example's values cropped or tiled, but for those given. Integers stay below their limits."""
        shapes, tensors = self.shapes(region, sizes), []
        shortest = min((length for shape in shapes for length in shape), default=1)
        for slot, x, shape in zip(self.call.slots, self.call.given, shapes, strict=True):
            x = _tiled(x, shape)
            if not is_inexact(x) and x.dtype != torch.bool:
                x = x.clamp(max=(shortest if limits is None else limits.get(slot.name, torch.iinfo(x.dtype).max)) - 1)
            for position, value in (values or {}).get(slot.name, {}).items():
                x.view(-1)[position] = value
            tensors.append(x)
        return self.call.with_values(tensors)


def _tiled(x: Tensor, shape: Sequence[int]) -> Tensor:
    if not x.numel():
        return x.new_zeros(shape)
    for axis, length in enumerate(shape):
        x = x.index_select(axis, torch.arange(length, device=x.device) % x.shape[axis])
    return x.clone(memory_format=torch.contiguous_format)
