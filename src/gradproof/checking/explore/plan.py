"""Which draws are tried, and in what order: a fixed sweep, then random combinations."""

import itertools
import random
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from gradproof.checking.explore.calibrate import Ground, groups
from gradproof.checking.explore.cost import CostModel
from gradproof.checking.explore.draw import BATCH, MAX_BATCH_AXES, Draw
from gradproof.checking.explore.sizes import FEW_OPTIONS, POWERS, edges, nearest
from gradproof.checking.explore.trials import Runner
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


class Step(NamedTuple):
    draw: Draw
    probed: bool = False


class Plan:
    def __init__(self, runner: Runner, ground: Ground) -> None:
        self.ground, self.maker, self.seed = ground, runner.space.maker, runner.options.seed
        self.cost = CostModel(runner, ground.lean)
        self.sources = [source for source in self.maker.sources if source.name not in ground.held]
        self.too_dear: dict[str, int] = {}
        """For each axis that was not swept to its end, the first size left out."""
        sizes = [self._along(name) for name in self.maker.axes]
        together, alone = self._kinds()
        first = [*_interleaved([steps[: len(FIRST_SIZES)] for steps in sizes] + [together[:FIRST_KINDS]])]
        rest = [steps[len(FIRST_SIZES) :] for steps in sizes]
        steps = [*first, *self._ranks(), *_interleaved([together[FIRST_KINDS:], self._joint(), alone, *rest])]
        # Every draw has values of its own.
        self.sweep = [Step(step.draw.reseeded(k + 2), step.probed) for k, step in enumerate(steps + self._dense())]

    def at(self, name: str, size: int) -> Draw:
        return (self.ground.base if size <= SHORT else self.ground.lean).with_sizes({name: size})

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
                self.too_dear.setdefault(name, size)
        # After the first few, the longest comes first: it is past every block at once.
        order = dict.fromkeys([*(size for size in first if size in chosen), *chosen[-1:], *chosen])
        return [Step(self.at(name, size), size in PROBED_SIZES or len(options) <= FEW_OPTIONS) for size in order]

    def _kinds(self) -> tuple[list[Step], list[Step]]:
        """Each kind in all tensors at once, and in one at a time."""
        base, parts = self.ground.base, groups(self.sources)
        together, alone = [], []
        for place in range(1, max((len(source.kinds) for source in self.sources), default=0)):
            for part in [self.sources, *parts] if len(parts) > 1 else [self.sources]:
                kinds = {source.name: source.kinds[place] for source in part if place < len(source.kinds)}
                if part is self.sources:
                    together.append(Step(base.with_kinds(tempered(kinds))))
                elif set(kinds.values()) - {"equal"}:
                    alone.append(Step(base.with_kinds(tempered(kinds))))
        return together, alone

    def _dense(self) -> list[Step]:
        base = self._fitted(self._all_near(DENSE_SIZE, step=1), RANDOM_SHARE / 4)
        return [
            Step(base.with_kinds({source.name: kind for source in part if kind in source.kinds}))
            for kind in DENSE_KINDS
            for part in ([self.sources[:1], self.sources] if len(self.sources) > 1 else [self.sources])
            if any(kind in source.kinds for source in part)
        ]

    def _ranks(self) -> list[Step]:
        base = self.ground.base
        others = [count for count in range(MAX_BATCH_AXES + 1) if count != base.batch_axes and BATCH in base.sizes]
        return [Step(replace(base, batch_axes=count), probed=True) for count in others]

    def _joint(self) -> list[Step]:
        """All axes at once: equal, as broadcasting bugs need, or all long, as bugs in a grid of tiles do."""
        if len(self.maker.axes) < 2:
            return []
        found = [self._all_near(size, step=0) for size in (1, 2, 4, 16)]
        found += [self._fitted(self._all_near(size, step=2), JOINT_SHARE) for size in (17, 65, 129, 257)]
        for pair in itertools.islice(itertools.combinations(self.maker.axes, 2), 6 * (len(self.maker.axes) > 2)):
            long = self._all_near(65, step=2).sizes
            found.append(self._fitted(self.ground.lean.with_sizes({name: long[name] for name in pair}), JOINT_SHARE))
        distinct = {draw.token: draw for draw in found if self.cost.share(draw.sizes) <= 1}
        return [Step(draw) for draw in distinct.values()]

    def _all_near(self, size: int, step: int) -> Draw:
        axes = enumerate(self.maker.axes.items())
        return self.ground.base.with_sizes({name: nearest(options, size + k * step) for k, (name, options) in axes})

    def _fitted(self, draw: Draw, share: float) -> Draw:
        """The draw with its longest axes halved until it costs no more than this share of the limit."""
        lean = self.ground.lean.sizes
        while self.cost.share(draw.sizes) > max(share, 4 * self.cost.share({})):
            halves = {name: nearest(self.maker.axes[name], size // 2 + 1) for name, size in draw.sizes.items()}
            if not (longer := [name for name, size in draw.sizes.items() if size > max(halves[name], lean[name])]):
                break
            name = max(longer, key=lambda name: draw.sizes[name])
            draw = draw.with_sizes({name: halves[name]})
        return draw

    def random(self, count: int) -> Iterator[Step]:
        axes = {name: options[:RANDOM_SIZES] for name, options in self.maker.axes.items()}
        kinds = {source.name: source.kinds for source in self.sources}
        is_listed = all(len(options) <= FEW_OPTIONS for options in axes.values())
        base, choose = self.ground.base.reseeded(len(self.sweep) + 2), random.Random(self.seed).choice
        for k in range(count):
            draw = base.varied(choose, axes, kinds)
            yield Step(draw if is_listed else self._fitted(draw, RANDOM_SHARE), probed=k % PROBE_EVERY == 1)


def _interleaved(lists: Sequence[Sequence[Step]]) -> list[Step]:
    return [step for row in itertools.zip_longest(*lists) for step in row if step]
