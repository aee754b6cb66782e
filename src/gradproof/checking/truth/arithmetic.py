"""What can be learnt of a layer's own arithmetic: the formats that it works in, and how much it really rounds."""

from contextlib import suppress
from functools import cached_property

import torch
from torch import Tensor

from gradproof.checking.layers.base import Kind, Layer, LayerError, Noise
from gradproof.checking.numerics import policy
from gradproof.checking.numerics.precision import TF32, Precision, coarsest, precision_of
from gradproof.checking.numerics.tensors import Cotangents, Draws, Tensors, finite, moved, norm, peak, typical, wide

HIDDEN_FORMATS = (precision_of(torch.bfloat16), TF32, precision_of(torch.float32))
"""What a kernel may round to inside, coarsest first. float16 has the mantissa of TF32."""


def copies(tensors: Tensors) -> Tensors:
    """In float64, and safe from the next call."""
    return [x.detach().clone() if x.dtype == torch.float64 else wide(x.detach()) for x in tensors]


def sample(
    layer: Layer, kind: Kind, seeds: Cotangents, like: Tensors, point: Tensors | None = None, noise: Noise | None = None
) -> Tensors | None:
    """A quantity at other values, or with noise. None if the layer refuses that, or its results change shape."""
    with suppress(LayerError):
        found = layer.evaluate(kind, seeds, point, noise)
        if [x.shape for x in found] == [x.shape for x in like]:
            return copies(found)
    return None


def simulate(
    layer: Layer, kind: Kind, seeds: Cotangents, like: Tensors, noise: Noise, plain: Tensors | None = None
) -> Tensors | None:
    """The change that noise makes, per unit of its amplitude. `plain` is the quantity without it, if that is known."""
    near = sample(layer, kind, seeds, like, noise=noise)
    if near and plain:
        changes = [b.sub_(a).div_(noise.amplitude) for a, b in zip(plain, near, strict=True)]
        pairs = zip(changes, plain, strict=True)
        if noise.where == "terms" or all(peak(change) <= policy.SMOOTH * peak(value) for change, value in pairs):
            return changes
        return simulate(layer, kind, seeds, like, noise)
    # Two runs with one pattern lie on one side of any kink, so their difference is the smooth part alone.
    far = near and sample(layer, kind, seeds, like, noise=noise._replace(amplitude=2 * noise.amplitude))
    return far and near and [b.sub_(a).div_(noise.amplitude) for a, b in zip(near, far, strict=True)]


