"""One wrong tensor beside the truth, and the test that every explanation has to pass."""

import random
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from gradproof.checking.evidence import Evidence, Reading
from gradproof.checking.judge import Report
from gradproof.checking.layers.pytorch.call import Call
from gradproof.checking.numerics import policy
from gradproof.checking.numerics.tensors import Cotangents, dot, finite, norm, typical, wide
from gradproof.checking.start import Start
from gradproof.checking.subject import Subject
from gradproof.checking.truth.differences import Differences
from gradproof.checking.truth.entries import Truth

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
    def start(self) -> Start:
        assert self.report.start
        return self.report.start

    @property
    def subject(self) -> Subject:
        return self.start.subject

    @property
    def call(self) -> Call:
        return self.start.call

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
        allowance = self.allowance + extra + 2 * self.subject.precision.outright * size
        left = ((self.claimed - predicted).abs() / allowance).where(self.claimed != predicted, 0.0)[self.known]
        error = finite((self.claimed - self.expected) / allowance)[self.known]
        return bool((left <= 1).all() and (error.abs() > 1).any()) and norm(left) * EXPLAINED <= norm(error)

    def is_true_throughout(self, corrected: Tensor, within: Tensor | None = None) -> bool:
        """Where only some entries are known, test a corrected first row along a direction through all."""
        if self.entries is None:
            return True
        subject, index = self.subject, self.evidence.index
        direction = subject.draws.signed(corrected) * (1 if within is None else within)
        differences = Differences(self.report.truths[index].layer, self.cotangents[0])
        ((slope, error),) = differences.slopes(index, direction, self.cotangents[:1])
        rounding = (policy.CONVERGENCE + subject.precision.outright + subject.approx) * norm(corrected * direction)
        return abs(dot(corrected, direction) - slope) <= error + CLEAR * rounding

    def within(self, region: Tensor) -> "Symptom":
        return replace(self, expected=self.expected.where(region, torch.nan))

    def truth_for(self, cotangents: Sequence[Cotangents], index: int | None = None) -> tuple[Tensor, Tensor]:
        """The true gradient of this variable or another for other cotangents, and its allowance."""
        index = self.evidence.index if index is None else index
        truth = self.report.truths[self.evidence.index]
        return _truth(self.subject, truth, self.evidence, index, cotangents, self.entries)


def observe(report: Report, reading: Reading) -> Symptom | None:
    if (evidence := reading.evidence) is None or report.start is None:
        return None
    subject, label, claimed = report.start.subject, reading.finding.label, wide(evidence.claimed)
    if evidence.kind != "gradient":
        if evidence.expected is None or evidence.allowance is None:
            return None
        label = subject.output_name(evidence.index) if evidence.kind == "forward" else label
        return Symptom(report, label, evidence, [], claimed[None], evidence.expected[None], evidence.allowance[None])
    cotangents, truth = [evidence.seeds], report.truths[evidence.index]
    # With a single cotangent of a scalar loss, any misuse of it would look like a constant factor.
    if any(y.numel() < WANTED_VALUES for y in subject.outputs):
        cotangents.append([v if v is None else v * OTHER_SCALE for v in evidence.seeds])
    while len(cotangents) * claimed.numel() < WANTED_VALUES and len(cotangents) < MAX_COTANGENTS:
        cotangents.append(subject.cotangents())
    claims = [claimed, *(wide(subject.claim(each).gradients[evidence.index]) for each in cotangents[1:])]
    entries = _entries(subject, reading, claimed) if truth.is_twin else None
    expected, allowance = _truth(subject, truth, evidence, evidence.index, cotangents, entries)
    return Symptom(report, label, evidence, cotangents, torch.stack(claims), expected, allowance, entries)


def _entries(subject: Subject, reading: Reading, claimed: Tensor) -> list[int] | None:
    count, affordable = claimed.numel(), MAX_WORK // subject.largest
    if count <= min(ALL_ENTRIES, affordable):
        return None
    chosen = {0, count - 1, *random.Random(0).sample(range(count), min(count, SOME_ENTRIES, max(affordable, 4)))}
    if reading.finding.worst:
        chosen.add(int(torch.arange(count).view(claimed.shape)[tuple(reading.finding.worst)]))
    return sorted(chosen)


def _truth(
    subject: Subject,
    truth: Truth,
    evidence: Evidence,
    index: int,
    cotangents: Sequence[Cotangents],
    entries: Sequence[int] | None,
) -> tuple[Tensor, Tensor]:
    """A cause is only likely, so it is fitted more loosely than a verdict is reached."""
    unit = 2 * subject.precision.outright + subject.approx
    if not truth.is_twin:
        value = torch.stack([wide(truth.layer.evaluate("gradient", each)[index]).detach() for each in cotangents])
        error = unit * (finite(value).abs() + typical(value))
        # How rounding is amplified here was measured for the verdict, and differs little between cotangents.
        error = error if evidence.allowance is None else torch.maximum(evidence.allowance, error)
    else:
        like = wide(truth.layer.point[index])
        value, error = like.new_full((2, len(cotangents), *like.shape), torch.nan)
        differences = Differences(truth.layer, cotangents[0])
        for at in range(like.numel()) if entries is None else entries:
            found = like.new_tensor(differences.slopes(index, differences.entry(index, at), cotangents))
            value.view(len(found), -1)[:, at], error.view(len(found), -1)[:, at] = found.T
        error = error.nan_to_num(torch.inf, torch.inf) + (unit + policy.CONVERGENCE / 256) * (
            finite(value).abs() + typical(value)
        )
    return value, error.clamp(min=torch.finfo(torch.float64).tiny)
