"""The search of one space, from the first draw to the last."""

import itertools
from dataclasses import dataclass, field

from gradproof import settings
from gradproof.checking.explore.calibrate import Ground, calibrate
from gradproof.checking.explore.draw import GIVEN, Draw
from gradproof.checking.explore.plan import RANDOM_DRAWS, Plan
from gradproof.checking.explore.trials import NOT_FINITE, WEAK, Found, Runner, Trial

HOPELESS = ("straight-through", "not repeatable")
"""Causes that other values do not remove. Where they seem to, as outside a window, the pass is an empty one."""
HOPELESS_DRAWS = 24


@dataclass
class Search:
    runner: Runner
    start: Draw
    ground: Ground | None = None
    failure: Trial | None = None
    left_out: dict[str, str] = field(default_factory=dict)
    """What was not tried, and why."""

    @property
    def obstacle(self) -> Trial | None:
        """A trial that shows that no number of draws can clear the layer."""
        usual = [self.start.kinds, *([self.ground.base.kinds] if self.ground else [])]
        trials = self.runner.trials
        stuck = [trial for trial in trials if trial.outcome in HOPELESS and trial.draw.kinds in usual]
        return stuck[0] if stuck and (stuck[0] in trials[:2] or len(stuck) > 2) else None

    def run(self, max_examples: int | None) -> None:
        try:
            self._run(max_examples)
        except Found as found:
            self.failure = found.trial

    def _run(self, max_examples: int | None) -> None:
        runner = self.runner
        runner.search(self.start, probed=True)
        self.ground = ground = calibrate(runner, self.start)
        if ground.held:
            why = "the layer refuses other values, or is not finite there; state the domain with inputs="
            self.left_out[f"values unlike the example's in {', '.join(sorted(ground.held))}"] = why
        plan = Plan(runner, ground)
        for name, size in plan.too_dear.items():
            self.left_out[f"{name} from {size}"] = "too costly; list such a size in sizes= to have it tried"
        extra = settings.active.examples(RANDOM_DRAWS)
        if max_examples is not None:
            extra = max_examples - len(runner.trials) - len(plan.sweep)
        for done, (draw, probed) in enumerate(itertools.chain(plan.sweep, plan.random(extra))):
            is_spent = max_examples is not None and len(runner.trials) >= max_examples
            if runner.is_late or (is_spent and done < len(plan.sweep)):
                self.left_out["further draws"] = f"{'max_examples' if is_spent else 'seconds'}= cut the run short"
            if runner.is_late or is_spent or (done >= HOPELESS_DRAWS and self.obstacle):
                return
            trial = runner.search(draw, probed)
            # A size should not go untried for unlucky values, or because a long random mask has an empty row.
            if trial.outcome in (NOT_FINITE, WEAK) and draw.kinds == ground.base.kinds:
                masks = [each.name for each in runner.space.maker.sources if each.is_example and each.is_discrete]
                runner.search(draw.with_kinds(dict.fromkeys(masks, GIVEN)).reseeded(len(plan.sweep)), probed)
