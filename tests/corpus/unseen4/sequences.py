"""Causal convolutions and scans."""

import torch
import torch.nn.functional as F
from torch import bfloat16, complex64, float32

from tests.corpus.unseen3.calls import concatenated
from tests.corpus.unseen3.pairs import Witness, draw, sized
from tests.corpus.unseen4.pairs import pair


def slide(padded, weight):
    """Filter each channel of (B, W - 1 + T, D) with (D, W)."""
    return F.conv1d(padded.mT, weight[:, None], groups=len(weight)).mT.contiguous()


def slide_back(dy, padded, weight):
    dpadded = F.conv_transpose1d(dy.mT, weight[:, None], groups=len(weight)).mT
    return dpadded, (padded.unfold(1, weight.shape[1], 1) * dy[..., None]).sum((0, 1))


def silu_slope(z):
    return z.sigmoid() * (1 + z * (-z).sigmoid())


def at_strides(x, strides):
    """Read x's memory at other strides, with zeros standing in for memory past the allocation."""
    owned = x.untyped_storage().nbytes() // x.element_size() - x.storage_offset()
    reach = sum((n - 1) * step for n, step in zip(x.shape, strides, strict=True))
    return F.pad(x.as_strided((owned,), (1,)), (0, reach)).as_strided(x.shape, strides)


def resumed_conv(x, state, weight):
    """The state holds the W tokens before x; the oldest is out of reach."""
    sized("B T D, B W D, D W", x, state, weight)
    return F.silu(slide(torch.cat([state[:, 1:], x], 1), weight))


@pair(
    "resumed-conv/borrowed-strides",
    resumed_conv,
    args=lambda: draw(float32, (2, 12, 8), (2, 4, 8), (8, 4)),
    shapes="B T D, B W D, D W",
    wrong=(1,),
    kind="dormant: cotangent layout (flash-linear-attention #1138)",
    why="The state's kernel reads the pre-activation at the cotangent's strides, and both at a channel stride of 1.",
    witness=Witness(call=concatenated),
)
def _(faulty, dy, x, state, weight):
    padded, past = torch.cat([state[:, 1:], x], 1), weight.shape[1] - 1
    z = slide(padded, weight)
    dpadded, dweight = slide_back(dy * silu_slope(z), padded, weight)
    dx = dpadded[:, past:]
    if faulty:
        strides = (*dy.stride()[:2], 1)
        dpadded, _ = slide_back(at_strides(dy, strides) * silu_slope(at_strides(z, strides)), padded, weight)
    return dx, F.pad(dpadded[:, :past], (0, 0, 1, 0)), dweight


def packed_conv(x, weight):
    """Each row of the batch is one packed sequence."""
    sized("B T D, D W", x, weight)
    return slide(F.pad(x, (0, 0, weight.shape[1] - 1, 0)), weight)


@pair(
    "packed-conv/weight-counted-per-row",
    packed_conv,
    args=lambda: draw(bfloat16, (1, 32, 8), (8, 4)),
    shapes="B T D, D W",
    wrong=(1,),
    kind="dormant: size (flash-linear-attention #955, cause inferred)",
    why="The packed tokens are walked once per row of the batch, so the weight's gradient is B times too large.",
    witness=Witness(lambda: draw(bfloat16, (2, 16, 8), (8, 4))),
)
def _(faulty, dy, x, weight):
    past = weight.shape[1] - 1
    dpadded, dweight = slide_back(dy, F.pad(x, (0, 0, past, 0)), weight)
    return dpadded[:, past:], dweight * (len(x) if faulty else 1)


def delayed(x, steps, fill=0):
    return torch.cat([torch.full_like(x[:, :steps], fill), x[:, :-steps]], 1)


def parallel_scan(decay, x):
    """h[t] = decay[t] * h[t - 1] + x[t], by doubling."""
    sized("B T D, B T D", decay, x)
    for level in range(x.shape[1].bit_length()):
        x, decay = x + decay * delayed(x, 2**level), decay * delayed(decay, 2**level, 1)
    return x


@pair(
    "complex-scan/no-conjugate",
    parallel_scan,
    args=lambda: tuple(torch.rand(2, 8, 4, dtype=complex64, requires_grad=True) for _ in range(2)),
    shapes="B T D, B T D",
    wrong=(0, 1),
    kind="complex (mamba.py #65, cause inferred)",
    why="The backward was derived for real numbers and conjugates neither the decays nor the states.",
    witness=Witness(),
)
def _(faulty, dh, decay, x):
    before = delayed(parallel_scan(decay, x), 1)
    if not faulty:
        decay, before = decay.conj(), before.conj()
    dx = parallel_scan(delayed(decay.flip(1), 1), dh.flip(1)).flip(1)
    return dx * before, dx