class Arithmetic:
    """Of one quantity of a layer. `precisions` has one for each result; it starts at their dtypes and only falls."""

    def __init__(self, layer: Layer, kind: Kind, seeds: Cotangents, results: Tensors, draws: Draws) -> None:
        self.layer, self.kind, self.seeds, self.results, self.draws = layer, kind, seeds, results, draws
        self.precisions = [precision_of(result.dtype) for result in results]
        self._anywhere: Precision | None = None
        self._is_felt = False

    def _lower(self, found: list[Precision]) -> None:
        if len(found) == len(self.precisions):
            self.precisions = list(map(Precision.join, self.precisions, found))

    def watch(self) -> None:
        """Follow the casts on the path to each result."""
        if self._anywhere is None:
            found, self._anywhere = self.layer.precisions(self.kind, self.seeds)
            self._lower(found)

    @cached_property
    def replay(self) -> Layer | None:
        """The very operators that gave the results, as the forward pass of a float64 layer."""
        inside = self.layer.backward_layer(self.seeds) if self.kind == "gradient" else self.layer
        return inside.replay(self.results) if inside and self.kind != "tangent" else None

    def feel(self) -> None:
        """Where a kernel hides its arithmetic, find the format that it rounds to by the roughness of its results."""
        self.watch()
        if self._is_felt or self.replay:
            return
        self._is_felt = True
        assert self._anywhere
        # Such a kernel may read any float8 tensor, and rounds at least as its outputs and cotangents show.
        around = [precision_of(seed.dtype) for seed in self.seeds if seed is not None and seed.any()]
        known = coarsest(self._anywhere._replace(eps=0.0, underflow=0.0), *around)
        self._lower([known] * len(self.results))
        finest = min(self.precisions).eps
        for candidate in reversed([each for each in HIDDEN_FORMATS if each.eps > finest]):
            rough = self._are_rough("forward", candidate)
            if self.kind == "gradient":
                is_used = any(
                    each and seed is not None and seed.any() for each, seed in zip(rough, self.seeds, strict=False)
                )
                rough = [is_used or each for each in self._are_rough(self.kind, candidate)]
            self._lower([candidate if each else own for each, own in zip(rough, self.precisions, strict=False)])

    def _are_rough(self, kind: Kind, candidate: Precision) -> list[bool]:
        """Gradients are linear in their cotangents, which therefore move in place of the point."""
        layer, is_forward = self.layer, kind == "forward"
        if is_forward:  # Off any ties, which would look like rounding.
            layer = layer.at([moved(x, self.draws.inward(x), 4 * candidate.reach) for x in layer.point])
        try:
            centre = copies(layer.evaluate(kind) if is_forward else self.results)
        except LayerError:
            return []
        found = []
        for middle, *sides in zip(
            centre, *self._sides(layer, kind, centre, candidate.eps / 2, 0.0 if is_forward else None), strict=True
        ):
            first, second = (
                (finite(sides[0] - sides[1]), finite(sum(sides) - 2 * middle)) if sides else (middle * 0,) * 2
            )
            unit = candidate.eps * norm(finite(middle))
            # Most outputs of a coarser staircase do not move at all.
            moves = 4 * first.count_nonzero().item() > middle.count_nonzero().item()
            found.append(
                moves
                and max(policy.ROUGH * norm(first), unit / policy.ROUGH_RANGE)
                < norm(second)
                < unit * policy.ROUGH_RANGE
            )
        return found

    def _sides(self, layer: Layer, kind: Kind, like: Tensors, reach: float, least: float | None) -> list[Tensors]:
        """A quantity on both sides of the point and the seeds; empty if the layer refuses either.

        Each entry of the point moves in proportion to its size, or to `least` times a typical one if that is more.
        With None, only the seeds move.
        """

        def steps(tensor: Tensor, least: float = 0.0) -> tuple[Tensor, Tensor]:
            size = finite(wide(tensor))
            size = size.sign() * size.abs().clamp_(min=least * typical(size)) if least else size
            step = finite(wide(moved(tensor, size * self.draws.signed(tensor), reach)) - wide(tensor))
            return moved(tensor, step), moved(tensor, step, -1)

        points = [(x, x) if least is None else steps(x, least) for x in layer.point]
        seeds = [(None, None) if seed is None else steps(seed) for seed in (self.seeds if kind == self.kind else ())]
        found = [sample(layer, kind, [v[side] for v in seeds], like, [x[side] for x in points]) for side in (0, 1)]
        return list(filter(None, found)) if all(found) else []

    def deviation(self, number: int) -> Tensors | None:
        """A sample of the layer's own rounding error: measured, and in turn simulated on its record if it has one.

        A saturated value rounds the same way at every neighbour, so only the record shows its error.
        """
        precision = coarsest(*self.precisions)
        if self.replay and number % 2:
            finest = min(precision.unit, precision_of(torch.float32).unit)
            amplitude = policy.LINEAR_UNITS * precision_of(torch.float64).eps / finest
            return simulate(self.replay, "forward", (), self.results, Noise("results", amplitude, number))
        # A small entry that is added to something rounds anew only if it moves as far as that does.
        sides = self._sides(self.layer, self.kind, self.results, precision.reach, least=number // 2 % 2)
        return [a.add_(b).div_(2).sub_(c) for a, b, c in zip(*sides, self.results, strict=True)] if sides else None

    def in_float64(self) -> Tensors | None:
        """What the same code gives without its rounding, if there is a way to run it so."""
        if max(self.precisions).eps == precision_of(torch.float64).eps:
            return None
        if self.replay:
            return sample(self.replay, "forward", (), self.results)
        if all(result.dtype == torch.float64 for result in self.results):
            return None
        return sample(self.layer.widened(torch.float64), self.kind, self.seeds, self.results)
