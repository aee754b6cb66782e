"""From decisions to readings: the sentences of a verdict are written here."""

import math
from collections.abc import Sequence
from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from gradproof.checking.evidence import Evidence, Reading
from gradproof.checking.layers.base import Kind, LayerError
from gradproof.checking.layers.replicas import Breakdown
from gradproof.checking.numerics.decide import Decision
from gradproof.checking.numerics.precision import Precision
from gradproof.checking.numerics.tensors import Cotangents, unravel
from gradproof.checking.subject import Subject
from gradproof.results import FORWARD, Cause, Finding

MAP_SIDE, MAX_PATHS = 32, 6
WORST_MARGIN = 1e30
"""Stands for an infinite or NaN error, which JSON cannot hold."""

STRAIGHT = "it looks straight-through; pass against= with the intended gradient"
UNDECIDED = {
    "flat": "the output is flat in {variable}, yet {name} predicts a change: " + STRAIGHT,
    "staircase": "the output is a staircase in {variable}, and {name} is not its slope: " + STRAIGHT,
    "not finite": "the true {name} is NaN or infinite here, or too large for its dtype; check at other values",
    "no output": "the output is not finite; check at other values",
    "not repeatable": "two calls with one seed and the same arguments differ; pass the noise or its generator to it",
    "ill conditioned": "at these values, rounding in {precision} could hide a zeroed or doubled {place}; use "
    "better-conditioned values or a wider dtype",
    "blunt": "finite differences in {precision} could not have seen a zeroed or doubled {place}; pass against= with a "
    "plain version, let the kernel take float64, or check smaller sizes",
    "saturated": "{name} is off only in tiny entries, by what rounding or underflow in {precision} could do; use "
    "values at which it does not saturate",
    "kinks": "so many kinks or ties meet here that {name} could not be placed among them; use other values",
    "hidden kink": "zeros in the arguments lie on a kink that rounding hides; give other values, or against=",
    "swings": "{name} swings faster here than a finite difference can follow; use other values, or pass against=",
    "diagonal": "{name} is right if {variable} is a symmetric matrix, and wrong if it is a triangular one; give it "
    "entries off the diagonal",
    "noisy": "the mean of {name} is too noisy to judge; pass the noise as an argument",
}
CAUSES: dict[str, Cause] = {"flat": "straight-through", "staircase": "straight-through", "no output": "not finite"}
CAUSES |= {"not finite": "not finite", "not repeatable": "not repeatable"}
"""The other reasons are weak evidence."""


class Wording:
    """For one result of a subject: a gradient, an output or the tangent of one."""

    def __init__(self, subject: Subject, kind: Kind, index: int, seeds: Cotangents = ()) -> None:
        self.subject, self.kind, self.index, self.seeds = subject, kind, index, seeds
        is_gradient = kind == "gradient"
        self.key, self.label = (subject.names[index], subject.label(index)) if is_gradient else (FORWARD, FORWARD)
        self.name = self.label if is_gradient else subject.output_name(index)

    def passed(self, margin: float = 0.0, resolution: float | None = None) -> Reading:
        return Reading(self.key, Finding(self.label, "pass", margin=margin, resolution=resolution))

    def undecided(self, reason: str, precision: Precision | None = None, unseen: Sequence[Tensor] = ()) -> Reading:
        cause = CAUSES.get(reason, "weak evidence")
        detail = UNDECIDED[reason].format(
            variable=self.key, name=self.name, precision=precision, place=self._place(unseen)
        )
        return Reading(self.key, Finding(self.label, "inconclusive", detail, cause=cause))

    def _place(self, unseen: Sequence[Tensor]) -> str:
        for axis, mask in enumerate(unseen):
            if count := int(mask.sum()):
                subscripts = [str(int(mask.int().argmax())) if k == axis else ":" for k in range(len(unseen))]
                first = self.name + f"[{', '.join(subscripts)}]" * (len(mask) > 1)
                return first + f" (or {count - 1} more like it)" * (count > 1)
        return self.name

    def _failure(self, claimed: Tensor, detail: str, margin: float | None, **known: Tensor) -> Reading:
        missing = self.kind == "gradient" and self.index in self.subject.missing and not claimed.any()
        evidence = Evidence(self.kind, self.index, self.seeds, claimed, missing=missing, **known)
        detail += "; the backward pass gave None" * missing
        margin = margin if margin is None or margin < WORST_MARGIN else WORST_MARGIN
        return Reading(self.key, Finding(self.label, "fail", detail, margin=margin), evidence)

    def wrong_entries(self, decision: Decision) -> Reading:
        claimed, expected, excess = decision.claimed, decision.expected, decision.excess
        allowance = decision.allowance.expand(claimed.shape)
        if decision.unjudged is not None:
            expected = expected.masked_fill(decision.unjudged, torch.nan)
        position = int(excess.argmax())
        index = unravel(position, claimed.shape)
        got, wanted, slack = (tensor[tuple(index)].item() for tensor in (claimed, expected, allowance))
        digits = _digits_to_differ(got, wanted)
        entry = f"{self.name}{index or ''} = {got:.{digits}g}, expected {wanted:.{digits}g} ± {slack:.1g}"
        is_complete = not expected.isnan().any()
        count = f"{'' if is_complete else 'at least '}{int((excess > 1).sum())} of {claimed.numel()} entries"
        reading = self._failure(
            claimed, f"{count}; worst {entry}", decision.margin, expected=expected, allowance=allowance
        )
        return reading.but(worst=index, error_map=_pooled(excess) if is_complete else None)

    def wrong_factor(self, entries: Decision, pooled: Decision) -> Reading:
        bias, limit = ((x / pooled.expected).item() for x in (pooled.claimed - pooled.expected, pooled.allowance))
        detail = (
            f"{self.name} is {abs(bias):.2g} too {'large' if bias > 0 else 'small'} relative to its size, over all "
            f"entries together; rounding explains {limit:.1g}"
        )
        allowance = entries.allowance.expand(entries.claimed.shape)
        return self._failure(entries.claimed, detail, pooled.margin, expected=entries.expected, allowance=allowance)

    def wrong_shares(self, claimed: Tensor) -> Reading:
        detail = f"at a kink or tie, each entry of {self.name} is possible but not all together: shares must sum to one"
        return self._failure(claimed, detail, None)

    def wrong_slope(self, claimed: Tensor, slope: Decision) -> Reading:
        predicted, observed, slack = (x.item() for x in (slope.claimed, slope.expected, slope.allowance))
        detail = f"along a test direction, {self.name} predicts {predicted:.6g}, not {observed:.6g} ± {slack:.1g}"
        return self._failure(claimed, detail, slope.margin)

    def wrong_mean(self, entries: Decision, pooled: Decision, draws: int) -> Reading:
        self.name = f"mean {self.name}"
        detail = (
            f"over all entries together, it is off by {pooled.margin:.2g} times what chance allows at a rate of 1e-6"
        )
        reading = (
            self._failure(entries.claimed, detail, pooled.margin) if entries.agrees else self.wrong_entries(entries)
        )
        return reading.but(summary=f"the {self.name} of {draws} draws is wrong")

    def detached(self, truth: str) -> Reading:
        detail = f"{self.name} has a gradient in the {truth}; if it should have none, detach it there too"
        return Reading(self.name, Finding(self.name, "fail", detail, f"the output {self.name} does not require grad"))


