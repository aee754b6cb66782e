"""When a failure happens: the simplest condition that agrees with every size and kind of value tried."""

import itertools
import math
import random
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from typing import NamedTuple

from gradproof.checking.explore.draw import BATCH, Draw
from gradproof.checking.explore.shrink import Shrinker
from gradproof.checking.explore.sizes import nearest

SIZES = (3, 4, 5, 8, 9, 16, 24, 33)
MAX_TESTS = 24
"""The most sizes tried to tell apart the conditions that fit the first ones."""
MODULI = (2, 4, 8, 16, 32, 64, 128, 256, 512, 1024, 3, 5, 6, 7, 10, 12)
MIN_WITNESSES = 2
LONG = 67
CLOSE = 1.25
"""A threshold is given as a number only if the failures start within this factor of it."""
FURTHER = (*range(1, 17), 23, 37, 50, 67, 100, 129, 257)
"""Before a condition is printed, those of these sizes at which it predicts a pass are tried."""
PERIODS = (8, 16, 32, 64, 128)
"""So are those this far from the failure, where one that repeats with a block would show again."""
JOINT_TESTS, JOINT_TRIES = 10, 100
"""Then this many sets of sizes with all axes changed at once, picked from this many."""
AFFORDABLE = 2**16
"""A prediction is tested on tensors of this many entries, or on a few times those of the failure."""

Sizes = Mapping[str, int]


class Clause(NamedTuple):
    text: str
    holds: Callable[[Sizes], bool]


class Condition(NamedTuple):
    text: str
    holds: Callable[[int], bool]
    other: str = ""
    """The size that it compares with, if any."""


NOT_MEANT = "(if the layer is not meant for such values, state its domain with inputs=)"


def conditions(shrinker: Shrinker, plain: Draw) -> list[str]:
    """Lines for the message; none if the failure is there at all ordinary sizes and values."""
    values, sizes = _values(shrinker, plain), _sizes(shrinker, plain)
    given = [f"{name} is {value!r}" for name, value in {**plain.switches, **plain.choices}.items()]
    given += (
        [f"there is {plain.rank}"] * bool(plain.rank) + [f"{name} requires grad" for name in plain.trained] + values
    )
    if shrinker.is_spent:  # Half of a condition on the sizes could mislead.
        sizes = []
    parts = [f"only when {' and '.join(sizes)}"] * bool(sizes) + [f"when {' and '.join(given)}"] * bool(given)
    lines = [f"fails {', and '.join(parts)}"] if parts else []
    if values and not shrinker.maker.rules:
        lines.append(NOT_MEANT)
    elif plain.switches or plain.choices:
        lines.append("(if the layer is not meant for that, fix the argument in a lambda or with functools.partial)")
    elif plain.rank:
        lines.append("(if the layer is not meant for that, have it raise there)")
    return lines


def _values(shrinker: Shrinker, plain: Draw) -> list[str]:
    example = shrinker.runner.space.example
    if shrinker.failure.draw == example:
        return []
    sources = {source.name: source for source in shrinker.maker.sources}
    special = [name for name, kind in plain.kinds.items() if kind != shrinker.base.kinds[name]]
    phrases = {name: sources[name].phrase(plain.kinds[name]) for name in special}
    # At other sizes, the example's values would be tiled, and their passing would say little.
    if not special and not plain.changes and example and plain.sizes == example.sizes:
        phrases = {name: sources[name].change for name in shrinker.needed_changes(plain)}
    clauses = []
    for phrase in dict.fromkeys(phrases.values()):
        *first, last = (name for name, each in phrases.items() if each == phrase)
        clauses.append(f"each of {', '.join(first)} and {last} {phrase}" if first else f"{last} {phrase}")
    return clauses


def _sizes(shrinker: Shrinker, plain: Draw) -> list[str]:
    """Each clause is a claim that there is no failure without it, and stays only if a search for one finds none."""
    clauses = _fitted(shrinker, plain)
    for clause in clauses:
        predicted = (sizes for sizes in _joint_sizes(shrinker, plain) if not clause.holds(sizes))
        _refuted(shrinker, plain, [*itertools.islice(predicted, JOINT_TESTS), *_across(shrinker, plain, clause)])
    texts = [clause.text for clause in clauses if all(clause.holds(draw.sizes) for draw in shrinker.failures)]
    return texts + [f"... is {plain.batch_axes} axes"] * (plain.batch_axes != shrinker.base.batch_axes)


