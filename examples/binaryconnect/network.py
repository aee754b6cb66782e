"""The BinaryConnect MLP in NumPy. Every gradient comes from a generated reference module.

The published code keeps each layer's weights in ±scale. Here they stay in ±1, which is the same method: batch norm
cancels the scale once its eps is divided by scale², and so is the weights' learning rate.
"""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from enum import StrEnum
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import numpy as np
from numpy.typing import DTypeLike, NDArray

if TYPE_CHECKING:  # The same files: a type checker cannot follow the package's mapping to reference/.
    from reference import (
        batchnorm,
        batchnorm_inference,
        binary_deterministic,
        binary_stochastic,
        linear,
        relu,
        squared_hinge,
    )
else:
    from gradproof.reference import (
        batchnorm,
        batchnorm_inference,
        binary_deterministic,
        binary_stochastic,
        linear,
        relu,
        squared_hinge,
    )

Array = NDArray[Any]
EPS = 1e-4  # Batch norm's, as published.


class Mode(StrEnum):
    REAL = "real"
    DETERMINISTIC = "deterministic"
    STOCHASTIC = "stochastic"


class Rates(NamedTuple):
    """The learning rates of one step. The paper has the two equal."""

    weights: float
    others: float


class Trace(NamedTuple):
    """What a layer's forward pass leaves for its backward pass."""

    x: Array
    noise: Array | None
    wb: Array
    z: Array
    y: Array
    is_first: bool


class Gradients(NamedTuple):
    w: Array
    bias: Array
    gamma: Array
    beta: Array


@dataclass(frozen=True)
class FrozenLayer:
    """A layer at test time: fixed weights, and the batch-norm statistics that they give."""

    weight: Array
    bias: Array
    mean: Array
    var: Array
    gamma: Array
    beta: Array
    eps: float

    def __call__(self, x: Array) -> Array:
        return self.normalise(linear.forward(x, self.weight, self.bias))

    def normalise(self, z: Array) -> Array:
        return batchnorm_inference.forward(z, self.mean, self.var, self.gamma, self.beta, eps=self.eps)


@dataclass
class Layer:
    """A linear map through binarized weights, then batch norm. `w` holds the real weights, a row for each output."""

    mode: Mode
    scale: float
    w: Array
    bias: Array
    gamma: Array
    beta: Array

    @property
    def eps(self) -> float:
        return EPS / self.scale**2

    def binarize(self, noise: Array | None) -> Array:
        if self.mode is Mode.STOCHASTIC:
            assert noise is not None, "the stochastic mode needs noise"
            return binary_stochastic.forward(self.w, noise)
        return binary_deterministic.forward(self.w) if self.mode is Mode.DETERMINISTIC else self.w

    def binarize_backward(self, dwb: Array, noise: Array | None) -> Array:
        if noise is not None and self.mode is Mode.STOCHASTIC:
            (dwb,) = binary_stochastic.backward(dwb, self.w, noise)
        elif self.mode is Mode.DETERMINISTIC:
            (dwb,) = binary_deterministic.backward(dwb, self.w)
        return dwb

    def forward(self, x: Array, noise: Array | None, is_first: bool) -> Trace:
        wb = self.binarize(noise)
        z = linear.forward(x, wb, self.bias)
        return Trace(x, noise, wb, z, batchnorm.forward(z, self.gamma, self.beta, eps=self.eps), is_first)

    def backward(self, dy: Array, trace: Trace) -> tuple[Array, Gradients]:
        """The gradient for the layer's input is None if that is the images."""
        dz, dgamma, dbeta = batchnorm.backward(dy, trace.z, self.gamma, self.beta, eps=self.eps)
        wanted = ("weight", "bias") if trace.is_first else None
        dx, dwb, dbias = linear.backward(dz, trace.x, trace.wb, self.bias, wanted=wanted)
        return dx, Gradients(self.binarize_backward(dwb, trace.noise), dbias, dgamma, dbeta)

    def descend(self, gradients: Gradients, rates: Rates) -> None:
        """Plain SGD. It overwrites the weights' gradient, to save an array of that size."""
        self.w -= np.multiply(gradients.w, rates.weights / self.scale**2, out=gradients.w)
        self.bias -= rates.others * gradients.bias
        self.gamma -= rates.others * gradients.gamma
        self.beta -= rates.others * gradients.beta

    def clip(self) -> None:
        """Past ±1 a weight could grow without changing its binary value. The real mode has no such limit."""
        if self.mode is not Mode.REAL:
            np.clip(self.w, -1, 1, out=self.w)

    def weights_at_test_time(self) -> Array:
        """The deterministic net keeps its binary weights; the stochastic one uses their mean, the real weights."""
        return self.binarize(None) if self.mode is Mode.DETERMINISTIC else self.w.copy()

    def freeze(self, x: Array) -> tuple[FrozenLayer, Array]:
        """The layer at test time, and its output for `x`.

        The statistics are measured on `x` afresh: those seen in training belong to other weights.
        """
        weight = self.weights_at_test_time()
        z = linear.forward(x, weight, self.bias)
        frozen = FrozenLayer(
            weight, self.bias.copy(), z.mean(axis=0), z.var(axis=0), self.gamma.copy(), self.beta.copy(), self.eps
        )
        return frozen, frozen.normalise(z)