def prefixed(reading: Reading, when: str) -> Reading:
    """A failure that showed only under these circumstances."""
    return reading.but(detail=f"{when}: {reading.finding.detail}")


def at_moved_values(reading: Reading) -> Reading:
    return replace(
        prefixed(reading, f"{reading.finding.label} is zero at the given values, but at moved ones"), evidence=None
    )


def stays_zero(reading: Reading) -> Reading:
    return reading.but(summary=f"{reading.finding.label} is zero at all values tried", resolution=None)


def raised(error: LayerError, is_refusal: bool, probe: str | None) -> Reading:
    if is_refusal:
        return Reading(
            error.stage, Finding(error.stage, "inconclusive", str(error), "the layer refuses this call", "refused")
        )
    return Reading(error.stage, Finding(error.stage, "fail", str(error), f"the {error.stage} pass raises", probe=probe))


def breakdown(found: Breakdown, probe: str | None) -> Reading:
    return Reading(found.stage, Finding(found.stage, "fail", str(found), found.summary, probe=probe))


def on_rank(reading: Reading, rank: int) -> Reading:
    """Of a layer whose ranks do not all hold the same."""
    return reading if reading.finding.cause == "refused" else prefixed(reading, f"on rank {rank}")


def disagreement(reading: Reading, name: str, ranks: Sequence[int]) -> Reading:
    who = f"rank {ranks[0]} disagrees" if len(ranks) == 1 else f"ranks {', '.join(map(str, ranks))} disagree"
    advice = f"each rank must hold the whole of {name}; if each holds a summand, all-reduce it or place it as Partial()"
    return reading.but(summary=f"{who} with rank 0 on {name}", detail=f"{reading.finding.detail}\n{advice}")


def overwritten(name: str, is_cotangent: bool) -> Reading:
    advice = "other users of it now see wrong values; write to a copy, or declare ctx.mark_dirty"
    if is_cotangent:
        advice = "autograd may pass it to other nodes; write to a copy"
    return Reading(name, Finding(name, "fail", advice, f"{'the cotangent ' * is_cotangent}{name} is overwritten"))


def changed_shape() -> Reading:
    return Reading(FORWARD, Finding(FORWARD, "fail", "the outputs change shape"))


def where(paths: Sequence[str], place: str) -> str:
    """Of an op: the modules that call it, and its backward pass."""
    paths = list(filter(None, dict.fromkeys(paths)))
    listed = ", ".join(paths[:MAX_PATHS]) + f" and {len(paths) - MAX_PATHS} more" * (len(paths) > MAX_PATHS)
    return f"in {listed}; " * bool(paths) + f"backward at {place}"


def symmetrised(name: str) -> str:
    return f"{name} is symmetric and the layer reads one triangle of it, so the truth is the symmetrised gradient"


def on_its_pattern(name: str) -> str:
    return (
        f"{name} is sparse and was judged on its pattern; its shape and subscripts here are those of its stored values"
    )


def only_means(draws: int, resolution: float) -> str:
    how = f"to a relative error of {resolution:.1g}" if resolution < 1 else "but is too small to show a wrong factor"
    return f"the layer draws its own noise; the mean of {draws} draws was compared {how}, with false alarms below 1e-6"


def _digits_to_differ(a: float, b: float) -> int:
    if a == b or not math.isfinite(a - b):
        return 3
    return min(17, max(3, 2 + math.ceil(math.log10(max(abs(a), abs(b)) / abs(a - b)))))


def _pooled(excess: Tensor) -> list[list[float]]:
    grid = excess.reshape(1, -1, excess.shape[-1] if excess.ndim else 1).clamp(max=WORST_MARGIN)
    pooled = F.adaptive_max_pool2d(grid, (min(grid.shape[1], MAP_SIDE), min(grid.shape[2], MAP_SIDE)))
    return [[float(f"{value:.3g}") for value in row] for row in pooled[0].tolist()]
