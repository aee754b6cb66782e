"""The search for a failing draw: a fixed sweep, then random combinations."""

import itertools
import random
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace

from gradproof import settings
from gradproof.checking.explore.calibrate import calibrate, cut_down, find_start, groups
from gradproof.checking.explore.cost import CostModel
from gradproof.checking.explore.draw import BATCH, GIVEN, MAX_BATCH_AXES, Draw
from gradproof.checking.explore.sizes import FEW_OPTIONS, POWERS, edges, nearest
from gradproof.checking.explore.sources import Source
from gradproof.checking.explore.trials import FAILED, NOT_FINITE, WEAK, Found, Runner, Trial
from gradproof.checking.explore.values import tempered

RANDOM_DRAWS, RANDOM_SIZES = 24, 128
"""How many random draws there are, and from how many of the first sizes of an axis they choose."""
RANDOM_SHARE, JOINT_SHARE, CHEAP_SHARE = 1 / 128, 1 / 12, 1 / 32
"""Of the cost limit: the most for a random draw, the most with all axes long, and that above which only the size one
past a power of two is tried."""
SHORT = 17
"""Up to this length, an axis is tried beside the others at their ordinary sizes."""
FIRST_SIZES = (1, 257, 2, 3, 67)
"""A few sizes that between them wake most bugs: one entry, past the usual blocks, odd."""
FIRST_KINDS = 4
PROBED_SIZES = (1, 2, 67)
PROBE_EVERY = 4
"""Probes cost several plain checks, and what they find seldom depends on the values."""
DENSE_KINDS, DENSE_SIZE = ("wide", "large", "kinks", "halves", "spread", "zeros"), 33
"""These are tried again on more entries, since a fault may be confined to a narrow range of values."""

HOPELESS = ("straight-through", "not repeatable")
"""Causes that other values do not remove. Where they seem to, as outside a window, the pass is an empty one."""
HOPELESS_DRAWS = 24

Step = tuple[Draw, bool]
"""A draw, and whether the probes run on it."""


