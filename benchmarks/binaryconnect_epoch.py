"""CPU time of one BinaryConnect epoch: the NumPy trainer with generated gradients, beside the PyTorch autograd one.

    OMP_NUM_THREADS=1 python -m benchmarks.binaryconnect_epoch

Both train in float32 from the same weights, on the same random images of MNIST's size, and draw their own noise.
They take turns at a slice of the epoch, and the fastest turn of each is scaled up to the whole.
"""

import time
from collections.abc import Callable

import click
import numpy as np

from examples.binaryconnect.cli import widths
from examples.binaryconnect.data import Split
from examples.binaryconnect.network import Array, Mode, Network, Rates
from examples.binaryconnect.torch_network import TorchNetwork
from examples.binaryconnect.training import run_epoch, stepper

EPOCH_IMAGES, PIXELS, CLASSES, BATCH = 50_000, 784, 10, 200
RATES = Rates(0.3, 0.3)


def seconds(step: Callable[[Array, Array], float], split: Split) -> float:
    started = time.process_time()
    run_epoch(step, split, BATCH, np.random.default_rng(0))
    return (time.process_time() - started) * EPOCH_IMAGES / len(split.labels)


def race(mode: Mode, hidden: list[int], steps: int, turns: int) -> tuple[float, float]:
    rng = np.random.default_rng(0)
    split = Split(rng.random((steps * BATCH, PIXELS), np.float32), rng.integers(CLASSES, size=steps * BATCH))
    ours = Network.initial(mode, [PIXELS, *hidden, CLASSES], rng)
    theirs = TorchNetwork(mode, [vars(layer) for layer in ours.layers])

    def torch_step(images: Array, labels: Array) -> float:
        return theirs.step(images, labels, RATES, theirs.draw_noise())

    times = [(seconds(stepper(ours, RATES, rng), split), seconds(torch_step, split)) for _ in range(turns)]
    numpy_seconds, torch_seconds = np.min(times, axis=0)
    return numpy_seconds, torch_seconds


@click.command(help=__doc__, context_settings={"show_default": True})
@click.option("--hidden", type=widths, multiple=True, default=["64,64,64", "256,256,256", "1024,1024,1024"])
@click.option("--steps", type=click.IntRange(min=1), default=10, help="Steps in a turn; 250 is a whole epoch.")
@click.option("--turns", type=click.IntRange(min=1), default=5)
def main(hidden: tuple[list[int], ...], steps: int, turns: int) -> None:
    print("| Hidden widths | Mode | NumPy (s) | PyTorch (s) | PyTorch / NumPy |\n|---|---|---|---|---|")
    for layers in hidden:
        for mode in Mode:
            ours, theirs = race(mode, layers, steps, turns)
            print(f"| {'-'.join(map(str, layers))} | {mode} | {ours:.2f} | {theirs:.2f} | {theirs / ours:.2f} |")


if __name__ == "__main__":
    main()
