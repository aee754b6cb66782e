"""Integer tensors that cut an axis of another tensor: the offsets of packed sequences, and lengths."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from torch import Tensor

from gradproof.checking.explore.draw import GIVEN, Draw
from gradproof.checking.explore.sizes import Dimensions, Length, extent
from gradproof.checking.explore.sources import Limits, Outside, Shape, Source
from gradproof.checking.explore.values import Array

UNEVEN, EMPTY, SLACK = "uneven", "empty", "slack"
FLAT = "with the batch"
"""The form of offsets that run through all rows of a batch, where the example has one row."""


class Notation(NamedTuple):
    """How a tensor spells the edges of the segments, which run from 0 to the total."""

    lacks_first: bool = False
    lacks_last: bool = False
    is_differenced: bool = False

    def edges(self, values: Array, total: int) -> Array:
        inner = values.cumsum() if self.is_differenced else values
        return np.array([*[0] * self.lacks_first, *inner, *[total] * self.lacks_last])

    def spelt(self, edges: Array) -> Array:
        return np.diff(edges) if self.is_differenced else edges[self.lacks_first : len(edges) - self.lacks_last]


OFFSETS, STARTS, ENDS = Notation(), Notation(lacks_last=True), Notation(lacks_first=True)
COUNTS = Notation(lacks_first=True, is_differenced=True)


class Segments(Source):
    """Cuts the shortest of the `spans`; in the form `FLAT`, all its rows of the `batch` laid end to end."""

    phrases = {  # noqa: RUF012
        UNEVEN: "has uneven segments",
        EMPTY: "has an empty segment",
        "lopsided": "has segments of one entry",
        SLACK: "ends before the data does",
    }
    fringe = (EMPTY, SLACK)
    follows_sizes = True

    def __init__(
        self,
        name: str,
        like: Tensor,
        notation: Notation,
        spans: Sequence[Dimensions],
        batch: Length | None,
        sizes: Mapping[str, int],
    ) -> None:
        super().__init__(name, like)
        self.notation, self.spans, self.batch = notation, spans, batch
        self.kinds = [kind for kind in self.phrases if kind != SLACK or not notation.lacks_last]
        self.example = notation.edges(self.given(tuple(like.shape)), self._total(Draw(sizes)))

    def _total(self, draw: Draw) -> int:
        rows = self.batch.at(draw.sizes) if self.batch and draw.forms.get(self.name) == FLAT else 1
        return rows * min(extent(span, draw.sizes) for span in self.spans)

    def values(self, kind: str, shape: Shape, rng: np.random.Generator, draw: Draw, limits: Limits) -> Array:
        total = self._total(draw)
        count = shape[0] - 1 + self.notation.lacks_first + self.notation.lacks_last
        if kind == GIVEN and count == len(self.example) - 1 and total % self.example[-1] == 0:
            return self.notation.spelt(self.example * (total // self.example[-1]))
        # Two tensors that cut axes of one length, as for queries and keys, cut them alike.
        rng = np.random.default_rng(draw.seed)
        filled = min(count - max(count // 3, 1), total) if kind == EMPTY and count > 1 else count
        if not 0 < filled <= total - (kind == SLACK):
            raise Outside(f"{self.name} cannot cut {total} entries into {count} segments")
        end = int(rng.integers(max(filled, total // 2), total)) if kind == SLACK else total
        lengths = np.diff([0, *np.sort(rng.choice(end - 1, filled - 1, replace=False)) + 1, end])
        if kind == "lopsided":
            lengths = np.array([*[1] * (filled - 1), end - filled + 1])
        lengths = rng.permutation([*lengths, *[0] * (count - filled)])
        return self.notation.spelt(np.array([0, *lengths.cumsum()]))

    def longest(self, tensor: Tensor, draw: Draw) -> int:
        return int(np.diff(self.notation.edges(np.array(tensor.tolist()), self._total(draw))).max(initial=0))


class Lengths(Source):
    """For each row of a padded batch, how much of it counts. `axes` are those that the longest may have filled."""

    phrases = {"full": "fills the axis", UNEVEN: "is unequal", "short": "is short of the axis"}  # noqa: RUF012
    follows_sizes = True

    def __init__(self, name: str, like: Tensor, axes: Sequence[Length]) -> None:
        super().__init__(name, like)
        self.axes, steps = axes, np.diff(self.given(tuple(like.shape)))
        self.kinds = [UNEVEN, "full", "short"] if steps.any() else list(self.phrases)
        self.fringe = self.kinds[1:]
        self.is_sorted = steps.any() and (steps <= 0).all()

    def values(self, kind: str, shape: Shape, rng: np.random.Generator, draw: Draw, limits: Limits) -> Array:
        most = min(length.at(draw.sizes) for length in self.axes)
        if kind == GIVEN:
            given = self.given(shape)
            return np.where(given == given.max(), most, np.minimum(given, most))
        lengths = rng.integers(1, max(most, 2), shape) if kind != "full" and most else np.full(shape, most)
        if kind == UNEVEN:
            lengths[rng.integers(len(lengths))] = most
        return -np.sort(-lengths) if self.is_sorted else lengths