class Plan:
    """Variations of the `base` draw in its sizes and in the values of the `sources`."""

    def __init__(self, runner: Runner, base: Draw, sources: Sequence[Source]) -> None:
        self.maker, self.seed, self.base, self.sources = runner.maker, runner.options.seed, base, sources
        self.smallest = cut_down(runner, base, 0)
        """It leaves room for one long axis."""
        self.cost = CostModel(runner, self.smallest)
        self.too_costly: dict[str, int] = {}
        """For each axis that was not swept to its end, the first size left out."""
        sizes = [self._along(name) for name in self.maker.axes]
        together, alone = self._kinds()
        first = _interleaved(*(steps[: len(FIRST_SIZES)] for steps in sizes), together[:FIRST_KINDS])
        rest = _interleaved(together[FIRST_KINDS:], self._joint(), alone, *(each[len(FIRST_SIZES) :] for each in sizes))
        other_ranks = [count for count in range(MAX_BATCH_AXES + 1) if count != base.batch_axes and BATCH in base.sizes]
        steps = first + [(replace(base, batch_axes=count), True) for count in other_ranks] + rest + self._dense()
        # Every draw has values of its own.
        self.sweep = [(draw.reseeded(k + 2), probed) for k, (draw, probed) in enumerate(steps)]

    def _along(self, name: str) -> list[Step]:
        options, chosen = self.maker.axes[name], []
        first = [nearest(options, size) for size in FIRST_SIZES]
        candidates = sorted({*edges(options), *first})
        for size in candidates:
            share = self.cost.share({name: size})
            is_key = size - 1 in POWERS or size == candidates[-1] or size - 1 not in options or size in first
            if len(options) <= FEW_OPTIONS or share <= CHEAP_SHARE or (is_key and share <= 1):
                chosen.append(size)
            elif share > 1:
                self.too_costly.setdefault(name, size)
        # After the first few, the longest comes first: it is past every block at once.
        order = dict.fromkeys([*(size for size in first if size in chosen), *chosen[-1:], *chosen])
        draws = {size: (self.base if size <= SHORT else self.smallest).with_sizes({name: size}) for size in order}
        return [(draw, size in PROBED_SIZES or len(options) <= FEW_OPTIONS) for size, draw in draws.items()]

    def _kinds(self) -> tuple[list[Step], list[Step]]:
        """Each kind in all tensors at once, and in one at a time."""
        parts = groups(self.sources) if len(self.sources) > 1 else []
        together, alone = [], []
        for place in range(1, max((len(source.kinds) for source in self.sources), default=0)):
            for part in [self.sources, *parts]:
                kinds = {source.name: source.kinds[place] for source in part if place < len(source.kinds)}
                step = self.base.with_kinds(tempered(kinds)), False
                if part is self.sources:
                    together.append(step)
                elif set(kinds.values()) - {"equal"}:
                    alone.append(step)
        return together, alone

    def _dense(self) -> list[Step]:
        base = self._fitted(self._all_near(DENSE_SIZE, step=1), RANDOM_SHARE / 4)
        parts = [self.sources[:1], self.sources] if len(self.sources) > 1 else [self.sources]
        changes = [{each.name: kind for each in part if kind in each.kinds} for kind in DENSE_KINDS for part in parts]
        return [(base.with_kinds(kinds), False) for kinds in changes if kinds]

    def _joint(self) -> list[Step]:
        """All axes at once: equal, as broadcasting bugs need, or all long, as bugs in a grid of tiles do."""
        if len(self.maker.axes) < 2:
            return []
        found = [self._all_near(size, step=0) for size in (1, 2, 4, 16)]
        found += [self._fitted(self._all_near(size, step=2), JOINT_SHARE) for size in (17, 65, 129, 257)]
        for pair in itertools.islice(itertools.combinations(self.maker.axes, 2), 6 * (len(self.maker.axes) > 2)):
            long = self._all_near(65, step=2).sizes
            found.append(self._fitted(self.smallest.with_sizes({name: long[name] for name in pair}), JOINT_SHARE))
        distinct = {draw.token: draw for draw in found if self.cost.share(draw.sizes) <= 1}
        return [(draw, False) for draw in distinct.values()]

    def _all_near(self, size: int, step: int) -> Draw:
        axes = enumerate(self.maker.axes.items())
        return self.base.with_sizes({name: nearest(options, size + k * step) for k, (name, options) in axes})

    def _fitted(self, draw: Draw, share: float) -> Draw:
        """The draw with its longest axes halved until it costs no more than this share of the limit."""
        least = self.smallest.sizes
        while self.cost.share(draw.sizes) > max(share, 4 * self.cost.share({})):
            halves = {name: nearest(self.maker.axes[name], size // 2 + 1) for name, size in draw.sizes.items()}
            if not (longer := [name for name, size in draw.sizes.items() if size > max(halves[name], least[name])]):
                break
            name = max(longer, key=lambda name: draw.sizes[name])
            draw = draw.with_sizes({name: halves[name]})
        return draw

    def random(self, count: int) -> Iterator[Step]:
        axes = {name: options[:RANDOM_SIZES] for name, options in self.maker.axes.items()}
        kinds = {source.name: source.kinds for source in self.sources}
        is_listed = all(len(options) <= FEW_OPTIONS for options in axes.values())
        base, choose = self.base.reseeded(len(self.sweep) + 2), random.Random(self.seed).choice
        for k in range(count):
            draw = base.varied(choose, axes, kinds)
            yield draw if is_listed else self._fitted(draw, RANDOM_SHARE), k % PROBE_EVERY == 1


def _interleaved(*lists: Sequence[Step]) -> list[Step]:
    return [step for row in itertools.zip_longest(*lists) for step in row if step]


class Search:
    """Runs until the first failure or the last draw, with the first of the `runners` whose calls the layer takes."""

    def __init__(self, runners: Sequence[Runner], max_examples: int | None) -> None:
        self.runner, self.start = find_start(runners)
        self.base = self.start.with_kinds(self.runner.maker.ordinary.kinds)
        """The draw of which the others are variations."""
        self.left_out: dict[str, str] = {}
        """What was not tried, and why."""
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
        return stuck[0] if stuck and (stuck[0] in trials[:2] or len(stuck) > 2) else None

    def _run(self, max_examples: int | None) -> None:
        runner = self.runner
        runner.search(self.start, probed=True)
        self.base, held = calibrate(runner, self.start)
        if held:
            why = "the layer refuses other values, or is not finite there; state the domain with inputs="
            self.left_out[f"values unlike the example's in {', '.join(sorted(held))}"] = why
        plan = Plan(runner, self.base, [source for source in runner.maker.sources if source.name not in held])
        for name, size in plan.too_costly.items():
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
            if trial.outcome in (NOT_FINITE, WEAK) and draw.kinds == self.base.kinds:
                masks = [each.name for each in runner.maker.sources if each.is_example and each.is_discrete]
                runner.search(draw.with_kinds(dict.fromkeys(masks, GIVEN)).reseeded(len(plan.sweep)), probed)
