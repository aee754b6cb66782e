"""Faulty JAX layers that were written after the engine, and scored before it had seen them."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.scipy.special import logsumexp

from tests.corpus.in_jax.pairs import f32, integers, pair


def with_rule(forward, backward):
    """Both compute in float32. `backward` takes the cotangent, the output and the arguments."""

    def wide(tree):
        return jax.tree.map(lambda x: x.astype(jnp.float32) if jnp.issubdtype(x.dtype, jnp.floating) else x, tree)

    @jax.custom_vjp
    def layer(*args):
        return jax.tree.map(lambda y: y.astype(args[0].dtype), forward(*wide(args)))

    def rule(args, dy):
        found = backward(wide(dy), forward(*wide(args)), *wide(args))
        return tuple(g if g is None else g.astype(x.dtype) for g, x in zip(found, args, strict=True))

    layer.defvjp(lambda *args: (layer(*args), args), rule)
    return layer


@pair(
    "cholesky_solve/one-sided",
    wrong=(0,),
    why="The factor occurs twice in A A^T, and gets one share.",
    args=lambda draw: (draw(6, 6, scale=0.5), draw(6, 3)),
)
def cholesky_solve(fault):
    def solve(a, b):
        return jax.scipy.linalg.cho_solve(jax.scipy.linalg.cho_factor(a @ a.T + jnp.eye(len(a))), b)

    def backward(dy, y, a, b):
        db = solve(a, dy)
        return -(db @ y.T + (0 if fault else y @ db.T)) @ a, db

    return with_rule(solve, backward)


@pair(
    "fixed_point/one-step",
    wrong=(0, 1),
    why="The adjoint equation is not solved.",
    args=lambda draw: (draw(8, 8, scale=0.1), draw(8)),
)
def fixed_point(fault):
    def iterate(step, z):
        def moves(state):
            return (abs(state[0] - state[1]).max() > 1e-6 * abs(state[1]).max()) & (state[2] < 200)

        return lax.while_loop(moves, lambda s: (s[1], step(s[1]), s[2] + 1), (z, step(z), 0))[1]

    def backward(dy, z, w, x):
        u = (1 - z * z) * (dy if fault else iterate(lambda u: dy + w.T @ ((1 - z * z) * u), dy))
        return jnp.outer(u, z), u

    return with_rule(lambda w, x: iterate(lambda z: jnp.tanh(w @ z + x), x), backward)


@pair("sparsemax/mean-of-all", wrong=(0,), why="The mean is not over the support.", args=lambda draw: (draw(5, 12),))
def sparsemax(fault):
    def forward(x):
        ordered, k = -jnp.sort(-x), jnp.arange(1, x.shape[-1] + 1)
        sums = ordered.cumsum(-1) - 1
        count = (k * ordered > sums).sum(-1, keepdims=True)
        return jnp.maximum(x - jnp.take_along_axis(sums, count - 1, -1) / count, 0)

    def backward(dy, y, x):
        return ((y > 0) * (dy - jnp.mean(dy, -1, keepdims=True, where=None if fault else y > 0)),)

    return with_rule(forward, backward)


@pair(
    "segment_mean/unweighted",
    wrong=(0,),
    why="It divides by the mean size of a segment.",
    args=lambda draw: (draw(21, 4), integers(5, 21)),
)
def segment_mean(fault):
    def sizes(ids):
        return jnp.maximum(jnp.bincount(ids, length=5), 1)[:, None]

    return with_rule(
        lambda x, ids: jax.ops.segment_sum(x, ids, 5) / sizes(ids),
        lambda dy, y, x, ids: ((dy / (len(x) / 5 if fault else sizes(ids)))[ids], None),
    )


@pair(
    "router/unnormalised",
    wrong=(0,),
    why="The gates are differentiated as if the softmax were over all experts.",
    args=lambda draw: (draw(9, 8),),
)
def router(fault):
    def backward(dy, y, x):
        chosen = lax.top_k(x, 2)[1]
        p = jnp.take_along_axis(jax.nn.softmax(x), chosen, 1) if fault else y
        shares = p * (dy - (p * dy).sum(1, keepdims=True))
        return (jnp.zeros_like(x).at[jnp.arange(len(x))[:, None], chosen].set(shares),)

    return with_rule(lambda x: jax.nn.softmax(lax.top_k(x, 2)[0]), backward)


@pair(
    "chunked_loss/last-chunk",
    wrong=(1,),
    why="The gradient of the weights is overwritten by each chunk.",
    args=lambda draw: (draw(4, 6, 8), draw(8, 10, scale=0.3), integers(10, 4, 6)),
)
def chunked_loss(fault):
    def forward(x, w, labels):
        def chunk(given):
            logits = given[0] @ w
            return (logsumexp(logits, -1) - jnp.take_along_axis(logits, given[1][:, None], 1)[:, 0]).sum()

        return lax.map(chunk, (x, labels)).sum() / labels.size

    def backward(dy, y, x, w, labels):
        def chunk(dw, given):
            d = (jax.nn.softmax(given[0] @ w) - jax.nn.one_hot(given[1], w.shape[1])) * dy / labels.size
            return given[0].T @ d + (0 if fault else dw), d @ w.T

        return *lax.scan(chunk, jnp.zeros_like(w), (x, labels))[::-1], None

    return with_rule(forward, backward)


@pair(
    "soft_cap/cap-twice",
    wrong=(0,),
    why="The slope is that of tanh(x), which differs little for small logits.",
    args=lambda draw: (draw(16, 16, scale=0.5),),
)
def soft_cap(fault):
    @partial(jax.custom_jvp, nondiff_argnums=(1,))
    def capped(x, cap):
        return (cap * jnp.tanh(x.astype(jnp.float32) / cap)).astype(x.dtype)

    @capped.defjvp
    def rule(cap, primals, tangents):
        x, dx = f32(*primals, *tangents)
        return capped(*primals, cap), (dx / jnp.cosh(x if fault else x / cap) ** 2).astype(primals[0].dtype)

    return lambda x: capped(x, 3.0)


@pair(
    "average_pool/border",
    wrong=(0,),
    why="Windows at the border are taken to be full.",
    args=lambda draw: (draw(24, 24),),
)
def average_pool(fault):
    def sums(x):
        return lax.reduce_window(x, 0.0, lax.add, (3, 3), (1, 1), "SAME")

    return with_rule(
        lambda x: sums(x) / sums(jnp.ones_like(x)),
        lambda dy, y, x: (sums(dy / (9 if fault else sums(jnp.ones_like(x)))),),
    )


@pair(
    "eigenvalues/rows",
    wrong=(0,),
    why="The eigenvectors are read as rows.",
    args=lambda draw: (draw(5, 5),),
)
def eigenvalues(fault):
    def backward(dy, y, x):
        vectors = jnp.linalg.eigh(x + x.T)[1]
        vectors = vectors.T if fault else vectors
        return (2 * (vectors * dy) @ vectors.T,)

    return with_rule(lambda x: jnp.linalg.eigvalsh(x + x.T), backward)


@pair(
    "interpolate/weights-swapped",
    wrong=(0,),
    why="Each neighbour gets the other's share.",
    args=lambda draw: (draw(12), 5.5 + 5 * jnp.tanh(draw(20))),
)
def interpolate(fault):
    def backward(dy, y, table, at):
        k, t = jnp.floor(at).astype(int), at - jnp.floor(at)
        share = 1 - t if fault else t
        spread = jnp.zeros_like(table).at[k].add(dy * (1 - share)).at[k + 1].add(dy * share)
        return spread, dy * (table[k + 1] - table[k])

    return with_rule(lambda table, at: jax.scipy.ndimage.map_coordinates(table, [at], 1), backward)


@pair(
    "reparametrise/key-split",
    wrong=(1,),
    why="The backward pass draws its noise again, from another key.",
    args=lambda draw: (draw(6, 5), draw(6, 5, scale=0.3), jax.random.key(np.random.randint(99))),
)
def reparametrise(fault):
    def noise(key, like):
        return jax.random.normal(key, like.shape, jnp.float32)

    return with_rule(
        lambda mean, log, key: mean + jnp.exp(log) * noise(jax.random.split(key)[1], mean),
        lambda dy, y, mean, log, key: (
            dy,
            dy * jnp.exp(log) * noise(jax.random.split(key)[0 if fault else 1], mean),
            None,
        ),
    )


@pair(
    "batch_statistics/variance-ignored",
    wrong=(0,),
    why="The cotangent of the variance, in a dictionary of outputs, is dropped.",
    args=lambda draw: (draw(64, 16),),
)
def batch_statistics(fault):
    def backward(dy, y, x):
        spread = 0 if fault else 2 * y["centred"] * dy["variance"] / len(x)
        return (dy["centred"] - dy["centred"].mean(0) + spread,)

    return with_rule(lambda x: {"centred": x - x.mean(0), "variance": x.var(0)}, backward)


@pair(
    "huber/other-branch",
    wrong=(0,),
    why="The rule's cond has its threshold at delta squared.",
    args=lambda draw: (draw(64, scale=1.5),),
)
def huber(fault):
    def backward(dy, y, x):
        slope = jax.vmap(lambda r: lax.cond(abs(r) < (2.25 if fault else 1.5), lambda: r, lambda: 1.5 * jnp.sign(r)))
        return (dy * slope(x) / len(x),)

    def each(r):
        return lax.cond(abs(r) < 1.5, lambda: r * r / 2, lambda: 1.5 * (abs(r) - 0.75))

    return with_rule(lambda x: lax.map(each, x).mean(), backward)


@pair(
    "reversible/stale-input",
    wrong=(0, 1, 2),
    why="The first half is differentiated at the output, not at the input rebuilt from it.",
    args=lambda draw: (draw(4, 8), draw(4, 8), draw(8, 8, scale=0.3)),
)
def reversible(fault):
    def block(x, w):
        return jnp.tanh(x @ w)

    def forward(a, b, w):
        a = a + block(b, w)
        return a, b + block(a, w)

    def backward(dy, y, _a, _b, w):
        second, pull = jax.vjp(block, y[0], w)
        da, dw = pull(dy[1])
        db, more = jax.vjp(block, y[1] if fault else y[1] - second, w)[1](dy[0] + da)
        return dy[0] + da, dy[1] + db, dw + more

    return with_rule(forward, backward)


@pair(
    "temperature/frozen",
    wrong=(1,),
    why="The tangent of a scalar beside a large array is left out.",
    args=lambda draw: (draw(32, 32), jnp.exp(draw(scale=0.2))),
)
def temperature(fault):
    @jax.custom_jvp
    def layer(x, t):
        return jax.nn.log_softmax(jnp.divide(*f32(x, t))).astype(x.dtype)

    @layer.defjvp
    def rule(primals, tangents):
        x, t, dx, dt = f32(*primals, *tangents)
        dz = dx / t - (0 if fault else x * dt / t**2)
        return layer(*primals), (dz - (jax.nn.softmax(x / t) * dz).sum(-1, keepdims=True)).astype(primals[0].dtype)

    return jax.jit(layer)


@pair(
    "unit_norm/small-projection",
    wrong=(0,),
    why="The projection is divided by the width, which changes long rows by a few percent.",
    args=lambda draw: (draw(8, 256),),
)
def unit_norm(fault):
    def backward(dy, y, x):
        along = (jnp.mean if fault else jnp.sum)(dy * y, -1, keepdims=True)
        return ((dy - y * along) / jnp.linalg.norm(x, axis=-1, keepdims=True),)

    return with_rule(lambda x: x / jnp.linalg.norm(x, axis=-1, keepdims=True), backward)
