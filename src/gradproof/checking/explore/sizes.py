"""Named sizes: which are allowed, which are worth trying, and how `shapes=` ties them to axes."""

import bisect
import math
import operator
import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from gradproof.errors import UsageError

MAX_SIZE = 4097
"""The longest axis that is tried unasked: one past the largest usual block."""
MAX_ELEMENTS = 2**26
"""`explore` refuses to make a tensor with more entries than this."""
ANY_SIZE = range(1, MAX_SIZE + 1)
SMALL_SIZES = (5, 6, 3, 4, 7, 2)
"""Where no example says otherwise, axes start at these: all different, and long enough to be well conditioned."""
POWERS = [2**k for k in range(3, 13)]
EDGES = sorted({1, 2, 3, 4, 5, 6, 12, 24, 48, 96, 100, 192, 768, *(p + step for p in POWERS for step in (-1, 0, 1))})
FEW_OPTIONS = 12
"""If the user lists no more sizes than this, all are tried, whatever they cost."""

Axes = Mapping[str, Sequence[int]]
"""The allowed values of each named size, in ascending order."""


def allowed_sizes(names: Collection[str], sizes: Mapping[str, Any] | None) -> dict[str, Sequence[int]]:
    """Any size for each name, but where the user's `sizes=` lists them."""
    if sizes is not None and not isinstance(sizes, Mapping):
        raise UsageError('sizes must be a dictionary, such as {"N": range(2, 65), "D": [32, 64]}')
    axes: dict[str, Sequence[int]] = dict.fromkeys(names, ANY_SIZE)
    for name, given in (sizes or {}).items():
        if name not in axes:
            raise UsageError(f"sizes has {name!r}, but the sizes that can vary are: {', '.join(names) or 'none'}")
        try:
            if isinstance(given, range):
                axes[name] = given if given.step > 0 else given[::-1]
            else:
                axes[name] = sorted(set(map(operator.index, given if hasattr(given, "__iter__") else [given])))
        except TypeError:
            axes[name] = []
        if not axes[name] or axes[name][0] < 0:
            raise UsageError(f"sizes[{name!r}] must be a size, or a list or range of sizes, not {given!r:.60}")
        if axes[name][-1] > MAX_ELEMENTS:
            raise UsageError(f"sizes[{name!r}] goes up to {axes[name][-1]}; the limit is {MAX_ELEMENTS}")
    return axes


def nearest(options: Sequence[int], wanted: float) -> int:
    place = bisect.bisect_left(options, wanted)
    return min(options[max(place - 1, 0) : place + 1], key=lambda option: abs(option - wanted))


def edges(options: Sequence[int]) -> list[int]:
    """The allowed sizes that are most likely to wake a bug."""
    if len(options) <= FEW_OPTIONS:
        return list(options)
    return sorted({*options[:2], options[-1], *(nearest(options, size) for size in EDGES)})


def small_sizes(axes: Axes) -> dict[str, int]:
    return {name: nearest(axes[name], SMALL_SIZES[k % len(SMALL_SIZES)]) for k, name in enumerate(axes)}


class Length(NamedTuple):
    """The length of one axis: a multiple of a named size, or without a name a constant."""

    factor: int
    name: str = ""

    def at(self, sizes: Mapping[str, int]) -> int:
        return self.factor * sizes[self.name] if self.name else self.factor


Dimensions = Sequence[Length]


def extent(axes: Dimensions, sizes: Mapping[str, int]) -> int:
    return math.prod(length.at(sizes) for length in axes)


_AXIS = re.compile(r"(?:([1-9][0-9]*)\*)?([^\W\d]\w*)")


def _length(word: str, text: str) -> Length:
    if word.isdecimal():
        return Length(int(word))
    if word != "_" and (match := _AXIS.fullmatch(word)):
        return Length(int(match[1] or 1), match[2])
    allowed = "a name, a number or a multiple such as 2*H; with an example, also _ or ..."
    raise UsageError(f"shapes={text!r} has {word!r}; an axis is {allowed}")


class Shapes:
    """The axes that `shapes=` gives to the leading tensors. With the tensors of an `example`, it has to fit them."""

    def __init__(self, text: str | None, example: Sequence[tuple[str, Tensor]] | None = None) -> None:
        if not isinstance(text, str | None):
            raise UsageError(f'shapes must be text, such as "N H, H", not {text!r:.60}')
        self.text, groups = text or "", [] if text is None else [group.split() for group in text.split(",")]
        self.sizes: dict[str, int] = {}
        """The named sizes as they are in the example."""
        self.unnamed: set[tuple[int, int]] = set()
        """The tensor and the axis of each `_`."""
        if example is None:
            self.lengths = [[_length(word, self.text) for word in words] for words in groups]
        elif len(groups) > len(example):
            raise UsageError(f"shapes={text!r} describes {len(groups)} tensors, but the call has {len(example)}")
        else:
            self.lengths = [self._matched(words, *named) for words, named in zip(groups, example, strict=False)]
            self.unnamed = {(k, n) for k, words in enumerate(groups) for n, word in enumerate(words) if word == "_"}
        self.names = list(dict.fromkeys(length.name for each in self.lengths for length in each if length.name))

    def _matched(self, words: list[str], name: str, tensor: Tensor) -> list[Length]:
        axes, shape = " ".join(words), list(tensor.shape)
        problem = f"shapes={self.text!r} gives {name} the axes [{axes}], but it has shape {shape}"
        if words.count("...") == 1:
            place = words.index("...")
            words[place : place + 1] = ["_"] * (tensor.ndim - len(words) + 1)
        if len(words) != tensor.ndim:
            raise UsageError(problem)
        lengths, sizes = [], self.sizes
        for word, actual in zip(words, tensor.shape, strict=True):
            lengths.append(length := Length(actual) if word == "_" else _length(word, self.text))
            if length.name:
                sizes.setdefault(length.name, actual // length.factor)
            if length.at(sizes) != actual:
                raise UsageError(problem + (f" and {length.name} is {sizes[length.name]}" if length.name else ""))
        return lengths


def shapes_at(lengths: Sequence[Dimensions], sizes: Mapping[str, int]) -> list[tuple[int, ...]]:
    return [tuple(length.at(sizes) for length in each) for each in lengths]
