"""Scans, gathers, windows, complex numbers and Pallas kernels."""

from functools import partial

import jax
import jax.numpy as jnp
from jax import lax

from tests.corpus.in_jax.pairs import f32, integers, pair

GATED = {"args": lambda draw: (jax.nn.sigmoid(draw(10, 6)), draw(10, 6)), "shapes": "T D, T D"}


@pair("linear_scan/unshifted-gate", wrong=(0, 1), why="The cotangent decays by this step's gate.", **GATED)
@pair("linear_scan/this-state", wrong=(0,), why="da uses the new state in place of the old.", **GATED)
def linear_scan(fault):
    def states(a, x, reverse=False):
        return lax.scan(lambda h, step: (step[0] * h + step[1],) * 2, jnp.zeros_like(x[0]), (a, x), reverse=reverse)[1]

    @jax.custom_vjp
    def linear_scan(a, x):
        return states(*f32(a, x)).astype(x.dtype)

    def backward(saved, dy):
        a, h = saved
        dh = states(*f32(a if fault == "unshifted-gate" else jnp.roll(a, -1, 0), dy), reverse=True)
        before = h if fault == "this-state" else jnp.pad(h[:-1], ((1, 0), (0, 0)))
        return (dh * before).astype(a.dtype), dh.astype(a.dtype)

    linear_scan.defvjp(lambda a, x: (linear_scan(a, x), (a, linear_scan(a, x))), backward)
    return linear_scan


@pair(
    "embedding/overwrites",
    wrong=(0,),
    why="A repeated row keeps one cotangent.",
    args=lambda draw: (draw(10, 8), integers(10, 16)),
)
def embedding(fault):
    @jax.custom_vjp
    def embedding(table, rows):
        return table[rows]

    def backward(saved, dy):
        table, rows = saved
        at = jnp.zeros(table.shape, jnp.float32).at[rows]
        return (at.set if fault else at.add)(*f32(dy)).astype(table.dtype), None

    embedding.defvjp(lambda *args: (embedding(*args), args), backward)
    return embedding


@pair(
    "convolution/unflipped",
    wrong=(0,),
    why="The kernel is not reversed.",
    args=lambda draw: (draw(2, 3, 12), draw(4, 3, 3)),
)
def convolution(fault):
    slide = partial(lax.conv_general_dilated, window_strides=[1], padding=[(1, 1)])

    @jax.custom_vjp
    def convolution(x, kernel):
        return slide(x, kernel)

    def backward(saved, dy):
        x, kernel = saved
        dx = slide(dy, (kernel if fault else kernel[..., ::-1]).swapaxes(0, 1))
        return dx, slide(x.swapaxes(0, 1), dy.swapaxes(0, 1)).swapaxes(0, 1)

    convolution.defvjp(lambda *args: (convolution(*args), args), backward)
    return convolution


@pair(
    "row_maximum/every-tie",
    wrong=(0,),
    why="Each tied maximum gets the whole cotangent.",
    args=lambda draw: (draw(6, 8).clip(max=0.5),),
)
def row_maximum(fault):
    @jax.custom_vjp
    def row_maximum(x):
        return x.max(-1)

    def backward(x, dy):
        is_top = x == x.max(-1, keepdims=True)
        return ((is_top * dy[:, None] / (1 if fault else is_top.sum(-1, keepdims=True))).astype(x.dtype),)

    row_maximum.defvjp(lambda x: (row_maximum(x), x), backward)
    return row_maximum


@pair(
    "spectral_filter/conjugated",
    wrong=(0, 1),
    why="It conjugates, as a rule for torch would.",
    args=lambda draw: (draw(4, 16), draw(16)),
)
def spectral_filter(fault):
    @jax.custom_vjp
    def multiply(a, b):
        return a * b

    def backward(saved, dy):
        a, b = (each.conj() if fault else each for each in saved)
        return dy * b, (dy * a).sum(0)

    multiply.defvjp(lambda *args: (multiply(*args), args), backward)
    return lambda x, h: jnp.fft.irfft(multiply(*map(jnp.fft.rfft, f32(x, h)))).astype(x.dtype)


@pair(
    "rotary/same-direction", wrong=(0,), why="The cotangent is turned forwards again.", args=lambda draw: (draw(10, 8),)
)
def rotary(fault):
    def turned(x, sign):
        angles = sign * jnp.arange(len(x))[:, None] * 100.0 ** -jnp.linspace(0, 1, x.shape[1] // 2)
        (a, b), cos, sin = jnp.split(x, 2, -1), jnp.cos(angles), jnp.sin(angles)
        return jnp.concatenate([a * cos - b * sin, a * sin + b * cos], -1).astype(x.dtype)

    @jax.custom_vjp
    def rotary(x):
        return turned(x, 1)

    rotary.defvjp(lambda x: (rotary(x), None), lambda _, dy: (turned(dy, 1 if fault else -1),))
    return rotary


@pair(
    "pallas_gate/first-block", wrong=(0,), why="Every block reads the first one of x.", args=lambda draw: (draw(16, 8),)
)
def pallas_gate(fault):
    from jax.experimental import pallas as pl

    def launch(kernel, arrays, places):
        blocks = [pl.BlockSpec((4, arrays[0].shape[1]), place) for place in places]
        like = jax.ShapeDtypeStruct(arrays[0].shape, arrays[0].dtype)
        grid = len(arrays[0]) // 4
        return pl.pallas_call(kernel, like, grid=grid, in_specs=blocks, out_specs=blocks[-1], interpret=True)(*arrays)

    def forward_kernel(x, y):
        y[...] = (x[...] * jnp.tanh(*f32(x[...]))).astype(y.dtype)

    def backward_kernel(x, dy, dx):
        t = jnp.tanh(*f32(x[...]))
        dx[...] = (dy[...] * (t + x[...] * (1 - t * t))).astype(dx.dtype)

    @jax.custom_vjp
    def pallas_gate(x):
        return launch(forward_kernel, [x], [lambda i: (i, 0)])

    def backward(x, dy):
        return (launch(backward_kernel, [x, dy], [lambda i: (0 if fault else i, 0), lambda i: (i, 0)]),)

    pallas_gate.defvjp(lambda x: (pallas_gate(x), x), backward)
    return pallas_gate
