"""Norms, activations, losses and attention, as `custom_vjp`."""

from functools import partial

import jax
import jax.numpy as jnp
from jax import lax

from tests.corpus.in_jax.pairs import f32, integers, pair

NORM = {"args": lambda draw: (draw(8, 32), draw(32)), "shapes": "N H, H"}


@pair("layer_norm/no-mean", wrong=(0,), why="The mean of the cotangent is not taken out.", **NORM)
@pair("layer_norm/averaged-weight", wrong=(1,), why="dw is a mean over the rows.", **NORM)
@pair("layer_norm/unbiased-when-training", wrong=(0, 1), why="The rule's forward pass divides by H - 1.", **NORM)
def layer_norm(fault):
    def normalised(x, ddof=0):
        scale = lax.rsqrt(x.var(-1, keepdims=True, ddof=ddof) + 1e-5)
        return (x - x.mean(-1, keepdims=True)) * scale, scale

    @jax.custom_vjp
    def layer_norm(x, w):
        return (normalised(*f32(x))[0] * w).astype(x.dtype)

    def forward(x, w):
        unit, scale = normalised(*f32(x), ddof=int(fault == "unbiased-when-training"))
        return (unit * w).astype(x.dtype), (unit, scale, w)

    def backward(saved, dy):
        unit, scale, w = saved
        g = f32(dy)[0] * w
        centred = g if fault == "no-mean" else g - g.mean(-1, keepdims=True)
        dx = scale * (centred - unit * (g * unit).mean(-1, keepdims=True))
        dw = (dy * unit).mean(0) if fault == "averaged-weight" else (dy * unit).sum(0)
        return dx.astype(dy.dtype), dw.astype(w.dtype)

    layer_norm.defvjp(forward, backward)
    return layer_norm


@pair("rms_norm/weight-left-out", wrong=(0,), why="The projection uses dy in place of dy * w.", **NORM)
def rms_norm(fault):
    """All in the arguments' own dtype."""

    def forward(x, w):
        scale = lax.rsqrt((x * x).mean(-1, keepdims=True) + 1e-6)
        return x * scale * w, (x * scale, scale, w)

    def backward(saved, dy):
        unit, scale, w = saved
        along = ((dy if fault else dy * w) * unit).mean(-1, keepdims=True)
        return scale * (dy * w - unit * along), (dy * unit).sum(0)

    rms_norm = jax.custom_vjp(lambda x, w: forward(x, w)[0])
    rms_norm.defvjp(forward, backward)
    return jax.jit(rms_norm)


@pair("softmax/other-axis", wrong=(0,), why="The sum runs down the columns.", args=lambda draw: (draw(16, 16),))
def softmax(fault):
    @jax.custom_vjp
    def softmax(x):
        return jax.nn.softmax(x)

    def backward(y, dy):
        return (y * (dy - (y * dy).sum(0 if fault else -1, keepdims=True)),)

    softmax.defvjp(lambda x: (softmax(x),) * 2, backward)
    return softmax


@pair(
    "swiglu/no-second-term",
    wrong=(0,),
    why="The slope of SiLU is taken as the sigmoid.",
    args=lambda draw: (draw(8, 24), draw(8, 24)),
)
def swiglu(fault):
    @jax.custom_vjp
    def swiglu(a, b):
        return jax.nn.silu(a) * b

    def backward(saved, dy):
        a, b, g = f32(*saved, dy)
        gate = jax.nn.sigmoid(a)
        slope = gate if fault else gate * (1 + a * (1 - gate))
        return (g * b * slope).astype(dy.dtype), (g * a * gate).astype(dy.dtype)

    swiglu.defvjp(lambda a, b: (swiglu(a, b), (a, b)), backward)
    return swiglu


def labelled(draw):
    return draw(12, 20), integers(20, 12).at[::4].set(-1)