@dataclass(frozen=True)
class Classifier:
    """A network at test time. Further training does not change it."""

    layers: Sequence[FrozenLayer]

    def scores(self, images: Array) -> Array:
        y = self.layers[0](images)
        for layer in self.layers[1:]:
            y = layer(relu.forward(y))
        return y

    def error(self, images: Array, labels: Array) -> float:
        """The percentage of the images that get the wrong label."""
        return 100 * float(np.mean(self.scores(images).argmax(axis=1) != labels))


@dataclass
class Network:
    """Layers with ReLU between them, under the squared hinge loss."""

    layers: Sequence[Layer]

    @classmethod
    def initial(cls, mode: Mode, widths: Sequence[int], rng: np.random.Generator, dtype: DTypeLike = "float32") -> Self:
        """`widths` runs from the pixels to the classes. The weights start uniform, and the scale is half Glorot's."""
        return cls(
            [
                Layer(
                    mode,
                    scale=math.sqrt(6 / (inputs + outputs)) / 2,
                    w=rng.uniform(-1, 1, (outputs, inputs)).astype(dtype),
                    bias=np.zeros(outputs, dtype),
                    gamma=np.ones(outputs, dtype),
                    beta=np.zeros(outputs, dtype),
                )
                for inputs, outputs in itertools.pairwise(widths)
            ]
        )

    def draw_noise(self, rng: np.random.Generator) -> list[Array | None]:
        """For one step: a uniform number for each weight that is binarized at random."""
        return [
            rng.random(layer.w.shape, dtype=layer.w.dtype) if layer.mode is Mode.STOCHASTIC else None
            for layer in self.layers
        ]

    def step(self, images: Array, labels: Array, rates: Rates, noise: Sequence[Array | None]) -> float:
        """Binarize, propagate forward and backward, update the real weights and clip them. Returns the loss."""
        traces: list[Trace] = []
        for layer, draws in zip(self.layers, noise, strict=True):
            traces.append(layer.forward(relu.forward(traces[-1].y) if traces else images, draws, is_first=not traces))
        scores = traces[-1].y

        (dy,) = squared_hinge.backward(1.0, scores, labels)
        for layer in reversed(self.layers):
            dx, gradients = layer.backward(dy, traces.pop())
            layer.descend(gradients, rates)
            layer.clip()
            if traces:
                (dy,) = relu.backward(dx, traces[-1].y)
        return float(squared_hinge.forward(scores, labels))

    def freeze(self, images: Array) -> Classifier:
        """The network at test time, with batch-norm statistics measured on these training images."""
        layers: list[FrozenLayer] = []
        y = images
        for layer in self.layers:
            frozen, y = layer.freeze(relu.forward(y) if layers else y)
            layers.append(frozen)
        return Classifier(layers)
