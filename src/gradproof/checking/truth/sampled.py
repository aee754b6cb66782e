"""A layer and a reference that each draw their own noise: only their means can be compared.

If the two have one distribution, the differences of paired draws are symmetric about zero. Then the sum of the
differences exceeds t times the root of the sum of their squares with probability at most 2 exp(-t^2 / 2), however
few the draws and whatever the distribution.
"""

import math
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from gradproof.checking.compare import outright
from gradproof.checking.evidence import Evidence, Reading, bounded, located
from gradproof.checking.tensors import Tensors, all_finite, dot, finite, identical, peak, typical, wide
from gradproof.checking.truth.differences import DOUBLED, Differences
from gradproof.checking.truth.reference import Reference, widened
from gradproof.results import FORWARD, Finding

FALSE_ALARM_RATE = 5e-7
MIN_DRAWS, MAX_VALUES = 256, 2**24
"""At least this many draws; beyond that, no more than make this many values."""
PILOT_SHARE = 4
"""One draw in this many is spent on choosing the directions along which entries are pooled."""


class Means:
    """Running sums of the differences for one tensor, by entry and along a few directions."""

    def __init__(self, like: Tensor, pilot: int, slack: float) -> None:
        self.ours, self.theirs, self.squares = (wide(like).new_zeros(like.shape) for _ in range(3))
        self.count, self.pilot, self.slack = 0, pilot, slack
        self.directions: Tensors = []
        self.pooled: list[list[float]] = []
        self.varies = False
        self._first: tuple[Tensor, Tensor] | None = None

    def add(self, ours: Tensor, theirs: Tensor) -> None:
        ours, theirs = wide(ours), wide(theirs)
        self._first = self._first or (ours.clone(), theirs.clone())
        self.varies = self.varies or not identical(theirs, self._first[1]) or not identical(ours, self._first[0])
        difference = ours - theirs
        self.ours += ours
        self.theirs += theirs
        self.squares.addcmul_(difference, difference)
        for direction, values in zip(self.directions, self.pooled, strict=True):
            values.append(dot(direction, difference))
        self.count += 1
        if self.count == self.pilot:
            self.directions = [self.ours - self.theirs, self.theirs.clone(), torch.ones_like(ours)]
            self.pooled = [[] for _ in self.directions]

    def judge(self, rate: float) -> tuple[Tensor, float, float]:
        """Each entry's allowance for the mean, the worst margin of the pooled tests, and the resolution."""
        mean = self.theirs / self.count
        rounding = self.slack * (mean.abs() + (self.squares / self.count).sqrt() + typical(mean))
        allowance = _threshold(rate / 2 / max(mean.numel(), 1)) * self.squares.sqrt() / self.count + rounding
        margin, resolution = 0.0, 1 / (peak(finite(mean / allowance)) or 1e-300)
        for direction, values in zip(self.directions, self.pooled, strict=True):
            limit = _threshold(rate / 2 / len(self.pooled)) * math.hypot(*values) / len(values)
            limit += dot(direction.abs(), rounding)
            margin = max(margin, abs(sum(values) / len(values)) / limit if limit else 0.0)
            resolution = min(resolution, limit / (abs(dot(direction, mean)) or 1e-300) if limit else math.inf)
        return allowance, margin, resolution


def _threshold(rate: float) -> float:
    return math.sqrt(2 * math.log(2 / rate))


