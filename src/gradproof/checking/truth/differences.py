"""Finite differences of the layer itself as the truth.

A quick test along one random direction can only pass. What it leaves is judged one variable at a time: by lines
near the given point, and then by whether the gradient at the point is one that its neighbours allow.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import cache, partial
from itertools import chain

import torch
from torch import Tensor

from gradproof.checking.bench import Bench
from gradproof.checking.call import Call, LayerError
from gradproof.checking.compare import outright
from gradproof.checking.evidence import Estimate, Evidence, Reading, bounded, located, or_failed
from gradproof.checking.tensors import (
    Cotangents,
    Tensors,
    all_finite,
    dot,
    finite,
    identical,
    narrow,
    norm,
    peak,
    typical,
    wide,
)
from gradproof.checking.truth import zeros
from gradproof.checking.truth.continuity import impossible_at_the_point
from gradproof.checking.truth.entries import Entries
from gradproof.checking.truth.line import Measurement
from gradproof.checking.truth.search import POLICY, Search
from gradproof.checking.truth.tails import SATURATED, tail_slack
from gradproof.results import Finding

DOUBLED = 0.5
"""The error of a doubled gradient, relative to what it claims. A pass must be able to see this much."""
QUICK_STEP, QUICK_TOLERANCE, QUICK_RESOLUTION = 2.0**-26, 2.0**-20, 2.0**-11
ENTRY_POLICY = 2.0**-11
"""The relative error of a single entry that is never reported."""
SUSPECT = 0.3
"""A residual above this share of its noise bound is traced to an entry."""
ROUGH_ZERO = 256
"""Noise in units of rounding, beyond which a forward pass is too rough to show that its gradient is zero."""


class Differences:
    def __init__(self, bench: Bench) -> None:
        self.bench = bench
        self._mismatches: dict[int, Measurement] = {}
        self._jumps: dict[int, Reading] | None = None
        self._changes: Tensors | None = None
        self._entries = cache(partial(Entries, bench))

    def judge(self) -> list[Reading]:
        bench = self.bench
        indices = range(len(bench.gradients))
        if not all(bench.finite):
            outputs = [y for y, v in zip(bench.outputs, bench.cotangents, strict=True) if v is not None]
            if any(y.isnan().any() for y in outputs) or not any(y.isfinite().any() for y in outputs):
                return [
                    bench.undecided(k, "not finite", "the output is not finite; check at other values") for k in indices
                ]
            bench.not_checked["infinite outputs"] = "they have no derivative"
        is_double = bench.precision.dtype == torch.float64 and all(bench.finite)
        quick = self._quick([bench.draws.signed(x) for x in bench.call.point]) if is_double else {}
        if len(quick) < len(indices) and not self._repeats():
            detail = "two calls with the same arguments and seed differ; pass the noise or its generator as an argument"
            return [bench.undecided(k, "not repeatable", detail) for k in indices]
        readings: list[Reading] = []
        for k in indices:
            # Once the check has failed, the other variables need only the test that a pass would have had.
            cleared = quick.get(k) or (is_double and any(r.failed for r in readings) and self._quick_alone(k))
            readings.append(cleared or self.judge_variable(k))
        if any(reading.finding.verdict != "pass" for reading in readings):
            return readings
        for other in filter(None, chain([bench.balanced(self._changes if quick else None)], bench.each_output())):
            again = Differences(other)
            again._mismatches = self._mismatches
            further = again.judge()
            readings = or_failed(readings, further)
            for reading in further:
                if reading.finding.verdict == "inconclusive":
                    bench.not_checked[f"{reading.finding.label} through the smaller outputs"] = reading.finding.detail
            if any(reading.failed for reading in readings):
                break
        return readings

    def _quick_alone(self, index: int) -> Reading | None:
        """The quick test for one variable, on both sides so that no tie with another escapes it."""
        point = self.bench.call.point
        move = self.bench.draws.signed(point[index])
        sides = [[side if k == index else x.new_zeros(()) for k, x in enumerate(point)] for side in (move, -move)]
        return self._quick(sides[0]).get(index) and self._quick(sides[1]).get(index)

    def _quick(self, moves: Tensors) -> dict[int, Reading]:
        """One more forward pass, with all variables moved at once. Gives the variables that it clears."""
        bench, moved, reaches = self.bench, [], []
        for x, move in zip(bench.call.point, moves, strict=True):
            reaches.append(QUICK_STEP * (norm(x) / math.sqrt(x.numel() or 1) or 1.0))
            moved.append(torch.add(x, move, alpha=reaches[-1] if math.isfinite(reaches[-1]) else 0))
        try:
            outputs = bench.call.values(moved)
        except LayerError:
            return {}
        if [y.shape for y in outputs] != [y.shape for y in bench.outputs]:
            return {}
        self._changes = [after - before for after, before in zip(outputs, bench.outputs, strict=True)]
        observed = sum(
            dot(v, change) for v, change in zip(bench.cotangents, self._changes, strict=True) if v is not None
        )
        predicted = [dot(g, to.sub_(x)) for g, to, x in zip(bench.gradients, moved, bench.call.point, strict=True)]
        residual, cleared = abs(observed - sum(predicted)), {}
        for index, (gradient, reach, share) in enumerate(zip(bench.gradients, reaches, predicted, strict=True)):
            allowance = QUICK_TOLERANCE * norm(gradient) * reach
            if residual <= allowance < QUICK_RESOLUTION * abs(share):
                cleared[index] = bench.passed(
                    index, residual / allowance, allowance / abs(share) + POLICY + bench.approx
                )
        return cleared

    def _repeats(self) -> bool:
        """Whether the forward pass gives the same again, up to the rounding that atomic sums reorder."""
        bench = self.bench
        again = bench.call.values(bench.call.point)
        if all(map(identical, again, bench.outputs)):
            return True
        limit = math.sqrt(bench.precision.eps)
        return all(
            a.shape == b.shape and norm(finite(wide(a) - wide(b))) <= limit * norm(finite(wide(b)))
            for a, b in zip(again, bench.outputs, strict=True)
        )

    def judge_variable(self, index: int) -> Reading:
        bench = self.bench
        x, claimed = bench.call.point[index], bench.gradients[index]
        if not x.numel():
            return bench.passed(index, 0.0, None)
        bench.precision.measure()
        if not all_finite(claimed):
            return self._judge_not_finite(index)
        scattered = Search(bench, index, bench.cotangents, bench.draws.signed(x))
        is_zero = self._is_zero(index)
        if is_zero:
            scattered.run(self._is_calm)
            if not scattered.mismatch:  # A slope may hide below the rounding of a large output.
                scattered.run(lambda _: True, (max(scale for scale in scattered.plan.scales if not scale.relative),))
        else:
            goal = 4 * scattered.plan.goal
            scattered.run(lambda found: found.noise <= goal * found.spread)
        searches = [scattered] if is_zero or scattered.mismatch else [scattered, self._aligned(index)]
        # Over many treads, a quantiser has the slope that a straight-through gradient claims.
        if scattered.mismatch and scattered.mismatch.is_flat and zeros.is_reduced(bench, index):
            # A loss can be level along one random direction by chance.
            aligned = self._aligned(index)
            searches += [aligned] if aligned.mismatch else []
        mismatch = searches[-1].mismatch
        matches = [found for search in searches for found in search.matches]
        if (tread := searches[-1].on_a_tread()) is not None:
            if is_zero and mismatch:
                return self._at_the_point(index) or self._conclude(index, [tread], is_zero)
            is_unseen = mismatch or not any(found.resolution < DOUBLED for found in matches)
            if not is_zero and (is_unseen or abs(tread.predicted) > max(tread.noise / 2, 2 * abs(tread.observed))):
                return self._at_the_point(index) or self._straight_through(index)
        if mismatch and not mismatch.is_flat:
            return self._mismatch(index, mismatch)
        if not mismatch and (unclaimed := zeros.along_claimed_zeros(bench, index)):
            return self._mismatch(index, unclaimed)
        if is_zero and (zeros.could_hide_a_slope(bench, index, matches) or zeros.matters_from_afar(bench, index)):
            return self._weak(index)
        is_noise = is_zero and bool(claimed.any())
        if not is_noise and (
            reading := (None if mismatch else self._lone_entry(index, scattered)) or self._at_the_point(index)
        ):
            return reading
        if mismatch:
            return bench.passed(index, 0.0, None) if self._is_negligible(index) else self._straight_through(index)
        return self._conclude(index, matches, is_zero)

    def _straight_through(self, index: int) -> Reading:
        detail = (
            f"the output is flat in {self.bench.call.variables[index].name}, yet {self.bench.label(index)} predicts "
            "a change: it looks straight-through; pass against= with the intended gradient"
        )
        return self.bench.undecided(index, "straight-through", detail)

    def _aligned(self, index: int) -> Search:
        """Every entry steps uphill, so that an error common to all of them adds up."""
        bench = self.bench
        cotangents = bench.structured_cotangents()
        uphill = finite(wide(bench.backward(cotangents)[index]))
        search = Search(bench, index, cotangents, bench.draws.signed(uphill).abs() * uphill.sign(), aligned=True)
        search.run(lambda found: found.noise <= search.plan.goal * abs(found.predicted))
        return search

    def _conclude(self, index: int, matches: list[Measurement], is_zero: bool) -> Reading:
        bench = self.bench
        if not matches:
            detail = f"no step in {bench.call.variables[index].name} gives finite, consistent outputs; pass against="
            return bench.undecided(index, "weak evidence", detail)
        margin = max(found.margin for found in matches)
        resolution = min(found.resolution for found in matches)
        if resolution < DOUBLED and not is_zero:
            if zeros.could_hide_entries(bench, index, resolution):
                bench.not_checked[f"parts of {bench.label(index)}"] = (
                    "the rounding of so few outputs can hide wrong entries or rows; pass against= to judge each entry"
                )
            return bench.passed(index, margin, resolution)
        if (is_zero or self._is_negligible(index)) and any(map(self._is_calm, matches)):
            if bench.precision.is_half and not bench.weights:
                unseen = zeros.unseen_slope(bench, index, matches)
                bench.not_checked[f"whether {bench.label(index)} is zero or only small"] = (
                    f"a gradient of norm below about {unseen:.1g} would not have been seen; pass against="
                )
            return bench.passed(index, margin, None)
        return self._weak(index)

    def _weak(self, index: int) -> Reading:
        precision, label = self.bench.precision.name, self.bench.label(index)
        unseen = f"a doubled {label}" if self.bench.gradients[index].any() else f"that {label} is zero, as claimed"
        detail = f"in {precision}, finite differences could not have seen {unseen}; pass against="
        return self.bench.undecided(index, "weak evidence", detail)

    def _is_zero(self, index: int) -> bool:
        """Whether the claimed gradient is zero, or only the rounding of terms that cancel."""
        bench = self.bench
        size = norm(wide(bench.gradients[index]))
        if size <= bench.precision.tiny * bench.precision.eps * 4 * math.sqrt(bench.gradients[index].numel()):
            return True
        # A scaled cotangent rounds differently, but would only scale a true gradient.
        other = [v if v is None else v * 0.75 for v in bench.cotangents]
        again = wide(bench.backward(other)[index]) / 0.75
        change = norm(again - wide(bench.gradients[index]))
        return change > size / 4 and self._is_small(index, outright(bench.precision) * 2**12)

    def _is_small(self, index: int, share: float) -> bool:
        """Whether the claimed gradient is below a share of the outputs' size over the variable's."""
        bench = self.bench
        size = max(1.0, *(peak(finite(y)) for y in bench.outputs)) / min(typical(bench.call.point[index]) or 1.0, 1.0)
        return peak(bench.gradients[index]) <= share * size

    def _is_negligible(self, index: int) -> bool:
        """Whether the gradient is below the rounding of a unit slope, as in a saturated activation."""
        return peak(self.bench.gradients[index]) <= min(outright(self.bench.precision), 2.0**-14)

    def _is_calm(self, found: Measurement) -> bool:
        """Whether the outputs are no rougher than rounding, of their own size or of the variable's."""
        units = [torch.ones_like(noise) for noise in found.trace.noise]
        terms = found.weighted(units) * typical(found.line.centre) * self.bench.precision.eps
        limit = 16 if self.bench.precision.is_half else ROUGH_ZERO
        return found.weighted(found.trace.noise) <= limit * (found.weighted(found.trace.rounding) + terms)

    def _tail_slack(self, index: int, claimed: Tensor) -> Tensor:
        bench = self.bench
        cotangents = [v if v is None else narrow(bench.draws.signed(v) * peak(v), v) for v in bench.cotangents]
        return tail_slack(bench, bench.call, Call.gradients, cotangents, index, claimed)

    def _is_below_a_tread(self, found: Measurement) -> bool:
        """A saturated output, or a term of one, moves in steps of the rounding at its natural size."""
        bench = self.bench
        # Only float64 has treads so fine that one can be allowed to an output which does move.
        stays = abs(found.observed) < abs(found.predicted) / SATURATED and not bench.precision.is_half
        if not (stays or bench.precision.dtype == torch.float64) or max(peak(finite(x)) for x in bench.call.point) <= 1:
            return False
        treads = [tail_slack(bench, bench.call, Call.values, (), k, wide(y)) for k, y in enumerate(bench.outputs)]
        return abs(found.residual) <= found.weighted(treads)

    def _mismatch(self, index: int, found: Measurement) -> Reading:
        bench, label, name = self.bench, self.bench.label(index), self.bench.call.variables[index].name
        claimed = wide(bench.backward(found.cotangents)[index]).clone()
        in_tail = self._tail_slack(index, claimed) * found.line.step.abs()
        if bench.precision.is_half and 8 * in_tail.sum().item() < found.total / 8:
            in_tail *= 0  # Half precision has this much slack at ordinary values too.
        if abs(found.residual) <= found.allowance + 8 * min(in_tail.sum().item(), 2 * norm(in_tail)) and claimed.any():
            return self._weak(index)
        if self._is_below_a_tread(found):
            return self._weak(index)
        self._mismatches[index] = found
        missing = index in bench.missing
        predicted, observed, slack = (
            x / found.line.length / 8 for x in (found.predicted, found.observed, found.allowance)
        )
        detail = (
            f"along a test direction, {label} predicts a slope of {predicted:.6g}, not {observed:.6g} ± {slack:.1g}"
        ) + ("; the backward pass gave None" if missing else "")
        evidence = Evidence("gradient", index, found.cotangents, claimed, missing=missing)
        return Reading(name, Finding(label, "fail", detail, margin=bounded(found.margin)), evidence)

    def _lone_entry(self, index: int, search: Search) -> Reading | None:
        """A residual that is small beside the whole gradient may still be all in one entry."""
        if not search.matches or self.bench.approx:
            return None
        entries, found = self._entries(index), search.matches[-1]
        suspects = [search.matches[0].roughest]
        if abs(found.residual) > SUSPECT * found.noise:
            suspects.append(entries.bisect(found))
        claimed = wide(self.bench.gradients[index])
        largest = max(peak(finite(gradient)) for gradient in self.bench.gradients)
        for position in dict.fromkeys(suspects):
            if position is None:
                continue
            claim = claimed.reshape(-1)[position].item()
            slack = (ENTRY_POLICY + 4 * outright(self.bench.precision)) * (abs(claim) + typical(claimed))
            slack += 0.0 if self.bench.precision.is_half else outright(self.bench.precision) * largest
            slack += self._tail_slack(index, claimed).reshape(-1)[position].item()
            if entries.refutes(position, self.bench.cotangents, claim, slack) and entries.is_steady(position):
                return self._wrong_entries(index, self.bench.cotangents, [position])
        return None

    def _wrong_entries(self, index: int, cotangents: Cotangents, entries: Sequence[int] | None) -> Reading | None:
        bench = self.bench
        claimed = wide(bench.backward(cotangents)[index]).clone()
        expected, error = self.gradient(index, cotangents, entries)
        policy = (ENTRY_POLICY if entries else POLICY) + bench.approx + outright(bench.precision)
        allowance = error + policy * (finite(expected).abs() + typical(claimed))
        if not (wrong := ~((claimed - expected).abs() <= allowance) & ~expected.isnan()).any():
            return None
        evidence = Evidence("gradient", index, cotangents, claimed, expected, allowance, index in bench.missing)
        margin = bounded(peak(((claimed - expected) / allowance)[wrong]))
        finding = Finding(bench.label(index), "fail", margin=margin)
        return Reading(bench.call.variables[index].name, located(finding, finding.label, evidence), evidence)

    def _judge_not_finite(self, index: int) -> Reading:
        """A NaN or infinite gradient is wrong wherever the output has a slope that the dtype can hold."""
        bench, entries = self.bench, self._entries(index)
        claimed = wide(bench.gradients[index])
        bad = (~claimed.isfinite()).reshape(-1).nonzero().reshape(-1)
        positions = bad[torch.linspace(0, len(bad) - 1, min(len(bad), 4), device=bad.device).long()].tolist()
        slopes = [entries.tame_slope(position, bench.cotangents) for position in positions]
        if not all(bench.finite) or None in slopes:
            detail = (
                f"the true {bench.label(index)} may be infinite here, or too large for its dtype; check at other values"
            )
            return bench.undecided(index, "not finite", detail)
        expected, allowance = claimed.new_full(claimed.shape, torch.nan), claimed.new_ones(claimed.shape)
        expected.view(-1)[positions], allowance.view(-1)[positions] = claimed.new_tensor(slopes).T
        evidence = Evidence("gradient", index, bench.cotangents, claimed, expected, allowance)
        finding = located(Finding(bench.label(index), "fail", margin=bounded(math.inf)), bench.label(index), evidence)
        detail = f"{len(bad)} of {claimed.numel()} entries are not finite; {finding.detail.partition('; ')[2]}"
        return Reading(bench.call.variables[index].name, replace(finding, detail=detail), evidence)

    def _at_the_point(self, index: int) -> Reading | None:
        """The lines pass near the given point. The gradient there must be one that its neighbours allow."""
        if self._jumps is None:
            self._jumps = impossible_at_the_point(self.bench)
        return self._jumps.get(index)

    def gradient(self, index: int, cotangents: Cotangents, entries: Sequence[int] | None = None) -> Estimate:
        return self._entries(index).estimate(cotangents, entries)

    def slope(self, index: int, cotangents: Cotangents, direction: Tensor) -> tuple[float, float]:
        return self._entries(index).slope(cotangents, direction)

    def locate(self, reading: Reading) -> Reading:
        evidence = reading.evidence
        if evidence is None or reading.finding.probe or (found := self._mismatches.get(evidence.index)) is None:
            return reading
        entries = self._entries(evidence.index)
        chosen = None if entries.are_few else [entries.bisect(found)]
        return self._wrong_entries(evidence.index, found.cotangents, chosen) or reading
