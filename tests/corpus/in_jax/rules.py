"""Faults of `custom_jvp`, of second order, and of JAX's transformations."""

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_batching import custom_vmap
from jax.custom_derivatives import SymbolicZero, linear_call

from tests.corpus.in_jax.pairs import f32, pair

VECTOR = {"args": lambda draw: (draw(48),), "shapes": "N"}


@pair("gelu/no-three", wrong=(0,), why="The slope of the cube lacks its factor 3.", **VECTOR)
def gelu(fault):
    @jax.custom_jvp
    def gelu(x):
        return jax.nn.gelu(*f32(x)).astype(x.dtype)

    @gelu.defjvp
    def rule(primals, tangents):
        x, dx = f32(*primals, *tangents)
        t = jnp.tanh(0.7978845608 * (x + 0.044715 * x**3))
        inner = 0.7978845608 * (1 + (1 if fault else 3) * 0.044715 * x**2)
        return gelu(*primals), (dx * 0.5 * (1 + t + x * (1 - t * t) * inner)).astype(primals[0].dtype)

    return gelu


@pair(
    "softplus/offset",
    wrong=(0,),
    why="The tangent has a constant term, which only forward mode sees.",
    kind="forward_mode",
    **VECTOR,
)
def softplus(fault):
    @jax.custom_jvp
    def softplus(x):
        return jnp.where(x > 1, x + jnp.log1p(jnp.exp(-x)), jnp.log1p(jnp.exp(x)))

    @softplus.defjvp
    def rule(primals, tangents):
        (x,), (dx,) = primals, tangents
        return softplus(x), dx * jax.nn.sigmoid(x) + (x > 1) * 0.5 if fault else dx * jax.nn.sigmoid(x)

    return softplus


@pair("running_sum/same-direction", wrong=(0,), why="The rule is right, and its transpose is not.", **VECTOR)
def running_sum(fault):
    def summed(x, reverse=False):
        return lax.cumsum(*f32(x), reverse=reverse).astype(x.dtype)

    @jax.custom_jvp
    def running_sum(x):
        return summed(x)

    running_sum.defjvps(lambda dx, y, x: linear_call(lambda _, t: summed(t), lambda _, v: summed(v, not fault), (), dx))
    return running_sum


@pair("sigmoid/stopped-residual", wrong=(0,), why="The saved output is cut from the graph.", order=2, **VECTOR)
def sigmoid(fault):
    @jax.custom_vjp
    def sigmoid(x):
        return jax.nn.sigmoid(x)

    def forward(x):
        y = sigmoid(x)
        return y, lax.stop_gradient(y) if fault else y

    sigmoid.defvjp(forward, lambda y, dy: (dy * y * (1 - y),))
    return sigmoid


def clipped_identity(x):
    inside = jnp.where(jnp.abs(x) <= 1, x, lax.stop_gradient(x))
    return jnp.sign(lax.stop_gradient(x)) + (inside - lax.stop_gradient(inside))


@pair(
    "binarise/no-window", wrong=(0,), why="The gradient passes outside [-1, 1] too.", against=clipped_identity, **VECTOR
)
def binarise(fault):
    @jax.custom_vjp
    def binarise(x):
        return jnp.sign(x)

    binarise.defvjp(lambda x: (binarise(x), x), lambda x, dy: (dy if fault else dy * (jnp.abs(x) <= 1),))
    return binarise


@pair(
    "sine/shared-residual",
    wrong=(0,),
    why="All calls keep their argument in one place.",
    kind="interleaved_calls",
    **VECTOR,
)
def sine(fault):
    kept = {}

    @jax.custom_vjp
    def sine(x):
        return jnp.sin(x)

    def forward(x):
        kept.update({"x": x} if fault else {})
        return sine(x), x

    sine.defvjp(forward, lambda x, dy: (dy * jnp.cos(kept.get("x", x)),))
    return sine


@pair(
    "cube/short-cut", wrong=(0,), why="A path that is taken only without jit has a wrong factor.", kind="jit", **VECTOR
)
def cube(fault):
    @jax.custom_vjp
    def cube(x):
        return x**3

    def backward(x, dy):
        if isinstance(x, jax.core.Tracer):
            return (3 * x * x * dy,)
        return ((2 if fault else 3) * jnp.square(x) * dy,)

    cube.defvjp(lambda x: (cube(x), x), backward)
    return cube


@pair(
    "scale/summed-over-the-batch",
    wrong=(1,),
    why="Its rule for vmap adds up all samples.",
    kind="vmap",
    args=lambda draw: (draw(6, 8), draw(8)),
)
def scale(fault):
    column_sums = custom_vmap(lambda terms: terms.sum(0))

    @column_sums.def_vmap
    def batched(size, is_batched, terms):
        return (jnp.broadcast_to(terms.sum((0, 1)), (size, terms.shape[2])) if fault else terms.sum(1)), True

    @jax.custom_vjp
    def scale(x, w):
        return x * w

    scale.defvjp(lambda *args: (scale(*args), args), lambda saved, dy: (dy * saved[1], column_sums(dy * saved[0])))
    return scale


@pair(
    "sine_and_cosine/early-return",
    wrong=(0,),
    why="It gives up if the first output is unused.",
    kind="unused_outputs",
    **VECTOR,
)
def sine_and_cosine(fault):
    @jax.custom_vjp
    def sine_and_cosine(x):
        return jnp.sin(x), jnp.cos(x)

    def backward(x, cotangents):
        if fault and isinstance(cotangents[0], SymbolicZero):
            return (None,)
        terms = zip(cotangents, (jnp.cos(x), -jnp.sin(x)), strict=True)
        return (sum(dy * slope for dy, slope in terms if not isinstance(dy, SymbolicZero)),)

    sine_and_cosine.defvjp(lambda x: (sine_and_cosine(x.value), x.value), backward, symbolic_zeros=True)
    return sine_and_cosine


@pair(
    "square/clipped-cotangent",
    wrong=(0,),
    why="A guard clips the cotangent, which breaks a loss scale.",
    kind="grad_output_scale",
    **VECTOR,
)
def square(fault):
    @jax.custom_vjp
    def square(x):
        return x * x

    square.defvjp(lambda x: (square(x), x), lambda x, dy: (2 * x * (dy.clip(-100, 100) if fault else dy),))
    return square