class Sampled(Reference):
    samples = MIN_DRAWS
    """The most draws to take."""

    def judge(self) -> list[Reading]:
        bench = self.bench
        draws = max(MIN_DRAWS, min(self.samples, MAX_VALUES // max(bench.largest, 1)))
        slack = outright(bench.precision) / 2 + bench.approx
        outputs = [Means(y, draws // PILOT_SHARE, slack) for y in bench.outputs]
        gradients = [Means(g, MIN_DRAWS // PILOT_SHARE, slack) for g in bench.gradients]
        cotangents = widened(bench.cotangents)
        for draw in range(1, draws + 1):
            ours, theirs = bench.call.forward(draw=draw), self.call.forward(draw=-draw)
            _add(outputs, ours.outputs, theirs.outputs)
            if draw <= MIN_DRAWS:
                _add(gradients, ours.backward(bench.cotangents), theirs.backward(cotangents))
        if not all(all_finite(means.theirs) for means in (*outputs, *gradients)):
            return [Reading(FORWARD, Finding(FORWARD, "inconclusive", self._not_finite("value"), cause="not finite"))]
        rate = FALSE_ALARM_RATE / (len(outputs) + len(gradients))
        forward = [self._judge_mean(means, rate, "forward", k) for k, means in enumerate(outputs)]
        worst = max(forward, key=lambda reading: reading.finding.margin or 0.0)
        if worst.failed:
            return [worst]
        # The pass is no sharper than the mean is. A mean near zero has no relative error to speak of.
        blur = max(reading.finding.resolution or 0.0 for reading in forward)
        worst = replace(worst, finding=replace(worst.finding, resolution=blur if blur < 1 else None))
        sharpness = f"to a relative error of {blur:.1g}" if blur < 1 else "but is too small to show a wrong factor"
        bench.not_checked["single forward values"] = (
            f"the layer draws its own noise; the mean of {draws} draws was compared {sharpness}, "
            "with false alarms below 1e-6"
        )
        exact = self._judge_for(bench.cotangents, bench.gradients) if not all(m.varies for m in gradients) else []
        return [worst, *(self._judge_noisy(k, m, rate) if m.varies else exact[k] for k, m in enumerate(gradients))]

    def _judge_noisy(self, index: int, means: Means, rate: float) -> Reading:
        """The mean must be right, and each draw's gradient must belong to that draw's forward pass."""
        by_mean = self._judge_mean(means, rate, "gradient", index)
        if by_mean.failed:
            return by_mean
        # A surrogate's gradient is not that of the forward pass.
        by_draw = None if index in self.fixed else Differences(self.bench).judge_variable(index)
        if by_draw and by_draw.finding.verdict != "inconclusive":
            return by_draw
        if (by_mean.finding.resolution or 0.0) < DOUBLED:
            return by_mean
        detail = f"the mean of {self.bench.label(index)} is too noisy to judge; pass the noise as an argument"
        return self.bench.undecided(index, "weak evidence", detail)

    def _judge_mean(self, means: Means, rate: float, kind: str, index: int) -> Reading:
        bench = self.bench
        allowance, pooled, resolution = means.judge(rate)
        ours, theirs = means.ours / means.count, means.theirs / means.count
        by_entry = bounded(peak(((ours - theirs) / allowance).where(ours != theirs, 0.0)))
        is_forward = kind == "forward"
        key, label = (FORWARD, FORWARD) if is_forward else (bench.call.variables[index].name, bench.label(index))
        margin = max(by_entry, bounded(pooled))
        if margin <= 1:
            return Reading(key, Finding(label, "pass", margin=margin, resolution=bounded(resolution)))
        name = f"mean {bench.output_name(index) if is_forward else label}"
        evidence = Evidence("forward" if is_forward else "gradient", index, bench.cotangents, ours, theirs, allowance)
        finding = Finding(label, "fail", margin=margin, summary=f"the {name} of {means.count} draws is wrong")
        if by_entry > 1:
            return Reading(key, located(finding, name, evidence), evidence)
        detail = f"over all entries together, it is off by {pooled:.2g} times what chance allows at a rate of 1e-6"
        return Reading(key, Finding(label, "fail", detail, finding.summary, margin=margin), evidence)


def _add(sums: Sequence[Means], ours: Tensors, theirs: Tensors) -> None:
    for means, a, b in zip(sums, ours, theirs, strict=True):
        means.add(a, b)
