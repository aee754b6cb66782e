"""What stands behind a finding."""

import math
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from gradproof.checking.tensors import Cotangents, unravel
from gradproof.results import Finding

MAP_SIDE = 32
WORST_MARGIN = 1e30
"""Stands for an infinite or NaN error, which JSON cannot hold."""


class Estimate(NamedTuple):
    """A float64 value and a bound on its error, entry by entry."""

    value: Tensor
    error: Tensor


@dataclass(frozen=True)
class Evidence:
    """A failure in full. Tensors are real: a complex one has a last axis of size 2."""

    kind: Literal["forward", "gradient", "tangent"]
    index: int
    """The position among the call's variables; for a forward value or a tangent, among its floating outputs."""
    seeds: Cotangents
    """The cotangents that showed it; for a tangent, the tangents."""
    claimed: Tensor
    expected: Tensor | None = None
    """NaN at entries where it is not known."""
    allowance: Tensor | None = None
    missing: bool = False
    """The backward pass gave None."""


@dataclass(frozen=True)
class Reading:
    """A finding with the key that it has in a `Result`, and the evidence if it is a failure."""

    key: str
    finding: Finding
    evidence: Evidence | None = None

    @property
    def failed(self) -> bool:
        return self.finding.verdict == "fail"


def or_failed(readings: list[Reading], further: list[Reading]) -> list[Reading]:
    """The readings, each replaced by that of a further test if that one failed."""
    return [other if other.failed else reading for reading, other in zip(readings, further, strict=True)]


def bounded(margin: float) -> float:
    return margin if margin < WORST_MARGIN else WORST_MARGIN


def located(finding: Finding, name: str, evidence: Evidence) -> Finding:
    """The failure, described by its wrong entries."""
    assert evidence.expected is not None and evidence.allowance is not None
    claimed, expected, allowance = evidence.claimed, evidence.expected, evidence.allowance
    known = ~expected.isnan()
    ratio = ((claimed - expected).abs() / allowance).nan_to_num(WORST_MARGIN, WORST_MARGIN)
    ratio = torch.where(known & (claimed != expected), ratio, 0.0)
    position = int(ratio.argmax())
    index = unravel(position, claimed.shape)
    got, wanted, slack = (tensor.reshape(-1)[position].item() for tensor in (claimed, expected, allowance))
    digits = _digits_to_differ(got, wanted)
    entry = f"{name}{index if index else ''} = {got:.{digits}g}, expected {wanted:.{digits}g} ± {slack:.1g}"
    complete = bool(known.all())
    count = f"{'' if complete else 'at least '}{int((ratio > 1).sum())} of {claimed.numel()} entries"
    detail = f"{count}; worst {entry}" + ("; the backward pass gave None" if evidence.missing else "")
    return replace(finding, detail=detail, worst=index, error_map=_pooled(ratio) if complete else None)


def _digits_to_differ(a: float, b: float) -> int:
    if a == b or not math.isfinite(a - b):
        return 3
    return min(17, max(3, 2 + math.ceil(math.log10(max(abs(a), abs(b)) / abs(a - b)))))


def _pooled(ratio: Tensor) -> list[list[float]]:
    grid = ratio.reshape(1, -1, ratio.shape[-1] if ratio.ndim else 1).clamp(max=WORST_MARGIN)
    pooled = F.adaptive_max_pool2d(grid, (min(grid.shape[1], MAP_SIDE), min(grid.shape[2], MAP_SIDE)))
    return [[float(f"{value:.3g}") for value in row] for row in pooled[0].tolist()]
