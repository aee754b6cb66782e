"""One more forward pass, with all variables moved at once. In float64 it can clear a gradient, and never fail one."""

import math
from collections.abc import Collection, Iterator
from functools import cached_property

import torch
from torch import Tensor

from gradproof.checking.layers.base import Layer, LayerError
from gradproof.checking.numerics import policy
from gradproof.checking.numerics.decide import is_seen
from gradproof.checking.numerics.precision import precision_of
from gradproof.checking.numerics.tensors import (
    Draws,
    Tensors,
    finite,
    inner,
    minus,
    mostly_above,
    moved,
    norm,
    over_slices,
    rms,
    typical,
    wide,
)
from gradproof.checking.subject import Claim

Step = tuple[Tensors, Tensors]
"""Of the variables, and the change of the outputs. It serves any cotangent."""


class Quick:
    def __init__(self, layer: Layer, outputs: Tensors, draws: Draws) -> None:
        self.layer, self.outputs, self.draws = layer, outputs, draws
        self._steps: list[Step | None] = []

    def _each_step(self) -> Iterator[Step]:
        for attempt in range(policy.QUICK_TRIES):
            if attempt == len(self._steps):
                self._steps.append(self._step())
            if (found := self._steps[attempt]) is None:
                return
            yield found

    def _step(self) -> Step | None:
        start, end = self.layer.point, []
        for x in start:
            size = math.sqrt(precision_of(x.dtype).eps) * (rms(wide(x)) or 1.0)
            end.append(moved(x, self.draws.signed(x), size if math.isfinite(size) else 0.0))
        try:
            outputs = self.layer.evaluate("forward", point=end)
        except LayerError:
            return None
        if [y.shape for y in outputs] != [y.shape for y in self.outputs]:
            return None
        changes = list(map(minus, outputs, self.outputs))
        return list(map(Tensor.sub_, end, start)), changes

    def clear(self, claim: Claim, indices: Collection[int], by_slices: bool = True) -> dict[int, float]:
        """The variables that it clears, each with its margin."""
        cleared: dict[int, float] = {}
        seen: dict[int, Tensor] = {}
        for steps, changes in self._each_step():
            shares = list(map(Tensor.mul, claim.gradients, steps))
            sizes, sums = list(map(norm, shares)), [over_slices(share, torch.sum) for share in shares]
            residual = abs(inner(claim.cotangents, changes) - sum(each[0].sum().item() for each in sums if each))
            # The residual may be small by chance, but truncation and rounding are never smaller than this.
            rounded = [
                size * rms(wide(v)) for v, size in zip(claim.cotangents, self._sizes, strict=True) if v is not None
            ]
            noise = policy.QUICK_STEP * (math.hypot(*sizes) + policy.QUICK_STEP * math.hypot(*rounded))
            for k in indices:
                if k not in cleared and residual < policy.QUICK_TOLERANCE * sizes[k]:
                    slices = torch.cat(sums[k]).abs_()
                    seen[k] = slices.clamp_(min=seen[k]) if k in seen else slices
                    if is_seen(slices.min().item() if by_slices else sizes[k], residual, noise):
                        cleared[k] = residual / (policy.QUICK_TOLERANCE * sizes[k])
            if len(seen) == len(cleared):
                break
        return cleared

    @cached_property
    def _sizes(self) -> list[float]:
        return list(map(norm, self.outputs))

    @cached_property
    def balance(self) -> Tensors | None:
        """Weights that even out the entries of the outputs, if some move far more than most and so would hide them."""
        _, changes = next(self._each_step(), ([], []))
        if all(mostly_above(change, rms(change) / policy.IMBALANCE) for change in changes):
            return None
        weights, is_needed = [], False
        for change, y in zip(map(finite, changes), self.outputs, strict=True):
            level = max(typical(change), rms(change) * precision_of(y.dtype).eps)
            is_needed |= policy.IMBALANCE * level < rms(change)
            weights.append((level / change.abs()).nan_to_num_(1.0).clamp_(max=1))
        return weights if is_needed else None
