"""From a failing draw to the smallest one, and to a well-conditioned one."""

import bisect
from dataclasses import replace

from gradproof.checking.explore.cost import count
from gradproof.checking.explore.draw import BATCH, GIVEN, Draw
from gradproof.checking.explore.search import Search
from gradproof.checking.explore.sizes import edges, nearest
from gradproof.checking.explore.trials import PASSED, Faults, Trial
from gradproof.results import FORWARD

SEEDS = 3
"""A smaller tensor may lack the one bad value by chance, so a draw counts as passing only with this many seeds."""
MAX_CHECKS, MAX_FAILURES = 600, 64
"""Past either, the failure is reported as far as it has been narrowed. A failing check costs many passing ones."""
MAX_OPERATORS, FAILING_WEIGHT = 200_000, 16
"""So it is past this many operators in the passes of all checks, which bounds the time for a layer that loops."""


class Shrinker:
    """Varies a failing draw, accepting only the same failure."""

    def __init__(self, search: Search, failure: Trial) -> None:
        self.runner, self.failure, self.maker = search.runner, failure, search.runner.maker
        self.probed = any(probe for _, probe in failure.faults)
        self.base = search.base
        self.failures = [failure.draw]
        """Every draw that was seen to fail."""
        self.passes: list[Draw] = []
        self.checked: set[str] = set()
        self.spent = 0.0
        self._operators: dict[str, float] = {}

    @property
    def is_spent(self) -> bool:
        is_many = len(self.checked) >= MAX_CHECKS or len(self.failures) > MAX_FAILURES
        return self.runner.is_late or is_many or self.spent > MAX_OPERATORS

    def _charge(self, trial: Trial) -> None:
        if (sizes := str(trial.draw)) not in self._operators:
            self._operators[sizes] = 0 if (cost := count(self.runner, trial.draw)) is None else cost[1]
        if trial.draw.token not in self.checked:
            self.checked.add(trial.draw.token)
            self.spent += self._operators[sizes] * (FAILING_WEIGHT if trial.faults else 1)

    def failing(self, draw: Draw, needed: Faults = frozenset(), seeds: int = SEEDS) -> Draw | None:
        """The draw, perhaps reseeded, if it fails with all `needed` faults."""
        clean = []
        for step in range(0 if self.is_spent else seeds):
            trial = self.runner.attempt(draw.reseeded(step), self.probed)
            self._charge(trial)
            if trial.faults & self.failure.faults and trial.faults >= needed:
                self.failures += [trial.draw] * (trial.draw not in self.failures)
                return trial.draw
            clean.append(trial.outcome == PASSED and not self._vanishes(trial))
            if trial.error:
                break
        if len(clean) == SEEDS and all(clean):
            self.passes.append(draw)
        return None

    def fails(self, draw: Draw) -> bool | None:
        """None if the draw neither fails nor is known to pass."""
        return True if self.failing(draw) else False if draw in self.passes else None

    def is_reliable(self, draw: Draw) -> bool:
        """Whether it fails with other values of the same kinds too."""
        trials = (self.runner.attempt(draw.reseeded(step), self.probed) for step in range(SEEDS - 1))
        return not self.is_spent and all(trial.faults for trial in trials)

    def _vanishes(self, trial: Trial) -> bool:
        """Whether the gradients at fault are zero here, so that their being right says nothing."""
        findings = trial.result.findings if trial.result else {}
        keys = [key for key, _ in self.failure.faults if key in findings and key != FORWARD]
        return bool(keys) and all(findings[key].resolution is None for key in keys)

    def plainest(self) -> Draw:
        """The failure with ordinary values and sizes wherever those keep it. Diagnosis works on this one."""
        draw = self.failure.draw
        if draw == self.runner.space.example and not draw.sizes:
            return draw
        for name in draw.switches:
            draw = self.failing(draw.with_switches({k: v for k, v in draw.switches.items() if k != name})) or draw
        for name in draw.choices:
            draw = self.failing(draw.with_choices({k: v for k, v in draw.choices.items() if k != name})) or draw
        if draw.rank or draw.trained:
            draw = self.failing(replace(draw, rank="", trained=[])) or draw
        draw = self.failing(draw.with_kinds(self.base.kinds)) or draw
        for name, kind in self.base.kinds.items():
            if draw.kinds[name] != kind:
                draw = self.failing(draw.with_kinds({name: kind})) or draw
        if draw.batch_axes != self.base.batch_axes:
            draw = self.failing(replace(draw, batch_axes=self.base.batch_axes)) or draw
        for name, size in self.base.sizes.items():
            if draw.sizes[name] != size:
                near = dict.fromkeys(nearest(self.maker.axes[name], size + step) for step in (0, 1, 2))
                found = next(filter(None, (self.failing(draw.with_sizes({name: each})) for each in near)), None)
                draw = found or self.shortened(draw, name, floor=size)
        return draw

    def smallest(self, draw: Draw) -> Draw:
        """It keeps all the faults, so that the message does not call right a gradient that only vanishes."""
        needed = self.runner.attempt(draw, self.probed).faults
        for _ in range(2):  # One axis may be held up by another.
            before = draw
            for name in draw.sizes:
                draw = self.shortened(draw, name, needed=needed)
            if draw == before or len(draw.sizes) == 1:
                break
        return draw

    def shortened(self, draw: Draw, name: str, floor: int = 0, needed: Faults = frozenset()) -> Draw:
        """Try the edge sizes from below, since failures need not be monotone; then bisect the last gap."""
        options, passing = self.maker.axes[name], floor
        if name == BATCH and not draw.batch_axes:
            return draw
        for size in edges(options):
            if floor < size < draw.sizes[name]:
                if found := self.failing(draw.with_sizes({name: size}), needed):
                    draw = found
                    break
                passing = size
        while (low := bisect.bisect_right(options, passing)) < (high := bisect.bisect_left(options, draw.sizes[name])):
            size = options[(low + high - 1) // 2]
            if found := self.failing(draw.with_sizes({name: size}), needed):
                draw = found
            else:
                passing = size
        return draw

    def other_size(self, draw: Draw) -> Draw | None:
        """The same failure with every size changed that can be, to tell a constant factor from one that is a size."""
        changed = draw
        for k, (name, size) in enumerate(draw.sizes.items()):
            changed = self.failing(changed.with_sizes({name: nearest(self.maker.axes[name], size + k + 2)})) or changed
        return changed if changed.sizes != draw.sizes else None

    def needed_changes(self, draw: Draw) -> list[str]:
        """The tensors that cannot go back to the example's values without the failure going too."""
        if self.runner.space.example is None:
            return []
        for name in draw.kinds:
            draw = self.failing(draw.with_kinds({name: GIVEN})) or draw
        return [name for name, kind in draw.kinds.items() if kind != GIVEN]
