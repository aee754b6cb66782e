"""Each row of the table of primitives gives what JAX gives."""

from functools import partial

import jax
import jax.ad_checkpoint
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from gradproof.checking.layers.jax.arrays import as_tensor
from gradproof.checking.layers.jax.jaxprs import interpreter, reading
from gradproof.checking.layers.jax.jaxprs.primitives import PRIMITIVES
from gradproof.checking.layers.jax.program import QUICKLY

UNARY = """abs acos asin asinh atan atanh bessel_i0e bessel_i1e cbrt ceil cos cosh digamma erf erf_inv erfc exp exp2
expm1 floor is_finite lgamma log log1p logistic neg rsqrt sign sin sinh sqrt square stop_gradient tan tanh"""
BINARY = "add atan2 complex div eq ge gt le lt max min mul ne nextafter pow rem sub"
LAYOUT_ONLY = {"empty", "reshard", "sharding_constraint", "stage"}


def entrywise(x, i):
    u, z, halves = jnp.tanh(x), lax.complex(x, x[::-1]), i / 2
    return [
        *(getattr(lax, name)(u) for name in UNARY.split()),
        *(getattr(lax, name)(u, x[::-1]) for name in BINARY.split()),
        [lax.acosh(x), x**3, x**-2, lax.polygamma(1.0, x * x), lax.clamp(-0.5, x, 0.5), lax.reduce_precision(x, 8, 7)],
        [lax.round(halves), jnp.round(halves), i // 3, i % 3, i & 5, i | 2, i ^ 3, ~i, (3 * x).astype(int)],
        [z.real, z.imag, z.conj(), abs(z), lax.sign(z), z * z, lax.select_n(i % 3, halves, -halves, halves * 0)],
        [jnp.array(x), jax.device_put(x), lax.optimization_barrier(x), jax.ad_checkpoint.checkpoint_name(x, "x")],
        jax.grad(lambda x: (x * x.sum()).sum())(x),
    ]


def shapes(x, i):
    return [
        [x.reshape(6, 4), lax.reshape(x, (24,), (1, 0)), x.T, x[::-1], lax.slice(x, (1, 0), (4, 5), (2, 3)), x[1]],
        [jnp.concatenate([x, x], 1), jnp.stack([x, -x], 1), *jnp.unstack(x), *jnp.split(x, [1, 4], 1)],
        [lax.tile(x, (2, 1)), lax.broadcast_in_dim(x, (4, 2, 6), (0, 2)), lax.broadcasted_iota(int, (2, 3), 1)],
        [lax.pad(x, x[0, 0], [(1, -2, 1), (-1, 2, 2)]), jnp.tril(x)],
    ]


def positions(x, i):
    """The indices repeat, and some are out of range."""
    rows, new = x.at[i], x[0] * i[:, None]
    return [
        [x[i], x[i, i], x[:, i], rows.get(mode="fill"), rows.get(mode="clip"), x[i[:, None], i], x[i, 1:3]],
        [jnp.take_along_axis(x, i[:4, None], 1), jax.vmap(lambda r, k: lax.dynamic_slice(r, [k], [2]))(x, i[:4])],
        [rows.add(new), rows.add(new, mode="clip"), rows.subtract(new), rows.max(new), rows.min(new), rows.mul(new)],
        [x.at[:, i[:3]].set(x[:, :3] + 1), x.at[1:3].set(0), jax.vmap(lambda r, k: r.at[k].add(1))(x, i[:4])],
        [lax.dynamic_slice(x, (i[2], i[0]), (2, 3)), lax.dynamic_update_slice(x, x[:2, :3], (i[2], i[0]))],
        [x.argmax(0), x.argmin(1), (x > 0).argmax(1), x.sort(0), *lax.top_k(x.round(), 3), jnp.lexsort([x[0], i % 2])],
    ]


def reductions(x, i):
    window = ((2, 2), (1, 2), ((1, 0), (0, 1)), (1, 2), (2, 1))
    return [
        [x.sum(0), x.max(), x.min(1), x.prod(), lax.reduce_sum(x, ()), (x > 0).any(0), (x > -1).all(1), i.sum()],
        [run(x, 1, k % 2 == 0) for k, run in enumerate([lax.cumsum, lax.cumprod, lax.cummax, lax.cummin])],
        [lax.cumlogsumexp(x), lax.reduce_window(x, 0.0, lax.add, *window)],
        [lax.reduce_window(x, -np.inf, lax.max, *window), lax.reduce_window(x, np.inf, lax.min, *window)],
        [jax.vmap(partial(across, axis_name="rows"), axis_name="rows")(x) for across in (lax.psum, lax.pmax, lax.pmin)],
    ]


def linear(x, i):
    cube, square = x.reshape(2, 3, 4), x[:, :4]
    definite = square @ square.T + jnp.eye(4)

    def slide(image, kernel):
        return lax.conv_general_dilated(image, kernel, [2], [(2, 1)], [2], [2], ("NWC", "WIO", "NWC"), 2)

    image, kernel = cube, cube.reshape(3, 2, 4)
    return [
        [x @ x.T, jnp.einsum("bij,bkj->bki", cube, cube), lax.dot_general(x, cube, (((), ()), ((0,), (2,))))],
        [slide(image, kernel), *jax.grad(lambda *args: jnp.sin(slide(*args)).sum(), (0, 1))(image, kernel)],
        [jnp.linalg.cholesky(definite), jnp.linalg.cholesky(-definite), jnp.linalg.solve(square, x)],
        [*jnp.linalg.slogdet(square), lax.linalg.triangular_solve(definite, x.T, lower=True, transpose_a=True)],
        [jnp.fft.fft2(x), jnp.fft.ifft(x), jnp.fft.irfft(jnp.fft.rfft(x) * 1j)],
    ]


def control(x, i):
    def halved(row):
        return lax.while_loop(lambda row: abs(row).max() > 0.3, lambda row: row / 2, row)

    return [
        lax.scan(lambda h, row: (h * row + x[0], h.sum()), x[1], x, reverse=True),
        lax.scan(lambda h, row: (h * row, h), x[1], x[:0]),
        [halved(x), jax.vmap(halved)(x), lax.fori_loop(0, i[0], lambda k, y: y * k + x, x)],
        [lax.cond(x[0, 0] > 0, jnp.sin, jnp.cos, x), lax.switch(i[1], [jnp.sin, jnp.cos, jnp.tan], x)],
        [jax.checkpoint(jnp.sin)(x), jax.nn.softplus(x)],
    ]


GROUPS = [entrywise, shapes, positions, reductions, linear, control]
ARGUMENTS = np.random.default_rng(0).normal(size=(4, 6)).astype("float32"), np.array([3, 1, 7, -1, 1, -5], "int32")


@pytest.fixture(scope="module")
def traced():
    return {group: jax.jit(group).trace(*ARGUMENTS) for group in GROUPS}


def test_every_row_is_tried_and_gives_what_jax_does(traced, monkeypatch):
    in_jax, left = interpreter._in_jax, set()
    monkeypatch.setattr(interpreter, "_in_jax", lambda *given: left.add(given[0].primitive.name) or in_jax(*given))
    used = {each.primitive.name for found in traced.values() for each in reading.equations(found.jaxpr.jaxpr)}
    assert PRIMITIVES.keys() - used <= LAYOUT_ONLY
    for group, found in traced.items():
        theirs = jax.tree.leaves(found.lower().compile(QUICKLY)(*ARGUMENTS))
        ours = interpreter.Interpreter().run(found.jaxpr, list(map(as_tensor, ARGUMENTS)))
        for k, (a, b) in enumerate(zip(ours, theirs, strict=True)):
            np.testing.assert_allclose(a, b, 2e-5, 2e-6, err_msg=f"{group.__name__} {k}", strict=True)
    assert left == {"platform_index"}
