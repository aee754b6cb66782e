"""The result of a search that found a failure: where, when, why, and how to see it again."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from gradproof.checking.api import explain
from gradproof.checking.diagnose.api import Diagnosis
from gradproof.checking.explore.draw import Draw
from gradproof.checking.explore.reproduce import Spelling, reproduce
from gradproof.checking.explore.search import Search
from gradproof.checking.explore.shrink import Shrinker
from gradproof.checking.explore.sources import RANGE, Outside
from gradproof.checking.explore.trials import Runner
from gradproof.checking.explore.values import REGIONS
from gradproof.checking.explore.when import when
from gradproof.errors import UsageError
from gradproof.results import Result

Outcome = tuple[Result, Exception | None]
OTHER_VALUES = 2
"""A region named by position has to be the same with this many other sets of values."""


def describe(search: Search, said: Spelling) -> Outcome:
    runner, failure = search.runner, search.failure
    assert failure and failure.result
    shrinker = Shrinker(search, failure)
    plain = shrinker.plainest()
    smallest = shrinker.smallest(plain)
    for draw in (smallest, plain, failure.draw):
        with runner.report(draw, shrinker.probed) as report:
            result, error = report.result, report.error
            call = reproduce(said, runner.space, draw, report.call)
        if report.failures:
            notes = [*when(shrinker, plain), *_likely_causes(shrinker, plain, draw)] if draw is smallest else []
            break
    else:
        result, error, notes = failure.result, failure.error, ["it does not fail every time"]
    sizes: dict[str, Any] = draw.lengths
    notes.append(f"reproduce: {call}")
    return replace(result, sizes=sizes or result.sizes, notes=notes, replay=draw.token), error


def _likely_causes(shrinker: Shrinker, plain: Draw, smallest: Draw) -> list[str]:
    """From the well-conditioned draw: at the smallest sizes, terms vanish or coincide."""

    def diagnosed(draw: Draw) -> Diagnosis:
        with shrinker.runner.report(draw, shrinker.probed) as report:
            return Diagnosis(report, draw.lengths)

    if shrinker.probed or shrinker.runner.is_late:
        return []
    first = diagnosed(plain)
    for step in range(1, OTHER_VALUES + 1):
        if first.has_places:
            first.confirm_places(diagnosed(plain.reseeded(step)))
    other = shrinker.other_size(plain) if first.has_factors else None
    lines = first.lines(diagnosed(other) if other else None)
    sizes = ", ".join(f"{name}={size}" for name, size in plain.lengths.items())
    return [*lines, f"(diagnosed at {sizes})"] if lines and plain.sizes != smallest.sizes else lines


def replayed(runners: Sequence[Runner], draw: Draw) -> Outcome:
    """The result of the one draw, in the first way of calling the layer that it takes."""
    problem = "replay is of another call: its sizes or tensors are not those of this one"
    for runner in runners:
        maker = runner.maker
        known = {each.name: {*each.kinds, *each.fallbacks} for each in maker.sources}
        fits = draw.sizes.keys() == maker.axes.keys() and draw.kinds.keys() == known.keys()
        if not fits or any(kind not in known[name] for name, kind in draw.kinds.items()):
            continue
        if not {*draw.regions.values()} <= {*REGIONS, RANGE}:
            continue
        try:
            with runner.report(draw, probed=True) as report:
                if report.result.cause != "refused":
                    result = explain(report) if report.failures else report.result
                    sizes: dict[str, Any] = draw.lengths
                    return replace(result, sizes=sizes or result.sizes, replay=draw.token), report.error
                problem = f"the layer refuses the draw in replay: {report.error}"
        except Outside as outside:
            problem = f"the draw in replay cannot be made: {outside}"
    raise UsageError(problem)
