"""Finite differences for single entries and chosen directions: to locate a failure, and to describe it."""

import itertools
import math
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from gradproof.checking.bench import Bench, Itself
from gradproof.checking.call import Call, LayerError
from gradproof.checking.evidence import Estimate
from gradproof.checking.precision import OVERFLOW_ROOM
from gradproof.checking.tensors import Cotangents, dot, finite, narrow, norm, peak, typical, ulp, wide
from gradproof.checking.truth.line import FEW_OUTPUTS, EntryLine, Line, Measurement, Scale
from gradproof.checking.truth.search import plan_for

FEW_ENTRIES, FEW_VALUES = 128, 2**20
"""Every entry of a variable is estimated if it has this few, and they times the largest tensor are this few."""
SHRINKS = 24
"""How often the step is quartered to see whether a slope is infinite."""
STEADY_NEIGHBOURS = 16
KEPT_VALUES = 2**8 * FEW_OUTPUTS
"""Lines through single entries serve any cotangent, so they are kept, up to this many outputs in all."""


class Entries:
    def __init__(self, bench: Bench, index: int) -> None:
        self.bench, self.index = bench, index
        self.plan, count = plan_for(bench, index), bench.call.point[index].numel()
        self.are_few = count <= FEW_ENTRIES and count * bench.largest <= FEW_VALUES
        self._lines: dict[tuple[int, Scale], Line] = {}
        self._room = KEPT_VALUES
        # With no kink to avoid, a longer step than the search starts with is the more accurate.
        first = [Scale(2.0**-11)] if bench.precision.dtype == torch.float64 else []
        self.scales = [*first, *self.plan.scales]

    @property
    def x(self) -> Tensor:
        return wide(self.bench.call.point[self.index])

    def _unit(self, position: int) -> Tensor:
        direction = torch.zeros_like(self.x, memory_format=torch.contiguous_format)
        direction.view(-1)[position] = 1
        return direction

    def _entry_slopes(self, cotangents: Cotangents, position: int) -> Iterator[tuple[float, float]]:
        """The slope in one entry with its error bound, at one scale after another."""
        for scale in self.scales:
            if scale.ray:
                continue
            if (line := self._lines.get((position, scale))) is None:
                line = EntryLine(self.bench, self.index, scale, position)
                if (size := sum(len(nodes[0]) for _, nodes in line.moved or ())) <= self._room:
                    self._lines[position, scale], self._room = line, self._room - size
            if (found := line.slope(cotangents)) is not None:
                yield found[0] / line.step.item(), found[1] / line.step.item()

    def _slopes(self, cotangents: Cotangents, direction: Tensor) -> Iterator[tuple[float, float]]:
        """The same along a direction."""
        top, single = peak(direction), int(direction.count_nonzero()) == 1
        for scale in self.scales:
            if scale.ray or (scale.relative and not single):
                continue
            line = Line(self.bench, self.index, scale, direction / top, centred=True)
            if (found := line.slope(cotangents)) is not None:
                # Rounding the step to the grid turns it a little.
                per_step = dot(line.step, direction) / dot(direction, direction)
                turned = norm(line.step / per_step - direction) / norm(direction)
                yield found[0] / per_step, (found[1] + 3 * turned * abs(found[0])) / per_step

    def slope(self, cotangents: Cotangents, direction: Tensor) -> tuple[float, float]:
        return self._sharpest(self._slopes(cotangents, direction)) if peak(direction) else (0.0, 0.0)

    def _sharpest(self, slopes: Iterator[tuple[float, float]]) -> tuple[float, float]:
        found = []
        for value, error in slopes:
            found.append((value, error))
            if error <= self.plan.goal / 16 * abs(value) or value == 0:
                break
        # A long step over a fast oscillation gives a small bound on nothing, so a slope that is seen comes first.
        return min(found, key=lambda pair: (4 * pair[1] > abs(pair[0]), pair[1]), default=(math.nan, math.inf))

    def refutes(self, position: int, cotangents: Cotangents, claim: float, slack: float) -> bool:
        """Whether the first scale and another rule the claim out, and none that is as sharp bears it out."""
        gaps, supports = [], []
        for value, error in self._entry_slopes(cotangents, position):
            if abs(value - claim) > error + slack:
                gaps.append(abs(value - claim))
            elif not gaps:
                return False
            else:
                supports.append(error)
        return len(gaps) > 1 and not any(error < max(gaps) / 2 for error in supports)

    def is_steady(self, position: int) -> bool:
        """Whether the claim for an entry holds all around the point. The middle of three tied values is linear in
        each alone, so differences of one entry do not show that kink."""
        bench = self.bench
        itself, claim = (
            Itself(bench, Call.gradients, bench.cotangents),
            bench.gradients[self.index].reshape(-1)[position],
        )
        for _ in range(STEADY_NEIGHBOURS):
            found = itself.nearby([bench.draws.signed(x) for x in bench.call.point])
            if (
                found
                and not abs(found[self.index].reshape(-1)[position].item() - claim.item()) <= abs(claim.item()) / 4
            ):
                return False
        return True

    def estimate(self, cotangents: Cotangents, entries: Sequence[int] | None) -> Estimate:
        x = self.x
        value, error = x.new_full(x.shape, torch.nan), x.new_full(x.shape, torch.inf)
        for at in range(x.numel()) if entries is None else entries:
            value.view(-1)[at], error.view(-1)[at] = self._sharpest(self._entry_slopes(cotangents, at))
        return Estimate(value, error)

    def bisect(self, found: Measurement) -> int:
        """The position of an entry that carries much of a line's residual."""
        line, cotangents = found.line, found.cotangents
        gradient = finite(wide(self.bench.call.gradients(line.point(0), cotangents)[self.index])).clone()
        start, stop = 0, gradient.numel()
        try:
            residual = line.residual(cotangents, gradient, slice(start, stop))
            while stop - start > 1:
                middle = (start + stop) // 2
                left = line.residual(cotangents, gradient, slice(start, middle))
                in_left = abs(left) >= abs(residual - left)
                start, stop, residual = (start, middle, left) if in_left else (middle, stop, residual - left)
        except LayerError:
            pass  # The entry is only a candidate; its own estimate decides.
        return start

    def one_sided(self, position: int, cotangents: Cotangents, step: float) -> tuple[float, float] | None:
        """The slope of the loss over one step in one entry, and the part of it that rounding could make."""
        bench, point = self.bench, list(self.bench.call.point)
        point[self.index] = narrow(self.x + step * self._unit(position), point[self.index])
        taken = (wide(point[self.index]) - self.x).reshape(-1)[position].item()
        try:
            outputs = bench.call.values(point)
        except LayerError:
            return None
        if not taken or [y.shape for y in outputs] != [y.shape for y in bench.outputs]:
            return None
        moved = noise = 0.0
        for v, after, before in zip(cotangents, map(wide, outputs), map(wide, bench.outputs), strict=True):
            if v is not None:
                moved += dot(wide(v), (after - before).where(before.isfinite(), 0.0))
                noise = math.hypot(noise, norm(wide(v) * finite(before) * (after != before)))
        slope = moved / taken
        return (slope, 2 * bench.precision.eps * noise / abs(taken)) if math.isfinite(slope) else None

    def tame_slope(self, position: int, cotangents: Cotangents) -> tuple[float, float] | None:
        """The slope beside an entry, roughly. None if it grows without bound or comes near overflow."""
        precision, found = self.bench.precision, None
        value = finite(self.x).reshape(-1)[position].abs()
        size, smallest = value.item() or typical(self.x) or 1.0, ulp(value, precision.dtype).item()
        steps = [step for k in range(2, SHRINKS) if (step := size / 4**k) >= smallest]
        least = 4 if precision.is_half else 32
        for sign in (1, -1):
            slopes = [seen for step in steps if (seen := self.one_sided(position, cotangents, sign * step))]
            if not slopes:
                continue
            clear = [(slope, noise) for slope, noise in slopes if abs(slope) > least * noise] or slopes[:1]
            # The rises of a slope that converges shrink with the step. Those of log(x) stay, and those of 1/x grow.
            rises = [abs(b) - abs(a) for (a, _), (b, _) in itertools.pairwise(clear[-3:])]
            slope, noise = clear[-1]
            grows = len(rises) == 2 and rises[1] > 0.7 * rises[0] > 0 and rises[1] > max(abs(slope) / 64, 2 * noise)
            # Half precision may have room for only two steps.
            grows = grows or (len(rises) == 1 and rises[0] > max(abs(slope) / 4, 2 * noise))
            if grows or (abs(slope) + noise) * OVERFLOW_ROOM > precision.max:
                return None
            found = (slope, noise + abs(sum(rises)) + precision.tiny)
        return found
