"""Running the check on draws, and keeping count."""

import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace

from gradproof.checking.explore.caller import Caller
from gradproof.checking.explore.compiling import EAGER
from gradproof.checking.explore.draw import BATCH, Draw
from gradproof.checking.explore.fringe import excuse, narrowed
from gradproof.checking.explore.sources import Outside
from gradproof.checking.explore.spaces import Space
from gradproof.checking.explore.values import EXTREME
from gradproof.checking.judge import EARLY, Report
from gradproof.checking.layers.pytorch.preparing.omissions import left_out
from gradproof.checking.options import Options
from gradproof.checking.probes import NAMES
from gradproof.errors import FormulaError, UsageError
from gradproof.results import FORWARD, Result

PASSED, FAILED, REFUSED, NOT_FINITE, WEAK = "passed", "failed", "refused", "not finite", "weak evidence"
OUTSIDE, MISMATCH, UNCONFIRMED = "outside the domain", "refused by against", "unconfirmed"
UNMEANT = "perhaps not meant"
"""It fails, but `fringe` finds that it may not have been written for the draw."""
BROKEN = "the check itself raised"
"""It may have been on its way to a failure, so the other draws cannot clear the layer."""
SEEDS_PER_RUN = 100_003
"""Runs with different seeds share no draw."""
NOISE_SAMPLES = 256
"""For each draw of a layer that makes its own noise. The draws are many, so each can do with few."""
CLEAR_MARGIN, NARROW_MARGIN, REPEATS = 16, 2, 4
"""Among hundreds of draws, one may exceed its allowance by chance. Below the first margin it has to do so again with
other cotangents, and below the second with other values of its kinds, in one of this many tries."""

Faults = frozenset[tuple[str, str | None]]
"""The keys of the findings that are wrong, each with the probe that showed it."""


@dataclass(frozen=True, eq=False)
class Trial:
    draw: Draw
    outcome: str
    """One of the constants above, or the cause of an inconclusive result."""
    result: Result | None = None
    detail: str = ""
    """Why there is no verdict."""
    error: Exception | None = None

    @property
    def is_taken(self) -> bool:
        """Whether the arguments are in the layer's domain."""
        return self.outcome not in (REFUSED, NOT_FINITE, OUTSIDE, MISMATCH, UNMEANT)

    @property
    def faults(self) -> Faults:
        findings = self.result.findings.items() if self.result and self.outcome == FAILED else ()
        return frozenset((key, finding.probe) for key, finding in findings if finding.verdict == "fail")


class Found(Exception):
    """Ends the search at a failure, which is the last of the trials."""


class Runner:
    """Checks the draws of one space."""

    def __init__(self, space: Space, options: Options, deadline: float | None, tick: Callable[[Trial], None]) -> None:
        self.space, self.maker, self.options, self.deadline, self.tick = space, space.maker, options, deadline, tick
        self.caller = Caller(space, options)
        self.trials: list[Trial] = []
        """Those of the search itself: not of shrinking."""
        self.batch_axes: int | None = None
        """The number of batch axes at which the layer is known to compute the formula."""
        self.first_seed = options.seed % 2**31 * SEEDS_PER_RUN
        self._seen: dict[tuple[str, bool], Trial] = {}

    @property
    def is_late(self) -> bool:
        return self.deadline is not None and time.monotonic() > self.deadline

    def search(self, draw: Draw, probed: bool = False) -> Trial:
        """Try a draw and count it. Raises `Found` if it fails."""
        trial = self.attempt(draw, probed)
        if trial.outcome == FAILED and draw != self.space.example and not self._is_confirmed(trial, probed):
            detail = "a failure that chance or rounding could explain"
            trial = self._seen[draw.token, probed] = replace(trial, outcome=UNCONFIRMED, detail=detail)
        if trial not in self.trials:
            self.trials.append(trial)
        if trial.outcome == FAILED:
            raise Found
        return trial

    def attempt(self, draw: Draw, probed: bool = False) -> Trial:
        """Try a draw without counting it."""
        key = (draw.token, probed)
        if key not in self._seen:
            self._seen[key] = self._run(draw, probed)
            self.tick(self._seen[key])
        return self._seen[key]

    @contextmanager
    def report(self, draw: Draw, probed: bool, reseed: int = 0) -> Iterator[Report]:
        samples = self.options.samples if draw == self.space.example else NOISE_SAMPLES
        probes = self.options.probes if probed else list(filter(self.options.runs, EARLY))
        if probed and self.space.bridge and self.trials and self.trials[0].outcome != FAILED:
            probes = [name for name in NAMES if self.options.runs(name) and name not in EAGER]
        options = replace(self.options, samples=samples, probes=probes, seed=self.options.seed + reseed)
        with self.caller.call(draw) as call:
            report = self.caller.judge(call, narrowed(options, draw))
            if probed and self.space.has_default_wrt and report.start:
                report.not_checked |= left_out(call, report.start.run, report.reference)
            yield report

    def _run(self, draw: Draw, probed: bool, reseed: int = 0) -> Trial:
        try:
            with self.report(draw, probed, reseed) as report:
                result, error = report.result, report.error
        except Outside as outside:
            return Trial(draw, OUTSIDE, detail=str(outside), error=outside)
        except UsageError as mismatch:
            return Trial(draw, MISMATCH, detail=str(mismatch), error=mismatch)
        except FormulaError:
            raise
        except Exception as fault:
            return Trial(draw, BROKEN, detail=f"{type(fault).__name__}: {fault}", error=fault)
        outcome = {"pass": PASSED, "fail": FAILED}.get(result.verdict) or result.cause or WEAK
        detail = next((found.detail for found in result.findings.values() if found.verdict == result.verdict), "")
        if outcome == FAILED and (why := excuse(self.caller, draw, report)):
            outcome, detail = UNMEANT, why
        trial = Trial(draw, outcome, result, detail, error)
        is_other_rank = self.batch_axes not in (None, draw.batch_axes)
        return replace(trial, outcome=REFUSED) if is_other_rank and self.is_other_layer(trial) else trial

    def is_other_layer(self, trial: Trial) -> bool:
        """Whether a failure may only mean that the layer was written for another number of axes.

        It raised, or did not give the formula's values. On a matrix, which any such layer should take, that is a fault.
        """
        if BATCH not in trial.draw.sizes or len(self.maker.shapes(trial.draw)[0]) == 2:
            return False
        return trial.outcome == FAILED and bool(trial.error or (FORWARD, None) in trial.faults)

    def _is_confirmed(self, trial: Trial, probed: bool) -> bool:
        assert trial.result
        margins = [found.margin for found in trial.result.findings.values() if found.verdict == "fail"]
        # With no margin, no entry is out of its range: only the shares at a tie are off. At extreme values it is
        # rounding that makes the ties, and true ones have draws of their own.
        is_tie = set(margins) == {None} and not trial.error and not any(probe for _, probe in trial.faults)
        if is_tie and any(kind in EXTREME for kind in trial.draw.kinds.values()):
            return False
        margin = max(math.inf if margin is None else margin for margin in margins)
        if margin >= CLEAR_MARGIN:
            return True
        others = [trial.draw.reseeded(k) for k in range(1, REPEATS + 1)]
        draws = others if margin < NARROW_MARGIN else [trial.draw, *others]
        return any(self._run(draw, probed, reseed=1).outcome == FAILED for draw in draws)
