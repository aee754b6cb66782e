"""What can be learnt of a layer's own arithmetic: the formats that it works in, and how much it really rounds."""

from contextlib import suppress
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from gradproof.checking.layers.base import Kind, Layer, LayerError, Noise
from gradproof.checking.numerics import policy
from gradproof.checking.numerics.precision import DOUBLE, TF32, Precision, coarsest, precision_of
from gradproof.checking.numerics.tensors import Cotangents, Draws, Tensors, finite, moved, norm, peak, typical, wide

HIDDEN_FORMATS = (precision_of(torch.float32), TF32, precision_of(torch.bfloat16))
"""What a kernel may round to inside. float16 has the mantissa of TF32."""


def copies(tensors: Tensors) -> Tensors:
    """In float64, and safe from the next call."""
    return [wide(x.detach(), copy=True) for x in tensors]


class Quantity(NamedTuple):
    """The outputs, gradients or tangents of a layer. Each method gives None if it refuses, or they change shape."""

    layer: Layer
    kind: Kind
    seeds: Cotangents
    like: Tensors

    def at(self, point: Tensors | None = None, noise: Noise | None = None) -> Tensors | None:
        with suppress(LayerError):
            found = self.layer.evaluate(self.kind, self.seeds, point, noise)
            return copies(found) if [x.shape for x in found] == [x.shape for x in self.like] else None
        return None

    def simulate(self, noise: Noise, plain: Tensors | None = None) -> Tensors | None:
        """The change that noise makes, per unit of its amplitude. `plain` is the quantity without it, if known."""
        # Two runs with one pattern lie on one side of any kink, so their difference is the smooth part alone.
        near = plain or self.at(noise=noise)
        far = near and self.at(noise=noise._replace(amplitude=noise.amplitude * (1 if plain else 2)))
        if not (near and far):
            return None
        changes = [b.sub_(a).div_(noise.amplitude) for a, b in zip(near, far, strict=True)]
        are_smooth = (peak(change) <= policy.SMOOTH * peak(value) for change, value in zip(changes, near, strict=True))
        return changes if not plain or noise.where == "terms" or all(are_smooth) else self.simulate(noise)

    def bend(self, draws: Draws, reach: float, least: float | None) -> list[tuple[Tensor, Tensor]] | None:
        """First and second differences around `like`, which is the quantity at the point and the seeds.

        Each entry moves in proportion to its size; one of the point at least as `least` times a typical one does.
        With None, only the seeds move. Zeros and ones stay, since domains end there.
        """

        def sides(tensor: Tensor, least: float = 0.0) -> tuple[Tensor, Tensor]:
            x = finite(wide(tensor))
            size = x.sign() * x.abs().clamp_(min=least * typical(x)) if least else x
            step = finite(wide(moved(tensor, size * draws.signed(x) * (x.abs() != 1), reach)) - wide(tensor))
            return moved(tensor, step), moved(tensor, step, -1)

        points = [(x, x) if least is None else sides(x, least) for x in self.layer.point]
        seeds = [(None, None) if seed is None else sides(seed) for seed in self.seeds]
        up, down = (self._replace(seeds=[v[k] for v in seeds]).at([x[k] for x in points]) for k in (0, 1))
        if not (up and down):
            return None
        return [(a - b, a.add_(b).sub_(wide(c), alpha=2)) for a, b, c in zip(up, down, self.like, strict=True)]


