"""One training run: the schedule, the epochs, and the choice of the best epoch on the validation images."""

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from .data import Data, Split
from .network import Array, Classifier, Mode, Network, Rates

CALIBRATION_IMAGES = 5_000  # Enough to place a batch-norm mean within 1.5% of a standard deviation.


@dataclass(frozen=True)
class Settings:
    """What all modes share."""

    hidden: Sequence[int]
    epochs: int
    batch: int
    first_rate: float
    last_rate: float

    def rates(self, epoch: int, boost: float) -> Rates:
        """The rate falls geometrically over the epochs. That of the weights is `boost` times that of the rest."""
        rate = self.first_rate * math.pow(self.last_rate / self.first_rate, epoch / max(self.epochs - 1, 1))
        return Rates(weights=boost * rate, others=rate)


class Curves(NamedTuple):
    loss: list[float]
    validation_error: list[float]


class Trained(NamedTuple):
    """The classifier and the real weights are those of the first epoch with the lowest validation error."""

    classifier: Classifier
    weights: list[Array]
    curves: Curves
    cpu_seconds: float


class Diverged(ArithmeticError):
    """The loss is no longer finite."""


def run_epoch(step: Callable[[Array, Array], float], split: Split, batch: int, rng: np.random.Generator) -> float:
    """The mean loss of one shuffled pass. A last short batch is left out, as batch norm does badly on a few images."""
    order = rng.permutation(len(split.labels))
    batches = order[: len(order) // batch * batch].reshape(-1, batch)
    return float(np.mean([step(split.images[chosen], split.labels[chosen]) for chosen in batches]))


def stepper(network: Network, rates: Rates, rng: np.random.Generator) -> Callable[[Array, Array], float]:
    """The network's step, with fresh noise at each call."""
    return lambda images, labels: network.step(images, labels, rates, network.draw_noise(rng))


def train(
    data: Data, settings: Settings, mode: Mode, boost: float, seed: int, on_epoch: Callable[[float], object]
) -> Trained:
    """Calls `on_epoch` with each validation error. A seed gives every mode the same first weights and batches."""
    started = time.process_time()
    start, batches, noise = np.random.default_rng(seed).spawn(3)
    network = Network.initial(mode, [data.pixels, *settings.hidden, data.classes], start)
    curves = Curves([], [])
    for epoch in range(settings.epochs):
        step = stepper(network, settings.rates(epoch, boost), noise)
        with np.errstate(all="ignore"):  # An overflow is reported once, below.
            loss = run_epoch(step, data.train, settings.batch, batches)
        if not math.isfinite(loss):
            raise Diverged(f"the {mode} net diverged in epoch {epoch + 1} with seed {seed}: lower the learning rate")
        classifier = network.freeze(data.train.images[:CALIBRATION_IMAGES])
        error = classifier.error(*data.validation)
        if error < min(curves.validation_error, default=math.inf):
            best = classifier, [layer.w.copy() for layer in network.layers]
        curves.loss.append(loss)
        curves.validation_error.append(error)
        on_epoch(error)
    return Trained(*best, curves, time.process_time() - started)
