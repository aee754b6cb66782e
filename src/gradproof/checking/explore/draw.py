"""A draw: the few choices from which the tensors of one call are made."""

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from gradproof.checking.explore.sizes import Axes, edges
from gradproof.checking.explore.values import tempered
from gradproof.errors import UsageError

BATCH = "..."
"""The name of the size that stands for any number of axes."""
OUTER_BATCH = (2, 3)
"""The lengths of all batch axes but the last."""
MAX_BATCH_AXES = len(OUTER_BATCH) + 1
GIVEN = "given"
"""The kind of value that is the example's own."""
SEEDS = range(2**12)

Position = bool | int | list[int]
"""The value of a flag or an axis argument."""
Choice = int | float | str | list[int]
"""The value of another option."""


@dataclass(frozen=True)
class Draw:
    sizes: Mapping[str, int] = field(default_factory=dict)
    kinds: Mapping[str, str] = field(default_factory=dict)
    """The kind of value in each tensor."""
    regions: Mapping[str, str] = field(default_factory=dict)
    """For the tensors whose values the layer takes only from a region, its name."""
    forms: Mapping[str, str] = field(default_factory=dict)
    """For the tensors whose entries are tied to each other or to other sizes, how."""
    seed: int = 0
    batch_axes: int = 1
    """How many axes `...` stands for. `sizes` has the length of the last."""
    switches: Mapping[str, Position] = field(default_factory=dict)
    """The flags and axis arguments that are not as the user gave them."""
    choices: Mapping[str, Choice] = field(default_factory=dict)
    """The other options that are not."""
    rank: str = ""
    """How the number of axes differs from the example's."""
    trained: Sequence[str] = field(default_factory=list)
    """The tensors that require grad here, and not in the example."""

    def with_sizes(self, sizes: Mapping[str, int]) -> "Draw":
        return replace(self, sizes={**self.sizes, **sizes})

    def with_kinds(self, kinds: Mapping[str, str]) -> "Draw":
        return replace(self, kinds={**self.kinds, **kinds})

    def with_switches(self, switches: Mapping[str, Position]) -> "Draw":
        return replace(self, switches=dict(switches))

    def with_choices(self, choices: Mapping[str, Choice]) -> "Draw":
        return replace(self, choices=dict(choices))

    def as_given(self) -> "Draw":
        """Called as the user calls it."""
        return replace(self, switches={}, choices={}, rank="", trained=[])

    def reseeded(self, step: int) -> "Draw":
        return replace(self, seed=self.seed + step)

    def varied(self, choose: Callable[[Sequence[Any]], Any], axes: Axes, kinds: Mapping[str, Sequence[str]]) -> "Draw":
        """With the choices that `choose` makes. Half of the sizes are edge sizes, and half of the kinds stay."""
        sizes = {name: choose(choose([edges(options), options])) for name, options in axes.items()}
        changed = {name: choose(options) for name, options in kinds.items() if choose([False, True])}
        return self.with_sizes(sizes).with_kinds(tempered(changed)).reseeded(choose(SEEDS))

    @property
    def lengths(self) -> dict[str, Any]:
        """The sizes, with `...` as the lengths of its axes."""
        if BATCH not in self.sizes:
            return dict(self.sizes)
        batch = (*OUTER_BATCH[: self.batch_axes - 1], self.sizes[BATCH]) if self.batch_axes else ()
        return {**self.sizes, BATCH: batch}

    @property
    def changes(self) -> list[str]:
        """How the call differs from the user's, other than in sizes and values."""
        options = [f"{name}={value!r}" for name, value in {**self.switches, **self.choices}.items()]
        return options + [self.rank] * bool(self.rank) + [f"{name} requiring grad" for name in self.trained]

    def __str__(self) -> str:
        return ", ".join(f"{name}={size}" for name, size in self.lengths.items())

    @cached_property
    def token(self) -> str:
        """Text for `replay=`. Draws that make the same tensors have the same token."""
        is_fixed = bool(self.kinds) and set(self.kinds.values()) == {GIVEN}
        fields, defaults = vars(replace(self, seed=0) if is_fixed else self), vars(Draw())
        return json.dumps({k: fields[k] for k in defaults if fields[k] != defaults[k]}, separators=(",", ":"))

    @classmethod
    def from_token(cls, token: str) -> "Draw":
        try:
            draw = cls(**json.loads(token))
            numbers = [draw.seed, draw.batch_axes, *draw.sizes.values()]
            names = [*draw.kinds.values(), *draw.regions.values(), *draw.forms.values(), *draw.switches.keys()]
            names += [*draw.choices.keys(), draw.rank, *draw.trained]
            if all(type(n) is int and n >= 0 for n in numbers) and all(isinstance(name, str) for name in names):
                return draw
        except (ValueError, TypeError, AttributeError):
            pass
        raise UsageError(f"replay must be the text that a failure printed, not {token!r:.60}")
