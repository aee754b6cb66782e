"""Padding, filtering, resampling and spectra along one axis."""

import torch
import torch.nn.functional as F
from torch import float32, float64

from tests.corpus.unseen3.pairs import Witness, draw, sized
from tests.corpus.unseen6.pairs import fused, require

GRID = 65536


def mirrored(length, pad):
    period = max(2 * length - 2, 1)
    phase = torch.arange(-pad, length + pad) % period
    return torch.minimum(phase, period - phase)


def reflect_pad(x, pad):
    sized("N T", x)
    require(pad >= 0, "the padding cannot be negative")
    return x[:, mirrored(x.shape[1], pad)]


@fused(
    "reflect-pad/long-signal-cut-short",
    reflect_pad,
    args=lambda: (*draw(float32, (2, 16)), 3),
    shapes="N T",
    wrong=(0,),
    kind="dormant: size (pytorch #196949, cause inferred)",
    why="Past 65536 samples, unless the length is a multiple of that, only the first length % 65536 are written.",
    witness=Witness(lambda: (*draw(float32, (1, 70000)), 3)),
)
def _(faulty, dy, x, pad):
    length = x.shape[1]
    dx = dy.new_zeros(x.shape).index_add(1, mirrored(length, pad), dy)
    if faulty and length % GRID:
        dx[:, length % GRID :] = 0
    return dx, None


def fir(x, taps):
    """A causal filter with fixed taps."""
    sized("N T, K", x, taps)
    return F.pad(x, (len(taps) - 1, 0)).unfold(1, len(taps), 1) @ taps.flip(0).to(x.dtype)


@fused(
    "fir-filter/taken-for-the-identity",
    fir,
    args=lambda: (*draw(float64, (2, 10)), torch.tensor([0.25, 0.5, 0.25], dtype=float64)),
    shapes="N T, K",
    against=False,
    wrong=(0,),
    kind="missing operator (adversarial-robustness-toolbox #992)",
    why="The cotangent is handed back unfiltered.",
    witness=Witness(),
)
def _(faulty, dy, x, taps):
    dtaps = torch.einsum("nt,ntk->k", dy, F.pad(x, (len(taps) - 1, 0)).unfold(1, len(taps), 1)).flip(0)
    return dy.clone() if faulty else fir(dy.flip(1), taps).flip(1), dtaps


def nearest_resize(x, size):
    sized("N T", x)
    require(size >= 1, "the size must be positive")
    return x[:, torch.arange(size) * x.shape[1] // size]


@fused(
    "nearest-resize/window-rounded-down",
    nearest_resize,
    args=lambda: (*draw(float32, (3, 8)), 16),
    shapes="N T",
    wrong=(0,),
    kind="dormant: size (pytorch #38985 and #39055)",
    why="Each input sums a window of outputs whose ends are rounded down, not up; a whole-number enlargement hides it.",
    witness=Witness(lambda: (*draw(float32, (3, 64)), 16)),
)
def _(faulty, dy, x, size):
    length = x.shape[1]
    ends = (torch.arange(1, length + 1) * size + (0 if faulty else length - 1)) // length
    owner = torch.searchsorted(ends, torch.arange(size), right=True)
    return dy.new_zeros(x.shape).index_add(1, owner, dy), None


def stretched(length, factor):
    return max(int(length * factor), 1)


def neighbours(x, factor):
    length = x.shape[1]
    place = ((torch.arange(stretched(length, factor), dtype=float64) + 0.5) / factor - 0.5).clamp(0, length - 1)
    low = place.long()
    return low, (low + 1).clamp(max=length - 1), (place - low).to(x.dtype)


def stretch(x, factor):
    """Linear resampling by a factor. A signal whose length would not change is copied."""
    sized("N T", x)
    require(factor > 0, "the factor must be positive")
    if stretched(x.shape[1], factor) == x.shape[1]:
        return x.clone()
    low, high, share = neighbours(x, factor)
    return x[:, low] * (1 - share) + x[:, high] * share


@fused(
    "linear-stretch/copy-shortcut-forward-only",
    stretch,
    args=lambda: (*draw(float32, (2, 12)), 1.25),
    shapes="N T",
    against=False,
    wrong=(0,),
    kind="dormant: size (pytorch #65200, cause inferred)",
    why="When the length does not change the forward pass copies, but the backward pass still interpolates.",
    witness=Witness(lambda: (*draw(float32, (2, 3)), 1.25)),
)
def _(faulty, dy, x, factor):
    if not faulty and dy.shape == x.shape:
        return dy.clone(), None
    low, high, share = neighbours(x, factor)
    return dy.new_zeros(x.shape).index_add(1, low, dy * (1 - share)).index_add(1, high, dy * share), None


def real_spectrum(x):
    sized("N T", x)
    return torch.view_as_real(torch.fft.rfft(x))


@fused(
    "real-spectrum/last-bin-taken-for-nyquist",
    real_spectrum,
    args=lambda: draw(float32, (3, 16)),
    shapes="N T",
    wrong=(0,),
    kind="dormant: size (AiDotNet.Tensors #911, review, there in the inverse transform)",
    why="The last bin is weighted as its own mirror image, which it is only for an even length.",
    witness=Witness(lambda: draw(float32, (3, 15))),
)
def _(faulty, dy, x):
    length = x.shape[1]
    weight = dy.new_ones(dy.shape[1])
    weight[1 : -1 if faulty else (length + 1) // 2] = 0.5
    return (torch.fft.irfft(torch.complex(dy[..., 0] * weight, dy[..., 1] * weight), length, norm="forward"),)
