"""Norms, gates, dropout and a pointwise convolution."""

import torch
import torch.nn.functional as F
from torch import bfloat16, float32

from tests.corpus.unseen.pairs import sigmoid_slope
from tests.corpus.unseen3.calls import summed, twice
from tests.corpus.unseen3.pairs import Witness, draw, pair, require, sized, wide

EPS = 1e-5


def inverse_rms(x):
    return (x.square().mean(-1, keepdim=True) + EPS).rsqrt()


def rms_norm(x, weight):
    sized("B T H, H", x, weight)
    return x * inverse_rms(x) * weight


@pair(
    "rms-norm/weight-assumed-frozen",
    rms_norm,
    args=lambda: (*draw(bfloat16, (2, 6, 32)), torch.rand(32, dtype=bfloat16) + 0.5),
    shapes="B T H, H",
    wrong=(1,),
    kind="dormant: frozen input (unsloth #4533)",
    why="Written for adapters, where the weight is frozen, it returns no gradient for a weight that trains.",
    witness=Witness(lambda: draw(bfloat16, (2, 6, 32), (32,))),
)
def _(faulty, dy, x, weight):
    scale = inverse_rms(x)
    unit, dunit = x * scale, dy * weight
    dx = scale * (dunit - unit * (dunit * unit).mean(-1, keepdim=True))
    return dx, None if faulty else (dy * unit).sum((0, 1))


def standardised(x, groups):
    grouped = x.reshape(len(x), groups, -1)
    centred = grouped - grouped.mean(-1, keepdim=True)
    scale = inverse_rms(centred)
    return centred * scale, scale


def group_norm(x, weight, bias, groups):
    require(x.dim() >= 3, "the input needs a batch axis, a channel axis and at least one more")
    sized("N C L, C, C", x.flatten(2), weight, bias)
    require(groups > 0 and len(weight) % groups == 0, "the channels must split evenly into groups")
    unit = standardised(x, groups)[0].reshape(*x.shape[:2], -1)
    return (unit * weight[:, None] + bias[:, None]).reshape(x.shape)


@pair(
    "group-norm/last-axis-only",
    group_norm,
    stateful=True,
    args=lambda: (*draw(float32, (2, 6, 8), (6,), (6,)), 3),
    shapes="N C L, C, C",
    wrong=(0, 1, 2),
    kind="dormant: rank (Liger-Kernel #1375, without the overrun and the error that follow there)",
    why="A channel's size is taken from the last axis before flattening, so sums cover only an image's first row.",
    witness=Witness(lambda: (*draw(float32, (2, 6, 4, 4), (6,), (6,)), 3)),
)
def _(faulty):
    def forward(ctx, x, weight, bias, groups):
        ctx.save_for_backward(x, weight)
        ctx.groups = groups
        return group_norm(wide(x), wide(weight), wide(bias), groups).to(x.dtype, copy=True)

    def backward(ctx, dy):
        x, weight = map(wide, ctx.saved_tensors)
        length = dy.shape[-1] if faulty else dy[0, 0].numel()
        unit, scale = standardised(x, ctx.groups)
        dy = wide(dy).reshape(len(x), ctx.groups, len(weight) // ctx.groups, -1)
        unit, dunit = unit.reshape(dy.shape), dy * weight.reshape(ctx.groups, -1, 1)
        shift, stretch = (t[..., :length].mean((2, 3), keepdim=True) for t in (dunit, dunit * unit))
        dweight, dbias = (t[..., :length].sum((0, 3)).flatten() for t in (dy * unit, dy))
        return (scale[..., None] * (dunit - shift - unit * stretch)).reshape(x.shape), dweight, dbias, None

    return forward, backward


def swiglu(gate, up):
    sized("N H, N H", gate, up)
    return F.silu(gate) * up


@pair(
    "swiglu/saved-buffer-reused",
    swiglu,
    stateful=True,
    args=lambda: draw(bfloat16, (8, 32), (8, 32)),
    shapes="N H, N H",
    wrong=(0, 1),
    kind="dormant: second backward (axolotl #3892, in review)",
    why="The gradients are written over the saved activations, unseen by autograd, so a retained graph goes wrong.",
    witness=Witness(call=twice),
)
def _(faulty):
    def forward(ctx, gate, up):
        out = swiglu(wide(gate), wide(up)).to(gate.dtype)
        ctx.save_for_backward(torch.stack([gate, up]))
        return out

    def backward(ctx, dy):
        (buffer,) = ctx.saved_tensors
        gate, up = wide(buffer)
        grads = torch.stack([up * (gate.sigmoid() + gate * sigmoid_slope(gate)), F.silu(gate)]) * dy
        if faulty:
            buffer.data.copy_(grads)
        return grads.unbind()

    return forward, backward


def keep_mask(shape, p):
    require(0 <= p < 1, "p must be in [0, 1)")
    return torch.rand(shape, dtype=float32) >= p


def dropout(x, p):
    return x * keep_mask(x.shape, p) / (1 - p)


@pair(
    "dropout/mask-redrawn",
    dropout,
    stateful=True,
    against=False,
    args=lambda: (*draw(float32, (8, 32)), 0.1),
    shapes="N H",
    wrong=(0,),
    kind="randomness (pytorch #190758)",
    why="To save memory the mask is drawn again in the backward pass, without the forward's generator state.",
    witness=Witness(),
)
def _(faulty):
    def forward(ctx, x, p):
        ctx.p, ctx.state = p, torch.get_rng_state()
        return dropout(wide(x), p).to(x.dtype)

    def backward(ctx, dy):
        with torch.random.fork_rng(devices=[], enabled=not faulty):
            if not faulty:
                torch.set_rng_state(ctx.state)
            return dropout(wide(dy), ctx.p), None

    return forward, backward


def pointwise_conv(x, weight, bias):
    sized("N C H W, O C, O", x, weight, bias)
    return F.conv2d(x, weight[..., None, None], bias)


@pair(
    "pointwise-conv/bias-summed-in-bfloat16",
    pointwise_conv,
    stateful=True,
    args=lambda: draw(bfloat16, (1, 2, 4, 4), (3, 2), (3,)),
    shapes="N C H W, O C, O",
    wrong=(2,),
    kind="dormant: accumulation (pytorch #68048)",
    why="The bias gradient is a running sum in the input's dtype, which in bfloat16 stops counting ones at 256.",
    witness=Witness(lambda: draw(bfloat16, (1, 2, 40, 40), (3, 2), (3,)), summed),
)
def _(faulty):
    def forward(ctx, x, weight, bias):
        ctx.save_for_backward(x, weight)
        return pointwise_conv(wide(x), wide(weight), wide(bias)).to(x.dtype)

    def backward(ctx, dy):
        x, weight = map(wide, ctx.saved_tensors)
        pixels = dy.movedim(1, -1).flatten(0, 2)
        dbias = sum(pixels.unbind()) if faulty and dy.element_size() == 2 else wide(pixels).sum(0)
        dy = wide(dy)
        return torch.einsum("nohw,oc->nchw", dy, weight), torch.einsum("nohw,nchw->oc", dy, x), dbias

    return forward, backward
