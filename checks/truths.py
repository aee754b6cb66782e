"""Holding a generated module against its two independent sources of truth, on cases that Hypothesis draws."""

import functools
from pathlib import Path

import hypothesis
from hypothesis import strategies as st

import gradproof as gp
from checks.layers import CONSTANTS, LAYERS
from gradproof import settings

NAMES = sorted(path.stem for path in (Path(__file__).parents[1] / "derivations").glob("*.grad"))
EXAMPLES = 25


@functools.cache
def formula(name):
    return gp.derive(name, **CONSTANTS.get(name, {}))


def longest(name):
    """Finite differences take some lines for each row of each input, and a line runs a loop nine times."""
    return 3 if formula(name).formula.recurrences else None


def as_layer(name, module, forward=None):
    derivatives = {"jvp": module.jvp, "double_backward": module.double_backward}
    layer = gp.from_numpy(forward or module.forward, module.backward, **derivatives)
    layer.__name__ = name
    return layer


def against_autograd(name, module, arguments, seed):
    """The values and the gradient, beside PyTorch's on the device of the arguments."""
    return gp.check(as_layer(name, module), *arguments, against=LAYERS[name], kwargs=CONSTANTS.get(name), seed=seed)


def against_differences(name, module, arguments, seed):
    """A surrogate's gradient is not the forward's own, so there the differences are those of `relaxed`."""
    point = [argument.numpy(force=True) for argument in arguments]
    forward = formula(name).relaxed(*point) if formula(name).surrogate_inputs else None
    waive = {"moved_values": "`relaxed` holds at one point"} if forward else {}
    options = {"kwargs": CONSTANTS.get(name), "seed": seed, "probes": [], "waive": waive}
    return gp.check(as_layer(name, module, forward), *arguments, **options)


def hold(truth, name, module, device="cpu", max_size=None):
    """Draw sizes, values and the seed of the cotangents. A draw too ill-conditioned to judge is drawn again."""

    # The draws are small already, and each failure prints its own case, so nothing is shrunk.
    @hypothesis.seed(f"{name} {settings.active.seed}")
    @hypothesis.settings(
        max_examples=settings.active.examples(EXAMPLES),
        deadline=None,
        database=None,
        phases=[hypothesis.Phase.generate],
    )
    @hypothesis.given(
        gp.strategies.formula_arguments(formula(name), device=device, max_size=max_size or 8), st.integers(0, 2**16)
    )
    def every_draw(arguments, seed):
        try:
            truth(name, module, arguments, seed)
        except gp.Inconclusive:
            hypothesis.reject()

    every_draw()
