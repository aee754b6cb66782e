"""From a failed report to the lines of its message that name likely causes."""

import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import cache, partial
from typing import Any

import numpy as np

from gradproof.checking.diagnose import causes
from gradproof.checking.diagnose.causes import Cause
from gradproof.checking.diagnose.correction import correction, read
from gradproof.checking.diagnose.scaling import Sizes, in_words
from gradproof.checking.diagnose.symptom import Symptom
from gradproof.checking.judge import Report
from gradproof.checking.layers.base import LayerError

EXPLANATIONS: tuple[Callable[[Symptom], Cause | None], ...] = (
    # The simplest first: the first that explains the error is the cause.
    causes.missing,
    causes.not_finite,
    partial(causes.wrong_terms, range(1, 2)),
    causes.constant_factor,
    causes.conjugate,
    causes.cotangent_misused,
    partial(causes.wrong_terms, range(2, 4)),
    causes.other_constant,
    causes.other_axis,
    causes.misplaced,
    causes.argument_as_factor,
    causes.confined,
    partial(causes.wrong_terms, range(1, 2), finer=True),
)
MAX_DIAGNOSED = 3
MAX_NAMED_AXES = 6


class Diagnosis:
    """The causes of a report's failures, by the label of what is wrong. `sizes` and `lengths` name its axes."""

    def __init__(
        self, report: Report, sizes: Mapping[str, Any] | None = None, lengths: Sequence[Sequence[tuple[int, str]]] = ()
    ) -> None:
        self.sizes = _named(sizes or (report.reference.sizes if report.reference else {})) or _lengths(report)
        self.causes: dict[str, Cause] = {}
        self._read, self._symptoms = cache(partial(read, report, lengths)), list[Symptom]()
        self._report = report
        # A probe's finding already says what brings the error about.
        for reading in [each for each in report.failures if not each.finding.probe][:MAX_DIAGNOSED]:
            if not (evidence := reading.evidence) or (evidence.kind != "gradient" and evidence.allowance is None):
                continue
            with _attempt(report):
                self._symptoms.append(symptom := Symptom(report, reading.finding, evidence, self._read))
                if cause := _first_cause(symptom):
                    self.causes[symptom.label] = cause

    def correction(self) -> list[str]:
        """The right gradients, where the user gave no formula and one could be read."""
        with _attempt(self._report):
            is_given = self._report.reference and self._report.reference.formula
            names = [] if is_given else list(filter(None, map(causes.confirmed_input, self._symptoms)))
            if names and (found := self._read()):
                return correction(found, names, with_code=not self._report.call.bridge)
        return []

    @property
    def has_factors(self) -> bool:
        return any(each.factor not in (0, -1) for cause in self.causes.values() for each in cause.scalings)

    @property
    def has_places(self) -> bool:
        return any(cause.place for cause in self.causes.values())

    def confirm_places(self, other: "Diagnosis") -> None:
        """Drop a cause that names positions unless `other`, at the same sizes with other values, names the same."""
        for label, cause in list(self.causes.items()):
            if cause.place and cause.place != other.causes.get(label, Cause()).place:
                del self.causes[label]

    def lines(self, other: "Diagnosis | None" = None) -> list[str]:
        """`other` is of the same failure at other sizes, which tells a constant factor from one that is a size."""
        lines = []
        for label, cause in self.causes.items():
            seen = {each.term: each for each in other.causes.get(label, Cause()).scalings} if other else {}
            for each in cause.scalings:
                second = (seen[each.term], other.sizes) if other and each.term in seen else None
                lines.append(in_words(label, each, self.sizes, second, self._report.replicas.ranks) + cause.text)
            lines += [cause.text] * (not cause.scalings)
        return [f"likely cause: {line}" for line in lines]


@contextmanager
def _attempt(report: Report) -> Iterator[None]:
    """Nothing that goes wrong here may replace the verdict."""
    try:
        with report.resumed(), np.errstate(all="ignore"):
            yield
    except Exception:
        logging.getLogger(__name__).debug("no diagnosis of %s", report.call.name, exc_info=True)


def _first_cause(symptom: Symptom) -> Cause | None:
    for explain in EXPLANATIONS:
        with suppress(LayerError):  # The layer may refuse a further call.
            if cause := explain(symptom):
                return cause
    return None


def _named(sizes: Mapping[str, Any]) -> Sizes:
    return {"batch" if name == "..." else name: int(np.prod(size)) for name, size in sizes.items()}


def _lengths(report: Report) -> Sizes:
    """Each distinct length, named after the first axis that has it."""
    names: dict[int, str] = {}
    for slot in report.call.slots:
        for axis, length in enumerate(slot.tensor.shape):
            names.setdefault(length, f"{slot.name}.shape[{axis}]")
    return {name: length for length, name in list(names.items())[:MAX_NAMED_AXES]}
