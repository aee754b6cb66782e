"""Convolution and average pooling."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import sympy
from sympy import Expr, S

from ..entries import Array, Entry, Shape, choose, flat, indicator, unflat
from ..program import Unreadable
from .indexing import scattered
from .table import Operation, row

Lengths = Sequence[Expr]


@dataclass(frozen=True)
class Taps:
    """Which entry of the wide array each weight meets at each position of the narrow one."""

    op: Operation
    wide: Shape
    weight: Shape
    narrow: Shape
    stride: Lengths
    padding: Lengths
    dilation: Lengths
    groups: Expr

    def __post_init__(self) -> None:
        self.op.draft.split(self.weight[0], (self.groups, self.weight[0] / self.groups))
        self.op.draft.split(self.wide[1], (self.groups, self.weight[1]))

    def place(self, narrow: Lengths, tap: Lengths) -> list[Expr]:
        n, channel, *position = narrow
        group = unflat(channel, (self.groups, self.weight[0] / self.groups))[0] if self.groups != 1 else S.Zero
        steps = zip(position, tap[1:], *(_for_each(each, len(position)) for each in self.steps), strict=True)
        inner = flat((group, tap[0]), (self.groups, self.weight[1]))
        return [n, inner, *(p * stride + k * dilation - padding for p, k, stride, padding, dilation in steps)]

    @property
    def steps(self) -> tuple[Lengths, ...]:
        return self.stride, self.padding, self.dilation

    def read(self, x: Array, narrow: Lengths, tap: Lengths) -> Expr:
        """Zero in the padding."""
        place = self.place(narrow, tap)
        value = x.at(*place)
        for i, size, padding in zip(place[2:], self.wide[2:], _for_each(self.padding, len(place) - 2), strict=True):
            value = choose(indicator(i, ">=", 0), choose(indicator(i, "<", size), value, 0), 0) if padding else value
        return value

    def gathered(self, x: Array, weight: Array) -> Entry:
        summed = self.op.draft.summed
        return lambda *at: summed(self.weight[1:], lambda *tap: weight.at(at[1], *tap) * self.read(x, at, tap))

    def spread(self, y: Array, weight: Array) -> Entry:
        rank = len(self.narrow)
        return scattered(
            self.op.draft,
            Array(self.wide, y.at),
            (*self.narrow, *self.weight[1:]),
            lambda *at: self.place(at[:rank], at[rank:]),
            lambda *at: y.at(*at[:rank]) * weight.at(at[1], *at[rank:]),
        )

    def correlated(self, x: Array, y: Array) -> Entry:
        def entry(channel: Expr, *tap: Expr) -> Expr:
            def term(n: Expr, *position: Expr) -> Expr:
                return y.at(n, channel, *position) * self.read(x, (n, channel, *position), tap)

            return self.op.draft.summed((self.narrow[0], *self.narrow[2:]), term)

        return entry


def _for_each(lengths: Lengths, count: int) -> list[Expr]:
    return list(lengths) * (count if len(lengths) == 1 else 1)


def _taps(op: Operation, x: Shape, weight: Array, y: Shape, transposed: Any, output_padding: Any, **steps: Any) -> Taps:
    return Taps(op, y if transposed else x, weight.shape, x if transposed else y, **steps)


@row("convolution")
def convolution(op: Operation, x: Array, weight: Array, bias: Array | None, **options: Any) -> Entry:
    taps = _taps(op, x.shape, weight, op.shape, **options)
    product = taps.spread(x, weight) if options["transposed"] else taps.gathered(x, weight)
    return lambda *at: product(*at) + (bias.at(at[1]) if bias else 0)


@row("convolution_backward")
def convolution_backward(
    op: Operation, dy: Array, input: Array, weight: Array, bias_sizes: Any, output_mask: Sequence[Any], **options: Any
) -> list[Entry]:
    taps, is_transposed = _taps(op, input.shape, weight, dy.shape, **options), options["transposed"]
    gradients = [
        taps.gathered(dy, weight) if is_transposed else taps.spread(dy, weight),
        taps.correlated(dy, input) if is_transposed else taps.correlated(input, dy),
        lambda channel: op.draft.summed((dy.shape[0], *dy.shape[2:]), lambda n, *at: dy.at(n, channel, *at)),
    ]
    return (
        gradients
        if len(op.shapes) == len(gradients)
        else [g for g, on in zip(gradients, output_mask, strict=True) if on]
    )


@row("avg_pool2d")
def average(
    op: Operation, x: Array, kernel_size: Lengths, stride: Lengths = (), padding: Lengths = (), **others: Any
) -> Entry:
    if any(padding) or others.get("ceil_mode") or others.get("divisor_override"):
        raise Unreadable("its windows may leave the array")
    window = tuple(_for_each(kernel_size, 2))
    down, across = _for_each(stride or window, 2)

    def entry(*at: Expr) -> Expr:
        found = op.draft.summed(window, lambda a, b: x.at(*at[:-2], at[-2] * down + a, at[-1] * across + b))
        return found / sympy.Mul(*window)

    return entry
