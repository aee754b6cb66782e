"""One more forward pass in float64, with all variables moved at once. It can only clear a gradient."""

import math
from collections.abc import Collection, Iterator

import torch
from torch import Tensor

from gradproof.checking.layers.base import Layer, LayerError
from gradproof.checking.numerics import policy
from gradproof.checking.numerics.decide import is_seen
from gradproof.checking.numerics.tensors import Draws, Tensors, inner, moved, norm, over_slices, rms, wide
from gradproof.checking.subject import Claim


class Quick:
    def __init__(self, layer: Layer, outputs: Tensors, draws: Draws) -> None:
        self.layer, self.outputs, self.draws = layer, outputs, draws
        self._steps: list[tuple[Tensors, Tensors] | None] = []

    def steps(self) -> Iterator[tuple[Tensors, Tensors]]:
        """Steps of the variables, each with the change of the outputs. They serve any cotangent."""
        for attempt in range(policy.QUICK_TRIES):
            if attempt == len(self._steps):
                self._steps.append(self._step())
            if (found := self._steps[attempt]) is None:
                return
            yield found

    def _step(self) -> tuple[Tensors, Tensors] | None:
        start, end = self.layer.point, []
        for x in start:
            size = math.sqrt(torch.finfo(x.dtype).eps) * (rms(wide(x)) or 1.0)
            end.append(moved(x, self.draws.signed(x), size if math.isfinite(size) else 0.0))
        try:
            outputs = self.layer.evaluate("forward", point=end)
        except LayerError:
            return None
        if [y.shape for y in outputs] != [y.shape for y in self.outputs]:
            return None
        changes = [wide(after) - before for after, before in zip(outputs, self.outputs, strict=True)]
        return [to.sub_(x) for to, x in zip(end, start, strict=True)], changes

    def clear(self, claim: Claim, indices: Collection[int], by_slices: bool = True) -> dict[int, tuple[float, float]]:
        """The variables that it clears, each with its margin and resolution."""
        cleared: dict[int, tuple[float, float]] = {}
        seen: dict[int, Tensor] = {}
        for steps, changes in self.steps():
            shares = [gradient * step for gradient, step in zip(claim.gradients, steps, strict=True)]
            sums = [over_slices(share, torch.sum) for share in shares]
            sizes = list(map(norm, shares))
            residual = abs(inner(claim.cotangents, changes) - sum(each[0].sum().item() for each in sums if each))
            # The residual may be small by chance, but truncation and rounding are never smaller than this.
            noise = policy.QUICK_STEP * math.hypot(*sizes) + self._rounding(claim)
            for k in indices:
                if k in cleared or not residual <= policy.QUICK_TOLERANCE * sizes[k] or not sums[k]:
                    continue
                largest = (torch.cat(sums[k]) if len(sums[k]) > 1 else sums[k][0]).abs()
                seen[k] = torch.maximum(seen[k], largest) if k in seen else largest
                if is_seen(seen[k].min().item() if by_slices else sizes[k], residual, noise):
                    cleared[k] = (residual / (policy.QUICK_TOLERANCE * sizes[k]), policy.CONVERGENCE)
            if seen.keys() <= cleared.keys():
                break
        return cleared

    def _rounding(self, claim: Claim) -> float:
        pairs = zip(claim.cotangents, self.outputs, strict=True)
        return policy.QUICK_STEP**2 * math.hypot(*(norm(y * v) for v, y in pairs if v is not None))
