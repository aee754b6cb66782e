"""Many runs: the search for each mode's boost, and the runs that are measured on the test images."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from rich.progress import Progress

from .data import Data, Split
from .network import Array, Mode
from .results import HISTOGRAM_BINS, Histogram, Run, Trial
from .training import Diverged, Settings, Trained, train

SEARCH_SEED = 0  # The measured runs count their seeds from 1, so none of them was picked for its luck.
SEARCH_START, SEARCH_FACTOR = 16.0, 4.0
SEARCH_STEPS = 4  # At most this many in a direction: boosts from 1/16 to 4,096.


def search(error_at: Callable[[float], float]) -> float:
    """Walk from the start while the error falls, upwards or else downwards. Returns the best boost."""
    best, lowest = SEARCH_START, error_at(SEARCH_START)
    for factor in (SEARCH_FACTOR, 1 / SEARCH_FACTOR):
        for _ in range(SEARCH_STEPS):
            error = error_at(best * factor)
            still_diverging = factor < 1 and lowest == math.inf
            if error >= lowest and not still_diverging:
                break
            best, lowest = best * factor, error
        if best != SEARCH_START:
            break
    return best


@dataclass(frozen=True)
class Experiment:
    data: Data
    settings: Settings
    progress: Progress

    def tune(self, mode: Mode) -> tuple[float, list[Trial]]:
        """The boost with the lowest validation error in a full-length run, and all that were tried."""
        trials = []

        def error_at(boost: float) -> float:
            try:
                error = min(self._train(mode, boost, SEARCH_SEED).curves.validation_error)
            except Diverged:
                error = math.inf
            trials.append(Trial(mode, boost, round(error, 3) if error < math.inf else None))
            self.progress.print(f"{mode}, boost {boost:g}: {error:.2f}% validation error")
            return error

        return search(error_at), trials

    def measure(self, mode: Mode, boost: float, seed: int, test: Split) -> Run:
        """Train, then look at the test images once."""
        trained = self._train(mode, boost, seed)
        error = trained.classifier.error(*test)
        self.progress.print(f"{mode}, seed {seed}: {error:.2f}% test error")
        return Run(
            mode,
            seed,
            boost,
            loss=[round(loss, 6) for loss in trained.curves.loss],
            validation_error=[round(error, 3) for error in trained.curves.validation_error],
            test_error=round(error, 3),
            histograms=[histogram(weights) for weights in trained.weights],
            cpu_seconds=round(trained.cpu_seconds, 1),
        )

    def _train(self, mode: Mode, boost: float, seed: int) -> Trained:
        name = f"{mode}, boost {boost:g}, seed {seed}"
        task = self.progress.add_task(name, total=self.settings.epochs)

        def on_epoch(error: float) -> None:
            self.progress.update(task, advance=1, description=f"{name}: {error:.2f}% validation error")

        try:
            return train(self.data, self.settings, mode, boost, seed, on_epoch)
        finally:
            self.progress.remove_task(task)


def histogram(weights: Array) -> Histogram:
    limit = max(1.0, float(np.abs(weights).max()))
    return Histogram(limit, np.histogram(weights, HISTOGRAM_BINS, (-limit, limit))[0].tolist())
