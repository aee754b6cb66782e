"""Short convolutions and linear recurrences."""

import torch
from torch import bfloat16, float32

from tests.corpus.unseen.pairs import sigmoid_slope, softplus
from tests.corpus.unseen3.calls import concatenated
from tests.corpus.unseen3.pairs import Witness, as_if_contiguous, draw, pair, sized, wide

CHUNK = 16


def cached_conv(x, weight, cache):
    sized("B T D, W D, B W D", x, weight, cache)
    steps, history = x.shape[1], torch.cat([cache, x], 1)
    return sum(tap * history[:, i + 1 : i + 1 + steps] for i, tap in enumerate(weight)), history[:, steps:].clone()


def conv_gradients(dy, x, weight, cache):
    history = torch.cat([cache, x], 1)
    dhistory, taps = torch.zeros_like(history), []
    for i, tap in enumerate(weight):
        window = slice(i + 1, i + 1 + x.shape[1])
        dhistory[:, window] += dy * tap
        taps.append((dy * history[:, window]).sum((0, 1)))
    return dhistory, torch.stack(taps)


@pair(
    "cached-conv/short-chunk",
    cached_conv,
    args=lambda: draw(float32, (2, 16, 8), (4, 8), (2, 4, 8)),
    shapes="B T D, W D, B W D",
    wrong=(0, 2),
    kind="dormant: size (flash-linear-attention #1140)",
    why="With fewer than W - 1 tokens, the new cache's cotangent goes to the wrong tokens and skips the old cache.",
    witness=Witness(lambda: draw(float32, (2, 2, 8), (4, 8), (2, 4, 8))),
)
def _(faulty, dy, dcache, x, weight, cache):
    steps, width = x.shape[1], len(weight)
    dhistory, dweight = conv_gradients(dy, x, weight, cache)
    if faulty and steps < width - 1:
        dhistory[:, width:] += dcache[:, 1 : 1 + steps]
    else:
        dhistory[:, steps:] += dcache
    return dhistory[:, width:], dweight, dhistory[:, :width]


def empty_cache(x, weight):
    return x.new_zeros(len(x), *weight.shape)


def causal_conv(x, weight):
    sized("B T D, W D", x, weight)
    return cached_conv(x, weight, empty_cache(x, weight))[0]


@pair(
    "causal-conv/cotangent-strides",
    causal_conv,
    stateful=True,
    args=lambda: draw(bfloat16, (2, 16, 8), (4, 8)),
    shapes="B T D, W D",
    wrong=(0, 1),
    kind="dormant: cotangent layout (flash-linear-attention #871)",
    why="The cotangent is read as contiguous, but a following concatenation hands back a slice.",
    witness=Witness(call=concatenated),
)
def _(faulty):
    def forward(ctx, x, weight):
        ctx.save_for_backward(x, weight)
        return causal_conv(wide(x), wide(weight)).to(x.dtype).contiguous()

    def backward(ctx, dy):
        x, weight = map(wide, ctx.saved_tensors)
        dy = wide(as_if_contiguous(dy) if faulty else dy)
        dhistory, dweight = conv_gradients(dy, x, weight, empty_cache(x, weight))
        return dhistory[:, len(weight) :], dweight

    return forward, backward


def scan(decay, inputs):
    """Every h[t] = decay[t] * h[t - 1] + inputs[t] along axis 1, from zero."""
    states = [inputs[:, 0]]
    for a, x in zip(decay.unbind(1)[1:], inputs.unbind(1)[1:], strict=True):
        states.append(a * states[-1] + x)
    return torch.stack(states, 1)


def scan_back(decay, cotangents):
    return scan(decay.roll(-1, 1).flip(1), cotangents.flip(1)).flip(1)


def previous(states):
    return torch.cat([torch.zeros_like(states[:, :1]), states[:, :-1]], 1)


def outer(a, b):
    return a[..., :, None] * b[..., None, :]


def gated_attention(q, k, v, gate):
    sized("B T H K, B T H K, B T H V, B T H K", q, k, v, gate)
    return (q[..., None] * scan(gate.sigmoid()[..., None], outer(k, v))).sum(-2)


def gated_gradients(do, q, k, v, gate, carried):
    """`carried` is the gate that the reverse recurrence loads."""
    states = scan(gate.sigmoid()[..., None], outer(k, v))
    dstates = scan_back(carried.sigmoid()[..., None], outer(q, do))
    dq, dk = (states * do[..., None, :]).sum(-1), (dstates * v[..., None, :]).sum(-1)
    return dq, dk, (dstates * k[..., None]).sum(-2), (dstates * previous(states)).sum(-1) * sigmoid_slope(gate)


@pair(
    "channel-gated-attention/gate-offset",
    gated_attention,
    args=lambda: draw(float32, *[(1, 12, 2, 4)] * 4),
    shapes="B T H K, B T H K, B T H V, B T H K",
    wrong=(1, 2, 3),
    kind="indexing (flash-linear-attention #1115)",
    why="The reverse recurrence loads the first sequence's first head's gate for every head.",
    witness=Witness(),
)
def _(faulty, do, q, k, v, gate):
    return gated_gradients(do, q, k, v, gate, gate[:1, :, :1] if faulty else gate)


def head_gated_attention(q, k, v, gate):
    sized("B T H K, B T H", q, gate)
    return gated_attention(q, k, v, gate[..., None].expand_as(q))


@pair(
    "head-gated-attention/ungated-values",
    head_gated_attention,
    args=lambda: draw(bfloat16, *[(2, 12, 2, 4)] * 3, (2, 12, 2)),
    shapes="B T H K, B T H K, B T H V, B T H",
    wrong=(2,),
    kind="missing factor (flash-linear-attention #6)",
    why="The values' gradient is carried back through time without the decay.",
    witness=Witness(),
)
def _(faulty, do, q, k, v, gate):
    gate = gate[..., None]
    dq, dk, dv, dgate = gated_gradients(do, q, k, v, gate, gate)
    if faulty:
        dv = (outer(q, do).flip(1).cumsum(1).flip(1) * k[..., None]).sum(-2)
    return dq, dk, dv, dgate.sum(-1)


def selective_scan(u, delta, log_rate, bias):
    sized("B T D, B T D, D, D", u, delta, log_rate, bias)
    step = softplus(delta + bias)
    states = scan((-log_rate.exp() * step).exp(), step * u)
    return states, states[:, -1].clone()


@pair(
    "selective-scan/padding-decays",
    selective_scan,
    args=lambda: draw(float32, (2, 32, 4), (2, 32, 4), (4,), (4,)),
    shapes="B T D, B T D, D, D",
    wrong=(0, 1, 2, 3),
    kind="dormant: size (mamba #368)",
    why="Bias and softplus give the padding of a partial chunk a step, so it decays the last state's cotangent.",
    witness=Witness(lambda: draw(float32, (2, 21, 4), (2, 21, 4), (4,), (4,))),
)
def _(faulty, dstates, dlast, u, delta, log_rate, bias):
    rate, step = log_rate.exp(), softplus(delta + bias)
    decay = (-rate * step).exp()
    if faulty:
        dlast = dlast * (-rate * softplus(bias)).exp() ** (-u.shape[1] % CHUNK)
    total = scan_back(decay, torch.cat([dstates[:, :-1], dstates[:, -1:] + dlast[:, None]], 1))
    through_decay = -rate * decay * total * previous(scan(decay, step * u))
    ddelta = (total * u + through_decay) * (delta + bias).sigmoid()
    return total * step, ddelta, (through_decay * step).sum((0, 1)), ddelta.sum((0, 1))