def _joint_sizes(shrinker: Shrinker, plain: Draw) -> Iterator[Sizes]:
    choose, axes = random.Random(plain.seed).choice, shrinker.maker.axes
    for _ in range(JOINT_TRIES):
        near = {name: [own, own + 1, choose(FURTHER), choose(FURTHER) + LONG] for name, own in plain.sizes.items()}
        yield {name: nearest(axes[name], choose(sizes)) for name, sizes in near.items()}


def _across(shrinker: Shrinker, plain: Draw, clause: Clause) -> Iterator[Sizes]:
    """From a pass that the clause explains, each other axis alone: it may have a way of its own to the failure."""
    if known := next((draw.sizes for draw in shrinker.passes if not clause.holds(draw.sizes)), None):
        for (name, options), size in itertools.product(shrinker.maker.axes.items(), (1, 2, *SIZES, LONG)):
            if not clause.holds(sizes := {**known, name: nearest(options, size)}):
                yield sizes


def _refuted(shrinker: Shrinker, plain: Draw, predicted: Iterable[Sizes]) -> Draw | None:
    """A failure at some of the sizes at which a pass was predicted."""
    most = max(AFFORDABLE, 4 * shrinker.maker.largest(plain))
    draws = (draw for draw in map(plain.with_sizes, predicted) if shrinker.maker.largest(draw) <= most)
    return next(filter(None, (shrinker.failing(draw, seeds=1) for draw in draws)), None)


def _fitted(shrinker: Shrinker, plain: Draw) -> list[Clause]:
    axes = [_Axis(shrinker, plain, name) for name in plain.sizes]
    clauses = list(filter(None, (axis.clause() for axis in axes)))
    # Where one axis can make up for another, it is the number of entries that counts.
    if any(axis.is_traded for axis in axes):
        names = [axis.name for axis in axes if axis.is_traded or not all(axis.fails.values())]

        def entries(sizes: Sizes) -> int:
            return math.prod(sizes[name] for name in names)

        most = max((entries(draw.sizes) for draw in shrinker.passes if draw.kinds == plain.kinds), default=0)
        if len(names) > 1 and most < min(entries(draw.sizes) for draw in shrinker.failures) <= CLOSE * most:
            return [Clause(f"{'*'.join(names)} is above {most}", lambda sizes: entries(sizes) > most)]
    # "N is above H" and "H is below N" are one clause.
    distinct = {frozenset(each.text.replace(" below ", " above ").split()): each for each in reversed(clauses)}
    return list(reversed(distinct.values()))


