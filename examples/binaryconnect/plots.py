"""The report's figures."""

from pathlib import Path

import matplotlib as mpl
import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from .network import Mode
from .results import Results

COLOURS = {Mode.REAL: "#555555", Mode.DETERMINISTIC: "#0072b2", Mode.STOCHASTIC: "#d55e00"}  # Colour-blind safe.


def learning_curves(results: Results) -> Figure:
    """The mean over the seeds, in a band from the lowest to the highest."""
    figure = Figure(figsize=(9, 3.4), layout="constrained")
    loss, error = figure.subplots(1, 2)
    epochs = np.arange(1, results.settings.epochs + 1)
    for mode, runs in results.by_mode().items():
        for axes, curves in ((loss, [run.loss for run in runs]), (error, [run.validation_error for run in runs])):
            axes.plot(epochs, np.mean(curves, axis=0), ".-", color=COLOURS[mode], label=mode, markevery=[-1])
            axes.fill_between(epochs, np.min(curves, 0), np.max(curves, 0), color=COLOURS[mode], alpha=0.2, lw=0)
            axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    loss.set(xlabel="epoch", ylabel="training loss", ylim=(0, None))
    error.set(xlabel="epoch", ylabel="validation error (%)")
    error.legend(frameon=False)
    return figure


def weight_histograms(results: Results) -> Figure:
    """A row for each mode's first seed, and a column for each layer."""
    modes, layers = results.by_mode(), len(results.widths) - 1
    figure = Figure(figsize=(2.25 * layers, 0.5 + 1.5 * len(modes)), layout="constrained")
    grid = figure.subplots(len(modes), layers, squeeze=False)
    for row, (mode, runs) in zip(grid, modes.items(), strict=True):
        for axes, histogram in zip(row, runs[0].histograms, strict=True):
            edges = np.linspace(-histogram.limit, histogram.limit, len(histogram.counts) + 1)
            axes.stairs(histogram.counts, edges, fill=True, color=COLOURS[mode])
            axes.set_yticks([])
            axes.xaxis.set_major_locator(MaxNLocator(4, integer=True))
        row[0].set_ylabel(mode)
    for number, axes in enumerate(grid[0], 1):
        axes.set_title(f"layer {number}", fontsize="medium")
    return figure


def save(figure: Figure, path: Path) -> None:
    """Text stays text, which keeps the file small; with no date or random ids, the same results give the same file."""
    with mpl.rc_context({"svg.fonttype": "none", "svg.hashsalt": "binaryconnect"}):
        figure.savefig(path, metadata={"Date": None})
