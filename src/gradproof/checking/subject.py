"""The layer under test at its point, and the cotangents that it is tried with."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import torch

from gradproof.checking.layers.base import Layer
from gradproof.checking.numerics import policy
from gradproof.checking.numerics.precision import DOUBLE, Precision, coarsest, precision_of
from gradproof.checking.numerics.tensors import (
    Cotangents,
    Draws,
    Tensors,
    all_finite,
    finite,
    narrow,
    peak,
    rms,
    wide,
)


@dataclass(frozen=True)
class Claim:
    """The gradients that the layer gives for some cotangents."""

    cotangents: Cotangents
    gradients: Tensors


@dataclass(frozen=True)
class Subject:
    layer: Layer
    names: Sequence[str]
    """Of the variables."""
    outputs: Tensors
    used: Sequence[bool]
    """Which outputs get a cotangent."""
    draws: Draws
    approx: float = 0.0
    output_names: Sequence[str] = ()
    scale: float = 1.0
    """On every cotangent."""
    missing: set[int] = field(default_factory=set)
    """The variables for which the backward pass gives None."""
    effective: set[int] = field(default_factory=set)
    """The variables that are known to have an effect. None of them is a label."""
    precisions: set[Precision] = field(default_factory=set)
    """Those that results have been held to so far."""
    allowances: dict[int, torch.Tensor] = field(default_factory=dict)
    """By variable, what its gradient for the first cotangents was allowed, if it came to that."""

    @cached_property
    def finite(self) -> list[bool]:
        return list(map(all_finite, self.outputs))

    @cached_property
    def largest(self) -> int:
        return max(tensor.numel() for tensor in (*self.layer.point, *self.outputs))

    @property
    def precision(self) -> Precision:
        """The coarsest that is known."""
        return coarsest(self._of_dtypes, *self.precisions)

    @cached_property
    def _of_dtypes(self) -> Precision:
        return coarsest(*map(precision_of, {tensor.dtype for tensor in (*self.layer.point, *self.outputs)}))

    def cotangents(self, values: Tensors | None = None, weights: Tensors | None = None) -> Cotangents:
        """Float64 values, random by default, in the outputs' dtypes. They are zero where an output is not finite."""
        found: list[torch.Tensor | None] = []
        for k, y in enumerate(self.outputs):
            if not self.used[k]:
                found.append(None)
                continue
            v = values[k] if values else self.draws.signed(y)
            v = v * weights[k] if weights else v
            v = v if self.finite[k] else v * wide(y).isfinite()
            found.append(narrow(v if self.scale == 1 else v * self.scale, y))
        return found

    def claim(self, cotangents: Cotangents) -> Claim:
        return Claim(cotangents, [g.detach().clone() for g in self.layer.evaluate("gradient", cotangents)])

    def further_claims(self, weights: Tensors | None) -> Iterator[Claim]:
        """The first has a mean and a part along the output. Random cotangents all but cancel in the reductions of a
        normalisation, and so hide a missing term."""
        values = []
        for y in self.outputs:
            shape = finite(wide(y))
            values.append(shape.div_(rms(shape) or 1).clamp_(-4, 4).add_(self.draws.signed(y)).add_(1).div_(2))
        yield self.claim(self.cotangents(values, weights))
        for _ in range(policy.MOST_COTANGENTS - 2):
            yield self.claim(self.cotangents(weights=weights))

    def each_output(self) -> Iterator[Tensors]:
        """Weights that keep one output at a time: a scalar loss drowns beside a large tensor."""
        used = [k for k, y in enumerate(self.outputs) if self.used[k] and y.numel()]
        for kept in used if len(used) > 1 else ():
            yield [wide(y).new_tensor(k == kept) for k, y in enumerate(self.outputs)]

    def ends(self) -> Iterator[Tensors]:
        """Weights that keep the two ends of each output: a loss that is packed there drowns in the rest."""
        sizes = [y.numel() for y, used in zip(self.outputs, self.used, strict=True) if used]
        is_flat = any(y.ndim == 1 for y in self.outputs)
        if max(sizes) > 2 and (is_flat or (self.precision.is_coarse and self.largest <= policy.SMALL_CALL)):
            weights = [wide(y.new_zeros(y.shape)) for y in self.outputs]
            for weight in weights:
                weight.view(-1)[:: max(weight.numel() - 1, 1)] = 1
            yield weights

    def loss_scaled(self, claim: Claim) -> "Subject":
        """With cotangents so large that float16 holds the gradients, as training in it makes them."""
        size = 1.0 if self.precision == DOUBLE else max(peak(finite(gradient)) for gradient in claim.gradients)
        if not 0 < size < 1 / policy.OVERFLOW_ROOM:
            return self
        paths = [*self.layer.precisions("forward", ())[0], *(precision_of(y.dtype) for y in self.outputs)]
        if not (narrowest := coarsest(*paths)).underflow >= precision_of(torch.float16).underflow:
            return self
        self.precisions.add(narrowest)
        most = min(policy.LOSS_SCALE, *(torch.finfo(y.dtype).max / policy.OVERFLOW_ROOM for y in self.outputs))
        return replace(self, scale=2.0 ** math.floor(math.log2(min(1 / size, most))))

    def labels(self, *gradients: Tensors) -> frozenset[int]:
        """The variables with no effect in any of these. The layer may test one for equality, so it must not move."""
        by_variable = enumerate(zip(*gradients, strict=True))
        return frozenset(k for k, each in by_variable if not any(map(torch.Tensor.any, each))) - self.effective

    def label(self, index: int) -> str:
        name = self.names[index]
        return f"d{name}" if name.isidentifier() and len(name) <= 6 else f"d({name})"

    def output_name(self, index: int) -> str:
        if len(self.output_names) == len(self.outputs):
            return self.output_names[index]
        return "y" if len(self.outputs) == 1 else f"y{index}"
