"""What stands behind a finding."""

from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor

from gradproof.checking.layers.base import Kind
from gradproof.checking.numerics.tensors import Cotangents
from gradproof.results import Finding


@dataclass(frozen=True)
class Evidence:
    """A failure in full. Tensors are real: a complex one has a last axis of size 2."""

    kind: Kind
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

    @property
    def passed(self) -> bool:
        return self.finding.verdict == "pass"

    def but(self, **changes: Any) -> "Reading":
        """With these fields of its finding changed."""
        return replace(self, finding=replace(self.finding, **changes))

    def renamed(self, key: str, label: str) -> "Reading":
        return replace(self.but(label=label), key=key)


def gravest(*readings: Reading) -> Reading:
    """The first failure, or else the first without a verdict, or else the pass with the worst margin."""
    others = [reading for reading in readings if not reading.passed]
    return (
        max(others, key=lambda each: each.failed)
        if others
        else max(readings, key=lambda each: each.finding.margin or 0.0)
    )
