"""Nine evenly spaced points on a line through one variable: how far the output moves, and how far it should.

The points are exactly representable, so the only errors are the layer's rounding and the truncation of Simpson's
rule. Fourth differences along the line measure both, and also show any kink or jump that the line crosses.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from gradproof.checking.bench import Bench
from gradproof.checking.call import LayerError
from gradproof.checking.tensors import Cotangents, Tensors, dot, finite, narrow, norm, typical, ulp, wide

NODES = range(-4, 5)
FOURTH = [[0] * k + [1, -4, 6, -4, 1] + [0] * (4 - k) for k in range(5)]
SIMPSON = [weight / 3 for weight in (1, 4, 2, 4, 2, 4, 2, 4, 1)]
# The slope at the middle node to eighth order, and its excess over the sixth-order rule.
SLOPE = [1 / 280, -4 / 105, 1 / 5, -4 / 5, 0, 4 / 5, -1 / 5, 4 / 105, -1 / 280]
SLOPE_ERROR = [a - b for a, b in zip(SLOPE, [0, -1 / 60, 3 / 20, -3 / 4, 0, 3 / 4, -3 / 20, 1 / 60, 0], strict=True)]
SIGMAS = 4
"""Times the estimated noise, which is itself about twice the standard deviation."""
CLEAR = 8
"""An output has moved if it changed by this many times its noise."""
CHUNK = 2**15
"""Entries worked on at once, which keeps the nine rows in cache."""
FEW_OUTPUTS = 2**12
"""Up to this many, the outputs at all nodes are cheap to work on and to keep."""
MAX_SHIFT, SHIFT_STEPS = 2.0**-5, 1024
"""A short line is moved this many steps aside, off any kink at the given point, but never far."""


class Scale(NamedTuple):
    spacing: float
    """The step, relative to a typical entry."""
    relative: bool = False
    """Each entry steps relative to itself, and towards zero: for values of many sizes, or at a domain's edge."""
    ray: bool = False
    """The line starts beside the given point and leads away, so that it crosses no kink or tie that is there."""


@dataclass
class Trace:
    """The outputs along a line, entry by entry."""

    change: Tensors
    noise: Tensors
    rounding: Tensors
    """Half the spacing of the output's format: the least noise that is assumed."""


@dataclass
class Measurement:
    """One line for one cotangent. All figures are changes of the loss from one end to the other."""

    line: "Line"
    cotangents: Cotangents
    trace: Trace
    observed: float
    predicted: float
    spread: float
    """The typical size of the prediction, were the signs of the step random."""
    total: float
    """Its size were they all aligned."""
    forward_noise: float
    noise: float
    """The bound on the residual from rounding and truncation."""
    tolerated: float
    """The residual that is put down to an approximation."""
    roughest: int | None = None
    """The entry whose gradient varies least smoothly along the line, if one stands out."""

    @property
    def residual(self) -> float:
        return self.predicted - self.observed

    @property
    def allowance(self) -> float:
        return self.noise + self.tolerated

    @property
    def margin(self) -> float:
        return abs(self.residual) / (self.allowance or math.ulp(0)) if self.residual else 0.0

    @property
    def resolution(self) -> float:
        """The largest error, common to all entries and relative to the claim, that this line leaves possible."""
        return (self.allowance + abs(self.residual)) / abs(self.predicted) if self.predicted else math.inf

    def weighted(self, tensors: Tensors) -> float:
        return math.hypot(*(norm(wide(v) * t) for v, t in zip(self.cotangents, tensors, strict=True) if v is not None))

    @property
    def is_flat(self) -> bool:
        """Whether the outputs move by no more than their noise."""
        trace = self.trace
        moved = [
            change * (change.abs() > CLEAR * noise) for change, noise in zip(trace.change, trace.noise, strict=True)
        ]
        return abs(self.observed) <= self.noise and self.weighted(
            moved
        ) <= self.spread / CLEAR**2 + CLEAR * self.weighted(trace.rounding)

    @property
    def roughness(self) -> float:
        """The noise of the outputs in units of their rounding."""
        return self.weighted(self.trace.noise) / (self.weighted(self.trace.rounding) or math.inf)


