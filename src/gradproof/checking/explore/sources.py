"""Where each tensor of a draw gets its values: one class for each sort of tensor."""

import math
import zlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from gradproof.checking.explore.draw import GIVEN, Draw
from gradproof.checking.explore.values import (
    ANYWHERE,
    CONSTANT,
    EVERY_KIND,
    GATES,
    GATES_BY_REGION,
    KINDS,
    MASKS,
    REGIONS,
    USUAL_KINKS,
    Array,
    Bounds,
    Canvas,
    fold,
)
from gradproof.checking.numerics.tensors import CPU, as_real, is_inexact

Shape = tuple[int, ...]
SHAKEN, SCALED, RESAMPLED = "shaken", "scaled", "resampled"
RANGE = "the example's range"
SYMMETRIC, DEFINITE = "symmetric", "positive definite"


class Outside(Exception):
    """No values of this kind and size are in the domain."""


@dataclass(frozen=True)
class Limits:
    """What the rest of the call, and a formula, say of an argument's entries."""

    lengths: Sequence[int] = ()
    """Of the axes that it may hold positions on."""
    bounds: Bounds = ANYWHERE
    kinks: Sequence[float] = ()
    strict: bool = False
    """No entry may lie on a bound."""


class Source:
    """A tensor that stays as in the example, cropped or tiled to the shape."""

    kinds: Sequence[str] = (GIVEN,)
    """The first is the ordinary one."""
    fallbacks: Sequence[str] = (GIVEN,)
    """With an example, the kinds that are not swept, but used where the layer takes no others."""
    extras: Sequence[str] = ()
    """The kinds that are tried only where they may mean something to the layer."""
    fringe: Sequence[str] = ()
    """The kinds that a correct layer may not have been written for."""
    phrases: Mapping[str, str] = {}
    is_discrete = True
    follows_sizes = False
    """Whether even the example's values change with the axes of other tensors."""

    def __init__(self, name: str, like: Tensor, is_example: bool = True) -> None:
        self.name, self.like, self.is_example = name, like.detach(), is_example
        """Without an example, `like` gives only the dtype and the device."""

    @property
    def every_kind(self) -> set[str]:
        return {*self.kinds, *self.extras, *(self.fallbacks if self.is_example else ())}

    def make(self, draw: Draw, shape: Shape, limits: Limits) -> Tensor:
        like, kind = self.like, draw.kinds[self.name]
        if kind == GIVEN and shape == like.shape and not self.follows_sizes:
            return like.detach()
        values = torch.zeros(shape)
        if math.prod(shape):
            rng = np.random.default_rng([draw.seed, zlib.crc32(self.name.encode())])
            values = torch.from_numpy(np.array(self.values(kind, shape, rng, draw, limits), order="C"))
            values = torch.view_as_complex(values) if like.is_complex() else values
        if (form := draw.forms.get(self.name)) in (SYMMETRIC, DEFINITE):
            values = _mirrored(values, form == DEFINITE)
        # A kernel may take only the example's order of axes in memory, such as channels last.
        order = range(len(shape)) if len(shape) != like.ndim or like.is_contiguous() else like.dim_order()
        return torch.empty_permuted(shape, tuple(order), dtype=like.dtype, device=like.device).copy_(values)

    def values(self, kind: str, shape: Shape, rng: np.random.Generator, draw: Draw, limits: Limits) -> Array:
        return self.given(shape)

    def given(self, shape: Shape) -> Array:
        real = as_real(self.like).to(CPU)
        values = (real.double() if is_inexact(real) else real).numpy()
        if not values.size:
            raise Outside(f"the example's {self.name} has no values to draw from")
        for axis, length in enumerate(shape):
            values = values.take(range(length), axis, mode="wrap")
        return values

    def phrase(self, kind: str) -> str:
        """Completes "when x ..." for values of a kind."""
        return "is as in the example" if kind == GIVEN else self.phrases.get(kind, "differs from the example")

    @property
    def change(self) -> str:
        """Completes "when x ..." for ordinary values, where the example's own pass."""
        flat = self.like.reshape(-1)
        if len(flat) and bool((flat == flat[0]).all()):
            return f"is not {'all ' * (len(flat) > 1)}{flat[0].item():{'g' if is_inexact(flat) else ''}}"
        return self.phrase(self.kinds[0]) if self.is_discrete else "differs from the example"


def _mirrored(values: Tensor, is_definite: bool) -> Tensor:
    """With the lower triangle on both sides. A diagonal that dominates makes it positive definite."""
    if values.ndim < 2 or values.shape[-1] != values.shape[-2]:
        raise Outside("a symmetric matrix has to be square")
    sides, diagonal = values.tril(-1) + values.tril(-1).mH, values.diagonal(0, -1, -2).real
    return sides + (diagonal.abs() + 2 * sides.abs().sum(-1) if is_definite else diagonal).diag_embed()


