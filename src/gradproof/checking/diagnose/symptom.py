"""One wrong tensor beside the truth, and the test that every explanation has to pass."""

import copy
import random
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from gradproof.checking.diagnose.correction import Read
from gradproof.checking.evidence import Evidence
from gradproof.checking.judge import Report
from gradproof.checking.numerics import policy
from gradproof.checking.numerics.tensors import Cotangents, dot, finite, is_inexact, norm, typical, wide
from gradproof.checking.subject import Subject
from gradproof.checking.truth.differences import Differences
from gradproof.results import Finding

CLEAR = 4
"""A value stands out from rounding if it is this many times its allowance."""
EXPLAINED = 8
"""What an explanation leaves of the error is at most one part in this many."""
ALL_ENTRIES, SOME_ENTRIES, MAX_WORK = 96, 24, 2**22
"""Finite differences pay for each entry: they take all of a small gradient and some of a larger one, and the entries
times the largest tensor stay below the last figure."""
ON_RANKS = 12
"""The entries taken of a layer that spans processes, whose smallest call costs milliseconds."""
MAX_OTHERS = 6
"""The most other tensors, or outputs, that are tried as the culprit."""
OTHER_SCALE = -0.5
WANTED_VALUES, MAX_COTANGENTS = 12, 5
"""A gradient with few entries is taken with more cotangents, until there are this many values to fit."""


class Symptom:
    """The tensors are float64, with one row for each set of `cotangents`. `expected` is NaN where it is not known."""

    def __init__(self, report: Report, finding: Finding, evidence: Evidence, read: Callable[[], Read | None]) -> None:
        """`read` gives the truth's forward pass as a formula."""
        assert report.start
        self.read = read
        self.report, self.evidence, self.index = report, evidence, evidence.index
        self.subject, self.call, self.outputs = report.start.subject, report.start.call, report.start.run.native
        self.label = self.subject.output_name(self.index) if evidence.kind == "forward" else finding.label
        self.is_gradient = evidence.kind == "gradient"
        self.cotangents = _cotangents(self.subject, evidence) if self.is_gradient else []
        further = [self.subject.claim(each).gradients[self.index] for each in self.cotangents[1:]]
        self.claimed = torch.stack([wide(each) for each in (evidence.claimed, *further)])
        self.entries: list[int] | None = None
        """The flat positions at which the truth was asked for, if not at all."""
        if self.is_gradient:
            if report.truths[self.index].is_twin:
                self.entries = _entries(self.subject, finding, self.claimed[0], bool(report.replicas.ranks))
            self.expected, self.allowance = self.truth_for(self.cotangents, self.index)
        else:
            assert evidence.expected is not None and evidence.allowance is not None
            self.expected, self.allowance = evidence.expected[None], evidence.allowance[None]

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

    def within(self, region: Tensor) -> "Symptom":
        part = copy.copy(self)
        part.expected = self.expected.where(region, torch.nan)
        return part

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
        subject, index = self.subject, self.index
        direction = subject.draws.signed(corrected) * (1 if within is None else within)
        differences = Differences(self.report.truths[index].layer, self.cotangents[0])
        ((slope, error),) = differences.slopes(index, direction, self.cotangents[:1])
        rounding = (policy.CONVERGENCE + subject.precision.outright + subject.approx) * norm(corrected * direction)
        return abs(dot(corrected, direction) - slope) <= error + CLEAR * rounding

    def truth_for(self, cotangents: Sequence[Cotangents], index: int) -> tuple[Tensor, Tensor]:
        """The true gradients of a variable, with a looser allowance than a verdict's: a cause is only likely."""
        truth, unit = self.report.truths[self.index], 2 * self.subject.precision.outright + self.subject.approx
        if truth.is_twin:
            like, differences = wide(truth.layer.point[index]), Differences(truth.layer, cotangents[0])
            value, error = like.new_full((2, len(cotangents), *like.shape), torch.nan)
            for at in range(like.numel()) if self.entries is None else self.entries:
                found = like.new_tensor(differences.slopes(index, differences.entry(index, at), cotangents))
                value.view(len(found), -1)[:, at], error.view(len(found), -1)[:, at] = found.T
            rounding = (unit + policy.CONVERGENCE / 256) * (finite(value).abs() + typical(value))
            error = error.nan_to_num(torch.inf, torch.inf) + rounding
        else:
            value = torch.stack([wide(truth.layer.evaluate("gradient", each)[index]).detach() for each in cotangents])
            error = unit * (finite(value).abs() + typical(value))
            # How rounding is amplified here was measured for the verdict, and differs little between cotangents.
            error = error if self.evidence.allowance is None else torch.maximum(self.evidence.allowance, error)
        return value, error.clamp(min=torch.finfo(torch.float64).tiny)

    def arguments(self) -> list[tuple[str, Tensor]]:
        """The real tensors of the call, in each way that their axes line up with the entries. Its own comes first."""
        shape, found = self.claimed.shape[1:], list[tuple[str, Tensor]]()
        own = self.call.variables[self.index] if self.is_gradient else None
        pairs = sorted(zip(self.call.slots, self.call.given, strict=True), key=lambda pair: pair[0] is not own)
        for slot, x in pairs:
            padded = [(*x.shape, *[1] * trailing) for trailing in range(len(shape) - x.ndim + 1)]
            fitting = [its for its in padded if all(a in (1, b) for a, b in zip(its[::-1], shape[::-1], strict=False))]
            if fitting and x.layout == torch.strided and not x.is_complex() and len(dict(found)) < MAX_OTHERS:
                x = wide(x) if is_inexact(x) else x.to(self.claimed.device)
                found += [(slot.name, x.reshape(lengths)) for lengths in fitting]
        return found


def _cotangents(subject: Subject, evidence: Evidence) -> list[Cotangents]:
    cotangents = [evidence.seeds]
    # With a single cotangent of a scalar loss, any misuse of it would look like a constant factor.
    if any(y.numel() < WANTED_VALUES for y in subject.outputs):
        cotangents.append([v if v is None else v * OTHER_SCALE for v in evidence.seeds])
    while len(cotangents) * evidence.claimed.numel() < WANTED_VALUES and len(cotangents) < MAX_COTANGENTS:
        cotangents.append(subject.cotangents())
    return cotangents


def _entries(subject: Subject, finding: Finding, claimed: Tensor, on_ranks: bool) -> list[int] | None:
    count, affordable = claimed.numel(), MAX_WORK // subject.largest
    affordable = min(affordable, ON_RANKS) if on_ranks else affordable
    if count <= min(ALL_ENTRIES, affordable):
        return None
    chosen = {0, count - 1, *random.Random(0).sample(range(count), min(count, SOME_ENTRIES, max(affordable, 4)))}
    if finding.worst:
        chosen.add(int(torch.arange(count).view(claimed.shape)[tuple(finding.worst)]))
    return sorted(chosen)
