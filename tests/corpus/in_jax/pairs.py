"""Registering a faulty JAX layer with its twin. A factory is given the name of the fault, or "" for the twin."""

from functools import partial

import jax.numpy as jnp
import numpy as np

from tests.corpus.case import Case

PAIRS = []


def pair(name, *, wrong, why, args, **shared):
    """`args` takes a function that draws a normal array of a shape, and uses NumPy's global generator for the rest."""

    def register(factory):
        PAIRS.append((name, factory, args, {"wrong": wrong, "why": why}, shared))
        return factory

    return register


def normal(dtype, *shape, scale=1.0):
    return jnp.asarray(np.asarray(scale * np.random.standard_normal(shape)).astype(jnp.dtype(dtype)))


def integers(high, *shape):
    return jnp.asarray(np.random.randint(high, size=shape))


def cases(dtype):
    for name, factory, args, fault, shared in PAIRS:
        draw = partial(args, partial(normal, dtype))
        yield Case(name, factory(name.partition("/")[2]), draw, **fault, **shared)
        yield Case(f"{name}/fixed", factory(""), draw, why="The fault is removed.", **shared)


def f32(*arrays):
    return [x.astype(jnp.float32) for x in arrays]