class Floats(Source):
    is_discrete = False
    fallbacks = (SCALED, GIVEN)
    extras = (*GATES, *MASKS, CONSTANT)
    fringe = tuple(MASKS)
    phrases = {name: kind.phrase for name, kind in EVERY_KIND.items()}  # noqa: RUF012

    def __init__(self, name: str, like: Tensor, is_example: bool = True, is_parameter: bool = False) -> None:
        super().__init__(name, like, is_example)
        self.kinds = [*KINDS, SHAKEN] if is_example else list(KINDS)
        if is_parameter:  # Weights of unit size would saturate a deep module.
            self.kinds = [SHAKEN, *KINDS]
        known = as_real(self.like).to(CPU).double()
        known = known[known.isfinite()] if is_example else known.new_zeros(0)
        self.range: Bounds = (known.min().item(), known.max().item()) if len(known) else ANYWHERE
        self.spread = (known.std(correction=0).item() or abs(self.range[0]) or 1.0) if len(known) else 1.0
        self.has_infinities = is_example and len(known) < as_real(self.like).numel()

    @property
    def regions(self) -> list[str]:
        """The regions that the example lies in, widest first."""
        low, high = self.range
        found = [name for name, (a, b) in REGIONS.items() if a <= low <= high <= b]
        return [*found, RANGE] if low < high else found

    @property
    def gates(self) -> list[str]:
        """The kinds that would hold it open if it were a gate with values like the example's."""
        if self.like.is_complex():
            return []
        region = next((name for name in ("from 0 to 1", "negative", "positive") if name in self.regions), "")
        return list(GATES_BY_REGION[region] if self.is_example else GATES)

    def values(self, kind: str, shape: Shape, rng: np.random.Generator, draw: Draw, limits: Limits) -> Array:
        if kind in (GIVEN, SCALED):  # One factor for all entries keeps signs, order and symmetry.
            return self.given(shape) * (1 if kind == GIVEN else rng.uniform(0.5, 1))
        region = draw.regions.get(self.name, "")
        low, high = self.range if region == RANGE else REGIONS.get(region, ANYWHERE)
        low, high = max(low, limits.bounds[0]), min(high, limits.bounds[1])
        bounds = (low, high) if low <= high else limits.bounds
        ends = [end for end in bounds if math.isfinite(end)]
        real_shape, eps = (*shape, *[2] * self.like.is_complex()), torch.finfo(self.like.dtype).eps
        kinks = [*limits.kinks, *ends] or USUAL_KINKS
        canvas = Canvas(rng, np.random.default_rng(draw.seed), shape, eps, kinks, limits.lengths)
        if kind == SHAKEN:
            values = self.given(shape) + self.spread / 2 * rng.standard_normal(real_shape)
        else:
            values = EVERY_KIND[kind].make(canvas)
            if self.like.is_complex():
                values = np.stack([values, np.where(values == 0, 0, EVERY_KIND[kind].make(canvas))], -1)
        values = fold(values, bounds)
        if limits.strict and ends:
            rounded = torch.tensor(values).to(as_real(self.like).dtype).double().numpy()
            values = np.where(np.isin(rounded, ends), fold(rng.standard_normal(real_shape), bounds), values)
        if self.has_infinities:  # They are a mask.
            values = np.where(np.isfinite(given := self.given(shape)), values, given)
        return values


class Noise(Source):
    kinds = ("uniform",)

    def values(self, kind: str, shape: Shape, rng: np.random.Generator, draw: Draw, limits: Limits) -> Array:
        return np.minimum(rng.random(shape), 1 - torch.finfo(self.like.dtype).eps)


class Booleans(Source):
    phrases = {"mostly": "has a False", "all": "is all True", "few": "is mostly False", "one": "has one True"}  # noqa: RUF012
    kinds = tuple(phrases)

    def values(self, kind: str, shape: Shape, rng: np.random.Generator, draw: Draw, limits: Limits) -> Array:
        ranks = np.asarray(rng.random(shape))
        if kind == GIVEN:
            return self.given(shape) | (not self.given(shape).any())
        share = {"mostly": min(0.7, np.nextafter(ranks.max(), 0)), "all": 1, "few": 0.3, "one": 0}[kind]
        return np.asarray(ranks <= max(share, ranks.min()))


class Labels(Source):
    """Entries from a set of values: indices, class labels, sentinels."""

    phrases = {RESAMPLED: "is resampled, with repeats", "same": "repeats one value", "ends": "has only its extremes"}  # noqa: RUF012
    kinds = tuple(phrases)

    def __init__(self, name: str, like: Tensor, pool: Callable[[Draw], Array], is_example: bool = True) -> None:
        super().__init__(name, like, is_example)
        self.pool = pool

    def values(self, kind: str, shape: Shape, rng: np.random.Generator, draw: Draw, limits: Limits) -> Array:
        if not len(pool := self.pool(draw)):
            raise Outside(f"no value of the example's {self.name} is below the sizes")
        if kind == GIVEN:
            return np.where(np.isin(given := self.given(shape), pool), given, pool[0])
        ends = np.array([pool.min(), pool.max(), pool[pool >= 0].min(initial=pool.max())])
        return np.asarray(rng.choice({RESAMPLED: pool, "same": rng.choice(pool, 1), "ends": ends}[kind], shape))


class Permutation(Source):
    phrases = {"shuffled": "is another permutation", RESAMPLED: Labels.phrases[RESAMPLED]}  # noqa: RUF012
    kinds = ("shuffled",)
    fallbacks = (RESAMPLED, GIVEN)

    def values(self, kind: str, shape: Shape, rng: np.random.Generator, draw: Draw, limits: Limits) -> Array:
        if kind == RESAMPLED:
            return rng.integers(self.like.shape[-1], size=shape)
        return (self.given(shape) if kind == GIVEN else rng.random(shape)).argsort(kind="stable").argsort()
