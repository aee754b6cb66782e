"""Attention, an expert's feed-forward block, and a volume convolution."""

import torch
import torch.nn.functional as F
from torch import bfloat16, float32

from tests.corpus.unseen3.calls import on_dirty_memory
from tests.corpus.unseen3.pairs import Witness, draw, require, sized
from tests.corpus.unseen4.pairs import pair
from tests.corpus.unseen4.sequences import silu_slope


def attention_weights(q, k):
    return (q @ k.mT * q.shape[-1] ** -0.5).softmax(-1)


def attention(q, k, v):
    sized("H T D, H S D, H S E", q, k, v)
    return attention_weights(q, k) @ v


def round_up(n, multiple):
    return -(-n // multiple) * multiple


@pair(
    "wide-head-attention/accumulator-partly-cleared",
    attention,
    args=lambda: draw(bfloat16, (2, 16, 64), (2, 16, 64), (2, 16, 64)),
    shapes="H T D, H S D, H S E",
    wrong=(0,),
    kind="dormant: size and memory (flash-attention #2482, its silent half)",
    why="Heads of 129 to 160 use rows padded to 64, but the clearing assumes 32 and misses the last rows of dq.",
    witness=Witness(lambda: draw(bfloat16, (2, 16, 144), (2, 16, 144), (2, 16, 64)), on_dirty_memory),
)
def _(faulty, dy, q, k, v):
    heads, length, size = q.shape
    p, dp = attention_weights(q, k), dy @ v.mT
    ds = p * (dp - (p * dp).sum(-1, keepdim=True)) * size**-0.5
    width = round_up(size, 64 if 128 < size <= 192 and v.shape[-1] <= 128 else 32)
    total = q.new_empty(heads, length * width)
    total[:, : length * (round_up(size, 32) if faulty else width)] = 0
    return total.view(heads, length, width)[..., :size].add_(ds @ k), ds.mT @ q, p.mT @ dy


def expert(x, gate_weight, up_weight):
    sized("N H, I H, I H", x, gate_weight, up_weight)
    return F.silu(x @ gate_weight.T) * (x @ up_weight.T)


@pair(
    "gated-expert/one-product-lost",
    expert,
    args=lambda: draw(bfloat16, (8, 16), (24, 16), (24, 16)),
    shapes="N H, I H, I H",
    wrong=(0,),
    kind="dropped term (Liger-Kernel #1413, there a miscompilation)",
    why="Of the two products that share the input gradient's accumulator, only the second survives.",
    witness=Witness(),
)
def _(faulty, dy, x, gate_weight, up_weight):
    gate, up = x @ gate_weight.T, x @ up_weight.T
    dgate, dup = dy * up * silu_slope(gate), dy * F.silu(gate)
    return dup @ up_weight + (0 if faulty else dgate @ gate_weight), dgate.T @ x, dup.T @ x


def volume_conv(x, weight):
    sized("N C D H W, K C P Q R", x, weight)
    require(weight.shape[2:] == (3, 3, 3), "the filter must be 3 x 3 x 3")
    return F.conv3d(x, weight, padding=1)


@pair(
    "volume-conv/wrong-depth-index",
    volume_conv,
    args=lambda: draw(float32, (2, 3, 1, 5, 5), (4, 3, 3, 3, 3)),
    shapes="N C D H W, K C 3 3 3",
    wrong=(0,),
    kind="dormant: size (neon #111)",
    why="Every depth slice of the input gradient is stored at one leftover index, which is right only for flat images.",
    witness=Witness(lambda: draw(float32, (2, 3, 4, 5, 5), (4, 3, 3, 3, 3))),
)
def _(faulty, dy, x, weight):
    dx = F.conv_transpose3d(dy, weight, padding=1)
    if faulty:
        dx[:, :, :-1] = 0
    return dx, torch.nn.grad.conv3d_weight(x, weight.shape, dy, padding=1)