class Arithmetic:
    """Of one quantity of a layer. `precisions` has one for each result; it starts at their dtypes and only falls."""

    def __init__(self, quantity: Quantity, draws: Draws) -> None:
        self.quantity, self.draws = quantity, draws
        self.layer, self.kind, self.seeds, self.results = quantity
        self.precisions = [precision_of(result.dtype) for result in self.results]
        self.chose_coarser = [False] * len(self.results)
        """Whether a result is in a format that only the backward pass chose."""
        self._anywhere: Precision | None = None
        self._is_felt = False

    def lower(self, found: list[Precision]) -> None:
        if len(found) == len(self.precisions):
            self.precisions = list(map(Precision.join, self.precisions, found))

    def watch(self) -> None:
        """Follow the casts on the path to each result."""
        if self._anywhere is None:
            found, self._anywhere = self.layer.precisions(self.kind, self.seeds)
            self.lower(found)
            forward = coarsest(
                DOUBLE, *self.layer.precisions("forward", ())[0], *(precision_of(x.dtype) for x in self.results)
            )
            self.chose_coarser = [each.eps > forward.eps for each in self.precisions]

    @cached_property
    def replay(self) -> Quantity | None:
        """The very operators that gave the results, as the forward pass of a float64 layer."""
        inside = self.layer.backward_layer(self.seeds) if self.kind == "gradient" else self.layer
        found = inside.replay(self.results) if inside and self.kind != "tangent" else None
        return Quantity(found, "forward", (), self.results) if found else None

    def feel(self) -> None:
        """Where a kernel hides its arithmetic, find the format that it rounds to by the roughness of its results."""
        self.watch()
        if self._is_felt or self.replay:
            return
        self._is_felt = True
        assert self._anywhere
        # Such a kernel may read any float8 tensor, and rounds at least as its outputs and cotangents show.
        used = [k for k, seed in enumerate(self.seeds) if seed is not None and seed.any()]
        around = [precision_of(self.seeds[k].dtype) for k in used]  # type: ignore[union-attr]
        self.lower([coarsest(self._anywhere._replace(eps=0.0, underflow=0.0), *around)] * len(self.results))
        finest = min(self.precisions)
        for candidate in [each for each in HIDDEN_FORMATS if each.eps > finest.eps and not finest.is_half]:
            # Off any ties, which would look like rounding.
            aside = self.layer.at([moved(x, self.draws.inward(x), 4 * candidate.reach) for x in self.layer.point])
            rough = []
            with suppress(LayerError):
                rough = self._are_rough(Quantity(aside, "forward", (), copies(aside.evaluate("forward"))), candidate)
            if self.kind == "gradient":
                is_inherited = any(rough[k] for k in used if rough)
                # A backward pass that alone is as rough as bfloat16 more likely carries a sum in it.
                own = self._are_rough(self.quantity, candidate) if candidate.eps <= TF32.eps else []
                rough = [is_inherited or each for each in own or [False] * len(self.results)]
            self.lower([candidate if each else own for each, own in zip(rough, self.precisions, strict=False)])

    def _are_rough(self, quantity: Quantity, candidate: Precision) -> list[bool]:
        """Gradients are linear in their cotangents, which therefore move in place of the point."""
        bends = quantity.bend(self.draws, candidate.eps / 2, 0.0 if quantity.kind == "forward" else None)
        found = []
        for (first, second), middle in zip(bends or (), quantity.like, strict=False):
            unit, size = candidate.eps * norm(finite(wide(middle))), norm(finite(second))
            least = max(policy.ROUGH * norm(finite(first)), unit / policy.ROUGH_RANGE)
            # Most outputs of a coarser staircase do not move at all.
            moves = bool(4 * first.count_nonzero() > middle.count_nonzero())
            found.append(moves and least < size < unit * policy.ROUGH_RANGE)
        return found

    def deviation(self, number: int) -> Tensors | None:
        """A sample of the layer's own rounding error: measured, and in turn simulated on its record if it has one.

        A saturated value rounds the same way at every neighbour, so only the record shows its error.
        """
        precision = coarsest(*self.precisions)
        if self.replay and number % 2:
            finest = min(precision.unit, precision_of(torch.float32).unit)
            return self.replay.simulate(Noise("results", policy.LINEAR_UNITS * DOUBLE.eps / finest, number))
        bends = self.quantity.bend(self.draws, precision.reach, least=0.0)
        return [second.div_(2) for _, second in bends] if bends else None

    @cached_property
    def in_float64(self) -> Tensors | None:
        """What the same code gives without its rounding, if there is a way to run it so."""
        if self.replay and max(self.precisions).eps > DOUBLE.eps:
            return self.replay.at()
        is_narrow = any(result.dtype != torch.float64 for result in self.results)
        return self.quantity._replace(layer=self.layer.widened(torch.float64)).at() if is_narrow else None
