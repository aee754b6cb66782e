"""Finite differences: the slope of a loss along a line, from the forward pass alone."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from gradproof.checking.layers.base import Layer
from gradproof.checking.numerics import policy
from gradproof.checking.numerics.precision import Precision, precision_of
from gradproof.checking.numerics.tensors import (
    Cotangents,
    Tensors,
    dot,
    finite,
    magnitudes,
    minus,
    moved,
    norm,
    peak,
    typical,
    wide,
)
from gradproof.checking.truth.arithmetic import Quantity, copies

NODES = range(-4, 5)


def _slope_weights(degree: int) -> list[float]:
    """The slope at the middle of a least-squares polynomial, which passes on less noise than one through all nodes."""
    return list(np.linalg.pinv(np.vander(NODES, degree + 1, increasing=True))[1])


SLOPE, FINER_SLOPE = _slope_weights(4), _slope_weights(6)
FOURTH_DIFFERENCES = np.diff(np.eye(len(NODES)), 4, axis=0)
FOURTH_GAIN = float(np.linalg.norm(FOURTH_DIFFERENCES[0]))
CHUNK = 2**15
"""Entries worked on at once, which keeps the nine rows in cache."""


def sharpest(precision: Precision) -> float:
    """The relative error of a line at which the search for a better step ends."""
    return max(math.sqrt(precision.eps), policy.QUICK_TOLERANCE)


class Spacing(NamedTuple):
    size: float
    """Relative to a typical entry."""
    is_relative: bool = False
    """Relative to each entry instead: for values of many sizes, or beside a kink or the edge of a domain at zero."""


@dataclass(frozen=True)
class Line:
    """All figures are changes of the loss over one step."""

    steps: Cotangents
    """Of each variable that moved, as rounding left them."""
    slope: float
    noise: float
    """The error of the slope that the outputs which moved show."""
    doubt: float
    """A generous bound on it, for a mismatch to be believed."""
    is_flat: bool
    """No output moved at all."""


class Differences:
    """For one layer, at one point, for one loss."""

    def __init__(self, layer: Layer, cotangents: Cotangents) -> None:
        self.layer, self.cotangents = layer, cotangents

    @cached_property
    def outputs(self) -> Tensors:
        return [y.clone() for y in self.layer.evaluate("forward", point=self.layer.point)]

    def spacings(self, index: int, precision: Precision) -> list[Spacing]:
        """The steps that the precision resolves, the most promising first."""
        eps = max(precision.eps, precision_of(self.layer.point[index].dtype).eps)
        ratio, usual = max(eps**-0.125, 3.0), typical(self.layer.point[index]) or 1.0
        sizes = [eps ** (1 / 3) * ratio**k for k in sorted(range(-8, 9), key=lambda k: abs(k + 0.25))]
        sizes = [size for size in sizes if 2 * eps <= size <= 2]
        found = [Spacing(size, is_relative) for size in sizes for is_relative in (False, True)]
        # Small values may be far below the scale on which the layer turns.
        return found + [Spacing(size / usual) for size in sizes if usual < 1 / ratio and size / usual > max(sizes)]

    def step(self, index: int, direction: Tensor, spacing: Spacing) -> Tensor:
        x = self.layer.point[index]
        return direction * (magnitudes(x) if spacing.is_relative else typical(x) or 1.0) * spacing.size

    def line(self, steps: Cotangents, is_aligned: bool = False) -> Line | None:
        """Nine evenly spaced points through the point. None if they leave the layer's domain, or step over a feature.

        Fourth differences measure the rounding, and show any kink or jump that the line crosses.
        """
        walk = self._walk(steps)
        return walk and self._read(*walk, self.cotangents, is_aligned)

    def _walk(self, steps: Cotangents) -> tuple[list[Tensors], Cotangents] | None:
        """The outputs at each node, and the steps as rounding left them."""
        rows: list[Tensors] = []
        taken = [step if step is None else torch.zeros_like(step) for step in steps]
        for node, weight in zip(NODES, SLOPE, strict=True):
            point = self._moved(steps, node)
            if not (found := self._at(point) if node else copies(self.outputs)):
                return None
            rows.append(found)
            for total, there, here in zip(taken, point, self.layer.point, strict=True):
                if total is not None:
                    total.add_(minus(there, here), alpha=weight)
        return rows, [total if total is None else finite(total) for total in taken]

    def _at(self, point: Tensors) -> Tensors | None:
        return Quantity(self.layer, "forward", (), self.outputs).at(point)

    def _moved(self, steps: Cotangents, times: float = 1.0) -> Tensors:
        return [x if step is None else moved(x, step, times) for x, step in zip(self.layer.point, steps, strict=True)]

    def _read(
        self, rows: list[Tensors], taken: Cotangents, cotangents: Cotangents, is_aligned: bool = False
    ) -> Line | None:
        loss, short, norms = np.zeros(len(NODES)), 0.0, np.zeros(4)
        for block, weights, precision in self._blocks(rows, cotangents):
            rounding = block.abs().amax(0).mul_(precision.eps / 2).add_(precision.underflow).mul_(weights.abs())
            block = (block - block[len(NODES) // 2]).mul_(weights)
            loss += block.sum(1).cpu().numpy()
            bends = (block.new_tensor(FOURTH_DIFFERENCES) @ block).abs_().amax(0).div_(FOURTH_GAIN)
            reach = block.abs_().amax(0)
            parts = (torch.maximum(bends, rounding * reach.sign() / 2), torch.maximum(bends, rounding), rounding, reach)
            norms = np.hypot(norms, list(map(norm, parts)))
            # Outputs that move by less than their spacing may all fall short, so their errors add up.
            short += dot(rounding, (reach <= len(NODES) * rounding).to(rounding)) if is_aligned else 0.0
        shown, assumed, rounded, reached = norms.tolist()
        if shown > max(reached / policy.WILD, rounded * policy.WILD):
            return None
        slope = float(loss @ SLOPE)
        truncation, bend = abs(slope - float(loss @ FINER_SLOPE)), float(abs(FOURTH_DIFFERENCES @ loss).max())
        doubt = 4 * assumed + bend / 2 + 2 * truncation + short / 2
        if not math.isfinite(slope + doubt):
            return None
        return Line(taken, slope, 2 * shown + truncation if shown else assumed, doubt, not shown)

    def _blocks(self, rows: list[Tensors], cotangents: Cotangents) -> Iterator[tuple[Tensor, Tensor, Precision]]:
        """The outputs at the nodes as the rows of matrices, a chunk of entries at a time, with their cotangents."""
        for k, (v, y) in enumerate(zip(cotangents, self.outputs, strict=True)):
            for start in range(0, 0 if v is None else y.numel(), CHUNK):
                assert v is not None
                weights = wide(v.reshape(-1)[start : start + CHUNK])
                block = torch.stack([row[k].reshape(-1)[start : start + CHUNK] for row in rows])
                yield block if weights.all() else block.masked_fill_(weights == 0, 0.0), weights, precision_of(y.dtype)

    def rise(self, index: int, step: Tensor) -> tuple[float, float] | None:
        """How the loss changes over one step, and the part of that which rounding could make."""
        if not (found := self._at(self._moved(self.only(index, step)))):
            return None
        rise = rounding = 0.0
        for v, there, here in zip(self.cotangents, found, self.outputs, strict=True):
            if v is not None:
                change = there.sub_(here).where(here.isfinite(), 0.0) * v
                rise += change.sum().item()
                rounding += 2 * precision_of(here.dtype).eps * norm(finite(wide(here)) * v * change.sign())
        return (rise, rounding) if math.isfinite(rise) else None

    def jumps(self, index: int, step: Tensor) -> bool:
        """Whether an output jumps on the way: its largest bend stays, however often the way is halved."""

        @lru_cache(maxsize=len(NODES))
        def at(share: float) -> Tensors:
            return self._at(self._moved(self.only(index, step), share)) or [y * math.nan for y in self.outputs]

        def bend(start: float) -> float:
            triples = zip(at(start), at(start + width / 2), at(start + width), strict=True)
            return max(peak(finite(a - 2 * b + c)) for a, b, c in triples)

        start, width = 0.0, 1.0
        first = bend(start) + max(peak(finite(y)) for y in self.outputs) * policy.TREAD
        while width > policy.TREAD**2:
            width /= 2
            start = max(start, start + width, key=bend)
        return bend(start) > policy.TREAD * first

    def only(self, index: int, step: Tensor) -> Cotangents:
        return [step if k == index else None for k in range(len(self.layer.point))]

    def entry(self, index: int, position: int) -> Tensor:
        """The direction of one entry."""
        direction = wide(self.layer.point[index]).new_zeros(self.layer.point[index].shape)
        direction.view(-1)[position] = 1
        return direction

    def slopes(self, index: int, direction: Tensor, losses: Sequence[Cotangents]) -> list[tuple[float, float]]:
        """For each loss, the slope along a direction and a bound on its error, at the best of a few steps."""
        precision = precision_of(self.layer.point[index].dtype)
        found: list[list[tuple[float, float]]] = [[] for _ in losses]
        uniform = [spacing for spacing in self.spacings(index, precision) if not spacing.is_relative]
        for spacing in uniform[: policy.QUICK_TRIES]:
            walk = self._walk(self.only(index, self.step(index, direction, spacing)))
            taken = walk and walk[1][index]
            if not walk or taken is None or not (length := dot(taken, direction) / dot(direction, direction)):
                continue
            turned = norm(taken / length - direction) / norm(direction)  # Rounding the step turns it a little.
            lines = [self._read(*walk, cotangents) for cotangents in losses]
            for each, line in zip(found, lines, strict=True):
                each += [(line.slope / length, (line.doubt + 3 * turned * abs(line.slope)) / length)] if line else []
            if all(line and (line.is_flat or line.noise <= sharpest(precision) * abs(line.slope)) for line in lines):
                break
        return [min(each, key=lambda pair: pair[1], default=(math.nan, math.inf)) for each in found]

    def limit(self, index: int, position: int) -> float | None:
        """The slope beside an entry, roughly. None if secants over shrinking steps grow without bound on a side."""
        x, found = self.layer.point[index], None
        size, eps = magnitudes(x).reshape(-1)[position].item(), precision_of(x.dtype).eps
        for sign in (1, -1):
            steps = [sign * size * eps ** (power / 6) for power in (1, 2, 3)]
            rises = [self.rise(index, self.entry(index, position) * step) for step in steps]
            secants = [(rise[0] / step, abs(rise[1] / step)) for rise, step in zip(rises, steps, strict=True) if rise]
            if len(secants) == len(steps):
                (first, _), (second, _), (found, noise) = secants
                growth, before = abs(found) - abs(second), max(abs(second) - abs(first), 0.0)
                if growth > policy.CONVERGES * before + noise + policy.CLEAR_SHARE**2 * abs(found):
                    return None
        return found
