"""The options that `check` and `explore` share."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from gradproof.errors import UsageError

ALWAYS = ("value_under_vjp",)
"""Without these a pass would mean less, so they run whatever `probes` lists. They can be waived."""


@dataclass(frozen=True)
class Options:
    """How to judge a call. docs/check.md describes each option."""

    against: Any = None
    seed: int = 0
    order: int = 1
    jvp: bool = False
    probes: Sequence[str] | None = None
    waive: Mapping[str, str] = field(default_factory=dict)
    approx: float = 0.0
    batched: bool = False
    samples: int = 2048
    """The most draws used to compare the mean of a layer that makes its own noise."""

    def __post_init__(self) -> None:
        if self.order not in (1, 2):
            raise UsageError(f"order must be 1 or 2, not {self.order!r}")
        if not isinstance(self.seed, int):
            raise UsageError(f"seed must be an integer, not {self.seed!r}")
        if not (isinstance(self.approx, int | float) and 0 <= self.approx < 0.5):
            raise UsageError(f"approx must be a relative error below 0.5, such as 1e-3, not {self.approx!r}")
        if isinstance(self.probes, str):
            raise UsageError(f"probes must be a list of names: probes=[{self.probes!r}]")
        if not isinstance(self.waive, Mapping) or not all(
            isinstance(s, str) and s.strip() for s in self.waive.values()
        ):
            raise UsageError('waive needs a reason for each probe: waive={"mutation": "why"}')

    def runs(self, probe: str) -> bool:
        return probe not in self.waive and (self.probes is None or probe in self.probes or probe in ALWAYS)