class Line:
    def __init__(self, bench: Bench, index: int, scale: Scale, direction: Tensor, centred: bool = False) -> None:
        """With `centred`, the middle node is the given point, and entries where `direction` is zero stay."""
        self.bench, self.index, self.scale, self.direction = bench, index, scale, direction
        given = wide(self._moving(bench.call.point[index]))
        x = finite(given)
        size = x.abs() if scale.relative else (typical(bench.call.point[index]) or 1.0)
        step, centre = direction * size * scale.spacing, x
        if not centred and scale.relative:
            centre = x * (1 - 5 * scale.spacing)
        elif (
            not centred
            and not scale.ray
            and (shift := min(SHIFT_STEPS * scale.spacing, MAX_SHIFT)) >= 32 * scale.spacing
        ):
            centre = x + bench.draws.signed(x) * bench.draws.signed(x).abs() * (shift * size)
        grid = bench.call.point[index].dtype if centred else bench.precision.dtype
        quantum = ulp(centre.abs() * (1 + 5 * torch.finfo(grid).eps) + (10 if scale.ray else 5) * step.abs(), grid)
        moves = (step != 0) & (given == x)
        self.step = (step.abs() / quantum).round_().clamp_(min=1).mul_(quantum).copysign_(step).mul_(moves)
        self.centre = ((centre / quantum).round_() * quantum).where(moves, given)
        if scale.ray:
            self.centre = self.centre + 5 * self.step
        self.length = norm(self.step)

    def _moving(self, variable: Tensor) -> Tensor:
        """The entries that `direction` and `step` refer to."""
        return variable

    def point(self, node: float) -> Tensors:
        point = list(self.bench.call.point)
        point[self.index] = narrow(torch.add(self.centre, self.step, alpha=node), point[self.index])
        return point

    def _walk(self, cotangents: Cotangents | None) -> tuple[list[Tensors], Tensors] | None:
        """Each output at the nodes, and the gradients there. None if the layer refuses a node."""
        bench, gradients = self.bench, []
        rows: list[Tensors] = [[] for _ in bench.outputs]
        for node in NODES:
            try:
                run = bench.call.forward(self.point(node))
                if [y.shape for y in run.outputs] != [y.shape for y in bench.outputs]:
                    return None
                for k, y in enumerate(run.outputs):
                    rows[k].append(y.clone() if bench.finite[k] else y.where(bench.outputs[k].isfinite(), 0.0))
                if cotangents is not None:
                    gradients.append(run.backward(cotangents)[self.index].clone())
            except LayerError:
                return None
        return rows, gradients

    def _forward(self, rows: list[Tensors], cotangents: Cotangents) -> tuple[Trace, list[float]]:
        """The trace, and the loss at each node less that at the middle one."""
        precision, trace = self.bench.precision, Trace([], [], [])
        fourth = self.step.new_tensor(FOURTH)
        loss = self.step.new_zeros(len(NODES))
        for nodes, v in zip(rows, cotangents, strict=True):
            parts: list[tuple[Tensor, Tensor, Tensor]] = []
            for start, block in _blocks(nodes):
                rounding = (block.abs().amax(0) + precision.tiny) * (precision.eps / 2)
                block = (block - block[4]).to(fourth.device)
                parts.append((block[-1] - block[0], (fourth @ block).abs_().amax(0) / 4, rounding.to(fourth.device)))
                if v is not None:
                    loss += block @ wide(v.reshape(-1)[start : start + CHUNK]).to(fourth.device)
            change, noise, rounding = (torch.cat(part).view(nodes[0].shape) for part in zip(*parts, strict=True))
            trace.change.append(change)
            trace.noise.append(torch.maximum(noise, rounding))
            trace.rounding.append(rounding)
        return trace, loss.tolist()

    def measure(self, cotangents: Cotangents, tolerance: float, aligned: bool) -> Measurement | None:
        """None where the line leaves the layer's domain. `tolerance` is a relative error that is not reported."""
        if not self.length or (walked := self._walk(cotangents)) is None:
            return None
        trace, loss = self._forward(walked[0], cotangents)
        fourth, flat_step = self.step.new_tensor(FOURTH), self.step.reshape(-1)
        sums, rough, spread, total = self.step.new_zeros(len(NODES)), 0.0, 0.0, 0.0
        roughest = (0.0, 0)
        for start, block in _blocks(walked[1]):
            step = flat_step[start : start + CHUNK]
            block = (block * step).where(step != 0, 0.0)
            sums += block.sum(1)
            bend = (fourth @ block).abs_()
            rough, spread = math.hypot(rough, norm(bend)), math.hypot(spread, norm(block))
            size, position = bend.amax(0).max(0)
            roughest = max(roughest, (size.item(), start + int(position)))
            total += block.abs().sum().item()
        slopes = sums.tolist()
        predicted, spread, total = _apply(SIMPSON, slopes), spread * 8 / 3, total * 8 / 9
        found = Measurement(self, cotangents, trace, loss[-1] - loss[0], predicted, spread, total, 0.0, 0.0, 0.0)
        # Errors that all entries share, such as that of a rounded mean, show only in the sums.
        found.forward_noise = max(found.weighted(trace.noise), max(abs(_apply(row, loss)) for row in FOURTH) / 4)
        bends = [_apply(row, slopes) for row in FOURTH]
        backward_noise = max(rough, math.hypot(*bends)) * math.sqrt(8 / 70 / 5)
        truncation = 8 / 180 * abs(sum(bends)) / 5
        eps = self.bench.precision.eps
        found.noise = SIGMAS * (math.hypot(found.forward_noise, backward_noise) + truncation)
        found.noise += 2 * eps * (abs(predicted) + spread)
        if aligned:
            # Outputs that move by less than their spacing may all fall short, so their errors add up.
            for v, change, rounding in zip(cotangents, trace.change, trace.rounding, strict=True):
                found.noise += 0.0 if v is None else 2 * dot(wide(v).abs(), rounding * (change.abs() <= 8 * rounding))
        if roughest[0] > max(rough / 4, CLEAR * eps * spread / math.sqrt(len(flat_step))):
            found.roughest = roughest[1]
        found.tolerated = tolerance * min(total, abs(predicted) + 3 * spread)
        return found if math.isfinite(found.noise + found.residual + sum(loss)) else None

    def still(self, expected: Measurement) -> Tensors | None:
        """Masks of the outputs that do not change over half of this line, if they are most of those that a longer
        line moved enough to show here: the output is then a staircase."""
        try:
            ends = [[y.clone() for y in self.bench.call.values(self.point(node))] for node in (-2, 2)]
        except LayerError:
            return None
        if any([y.shape for y in end] != [y.shape for y in self.bench.outputs] for end in ends):
            return None
        share, trace = self.length / expected.line.length / 2, expected.trace
        due = [
            change.abs() * share > 2 * rounding for change, rounding in zip(trace.change, trace.rounding, strict=True)
        ]
        still = [(wide(a) == wide(b)) & mask for a, b, mask in zip(*ends, due, strict=True)]
        return still if 2 * sum(int(mask.sum()) for mask in still) > sum(int(mask.sum()) for mask in due) else None

    @cached_property
    def moved(self) -> list[tuple[Tensor | slice, Tensors]] | None:
        """For each output, the flat positions that change along the line, and their values at the nodes."""
        if not self.length or (walked := self._walk(None)) is None:
            return None
        flat = [[node.reshape(-1) for node in nodes] for nodes in walked[0]]
        return [(at, [node[at] for node in nodes]) for nodes, at in zip(flat, map(_changing, flat), strict=True)]

    def slope(self, cotangents: Cotangents) -> tuple[float, float] | None:
        """The change of the loss per step at the middle node, and a bound on its error, from the forward pass alone."""
        if self.moved is None:
            return None
        weights = [v if v is None else v.reshape(-1)[at] for v, (at, _) in zip(cotangents, self.moved, strict=True)]
        trace, loss = self._forward([nodes for _, nodes in self.moved], weights)
        pairs = zip(weights, trace.noise, trace.change, strict=True)
        # Outputs that do not move at all carry no rounding into the difference, if others do move.
        noises = [(wide(v) * noise, change != 0) for v, noise, change in pairs if v is not None]
        if not (noise := math.hypot(*(norm(n * moved) for n, moved in noises))):
            precision, outputs = self.bench.precision, zip(cotangents, self.bench.outputs, strict=True)
            sizes = [norm(wide(v) * (finite(wide(y)).abs() + precision.tiny)) for v, y in outputs if v is not None]
            noise = max(math.hypot(*(norm(n) for n, _ in noises)), math.hypot(*sizes) * precision.eps / 2)
        noise = max(noise, max(abs(_apply(row, loss)) for row in FOURTH) / 4)
        value, error = _apply(SLOPE, loss), CLEAR * (noise + abs(_apply(SLOPE_ERROR, loss)))
        return (value, error) if math.isfinite(value + error) else None

    def residual(self, cotangents: Cotangents, gradient: Tensor, entries: slice) -> float:
        """A cheap residual for a range of entries: one central difference against the gradient at the middle."""
        step = torch.zeros_like(self.step, memory_format=torch.contiguous_format)
        step.view(-1)[entries] = self.step.reshape(-1)[entries]
        ends, reach = [], 3 if self.bench.precision.is_half else 1
        for sign in (1, -1):
            point = list(self.bench.call.point)
            point[self.index] = narrow(torch.add(self.centre, step, alpha=sign * reach), point[self.index])
            ends.append([wide(y).clone() for y in self.bench.call.values(point)])
        moved = sum(dot(wide(v), finite(a - b)) for v, a, b in zip(cotangents, *ends, strict=True) if v is not None)
        return dot(gradient, step) - moved / (2 * reach)


