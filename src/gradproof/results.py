"""What a check found, as plain data. Imports only the standard library, so that the pytest plugin can use it."""

from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from typing import Any, Literal, Self

Verdict = Literal["pass", "fail", "inconclusive"]
Cause = Literal["refused", "not finite", "straight-through", "not repeatable", "weak evidence", "not proved"]
"""Why there is no verdict. "refused": the layer raised on these arguments. "not finite": the truth is NaN or does
not fit the layer's dtype."""

Fault = Literal["mathematics", "accuracy"]
"""Why a gradient is wrong. "accuracy": the same code is right once its rounding is taken away."""

FORWARD = "forward"
"""The key of the finding on the forward value."""


@dataclass(frozen=True)
class Finding:
    """The verdict on one gradient, or on the forward value."""

    label: str
    """What was judged, as messages write it: "dx", "forward", "dx (order 2)"."""
    verdict: Verdict
    detail: str = ""
    """For a failure, where and by how much. Without a verdict, what would settle it."""
    summary: str = ""
    """A clause for the headline, where "dx is wrong" or "dx is right" would not say it all."""
    cause: Cause | None = None
    probe: str | None = None
    margin: float | None = None
    """Worst error over its allowance: at most 1 in a pass."""
    resolution: float | None = None
    """The smallest relative error of the whole gradient that would have been seen. None for a zero gradient."""
    worst: list[int] | None = None
    """The index of the worst entry, where a failure was located."""
    error_map: list[list[float]] | None = None
    """Error over allowance in a failure: the last axis as columns, the others as rows, pooled by maximum."""
    fault: Fault | None = None


@dataclass(frozen=True)
class GradientProof:
    """What `prove` showed of one gradient. True only if it is proved for all sizes that the forward pass accepts."""

    status: Literal["proved", "undecided"]
    sizes: list[str]
    """The shapes for which it is proved, one for each path through the code."""
    assumes: list[str]
    reason: str = ""
    """Why it is undecided."""

    def __bool__(self) -> bool:
        return self.status == "proved"


