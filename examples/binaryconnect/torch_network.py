"""BinaryConnect on PyTorch's autograd, to check `network` against. It shares no code with that or with gradproof.

It follows the published algorithm to the letter: weights live in ±scale, and the gradient is taken for the binary
weights themselves, so it needs no straight-through estimator.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

EPS = 1e-4


class TorchLayer:
    def __init__(self, values: Mapping[str, Any], device: str) -> None:
        """`values` has the keys `scale`, `w`, `bias`, `gamma` and `beta`; `w` and `bias` are in units of the scale."""
        self.scale = float(values["scale"])
        self.weight = (self.scale * torch.tensor(values["w"], device=device)).requires_grad_()
        self.bias = (self.scale * torch.tensor(values["bias"], device=device)).requires_grad_()
        self.gamma = torch.tensor(values["gamma"], device=device, requires_grad=True)
        self.beta = torch.tensor(values["beta"], device=device, requires_grad=True)

    @torch.no_grad()
    def values(self) -> dict[str, Any]:
        """The arrays, as the constructor takes them."""
        tensors = {
            "w": self.weight / self.scale,
            "bias": self.bias / self.scale,
            "gamma": self.gamma,
            "beta": self.beta,
        }
        return {name: tensor.numpy(force=True) for name, tensor in tensors.items()}

    @torch.no_grad()
    def binarized(self, noise: Tensor | None) -> Tensor:
        """By the sign without noise; with it, positive with the probability that the hard sigmoid gives."""
        if noise is None:
            positive = self.weight >= 0
        else:
            positive = noise < (self.weight / (2 * self.scale)).add_(0.5).clamp_(0, 1)
        return positive.to(self.weight.dtype).sub_(0.5).mul_(2 * self.scale)


class TorchNetwork:
    def __init__(self, mode: str, layers: Sequence[Mapping[str, Any]], device: str = "cpu") -> None:
        self.mode, self.device = mode, device
        self.layers = [TorchLayer(values, device) for values in layers]

    def draw_noise(self) -> list[Tensor | None]:
        return [torch.rand_like(layer.weight) if self.mode == "stochastic" else None for layer in self.layers]

    def step(self, images: Any, labels: Any, rates: tuple[float, float], noise: Sequence[Any]) -> float:
        """`rates` are those of the weights and of the rest. Returns the loss."""
        weights = [layer.weight for layer in self.layers]
        if self.mode != "real":
            weights = [
                layer.binarized(self._tensor(draws) if self.mode == "stochastic" else None).requires_grad_()
                for layer, draws in zip(self.layers, noise, strict=True)
            ]
        x = self._tensor(images)
        for layer, weight in zip(self.layers, weights, strict=True):
            scores = F.batch_norm(F.linear(x, weight, layer.bias), None, None, layer.gamma, layer.beta, True, eps=EPS)
            x = F.relu(scores)
        signs = 2 * F.one_hot(self._tensor(labels), scores.shape[1]) - 1
        loss = F.relu(1 - signs * scores).square().mean()
        loss.backward()

        with torch.no_grad():
            for layer, weight in zip(self.layers, weights, strict=True):
                _descend(layer.weight, weight, rates[0])
                if self.mode != "real":
                    layer.weight.clamp_(-layer.scale, layer.scale)
                for parameter in (layer.bias, layer.gamma, layer.beta):
                    _descend(parameter, parameter, rates[1])
        return loss.item()

    @torch.no_grad()
    def scores(self, images: Any, calibration_images: Any) -> Any:
        """At test time, with the batch-norm statistics of the calibration images."""
        x, sample = self._tensor(images), self._tensor(calibration_images)
        for layer in self.layers:
            weight = layer.binarized(None) if self.mode == "deterministic" else layer.weight
            x, sample = F.linear(x, weight, layer.bias), F.linear(sample, weight, layer.bias)
            var, mean = torch.var_mean(sample, dim=0, correction=0)
            scores, sample = (F.batch_norm(z, mean, var, layer.gamma, layer.beta, eps=EPS) for z in (x, sample))
            x, sample = F.relu(scores), F.relu(sample)
        return scores.numpy(force=True)

    def _tensor(self, array: Any) -> Tensor:
        return torch.as_tensor(array, device=self.device)


def _descend(parameter: Tensor, gradient_holder: Tensor, rate: float) -> None:
    assert gradient_holder.grad is not None
    parameter.sub_(gradient_holder.grad, alpha=rate)
    gradient_holder.grad = None
