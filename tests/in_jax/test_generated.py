"""The JAX spelling of generated code. `benchmarks.fuzz jax` and `benchmarks.check_jax catalogue` go further."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from click.testing import CliRunner

import gradproof as gp
from gradproof.checking.layers.jax.program import QUICKLY
from gradproof.cli import main

MIXED = """
input x[T, H], w[3], p[T]
index y[T] in H
const c = 2
u[t in T, k] = sum(j, where(0 <= t + j - 1 < T, x[t + j - 1, k], 0) * w[j])
h[t, k] = tanh(c * where(t > 1, h[t - 2, k], 0) + where(t > 0, h[t - 1, k], 1) * u[t, k])
output out[t] = h[t, y[t]] + where(0 <= floor(p[t]) < H, x[t, floor(p[t])], 0) + sum(s, where(s <= t, erf(p[s]), 0))
"""


def test_the_printed_module_agrees_with_the_torch_spelling_to_second_order(tmp_path):
    (path := tmp_path / "mixed.grad").write_text(MIXED)
    exec(CliRunner().invoke(main, ["derive", str(path), "--emit", "jax"]).stdout, module := {})
    rng = np.random.default_rng(0)
    arguments = (
        rng.normal(size=(5, 4)),
        rng.normal(size=3),
        np.array([-0.5, 1.5, 2.2, 1e12, 0.3]),
        rng.integers(4, size=5),
    )
    with jax.enable_x64():
        result = gp.check(
            module["apply"], *map(jnp.asarray, arguments), against=path, kwargs={"c": 0.5}, order=2, probes=[]
        )
    assert len(result.findings) == 8


def test_a_surrogate_is_honoured_in_half_precision_and_a_third_derivative_is_refused():
    layer, x = gp.derive("binary_activation").apply_jax, np.array([-2, -0.5, 0.5, 2], jnp.bfloat16)
    gradient = jax.jit(jax.grad(lambda x: layer(x).sum())).lower(x).compile(QUICKLY)(x)
    np.testing.assert_array_equal(gradient, np.array([0, 1, 1, 0], jnp.bfloat16), strict=True)
    with pytest.raises(NotImplementedError, match="no further derivative"):
        jax.eval_shape(jax.grad(jax.grad(jax.grad(layer))), 0.5)