@pair("cross_entropy/counts-ignored", wrong=(0,), why="It divides by all rows, ignored ones too.", args=labelled)
@pair("cross_entropy/no-cotangent", wrong=(0,), why="The cotangent of the loss is taken as 1.", args=labelled)
def cross_entropy(fault):
    @jax.custom_vjp
    def cross_entropy(logits, labels):
        picked = jnp.take_along_axis(jax.nn.log_softmax(*f32(logits)), labels.clip(0)[:, None], 1)[:, 0]
        return -jnp.where(labels >= 0, picked, 0).sum() / (labels >= 0).sum()

    def backward(saved, dy):
        logits, labels = saved
        count = len(labels) if fault == "counts-ignored" else (labels >= 0).sum()
        rows = (jax.nn.softmax(*f32(logits)) - jax.nn.one_hot(labels, logits.shape[1])) * (labels >= 0)[:, None]
        return (rows / count * (1 if fault == "no-cotangent" else dy)).astype(logits.dtype), None

    cross_entropy.defvjp(lambda *args: (cross_entropy(*args), args), backward)
    return cross_entropy


HEADS = {"args": lambda draw: (draw(2, 12, 8), draw(2, 12, 8), draw(2, 12, 8))}


@pair("attention/unscaled-keys", wrong=(1,), why="dk lacks the scale of the scores.", **HEADS)
@pair("attention/no-log-sum-exp", wrong=(0, 1), why="The cotangent of the second output is dropped.", **HEADS)
def attention(fault):
    product = partial(jnp.einsum, preferred_element_type=jnp.float32)

    def scores(q, k):
        raw = product("hie,hje->hij", q, k) / q.shape[-1] ** 0.5
        return jnp.where(jnp.tri(q.shape[1], dtype=bool), raw, -jnp.inf)

    @jax.custom_vjp
    def attention(q, k, v):
        lse = jax.nn.logsumexp(scores(q, k), -1)
        return product("hij,hje->hie", jnp.exp(scores(q, k) - lse[..., None]), v).astype(q.dtype), lse

    def forward(q, k, v):
        o, lse = attention(q, k, v)
        return (o, lse), (q, k, v, o, lse)

    def backward(saved, cotangents):
        (q, k, v, o, lse), (do, dlse) = saved, cotangents
        p, scale = jnp.exp(scores(q, k) - lse[..., None]), q.shape[-1] ** -0.5
        delta = product("hie,hie->hi", o, do) - (0 if fault == "no-log-sum-exp" else dlse)
        ds = p * (product("hie,hje->hij", do, v) - delta[..., None])
        dq, dk = product("hij,hje->hie", ds, k) * scale, product("hij,hie->hje", ds, q)
        dk = dk if fault == "unscaled-keys" else dk * scale
        return tuple(g.astype(q.dtype) for g in (dq, dk, product("hij,hie->hje", p, do)))

    attention.defvjp(forward, backward)
    return attention


def with_parameters(draw):
    return {"w": draw(16, 16, scale=0.25), "b": draw(16)}, draw(8, 16)


@pair("dense/transposed", wrong=(0,), why="dw is transposed, which a square weight hides.", args=with_parameters)
def dense(fault):
    @jax.custom_vjp
    def dense(params, x):
        return jax.nn.relu(x @ params["w"] + params["b"])

    def forward(params, x):
        y = dense(params, x)
        return y, (params["w"], x, y > 0)

    def backward(saved, dy):
        w, x, is_open = saved
        g = jnp.where(is_open, dy, 0)
        return {"w": g.T @ x if fault else x.T @ g, "b": g.sum(0)}, g @ w.T

    dense.defvjp(forward, backward)
    return dense


@pair(
    "dropout/other-key",
    wrong=(0,),
    why="The backward pass draws its mask anew.",
    args=lambda draw: (draw(8, 16), jax.random.key(1), 0.25),
)
def dropout(fault):
    @partial(jax.custom_vjp, nondiff_argnums=(2,))
    def dropout(x, key, rate):
        return jnp.where(jax.random.bernoulli(key, 1 - rate, x.shape), x / (1 - rate), 0)

    def backward(rate, key, dy):
        return dropout(dy, jax.random.fold_in(key, 1) if fault else key, rate), None

    dropout.defvjp(lambda x, key, rate: (dropout(x, key, rate), key), backward)
    return dropout
