"""The draws of a search: a fixed sweep, then random combinations."""

import itertools
import math
import random
from collections.abc import Iterator, Sequence
from dataclasses import replace

import torch

from gradproof.checking.explore.calibrate import MAX_SINGLED_OUT, cut_down, groups
from gradproof.checking.explore.choices import Choices
from gradproof.checking.explore.cost import CostModel
from gradproof.checking.explore.draw import BATCH, MAX_BATCH_AXES, Draw
from gradproof.checking.explore.fringe import complaint, logits
from gradproof.checking.explore.frozen import thawed
from gradproof.checking.explore.ranks import RANKS, is_promised
from gradproof.checking.explore.segments import Lengths, Segments
from gradproof.checking.explore.signs import RankAware
from gradproof.checking.explore.sizes import FEW_OPTIONS, POWERS, edges, nearest
from gradproof.checking.explore.sources import Floats, Source
from gradproof.checking.explore.switches import Switches
from gradproof.checking.explore.trials import Runner
from gradproof.checking.explore.values import CONSTANT, MASKS, tempered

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
DENSE_KINDS, DENSE_SIZE = ("wide", "large", "kinks", "halves", "spread", "zeros", "borders"), 33
"""These are tried again on more entries, since a fault may be confined to a narrow range of values."""
LONG_SIZES, LONG_SHARE = (259, 131, 67, 35), 1 / 4
"""Gates and masks are tried on the first of these within this share of the limit. Each is past two whole blocks."""
MAX_PAIRS = 24
"""Of a flag with another flag or an axis, and again of another option with anything else."""
DIVISIBLE = 12
"""A size that most counts of groups or heads divide."""

Step = tuple[Draw, bool]
"""A draw, and whether the probes run on it."""