@dataclass(frozen=True)
class Result:
    """The outcome of `check`, `explore` or `prove`."""

    layer: str
    truth: str
    """The source of truth: "a float64 replay", "finite differences", the same "in DTYPE", "reference NAME"
     or "formula NAME"."""
    dtype: str
    device: str
    verdict: Verdict
    cause: Cause | None = None
    sizes: dict[str, Any] = field(default_factory=dict)
    """Named sizes, where a formula or `shapes` names them. "..." has the list of leading sizes."""
    shapes: dict[str, list[int]] = field(default_factory=dict)
    findings: dict[str, Finding] = field(default_factory=dict)
    """By argument name; also "forward", "NAME (order 2)", "NAME (jvp)" and "NAME (batched)"."""
    margin: float | None = None
    resolution: float | None = None
    precision: str = ""
    """The working precision that the gradient was held to."""
    probes: list[str] = field(default_factory=list)
    """The probes that ran and found nothing."""
    not_checked: dict[str, str] = field(default_factory=dict)
    waived: dict[str, str] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    """Further lines of the message: the likely cause, how to reproduce."""
    correction: list[str] = field(default_factory=list)
    """For a failure whose forward pass can be read, the right gradient as a formula and as PyTorch."""
    proofs: dict[str, GradientProof] = field(default_factory=dict)
    """For `prove`, by argument name."""
    draws: dict[str, int] = field(default_factory=dict)
    """For `explore`, how many draws had each outcome."""
    replay: str = ""
    """For a failure of `explore`, the text that `replay=` takes."""
    seed: int = 0
    seconds: float = 0.0

    @property
    def passed(self) -> bool:
        return self.verdict == "pass"

    @property
    def proved(self) -> bool:
        return self.passed and bool(self.proofs) and all(self.proofs.values())

    def to_dict(self) -> dict[str, Any]:
        """The result as JSON-serialisable data; `from_dict` is the inverse."""
        return asdict(self)

    @classmethod
    def from_dict(cls, data: dict[str, Any]) -> Self:
        findings = {name: Finding(**found) for name, found in data["findings"].items()}
        proofs = {name: GradientProof(**proof) for name, proof in data["proofs"].items()}
        return cls(**{**data, "findings": findings, "proofs": proofs})

    def __str__(self) -> str:
        lines = [self._headline(), *(f"  {line}" for line in self._body())]
        if len(lines) > MAX_LINES:
            lines[MAX_LINES - 1 :] = [f"  ... and {len(lines) - MAX_LINES + 1} more lines; see .result"]
        return "\n".join([*lines, *(f"  {line}" for line in self.correction)])

    def _with(self, verdict: Verdict) -> list[Finding]:
        return [finding for finding in self.findings.values() if finding.verdict == verdict]

    def _headline(self) -> str:
        sizes = [
            f"leading axes {size}" if name == "..." else f"{name}={size}"
            for name, size in self.sizes.items()
            if size not in ((), [])
        ]
        shapes = [f"{name}{shape}" for name, shape in self.shapes.items()][:MAX_NAMES]
        setting = ", ".join(filter(None, [self.dtype, self.device, *(sizes or shapes)]))
        passes = (
            [self.findings[name] for name in self.proofs if name in self.findings]
            if self.proved
            else self._with("pass")
        )
        right = _are([finding.label for finding in passes], "right")
        if self.passed:
            remarks = [finding.summary for finding in self.findings.values() if finding.summary]
            but = f", but {'; '.join(remarks[:MAX_DETAILS])}" * bool(remarks)
            return (
                f"{'PROVED' if self.proved else 'PASS'} {self.layer}: {right or 'nothing was found'}{but} ({setting})"
            )
        found = self._with(self.verdict)
        state = "wrong" if self.verdict == "fail" else "not proved" if self.proofs else "undecided"
        clauses = [_are([finding.label for finding in found if not finding.summary], state)]
        clauses += list(dict.fromkeys(finding.summary for finding in found if finding.summary))[:MAX_DETAILS]
        what = ", ".join(filter(None, clauses)) or "no verdict"
        if probe := next((finding.probe for finding in found if finding.probe), None):
            what, right = f"{what} under the {probe} probe", ""
        return (
            f"{self.verdict.upper()} {self.layer}: {what}"
            + f" ({setting})" * bool(setting)
            + f"; {right}" * bool(right)
        )

    def _body(self) -> list[str]:
        details = list(dict.fromkeys(finding.detail for finding in self._with(self.verdict) if finding.detail))
        texts = details[:MAX_DETAILS]
        for fault, sentence in FAULTS.items():
            if labels := [finding.label for finding in self.findings.values() if finding.fault == fault]:
                texts.append(f"{_are(labels, sentence)} {self.precision}")
        lines = [line for text in [*texts, *self.notes] for line in text.splitlines()]
        basis = f"against {self.truth}"
        if self.precision and self.precision != self.dtype:
            basis += f", at a working precision of {self.precision}"
        if self.passed and self.resolution is not None:
            basis += f"; a relative error of {self.resolution:.1g} would have been seen if common to all entries"
        lines += [basis] * bool(self.truth)
        lines += [f"not checked: {name}: {why}" for name, why in self.not_checked.items()]
        return lines + [f"waived: {name}: {why}" for name, why in self.waived.items()]


MAX_LINES, MAX_DETAILS, MAX_NAMES = 15, 3, 5
FAULTS = {
    "mathematics": "wrong mathematics, not rounding in",
    "accuracy": "right mathematics that loses accuracy in",
}


def _are(labels: list[str], state: str) -> str:
    """A clause such as "dx and dw are right"."""
    if len(labels) > MAX_NAMES:
        labels = [*labels[: MAX_NAMES - 1], f"{len(labels) - MAX_NAMES + 1} more"]
    if len(labels) < 2:
        return f"{labels[0]} is {state}" if labels else ""
    return f"{', '.join(labels[:-1])} and {labels[-1]} are {state}"


listeners: list[Callable[[Result], None]] = []
"""Each is called with the result of every `check`, `explore` and `prove`, before that returns or raises."""


def publish(result: Result) -> None:
    for listener in listeners:
        listener(result)