class _Axis:
    """Whether the failure is there at each size of one axis, with the others as in the `plain` draw."""

    def __init__(self, shrinker: Shrinker, plain: Draw, name: str) -> None:
        self.shrinker, self.plain, self.name = shrinker, plain, name
        self.options, self.own = shrinker.maker.axes[name], plain.sizes[name]
        self.others = {other: size for other, size in plain.sizes.items() if other != name}
        self.label = "the batch" if name == BATCH else name
        self.fails, self.tried = {self.own: True}, {self.own}
        self.is_traded = False
        """Whether a size that passed has failed beside longer other axes."""

    def observe(self, *wanted: int) -> None:
        for size in (nearest(self.options, each) for each in wanted):
            if size not in self.tried:
                self.tried.add(size)
                if (fails := self.shrinker.fails(self.plain.with_sizes({self.name: size}))) is not None:
                    self.fails[size] = fails

    def clause(self) -> Clause | None:
        own = self.own
        self.observe(1, 2, own + 1, *self.others.values(), 64)
        if all(self.fails.values()):
            return None
        self.observe(*SIZES, own - 1, 2 * own - 2, 2 * own - 1, 2 * own)
        nearby = [size for size in range(1, max(2 * own, 64) + 2) if size in self.options]
        for _ in range(MAX_TESTS):
            fitting = [each for each in _candidates(self.label, self.fails, self.others) if self._fits(each)]
            # Try a size on which the simplest condition and its rivals disagree.
            untried = [size for size in nearby if size not in self.tried]
            if not (telling := [size for size in untried if len({each.holds(size) for each in fitting}) > 1]):
                if not (best := next((each for each in fitting if self._is_borne_out(each)), None)):
                    break
                self.observe(*list(filter(best.holds, untried))[:MIN_WITNESSES])
                if self._fits(best) and self._predicts(best.holds):
                    return Clause(best.text, partial(self._holds, best))
            else:
                self.observe(telling[len(telling) // 2])
        first = min(draw.sizes[self.name] for draw in self.shrinker.failures)
        is_large = sum(size < first for size in self.fails) >= len(SIZES)
        if is_large and self._predicts(first.__le__):
            return Clause(f"{self.label} is large (the least seen is {first})", lambda sizes: sizes[self.name] >= first)
        return None

    def _holds(self, condition: Condition, sizes: Sizes) -> bool:
        shift = self.others[other] - sizes[other] if (other := condition.other) else 0
        return condition.holds(sizes[self.name] + shift)

    def _predicts(self, holds: Callable[[int], bool]) -> bool:
        """Whether it is right about the sizes that it was not fitted to. One at which it is wrong joins the others."""
        wanted = (*FURTHER, *(self.own + period for period in PERIODS))
        untried = [size for size in wanted if size in self.options and size not in self.tried]
        if found := _refuted(self.shrinker, self.plain, ({self.name: size} for size in untried if not holds(size))):
            self.tried.add(size := found.sizes[self.name])
            self.fails[size] = True
        return not found

    def _fits(self, condition: Condition) -> bool:
        # At size 1 many faults vanish, whatever their condition.
        return all(condition.holds(size) == failed or (size == 1 and not failed) for size, failed in self.fails.items())

    def _is_borne_out(self, condition: Condition) -> bool:
        """It has to hold for every failure seen, and be no accident of one set of values."""
        shrinker, plain, name = self.shrinker, self.plain, self.name
        if other := condition.other:
            pair = nearest(shrinker.maker.axes[other], self.others[other] + 5)
            near = {step: {other: pair, name: nearest(self.options, pair + step)} for step in (-1, 0, 1)}
            expected = {step: condition.holds(self.others[other] + step) for step in near}
            return all(shrinker.fails(plain.with_sizes(sizes)) == expected[step] for step, sizes in near.items())
        failing = [size for size, failed in self.fails.items() if failed]
        if "multiple" in condition.text and min(len(failing), len(self.fails) - len(failing)) < MIN_WITNESSES:
            return False
        passing = [size for size, failed in self.fails.items() if not failed and not condition.holds(size)]
        for other, size in self.others.items() if passing else ():
            edge = min(passing, key=lambda each: abs(each - self.own))
            longer = nearest(shrinker.maker.axes[other], max(2 * size, LONG // (1 + self.own // LONG)))
            self.is_traded |= bool(shrinker.failing(plain.with_sizes({name: edge, other: longer})))
        is_firm = shrinker.is_reliable(plain.with_sizes({name: min(failing)}))
        return is_firm and all(condition.holds(draw.sizes[name]) for draw in shrinker.failures)


def _candidates(name: str, fails: Mapping[int, bool], others: Mapping[str, int]) -> Iterator[Condition]:
    """Simplest first. A threshold lies between the sizes seen, so both of its ends are candidates."""
    failing = [size for size, failed in fails.items() if failed]
    low, high = min(failing), max(failing)
    below = max((size for size in fails if size < low), default=low - 1)
    above = min((size for size in fails if size > high), default=high + 1)
    for other, size in others.items():
        yield Condition(f"{name} differs from {other}", size.__ne__, other)
        yield Condition(f"{name} equals {other}", size.__eq__, other)
        yield Condition(f"{name} is above {other}", size.__lt__, other)
        yield Condition(f"{name} is below {other}", size.__gt__, other)
    yield Condition(f"{name} is {low}", low.__eq__)
    for edge in dict.fromkeys((below, low - 1)):
        yield Condition(f"{name} is above {edge}", edge.__lt__)
    for edge in dict.fromkeys((above, high + 1)):
        yield Condition(f"{name} is below {edge}", edge.__gt__)
    for floor, modulus in itertools.product(dict.fromkeys((0, below, low - 1)), MODULI):
        start = f"{name} is above {floor} and" if floor else f"{name} is"
        texts = [f"{how} a multiple of {modulus}".lstrip() for how in ("not", "", "one more than", "one less than")]
        rests = (range(1, modulus), range(1), range(1, 2), range(modulus - 1, modulus))
        for text, rest in zip(("odd", "even") if modulus == 2 else texts, rests, strict=False):
            yield Condition(f"{start} {text}", partial(_leaves, floor, modulus, rest))
    yield Condition(f"{name} is not a power of two", lambda size: size.bit_count() != 1)


def _leaves(floor: int, modulus: int, rests: range, size: int) -> bool:
    return size > floor and size % modulus in rests
