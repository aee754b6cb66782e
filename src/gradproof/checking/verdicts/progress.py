"""The rule for a pass, for one gradient over several cotangents."""

from gradproof.checking.evidence import Reading, gravest
from gradproof.checking.numerics import policy
from gradproof.checking.numerics.decide import Slices, all_slices, both, count
from gradproof.checking.numerics.tensors import narrow
from gradproof.checking.subject import Subject
from gradproof.checking.verdicts.comparison import Comparison
from gradproof.checking.verdicts.survey import Budget
from gradproof.checking.verdicts.twins import TwinComparison


class Progress:
    """Cotangents are taken while they show slices that the earlier ones did not."""

    def __init__(self, subject: Subject, index: int, is_of_all_outputs: bool) -> None:
        self.subject, self.index, self._is_of_all_outputs = subject, index, is_of_all_outputs
        self.is_done = False
        self._readings: list[Reading] = []
        self._unseen = all_slices(subject.layer.point[index])
        self._unconfirmed: Slices = []
        """The slices of a twin's gradient that finite differences have not shown."""

    @property
    def reading(self) -> Reading:
        return gravest(*self._readings)

    @property
    def _left(self) -> int:
        return count(self._unseen) + count(self._unconfirmed)

    def advance(self, comparison: Comparison, budget: Budget) -> None:
        before = self._left
        self._readings.append(reading := self.judge(comparison, budget))
        taken, fewest = len(self._readings), 1
        if self._is_of_all_outputs and comparison.entries.precision(self.index).is_coarse:
            # One cotangent can hide a small term or a wrong entry in such rounding.
            fewest = 2 + (self.subject.largest <= policy.SMALL_CALL)
        is_stuck = not self.reading.passed or not self._left or (taken > 1 and self._left == before)
        is_hopeless = reading.failed or reading.finding.cause not in (None, "weak evidence")
        if is_hopeless or taken == policy.MOST_COTANGENTS or (is_stuck and taken >= fewest):
            self.finish(comparison)

    def judge(self, comparison: Comparison, budget: Budget) -> Reading:
        blur = 0.0
        if isinstance(comparison, TwinComparison):
            found = comparison.confirm(self.index, self._unconfirmed or self._unseen, budget)
            if isinstance(found, Reading):
                return found
            self._unconfirmed, blur = found
        reading, decision = comparison.judge(self.index)
        if self._is_of_all_outputs and not self._readings:
            self.subject.allowances[self.index] = narrow(decision.allowance, comparison.results[self.index])
        if reading.passed:
            self._unseen = both(self._unseen, decision.unresolved())
        if (resolution := reading.finding.resolution) and resolution < blur < 1:
            return reading.but(resolution=blur)
        return reading

    def finish(self, comparison: Comparison) -> None:
        was_done, self.is_done, index = self.is_done, True, self.index
        if was_done or not self.reading.passed or not self._left:
            return
        if count(self._unconfirmed):
            precision = comparison.entries.truths_precisions[index]
            self._readings.append(comparison.wording(index).undecided("blunt", precision, self._unconfirmed))
        elif not (reading := comparison.excuse(index, self._unseen)).passed:
            self._readings.append(reading)
