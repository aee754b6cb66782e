"""One wrong tensor beside the truth, and the test that every explanation has to pass."""

import random
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from gradproof.checking.bench import Bench
from gradproof.checking.compare import outright
from gradproof.checking.evidence import Estimate, Evidence, Reading
from gradproof.checking.judge import Report
from gradproof.checking.tensors import Cotangents, dot, finite, norm, typical, wide
from gradproof.checking.truth.differences import Differences
from gradproof.checking.truth.reference import Reference
from gradproof.checking.truth.search import POLICY

CLEAR = 4
"""A value stands out from rounding if it is this many times its allowance."""
EXPLAINED = 8
"""What an explanation leaves of the error is at most one part in this many."""
ALL_ENTRIES, SOME_ENTRIES, MAX_WORK = 96, 24, 2**22
"""Finite differences pay for each entry: they take all of a small gradient and some of a larger one, and the entries
times the largest tensor stay below the last figure."""
OTHER_SCALE = -0.5
WANTED_VALUES, MAX_COTANGENTS = 12, 5
"""A gradient with few entries is taken with more cotangents, until there are this many values to fit."""


@dataclass(frozen=True)
class Symptom:
    """The tensors are float64, with one row for each set of `cotangents`."""

    report: Report
    label: str
    evidence: Evidence
    cotangents: Sequence[Cotangents]
    claimed: Tensor
    expected: Tensor
    """NaN where it is not known."""
    allowance: Tensor
    entries: Sequence[int] | None = None
    """The flat positions at which the truth was asked for, if not at all."""

    @property
    def bench(self) -> Bench:
        assert self.report.bench
        return self.report.bench

    @property
    def is_gradient(self) -> bool:
        return self.evidence.kind == "gradient"

    @property
    def known(self) -> Tensor:
        return self.expected.isfinite() & self.allowance.isfinite()

    @property
    def excess(self) -> Tensor:
        """The error in units of its allowance; 0 where the truth is not known."""
        ratio = ((self.claimed - self.expected).abs() / self.allowance).nan_to_num(torch.inf, torch.inf)
        return ratio.where(self.known & (self.claimed != self.expected), 0.0)

    def stands_out(self, tensor: Tensor) -> Tensor:
        return self.known & (tensor.abs() > CLEAR * self.allowance)

    def is_explained_by(self, predicted: Tensor, extra: Tensor | float = 0.0) -> bool:
        """Whether the claimed values are `predicted`, up to rounding and the `extra` allowance."""
        size = finite(predicted).abs()
        allowance = self.allowance + extra + outright(self.bench.precision) * size
        left = ((self.claimed - predicted).abs() / allowance).where(self.claimed != predicted, 0.0)[self.known]
        error = finite((self.claimed - self.expected) / allowance)[self.known]
        return bool((left <= 1).all() and (error.abs() > 1).any()) and norm(left) * EXPLAINED <= norm(error)

    def is_true_throughout(self, corrected: Tensor, within: Tensor | None = None) -> bool:
        """Where only some entries are known, test a corrected first row along a direction through all."""
        if self.entries is None:
            return True
        assert self.report.truth
        direction = self.bench.draws.signed(corrected) * (1 if within is None else within)
        slope, error = self.report.truth.slope(self.evidence.index, self.cotangents[0], direction)
        rounding = (POLICY + outright(self.bench.precision) + self.bench.approx) * norm(corrected * direction)
        return abs(dot(corrected, direction) - slope) <= error + CLEAR * rounding

    def within(self, region: Tensor) -> "Symptom":
        return replace(self, expected=self.expected.where(region, torch.nan))

    def truth_for(self, cotangents: Sequence[Cotangents], index: int | None = None) -> Estimate:
        """The true gradient of this variable or another, for other cotangents."""
        index = self.evidence.index if index is None else index
        return _truth(self.report, self.evidence, index, cotangents, self.entries)


def observe(report: Report, reading: Reading) -> Symptom | None:
    evidence, bench = reading.evidence, report.bench
    if evidence is None or bench is None or report.truth is None:
        return None
    label, claimed = reading.finding.label, wide(evidence.claimed)
    if evidence.kind != "gradient":
        if evidence.expected is None or evidence.allowance is None:
            return None
        label = bench.output_name(evidence.index) if evidence.kind == "forward" else label
        expected = evidence.expected
        if evidence.kind == "forward" and isinstance(report.truth, Reference):
            expected = wide(report.truth.first.outputs[evidence.index])
        return Symptom(report, label, evidence, [], claimed[None], expected[None], evidence.allowance[None])
    cotangents = [evidence.seeds]
    # With a single cotangent of a scalar loss, any misuse of it would look like a constant factor.
    if any(y.numel() < WANTED_VALUES for y in bench.outputs):
        cotangents.append([v if v is None else v * OTHER_SCALE for v in evidence.seeds])
    while len(cotangents) * claimed.numel() < WANTED_VALUES and len(cotangents) < MAX_COTANGENTS:
        cotangents.append(bench.as_cotangents([bench.draws.signed(y) for y in bench.outputs]))
    claims = [claimed, *(wide(bench.backward(each)[evidence.index]).detach().clone() for each in cotangents[1:])]
    entries = _entries(report, reading, claimed.numel())
    expected, allowance = _truth(report, evidence, evidence.index, cotangents, entries)
    return Symptom(report, label, evidence, cotangents, torch.stack(claims), expected, allowance, entries)


def _entries(report: Report, reading: Reading, count: int) -> list[int] | None:
    assert report.bench and reading.evidence
    affordable = MAX_WORK // report.bench.largest
    if not isinstance(report.truth, Differences) or count <= min(ALL_ENTRIES, affordable):
        return None
    chosen = {0, count - 1, *random.Random(0).sample(range(count), min(count, SOME_ENTRIES, max(affordable, 4)))}
    if reading.finding.worst:
        chosen.add(int(torch.arange(count).view(reading.evidence.claimed.shape)[tuple(reading.finding.worst)]))
    return sorted(chosen)


def _truth(
    report: Report, evidence: Evidence, index: int, cotangents: Sequence[Cotangents], entries: Sequence[int] | None
) -> Estimate:
    truth, bench = report.truth, report.bench
    assert truth and bench
    unit = outright(bench.precision) + bench.approx
    if isinstance(truth, Reference) and evidence.allowance is not None:
        # How rounding is amplified here was measured for the verdict, and differs little between cotangents.
        value = torch.stack([wide(truth.expected(each)[index]) for each in cotangents])
        return Estimate(value, torch.maximum(evidence.allowance, unit * (finite(value).abs() + typical(value))))
    found = [truth.gradient(index, each, entries) for each in cotangents]
    value, error = (torch.stack([wide(part) for part in parts]) for parts in zip(*found, strict=True))
    if isinstance(truth, Differences):  # Its bound leaves out the rounding of the backward pass.
        error = error + (unit + POLICY / 256) * (finite(value).abs() + typical(value))
    return Estimate(value, error.clamp(min=torch.finfo(torch.float64).tiny))
