"""Confirming a gradient by finite differences: along lines through ever smaller groups of its rows and columns."""

import math
from dataclasses import dataclass
from functools import cached_property, reduce
from itertools import pairwise

import torch
from torch import Tensor

from gradproof.checking.numerics import policy
from gradproof.checking.numerics.decide import Decision, Estimate, Slices, Term, count, is_seen
from gradproof.checking.numerics.tensors import along, dot, finite, magnitudes, norm, over_slices, rms, typical, wide
from gradproof.checking.truth.arithmetic import Quantity
from gradproof.checking.truth.differences import Differences, Line, Spacing, sharpest
from gradproof.checking.truth.entries import Entries
from gradproof.checking.truth.kinks import both_sides


@dataclass
class Budget:
    """The lines that a check may still spend on groups."""

    lines: int


@dataclass
class Refuted(Exception):
    """Ends a survey."""

    slope: Decision
    """Along the line that showed it; for a single entry, per unit of that entry."""
    position: int | None = None
    caveat: str | None = None


class Survey:
    """Of one gradient. `unseen` holds the slices that could still be zeroed or doubled."""

    def __init__(
        self, entries: Entries, differences: Differences, index: int, gradient: Tensor, unseen: Slices
    ) -> None:
        self.entries, self.differences, self.index = entries, differences, index
        self.gradient, self.unseen = gradient, [mask.clone() for mask in unseen]
        self.precision = entries.truths_precisions[index]
        self.spacings = differences.spacings(index, self.precision)
        self.resolution = math.inf
        self.met_a_feature = False
        """Whether a line left the domain, or stepped over a jump or a peak."""
        self._draws = entries.subject.draws

    def run(self, budget: Budget) -> None:
        """Raises `Refuted`."""
        zeros = self.gradient == 0
        # A gradient that is only the rounding of terms that cancel has no shares to show.
        if not self._is_independent(norm(self.gradient) / policy.INDEPENDENT) and not zeros.all():
            self._look(torch.ones_like(zeros), is_aligned=False)
            if self.resolution > policy.CONVERGENCE:
                self._look(~zeros)
            for axis in range(len(self.unseen)):
                self._by_groups(axis, ~zeros, budget)
        if zeros.any() and (self.resolution > policy.CONVERGENCE / math.sqrt(zeros.numel()) or self._only(zeros)):
            self._look_at_zeros(zeros)
        rest = reduce(torch.logical_or, [along(mask, axis, zeros) for axis, mask in enumerate(self.unseen)])
        if rest.any() and self._is_independent(self._bound(rest)):
            self.unseen = [torch.zeros_like(mask) for mask in self.unseen]

    def _only(self, entries: Tensor) -> int:
        """How many unseen slices hold nothing but these entries."""
        return count([mask & full for mask, full in zip(self.unseen, over_slices(entries, torch.all), strict=True)])

    def _by_groups(self, axis: int, moving: Tensor, budget: Budget) -> None:
        """Halve a group until its slices show. Those of like size go together, so that none drowns another."""
        sizes = over_slices(self.gradient.abs(), torch.sum)[axis]
        order = sizes.argsort(descending=True)
        groups, unresolved = [order[sizes[order] > 0]], 0
        while groups and budget.lines > 0 and unresolved < policy.MOST_UNRESOLVED:
            group = groups.pop()
            if not len(group := group[self.unseen[axis][group]]):
                continue
            chosen = along(torch.zeros_like(self.unseen[axis]).index_fill_(0, group, True), axis, moving)
            blurs = self._look(chosen & moving, goal=(axis, group))
            budget.lines -= len(blurs)
            left = group[self.unseen[axis][group]]
            if len(group) == 1 or min(blurs) > 1:
                unresolved += len(left)
            elif len(left):
                groups += reversed(left.chunk(2))

    def _look(self, entries: Tensor, is_aligned: bool = True, goal: tuple[int, Tensor] | None = None) -> list[float]:
        """Take lines through these entries until one is sharp, or shows the group in `goal` or is worth halving it.
        Returns the relative error of each.

        On an aligned line every entry steps uphill, so that each slice has a large share of the change.
        """
        direction = self._draws.signed(self.gradient) * entries
        if is_aligned:
            direction.copysign_(self.gradient)
        enough, blurs = policy.CLOSE if goal and len(goal[1]) > 1 else sharpest(self.precision), {}
        for spacing in self.spacings:
            blurs[spacing] = math.inf
            if line := self._line(direction, spacing, is_aligned):
                shares = self._shares(line)
                residual, size = abs(shares.sum().item() - line.slope), max(norm(shares), abs(shares.sum().item()))
                for mask, sums in zip(self.unseen, over_slices(shares, torch.sum), strict=True):
                    mask &= ~is_seen(sums.abs(), residual, line.noise)
                blurs[spacing] = (residual + line.noise) / size if size else 0.0
                if blurs[spacing] <= enough or (goal and not self.unseen[goal[0]][goal[1]].any()):
                    break
        best = min(blurs, key=lambda spacing: blurs[spacing], default=None)
        if best and goal is None and blurs[best]:
            self.resolution = min(self.resolution, blurs[best])
            self.spacings.sort(key=lambda spacing: spacing != best)
        return list(blurs.values()) or [math.inf]

    def _look_at_zeros(self, zeros: Tensor) -> None:
        """A claim of zero has no share to show, so the outputs must be seen not to follow these entries."""
        if self._is_level_far(zeros) or self._is_independent(bound := self._bound(zeros)):
            self.unseen = [mask & ~full for mask, full in zip(self.unseen, over_slices(zeros, torch.all), strict=True)]
        elif not bound <= policy.DOUBLED * typical(self.gradient) * math.sqrt(int(zeros.sum())):
            self.unseen = [mask | some for mask, some in zip(self.unseen, over_slices(zeros, torch.any), strict=True)]

    def _bound(self, entries: Tensor) -> float:
        """On the norm of the true gradient at these entries. Every step gets its chance to refute the claim."""
        direction, bound = self._draws.signed(self.gradient) * entries, math.inf
        for spacing in self.spacings:
            if (line := self._line(direction, spacing, False)) and (least := self._steps(line)[entries].abs().min()):
                bound = min(bound, (abs(line.slope) + norm(self._shares(line)) + line.doubt) / least.item())
            if bound <= policy.INDEPENDENT**2 * self._usual_slope:
                break
        return bound

    def _is_independent(self, bound: float) -> bool:
        return self.precision.name == "float64" and bound <= policy.INDEPENDENT * self._usual_slope

    @cached_property
    def _usual_slope(self) -> float:
        pairs = zip(self.differences.cotangents, self.differences.outputs, strict=True)
        sizes = [norm(finite(wide(v) * wide(y))) for v, y in pairs if v is not None]
        return max(rms(self.gradient), math.hypot(*sizes) / (typical(self.differences.layer.point[self.index]) or 1.0))

    def _is_level_far(self, entries: Tensor) -> bool:
        x = finite(wide(self.differences.layer.point[self.index]))
        far = magnitudes(x).clamp_(min=typical(x)).mul_(self._draws.signed(x).abs() * policy.FAR) * entries
        return any(self.differences.rise(self.index, step) == (0, 0) for step in (-far, far, far.copysign(x)))

    def _steps(self, line: Line) -> Tensor:
        steps = line.steps[self.index]
        assert steps is not None
        return steps

    def _shares(self, line: Line) -> Tensor:
        return self.gradient * self._steps(line)

    def _measure(self, direction: Tensor, spacing: Spacing, is_aligned: bool) -> Line | None:
        step = self.differences.step(self.index, direction, spacing)
        return self.differences.line(self.differences.only(self.index, step), is_aligned)

    def _line(self, direction: Tensor, spacing: Spacing, is_aligned: bool) -> Line | None:
        """A line, unless it refutes the gradient."""
        line = self._measure(direction, spacing, is_aligned)
        self.met_a_feature |= line is None
        if line and not self._decide(line, is_aligned, is_final=False).agrees:
            # An error that is small beside the whole line may still be all in one entry.
            position = self._bisect(direction, spacing, line)
            self._refute(self.differences.entry(self.index, position), spacing, False, position)
            self._refute(direction, spacing, is_aligned)
        return line

    @cached_property
    def _allowance(self) -> Tensor:
        """What the gradient may be off by in each entry. In a tail that only keeps it from being refuted."""
        entries = self.entries
        allowance = entries.settled(self.index).allowance
        return torch.maximum(allowance, entries.precision(self.index).outright * entries.unsaturated[self.index])

    def _decide(self, line: Line, is_aligned: bool, is_final: bool = True, per: float = 1.0) -> Decision:
        shares = self._shares(line)
        predicted = shares.sum()
        error = {"truncation": line.doubt, "convergence": policy.CONVERGENCE * max(norm(shares), abs(predicted.item()))}
        if is_final:
            slack = self._allowance * self._steps(line).abs()
            error["truncation"] += slack.sum().item() if is_aligned else norm(slack)
        slope = predicted.new_tensor(line.slope / per)
        return Decision(
            predicted / per,
            Estimate(slope, slope, {k: Term(predicted.new_tensor(e / abs(per))) for k, e in error.items()}),
        )

    def _refute(self, direction: Tensor, spacing: Spacing, is_aligned: bool, position: int | None = None) -> None:
        """A true error shows at every step that is sharp enough. That of a staircase does not."""
        others = [each for each in self.spacings if each.is_relative == spacing.is_relative and each != spacing]
        gap, refuting = 0.0, []
        for each in (spacing, spacing._replace(size=spacing.size * policy.OTHER_VALUES), *others):
            line = self._measure(direction, each, is_aligned)
            length = line and dot(self._steps(line), direction) / dot(direction, direction)
            decision = self._decide(line, is_aligned, per=length) if line and length else None
            if line and decision and not decision.agrees:
                refuting.append((decision, line))
                gap = gap or decision.error.item()
            elif len(refuting) < 2:
                return
            elif decision and (decision.error + decision.allowance).item() < policy.DOUBLED * gap:
                raise Refuted(decision, caveat="staircase")
        decision, line = max(refuting, key=lambda pair: pair[0].margin)
        if self._swing(line) > policy.CLEAR_SHARE * abs(self._shares(line).sum().item() - line.slope):
            raise Refuted(decision, caveat="swings")
        if position is not None and line.is_flat and self._moves_at_all():
            raise Refuted(decision, position)
        raise Refuted(decision, position, "flat" if line.is_flat else None)

    def _swing(self, line: Line) -> float:
        """How far the predictions from other points on the line go back and forth. A line sees only their mean."""
        layer, steps = self.differences.layer, self._steps(line)
        gradient, predictions = Quantity(layer, "gradient", self.differences.cotangents, layer.point), []
        for share in policy.SWING_SHARES:
            moves = [steps * share if k == self.index else torch.zeros_like(wide(x)) for k, x in enumerate(layer.point)]
            if all(sides := list(map(gradient.at, both_sides(layer, moves)))):
                predictions.append(sum(dot(wide(side[self.index]), steps) for side in sides if side) / 2)
        changes = [after - before for before, after in pairwise(predictions)]
        return sum(map(abs, changes)) - abs(sum(changes))

    def _moves_at_all(self) -> bool:
        line = self._measure(self._draws.signed(self.gradient), self.spacings[0], False)
        return line is not None and abs(line.slope) > line.doubt

    def _bisect(self, direction: Tensor, spacing: Spacing, line: Line) -> int:
        """The position of an entry that carries much of a line's residual."""
        positions, residual = direction.reshape(-1).nonzero().view(-1), self._shares(line).sum().item() - line.slope
        while len(positions) > 1:
            first, second = positions.chunk(2)
            part = torch.zeros_like(direction, memory_format=torch.contiguous_format)
            part.view(-1)[first] = direction.reshape(-1)[first]
            half = self._measure(part, spacing, False)
            share = self._shares(half).sum().item() - half.slope if half else 0.0
            positions, residual = (first, share) if abs(share) >= abs(residual - share) else (second, residual - share)
        return int(positions[0])
