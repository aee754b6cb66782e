"""The whole BinaryConnect step in float64: the NumPy trainer of examples/ against one on PyTorch's autograd."""

import itertools
from dataclasses import dataclass

import numpy as np
import pytest
from hypothesis import Phase, assume, given, settings
from hypothesis import strategies as st

from examples.binaryconnect.network import Layer, Mode, Network, Rates
from examples.binaryconnect.torch_network import TorchLayer, TorchNetwork

STEPS = 30
ROUNDING = 1e-9  # The usual gap after all the steps is 1e-15, but large steps amplify it.
NUDGE = 1e-14  # A few dozen roundings, added to the images of every step.
PARAMETERS = ["w", "bias", "gamma", "beta"]
BINARY_MODES = [Mode.DETERMINISTIC, Mode.STOCHASTIC]

seeded = settings(max_examples=25, derandomize=True, database=None, deadline=None)


class Disagreement(AssertionError):
    """The two trainers differ by more than rounding."""


@dataclass
class Case:
    """Hypothesis draws the structure, and NumPy the values: at exact ties, rounding alone would decide a sign."""

    widths: list[int]
    batch: int
    scale: float
    rates: Rates
    seed: int


cases = st.builds(
    Case,
    widths=st.lists(st.integers(2, 8), min_size=2, max_size=5),
    batch=st.integers(4, 16),
    scale=st.just(1.0) | st.floats(0.05, 1),
    rates=st.builds(Rates, weights=st.floats(0.001, 1), others=st.floats(0.001, 0.3)),
    seed=st.integers(0, 2**32),
)


def random_network(case, mode, layer_type=Layer):
    """Some weights start at the ends of their range, and some biases beyond it."""
    rng = np.random.default_rng([case.seed, 0])
    return Network(
        [
            layer_type(
                mode,
                case.scale,
                w=rng.uniform(-1.2, 1.2, (outputs, inputs)).clip(-1, 1),
                bias=rng.uniform(-2, 2, outputs),
                gamma=rng.uniform(0.5, 1.5, outputs),
                beta=rng.uniform(-1.5, 1.5, outputs),
            )
            for inputs, outputs in itertools.pairwise(case.widths)
        ]
    )


def random_batch(case, rng):
    return rng.normal(size=(case.batch, case.widths[0])), rng.integers(case.widths[-1], size=case.batch)


def history(case, mode, trainer, values, scores, nudge=0.0):
    """Each quantity after each step, with its name. Every trainer gets the same batches and noise."""
    rng = np.random.default_rng([case.seed, 1])
    shapes = [(outputs, inputs) for inputs, outputs in itertools.pairwise(case.widths)]
    for step in range(1, STEPS + 1):
        noise = [rng.random(shape) if mode is Mode.STOCHASTIC else None for shape in shapes]
        images, labels = random_batch(case, rng)
        images += nudge * rng.normal(size=images.shape)
        yield f"the loss in step {step}", trainer.step(images, labels, case.rates, noise)
        for number, arrays in enumerate(map(values, trainer.layers), 1):
            yield from ((f"{name} of layer {number} after step {step}", arrays[name]) for name in PARAMETERS)
    (images, _), (calibration_images, _) = random_batch(case, rng), random_batch(case, rng)
    yield "a score at test time", scores(images, calibration_images)


def numpy_history(case, mode, layer_type):
    network = random_network(case, mode, layer_type)
    return history(case, mode, network, vars, lambda images, sample: network.freeze(sample).scores(images))


def torch_history(case, mode, device, nudge=0.0):
    network = TorchNetwork(mode, [vars(layer) for layer in random_network(case, mode).layers], device)
    return history(case, mode, network, TorchLayer.values, network.scores, nudge)


def first_difference(one, other):
    for (what, value), (_, expected) in zip(one, other, strict=True):
        gap = np.max(np.abs(value - expected) / (1 + np.abs(expected)))
        if not gap <= ROUNDING:
            return f"{what} differs by {gap:.1e}"
    return None


def require_agreement(case, mode, device, layer_type=Layer):
    """Nothing brings the trainers back together between steps, so errors add up."""
    if difference := first_difference(numpy_history(case, mode, layer_type), torch_history(case, mode, device)):
        # A rare case is chaotic, and the PyTorch trainer parts even from itself. That says nothing about ours.
        assume(not first_difference(torch_history(case, mode, device, NUDGE), torch_history(case, mode, device)))
        raise Disagreement(difference)


@pytest.mark.parametrize("mode", Mode)
def test_the_trainers_agree(mode, device):
    @seeded
    @given(cases)
    def agree(case):
        require_agreement(case, mode, device)

    agree()


@pytest.mark.parametrize("mode", BINARY_MODES)
def test_the_trainers_agree_at_a_tie(mode, device):
    """Sign(0) is +1, and noise equal to the probability gives -1."""
    case, rng = Case([4, 3], batch=8, scale=1.0, rates=Rates(0.1, 0.1), seed=0), np.random.default_rng(0)
    ours = random_network(case, mode)
    (layer,) = ours.layers
    layer.w[:, 0] = 0
    theirs = TorchNetwork(mode, [vars(layer)], device)
    arguments = *random_batch(case, rng), case.rates, [np.full_like(layer.w, 0.5)]
    assert ours.step(*arguments) == pytest.approx(theirs.step(*arguments), rel=ROUNDING)


class BackwardThroughRealWeights(Layer):
    def backward(self, dy, trace):
        return super().backward(dy, trace._replace(wb=self.w))


class UpdatesBinaryWeights(Layer):
    def backward(self, dy, trace):
        self.w = trace.wb
        return super().backward(dy, trace)


class NoClipping(Layer):
    def clip(self):
        pass


class ClipsToZeroOne(Layer):
    def clip(self):
        self.w = self.w.clip(0, 1)


class ClipsBias(Layer):
    def clip(self):
        super().clip()
        self.bias = self.bias.clip(-1, 1)


class ClipsBatchNormBias(Layer):
    def clip(self):
        super().clip()
        self.beta = self.beta.clip(-1, 1)


class SwapsTestTimeRules(Layer):
    def weights_at_test_time(self):
        return self.w if self.mode is Mode.DETERMINISTIC else np.sign(self.w)


@pytest.mark.parametrize("mode", BINARY_MODES)
@pytest.mark.parametrize(
    ("mistake", "first_seen_in"),
    [
        (BackwardThroughRealWeights, "w of layer"),
        (UpdatesBinaryWeights, "w of layer"),
        (NoClipping, "w of layer"),
        (ClipsToZeroOne, "w of layer"),
        (ClipsBias, "bias of layer"),
        (ClipsBatchNormBias, "beta of layer"),
        (SwapsTestTimeRules, "a score at test time"),
    ],
)
def test_a_planted_mistake_is_caught(mistake, first_seen_in, mode, device):
    @settings(seeded, phases=[Phase.generate], report_multiple_bugs=False)
    @given(cases)
    def agree(case):
        require_agreement(case, mode, device, mistake)

    with pytest.raises(Disagreement, match=f"^{first_seen_in}"):
        agree()
