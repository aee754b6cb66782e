"""Ordinary layers with a fault planted in part of the first gradient, and no reference.

Model-written and model-labelled.
"""

import itertools

import torch
import torch.nn.functional as F
from torch import randn

from tests.corpus.case import Case
from tests.corpus.forms import in_form, spoiled

ENTRY = "entry zeroed"
# Each gives the entries and their factor, for a gradient of this shape.
FAULTS = {
    "none": lambda shape: (..., 1),
    ENTRY: lambda shape: ((shape[0] // 3, 5), 0),
    "row zeroed": lambda shape: (shape[0] // 2, 0),
    "row doubled": lambda shape: (1, 2),
    "last column negated": lambda shape: ((..., -1), -1),
    "tenth zeroed": lambda shape: (torch.arange(shape.numel()).view(shape) % 10 == 3, 0),
}
# Each is a layer, and its arguments at size n.
LAYERS = {
    "layer norm": (lambda x, w: F.layer_norm(x, w.shape) * w, lambda n: (randn(n, n), randn(n))),
    "softmax": (lambda x: x.softmax(-1), lambda n: (randn(n, n),)),
    "attention": (lambda q, k, v: (q @ k.T / len(k) ** 0.5).softmax(-1) @ v, lambda n: tuple(randn(3, n, n))),
    "cross-entropy": (F.cross_entropy, lambda n: (randn(n, n), torch.randint(n, (n,)))),
    "linear": (F.linear, lambda n: (randn(n, n), randn(n, n) / n**0.5)),
}
OTHER_LAYERS = {
    "rms norm": (lambda x, w: F.rms_norm(x, w.shape, w, 1e-6), lambda n: (randn(n, n), randn(n))),
    "batch norm": (lambda x, w: F.batch_norm(x, None, None, training=True) * w, lambda n: (randn(n, n), randn(n))),
    "swiglu": (lambda a, b: F.silu(a) * b, lambda n: (randn(n, n), randn(n, n))),
    "gelu block": (lambda x, w: F.gelu(x @ w) @ w.T, lambda n: (randn(n, n), randn(n, n) / n**0.5)),
    "relu block": (lambda x, w: (x @ w).relu() @ w.T, lambda n: (randn(n, n), randn(n, n) / n**0.5)),
    "convolution": (lambda x, w: F.conv2d(x[None, None], w, padding=1), lambda n: (randn(n, n), randn(2, 1, 3, 3))),
    "log-sum-exp": (lambda x: x.logsumexp(-1), lambda n: (randn(n, n),)),
    "prefix sum": (lambda x: x.tanh().cumsum(-1), lambda n: (randn(n, n),)),
    "squared error": (F.mse_loss, lambda n: (randn(n, n), randn(n, n))),
    "cosine": (F.cosine_similarity, lambda n: (randn(n, n), randn(n, n))),
}


def cases(layers, size, form, dtype):
    for (name, (plain, draw)), (fault, plant) in itertools.product(layers.items(), FAULTS.items()):

        def args(draw=draw):
            return tuple(x.to(dtype, copy=True).requires_grad_() if x.is_floating_point() else x for x in draw(size))

        layer = in_form(spoiled(plain, *plant(draw(size)[0].shape)), form, dtype)
        yield Case(f"{name}/{fault}", layer, args, () if fault == "none" else (0,), kind=fault)