class EntryLine(Line):
    """A centred line that moves one entry. Its `direction` and `step` are of that entry alone."""

    def __init__(self, bench: Bench, index: int, scale: Scale, position: int) -> None:
        self.entry = slice(position, position + 1)
        super().__init__(bench, index, scale, torch.ones_like(wide(self._moving(bench.call.point[index]))), True)

    def _moving(self, variable: Tensor) -> Tensor:
        return variable.reshape(-1)[self.entry]

    def point(self, node: float) -> Tensors:
        point = list(self.bench.call.point)
        variable = point[self.index] = point[self.index].clone(memory_format=torch.contiguous_format)
        variable.view(-1)[self.entry] = narrow(torch.add(self.centre, self.step, alpha=node), variable)
        return point


def _changing(nodes: Tensors) -> Tensor | slice:
    """The positions at which flat nodes differ; all of them where picking would gain little."""
    if len(nodes[0]) <= FEW_OUTPUTS:
        return slice(None)
    differs = nodes[0] != nodes[1]
    for node in nodes[2:]:
        differs |= node != nodes[0]
    return slice(None) if 4 * int(differs.count_nonzero()) > len(differs) else differs.nonzero().view(-1)


def _blocks(nodes: Tensors) -> Iterator[tuple[int, Tensor]]:
    """The nodes as the rows of float64 matrices, a chunk of entries at a time, each with its first position."""
    flat = [node.reshape(-1) for node in nodes]
    for start in range(0, max(len(flat[0]), 1), CHUNK):
        yield start, wide(torch.stack(flat if len(flat[0]) <= CHUNK else [row[start : start + CHUNK] for row in flat]))


def _apply(weights: list[float] | list[int], values: list[float]) -> float:
    return sum(weight * value for weight, value in zip(weights, values, strict=True))