class Plan:
    """Variations of the `base` draw in its sizes and in the values of the `sources`."""

    def __init__(self, runner: Runner, base: Draw, sources: Sequence[Source]) -> None:
        self.maker, self.seed, self.base, self.sources = runner.maker, runner.options.seed, base, sources
        self.smallest = cut_down(runner, base, 0)
        """It leaves room for one long axis."""
        self.cost = CostModel(runner, self.smallest)
        self.caller, switches = runner.caller, Switches(runner.caller, base)
        self.switched, tied = switches.taken(base, self._all_near(4, step=0))
        """The base draw with each flag or axis argument changed."""
        self.left_out = switches.left_out
        """What is not tried, and why."""
        sizes = [self._along(name) for name in self.maker.axes]
        together, alone = self._kinds()
        first = _interleaved(*(steps[: len(FIRST_SIZES)] for steps in sizes), together[:FIRST_KINDS])
        rest = _interleaved(together[FIRST_KINDS:], self._joint(), alone, *(each[len(FIRST_SIZES) :] for each in sizes))
        other_ranks = [count for count in range(MAX_BATCH_AXES + 1) if count != base.batch_axes and BATCH in base.sizes]
        steps = first + [(replace(base, batch_axes=count), True) for count in other_ranks]
        steps += [(draw, True) for draw in (*self.switched, *tied)] + rest + self._dense()
        steps += _interleaved(self._switches(), self._segments(), self._masks(), self._gates())
        steps += _interleaved(self._choices(switches.axes), self._ranks(), self._frozen(), self._uncountable())
        # Every draw has values of its own.
        unlisted = {name: options for name, options in self.maker.axes.items() if len(options) > FEW_OPTIONS}
        self.sweep = [
            (self.maker.taken(draw, unlisted).reseeded(k + 2), probed) for k, (draw, probed) in enumerate(steps)
        ]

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
                self.left_out[f"{name} from {size}"] = "too costly; list such a size in sizes= to have it tried"
                break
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

    def _long(self) -> list[Draw]:
        """Each axis in turn past several blocks; the base draw if no size can vary."""
        found = []
        for name, options in self.maker.axes.items():
            sizes = (nearest(options, size) for size in LONG_SIZES)
            if size := next((size for size in sizes if self.cost.share({name: size}) <= LONG_SHARE), None):
                found.append(self.smallest.with_sizes({name: size}))
        return found or [self.base]

    def _gates(self) -> list[Step]:
        """With ordinary gates a scan forgets within a few steps, so what it carries between blocks is never seen."""
        parts = groups([each for each in self.sources if isinstance(each, Floats)])
        changes = [
            dict(zip((each.name for each in part), kinds, strict=True))
            for part in parts
            for kinds in zip(*(each.gates for each in part), strict=False)
        ]
        return [(draw.with_kinds(kinds), False) for draw in self._long() for kinds in changes]

    def _masks(self) -> list[Step]:
        """Logits with -inf, each alone and all in the same places, where the layer has values there."""
        names = list(logits(self.caller, self.base, self.sources[:MAX_SINGLED_OUT]))
        parts = [[name] for name in names] + [names] * (len(names) > 1)
        changes = [dict.fromkeys(part, kind) for part in parts for kind in MASKS]
        draws = [draw.with_kinds(kinds) for kinds in changes for draw in (self.base, *self._long())]
        return [(draw, True) for draw in draws if not complaint(self.caller, draw)]

    def _segments(self) -> list[Step]:
        """With the probes, which see what is left unwritten, and on long axes, where segments straddle blocks."""
        cutting = [each for each in self.sources if isinstance(each, Segments | Lengths)]
        kinds = dict.fromkeys(kind for each in cutting for kind in each.kinds[1:])
        changes = [{each.name: kind for each in cutting if kind in each.kinds} for kind in kinds]
        draws = [self.base, self.base, *self._long()]
        return [(draw.with_kinds(kinds), k == 0) for kinds in changes for k, draw in enumerate(draws)]

    def _switches(self) -> list[Step]:
        """Each changed flag opens other code, which gets a short sweep of its own."""
        flags = [draw.switches for draw in self.switched if bool in map(type, draw.switches.values())]
        unequal = self._unequal()
        sized = [self.base.with_sizes({name: nearest(options, 1)}) for name, options in self.maker.axes.items()]
        sized += [self._fitted(self._all_near(size, step), RANDOM_SHARE) for size, step in ((19, 2), (70, -5))]
        kinds = [draw for draw, _ in self._kinds()[0][:FIRST_KINDS]]
        draws = [draw.with_switches(each.switches) for each in self.switched for draw in unequal]
        draws += [draw.with_switches(each) for each in flags for draw in (*sized, *self._long(), *kinds)]
        pairs = [{**a.switches, **b.switches} for a, b in itertools.combinations(self.switched, 2)]
        pairs = [pair for pair in pairs if len(pair) == 2 and bool in map(type, pair.values())]
        draws += [unequal[k % 2].with_switches(pair) for k, pair in enumerate(pairs[:MAX_PAIRS])]
        return [(draw, False) for draw in draws]

    def _unequal(self) -> list[Draw]:
        return [self._all_near(size, step) for size, step in ((5, 1), (11, -2))]

    def _choices(self, axes: set[str]) -> list[Step]:
        """At ordinary values only: with another exponent, say, a correct layer may have a pole at a special one."""
        choices, found = Choices(self.caller, self.base), list[list[Draw]]()
        larger = [self._all_near(DIVISIBLE, step=0), self._all_near(19, step=2)]
        larger = [self._fitted(draw, JOINT_SHARE) for draw in larger]
        hosts = list({draw.token: draw for draw in (self.base, *larger)}.values())
        for name in (name for name in choices.all if name not in axes):
            found += filter(None, [list(choices.taken(name, hosts))])
        self.left_out |= {key: why for key, why in choices.left_out.items() if key.split()[0] not in axes}
        steps = [(draw, k == 0) for each in found for k, draw in enumerate(each)]
        sized = [self._unequal()[1], *larger] if self.maker.axes else [self.base]
        draws = [host.with_choices(draw.choices) for each in found for draw in each[:2] for host in sized]
        firsts = [each[0] for each in found]
        pairs = [a.with_choices({**a.choices, **b.choices}) for a, b in itertools.combinations(firsts, 2)]
        pairs += [draw.with_switches(each.switches) for each in self.switched for draw in firsts]
        return steps + [(draw, False) for draw in (*draws, *pairs[:MAX_PAIRS])]

    def _ranks(self) -> list[Step]:
        """A formula's `...` has draws of its own, and offsets say what each axis is."""
        if not self.maker.lengths or self.maker.rules or any(isinstance(s, Segments) for s in self.maker.sources):
            return []
        shapes, found = self.caller.space.request.shapes, []
        # A kernel that never looks at the number of axes may read out of bounds with another.
        is_aware = self.caller.shows(self.base, sign := RankAware()) or sign.could_merge
        draws = [replace(self.base, rank=rank) for rank in RANKS if is_aware or is_promised(rank, shapes)]
        for draw in filter(self.caller.takes, draws):
            if is_promised(draw.rank, shapes) or ((glance := self.caller.layer(draw)) and not glance.error):
                found.append((draw, False))
        return found

    def _frozen(self) -> list[Step]:
        draws = list(thawed(self.caller, self.base, self.left_out))
        other = self._unequal()[0].sizes
        return [(draw, True) for draw in draws] + [(draw.with_sizes(other), False) for draw in draws if other]

    def _uncountable(self) -> list[Step]:
        """A float16 layer that reduces its first tensor to a number, on more ties than float16 can count."""
        lead = self.maker.sources[0] if self.maker.sources else None
        if not (isinstance(lead, Floats) and lead in self.sources and lead.like.dtype == torch.float16):
            return []
        glance = self.caller.layer(self._all_near(4, step=0))
        if not glance or any(y.numel() > 1 for y in glance.outputs):
            return []
        draws = (self._all_near(size, step=0).with_kinds({lead.name: CONSTANT}) for size in (17, 41, 257))
        found = (draw for draw in draws if math.prod(self.maker.shapes(draw)[0]) > torch.finfo(torch.float16).max)
        return [(draw, False) for draw in itertools.islice(found, 1) if self.cost.share(draw.sizes) <= 1]

    def _joint(self) -> list[Step]:
        """All axes at once: equal, as broadcasting bugs need, or all long, as bugs in a grid of tiles do."""
        if len(self.maker.axes) < 2:
            return []
        found = [self._all_near(size, step=0) for size in (1, 2, 4, 16)]
        found += [self._fitted(self._all_near(size, step=2), JOINT_SHARE) for size in (17, 65, 129, 257)]
        found += [self._fitted(self._all_near(size, step=-5), JOINT_SHARE) for size in (23, 75)]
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
            draw = self.maker.taken(base.varied(choose, axes, kinds), axes)
            chosen = [each.switches for each in self.switched if not choose(range(len(self.switched) // 2 + 2))]
            draw = draw.with_switches({name: value for each in chosen for name, value in each.items()})
            yield draw if is_listed else self._fitted(draw, RANDOM_SHARE), k % PROBE_EVERY == 1


def _interleaved(*lists: Sequence[Step]) -> list[Step]:
    return [step for row in itertools.zip_longest(*lists) for step in row if step]
