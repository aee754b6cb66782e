"""Ordinary JAX layers with one of the faults of `tests.corpus.planted` in the first gradient."""

import itertools
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import torch

from tests.corpus.case import Case
from tests.corpus.in_jax.pairs import integers, normal
from tests.corpus.planted import FAULTS


def cross_entropy(logits, labels):
    return -jnp.take_along_axis(jax.nn.log_softmax(logits), labels[:, None], 1).mean()


# Each is a layer, and its arguments at size n.
LAYERS = {
    "layer norm": (lambda x, w: jax.nn.standardize(x) * w, lambda draw, n: (draw(n, n), draw(n))),
    "softmax": (jax.nn.softmax, lambda draw, n: (draw(n, n),)),
    "attention": (
        lambda q, k, v: jax.nn.softmax(q @ k.T / len(k) ** 0.5) @ v,
        lambda draw, n: (draw(n, n), draw(n, n), draw(n, n)),
    ),
    "cross-entropy": (cross_entropy, lambda draw, n: (draw(n, n), integers(n, n))),
    "linear": (jnp.matmul, lambda draw, n: (draw(n, n), draw(n, n, scale=n**-0.5))),
}


def spoiled(plain, factors):
    @jax.custom_vjp
    def same(x):
        return x

    same.defvjp(lambda x: (x, None), lambda _, dy: (dy * factors.astype(dy.dtype),))
    return lambda x, *others: plain(same(x), *others)


def cases(size, dtype, layers=LAYERS, faults=FAULTS):
    for name, fault in itertools.product(layers, faults):
        (plain, args), (entries, factor) = LAYERS[name], FAULTS[fault](torch.Size([size, size]))
        factors = np.ones((size, size))
        factors[entries] = factor
        draw = partial(args, partial(normal, dtype), size)
        yield Case(f"{name}/{fault}", spoiled(plain, factors), draw, () if fault == "none" else (0,), kind=fault)
