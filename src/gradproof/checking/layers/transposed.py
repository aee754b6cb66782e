"""Forward mode as a gradient, so that the same check serves."""

import torch

from gradproof.checking.layers.base import Kind, Layer, Noise
from gradproof.checking.numerics.precision import Precision, coarsest
from gradproof.checking.numerics.tensors import Cotangents, Tensors, narrow, widen


class Transposed:
    """The linear map from a layer's cotangents to its gradients. Forward mode claims to be its derivative."""

    has_steps = is_pinned = False

    def __init__(self, layer: Layer, cotangents: Cotangents) -> None:
        self.layer, self._used = layer, [v is not None for v in cotangents]
        self.point = [v for v in cotangents if v is not None]

    def _spread(self, point: Tensors) -> Cotangents:
        remaining = iter(point)
        return [next(remaining) if used else None for used in self._used]

    def evaluate(
        self,
        kind: Kind,
        seeds: Cotangents = (),
        point: Tensors | None = None,
        noise: Noise | None = None,
        draw: int = 0,
    ) -> Tensors:
        if kind == "forward":
            return self.layer.evaluate("gradient", self._spread(point or self.point), noise=noise, draw=draw)
        tangents = self.layer.evaluate("tangent", seeds, noise=noise, draw=draw)
        return [t for t, used in zip(tangents, self._used, strict=True) if used]

    def precisions(self, kind: Kind, seeds: Cotangents) -> tuple[list[Precision], Precision]:
        found, anywhere = self.layer.precisions("gradient", self._spread(self.point))
        return found if kind == "forward" or not found else [coarsest(*found)] * len(self.point), anywhere

    def at(self, point: Tensors) -> "Transposed":
        return Transposed(self.layer, self._spread(list(map(narrow, point, self.point))))

    def replay(self, results: Tensors | None = None) -> None:
        return None

    def widened(self, dtype: torch.dtype) -> "Transposed":
        return Transposed(self.layer.widened(dtype), self._spread([widen(v, dtype) for v in self.point]))

    def backward_layer(self, cotangents: Cotangents) -> None:
        return None
