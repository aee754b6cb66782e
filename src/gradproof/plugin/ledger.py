"""What a run checked, and whether that opens the gate. Plain data, which crosses from xdist's workers as JSON."""

import json
import math
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field, replace
from typing import Any, Literal, Self

from ..results import Result

Outcome = Literal["fail", "inconclusive", "xfail", "caught", "pass", "set aside", "expected"]
"""What became of a result.

"xfail": no pass, in a test marked as known to fail. "caught": a failure that a test swallowed outside a gate.
"set aside": inconclusive and caught, in a test that went on to pass the same layer. "expected": met by `raises`.
"""
Stop = Literal["fail", "error", "inconclusive"]
"""Why the gate is shut, gravest first: something is wrong, could not be run, or is not known."""

_GRAVEST_FIRST: tuple[Outcome, ...] = ("fail", "inconclusive", "xfail", "caught", "pass")


@dataclass
class Entry:
    """Like results of one test, folded into one: a Hypothesis test makes hundreds."""

    layer: str
    result: Result
    """Of passes, the worst margin and resolution; of others the last, which Hypothesis has shrunk."""
    outcome: Outcome
    checks: int = 0
    seconds: float = 0.0
    waived: dict[str, str] = field(default_factory=dict)
    not_checked: dict[str, str] = field(default_factory=dict)
    test: str = ""
    file: str = ""
    line: int | None = None
    reason: str = ""
    """Of an xfail."""
    is_proved: bool = False

    def add(self, result: Result) -> None:
        resolution = max(filter(None, (result.resolution, self.result.resolution)), default=None)
        if not result.passed or (result.margin or 0) > (self.result.margin or 0):
            self.result = result
        if result.passed and resolution != self.result.resolution:
            self.result = replace(self.result, resolution=resolution)
        self.checks += 1
        self.is_proved |= result.proved
        self.seconds += result.seconds
        self.waived |= result.waived
        self.not_checked |= result.not_checked

    @classmethod
    def from_dict(cls, data: dict[str, Any]) -> Self:
        return cls(**{**data, "result": Result.from_dict(data["result"])})


@dataclass(frozen=True)
class Layer:
    """A line of the summary."""

    name: str
    verdict: Outcome
    checks: int
    margin: float | None
    seconds: float
    dtypes: list[str]
    devices: list[str]
    is_proved: bool

    @classmethod
    def of(cls, name: str, entries: list[Entry]) -> Self:
        margins = [entry.result.margin for entry in entries if entry.result.margin is not None]
        return cls(
            name,
            min((entry.outcome for entry in entries), key=_GRAVEST_FIRST.index),
            sum(entry.checks for entry in entries),
            max((math.inf if math.isnan(margin) else margin for margin in margins), default=None),
            sum(entry.seconds for entry in entries),
            sorted({entry.result.dtype for entry in entries} - {""}),
            sorted({entry.result.device for entry in entries} - {""}),
            any(entry.is_proved for entry in entries) and all(entry.outcome == "pass" for entry in entries),
        )

    @property
    def status(self) -> str:
        return "proved" if self.is_proved else self.verdict


@dataclass
class Ledger:
    entries: list[Entry] = field(default_factory=list)
    not_run: Counter[str] = field(default_factory=Counter)
    """The number of skipped tests, by reason."""
    stopped: dict[str, Stop] = field(default_factory=dict)
    """The tests that did not pass."""
    problems: dict[str, Stop] = field(default_factory=dict)
    """What else shuts the gate, in words."""
    left_out: dict[str, None] = field(default_factory=dict)
    """What else was not run or not checked, in words."""
    called: dict[str, None] = field(default_factory=dict)
    """The ops that an audit saw, by their full names."""

    def to_text(self) -> str:
        return json.dumps({**vars(self), "entries": list(map(asdict, self.entries))}, default=float)

    @classmethod
    def from_text(cls, text: str) -> Self:
        data = json.loads(text)
        return cls(
            **{**data, "entries": list(map(Entry.from_dict, data["entries"])), "not_run": Counter(data["not_run"])}
        )

    def join(self, other: "Ledger") -> None:
        """Workers all collect the same tests, so what they did not run is not added up."""
        self.entries += other.entries
        self.not_run |= other.not_run
        self.problems |= other.problems
        self.left_out |= other.left_out
        self.called |= other.called

    def having(self, *outcomes: Outcome) -> list[Entry]:
        """In an order that does not depend on which worker finished first."""
        found = (entry for entry in self.entries if entry.outcome in outcomes)
        return sorted(found, key=lambda entry: (entry.layer, entry.test))

    def layers(self) -> list[Layer]:
        """By name, with those that did not pass last, where the eye lands."""
        grouped = defaultdict(list)
        for entry in self.having(*_GRAVEST_FIRST):
            grouped[entry.layer].append(entry)
        layers = [Layer.of(name, entries) for name, entries in grouped.items()]
        return sorted(layers, key=lambda layer: -_GRAVEST_FIRST.index(layer.verdict))

    def unexplained(self) -> list[str]:
        """The tests that failed for another reason than a verdict."""
        return sorted(self.stopped.keys() - {entry.test for entry in self.having("fail", "inconclusive")})

    def passed_on(self, device: str) -> bool:
        used = {entry.result.device for entry in self.having("pass")}
        return any(device in (name, name.partition(":")[0], f"{name}:0") for name in used)

    @property
    def verdict(self) -> Stop | Literal["pass"]:
        return gravest([*self.stopped.values(), *self.problems.values()]) or "pass"

    def to_dict(self) -> dict[str, Any]:
        return {
            "verdict": self.verdict,
            "problems": list(self.problems),
            "failed_tests": dict(sorted(self.stopped.items())),
            "layers": [asdict(layer) for layer in self.layers()],
            "not_run": dict(sorted(self.not_run.items())),
            "left_out": sorted(self.left_out),
            "checks": [asdict(entry) for entry in self.having(*_GRAVEST_FIRST, "set aside", "expected")],
        }


def gravest(stops: Iterable[Stop]) -> Stop | None:
    order: tuple[Stop, ...] = ("fail", "error", "inconclusive")
    return min(stops, key=order.index, default=None)
