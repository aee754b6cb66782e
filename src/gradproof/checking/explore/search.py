"""The search for a failing draw: find what the layer takes, then follow a plan."""

import itertools
from collections.abc import Sequence
from contextlib import suppress

from gradproof import settings
from gradproof.checking.explore.calibrate import calibrate, find_start
from gradproof.checking.explore.compiling import Shapes
from gradproof.checking.explore.draw import GIVEN
from gradproof.checking.explore.plan import RANDOM_DRAWS, Plan
from gradproof.checking.explore.trials import FAILED, NOT_FINITE, WEAK, Found, Runner, Trial

HOPELESS = ("straight-through", "not repeatable")
"""Causes that other values do not remove. Where they seem to, as outside a window, the pass is an empty one."""
HOPELESS_DRAWS = 24


class Search:
    """Runs until the first failure or the last draw, with the first of the `runners` whose calls the layer takes."""

    def __init__(self, runners: Sequence[Runner], max_examples: int | None) -> None:
        self.runner, self.start = find_start(runners)
        self.base = self.start.with_kinds(self.runner.maker.ordinary.kinds)
        """The draw of which the others are variations."""
        self.left_out: dict[str, str] = {}
        """What was not tried, and why."""
        self.cut_by = ""
        """The option that ended the search early, if any."""
        with suppress(Found):
            self._run(max_examples)

    @property
    def failure(self) -> Trial | None:
        return last if (last := self.runner.trials[-1]).outcome == FAILED else None

    @property
    def obstacle(self) -> Trial | None:
        """A trial that shows that no number of draws can clear the layer."""
        trials, usual = self.runner.trials, (self.start.kinds, self.base.kinds)
        stuck = [trial for trial in trials if trial.outcome in HOPELESS and trial.draw.kinds in usual]
        stuck = [trial for trial in stuck if not trial.draw.changes]
        return stuck[0] if stuck and (stuck[0] in trials[:2] or len(stuck) > 2) else None

    def _run(self, max_examples: int | None) -> None:
        runner = self.runner
        runner.search(self.start, probed=True)
        self.base, held = calibrate(runner, self.start)
        if held:
            why = "the layer refuses other values, or is not finite there; state the domain with inputs="
            self.left_out[f"values unlike the example's in {', '.join(sorted(held))}"] = why
        plan = Plan(runner, self.base, [source for source in runner.maker.sources if source.name not in held])
        self.left_out |= plan.left_out
        extra = settings.active.examples(RANDOM_DRAWS)
        if max_examples is not None:
            extra = max_examples - len(runner.trials) - len(plan.sweep)
        shapes = Shapes(self.left_out) if runner.space.bridge else None
        for done, (draw, probed) in enumerate(itertools.chain(plan.sweep, plan.random(extra))):
            is_spent = max_examples is not None and len(runner.trials) >= max_examples
            if runner.is_late or (is_spent and done < len(plan.sweep)):
                self.cut_by = "max_examples" if is_spent else "seconds"
                self.left_out["further draws"] = f"{self.cut_by}= cut the run short"
            if runner.is_late or is_spent or (done >= HOPELESS_DRAWS and self.obstacle):
                return
            draw = shapes.within_bounds(draw) if shapes else draw
            trial = runner.search(draw, probed)
            # A size should not go untried for unlucky values, or because a long random mask has an empty row.
            if trial.outcome in (NOT_FINITE, WEAK) and draw.kinds == self.base.kinds:
                masks = [each.name for each in runner.maker.sources if each.is_example and each.is_discrete]
                runner.search(draw.with_kinds(dict.fromkeys(masks, GIVEN)).reseeded(len(plan.sweep)), probed)
