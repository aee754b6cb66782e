"""What `check` and `explore` take of JAX, and what they say."""

from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from jax import lax

import gradproof as gp
from gradproof.checking.explore import compiling
from gradproof.checking.layers.jax.program import Program

X = np.linspace(-2, 2, 12, dtype="float32").reshape(3, 4)
check = partial(gp.check, probes=[])


def with_rule(function, backward):
    """`backward` takes the cotangent and then the arguments."""
    layer = jax.custom_vjp(function)
    layer.defvjp(lambda *args: (function(*args), args), lambda args, dy: backward(dy, *args))
    return layer


def sine(factor=1):
    return with_rule(lambda x: jnp.sin(x), lambda dy, x: (factor * dy * jnp.cos(x),))


@jax.tree_util.register_dataclass
@dataclass
class Affine:
    weight: jax.Array
    bias: jax.Array


class Batch(NamedTuple):
    rows: jax.Array
    mask: jax.Array


def affine(model, batch, *, gain):
    return {"y": jnp.where(batch.mask, sine(2)(batch.rows) * model.weight + model.bias, 0) * gain}


def test_gradients_are_named_by_their_paths_in_pytrees():
    model, batch = Affine(jnp.asarray(X[0]), jnp.asarray(X[1])), Batch(jnp.asarray(X), jnp.asarray(X > -1))
    with pytest.raises(gp.GradientError, match=r"d\(batch.rows\) is 2x too large"):
        check(affine, model, batch, kwargs={"gain": 3.0})
    assert list(check(affine, model, batch, kwargs={"gain": 3.0}, wrt="model").findings) == [
        "model.weight",
        "model.bias",
    ]
    assert list(check(affine, model, batch, kwargs={"gain": 3.0}, wrt=model.bias).findings) == ["model.bias"]


def test_numpy_arrays_and_numbers_are_taken_as_jax_takes_them():
    assert check(lambda x: jnp.sin(x), X.astype("float64")).dtype == "float32"
    assert check(sine(), 0.5).passed


def test_a_torch_layer_is_still_one():
    assert check(lambda x: torch.sin(x), X).passed


@pytest.mark.parametrize("x64", [False, True])
def test_a_callback_is_judged_in_float64_and_the_setting_is_put_back(x64):
    def hidden(x):
        return jax.pure_callback(np.sin, jax.ShapeDtypeStruct(x.shape, x.dtype), x)

    with jax.enable_x64(x64):
        result = check(with_rule(hidden, lambda dy, x: (dy * jnp.cos(x),)), jnp.asarray(X))
        assert result.truth == "finite differences in float64"
        assert jax.config.jax_enable_x64 == x64


def test_complex_gradients_follow_jax():
    z = jnp.asarray(X + 1j * X[::-1])
    assert check(sine(), z).passed
    with pytest.raises(gp.GradientError):
        check(with_rule(lambda x: jnp.sin(x), lambda dy, x: (dy * jnp.cos(x).conj(),)), z)


def test_a_reference_draws_the_same_random_numbers():
    def noisy(x, key):
        return x * jax.random.normal(key, x.shape, x.dtype)

    assert check(noisy, jnp.asarray(X), jax.random.PRNGKey(0), against=noisy).passed


@pytest.mark.reads_failures
def test_a_missing_term_is_named_with_and_without_a_formula():
    layer = with_rule(lambda x: x * jax.nn.sigmoid(x), lambda dy, x: (dy * jax.nn.sigmoid(x),))
    for against in ("silu", None):
        with pytest.raises(gp.GradientError, match="dx lacks the term"):
            check(layer, jnp.asarray(X), against=against)


def test_forward_mode_is_judged_where_there_is_one():
    assert check(sine(), X, jvp=True).not_checked == {"forward mode": "a custom_vjp has no forward mode"}
    assert "x (jvp)" in check(jnp.tanh, X, jvp=True, order=2, against=jnp.tanh).findings


def test_an_output_under_stop_gradient_is_constant_unless_the_reference_differs():
    def layer(x):
        return jnp.sin(x), lax.stop_gradient(x.sum())

    assert "the gradient of output 1" in check(layer, X).not_checked
    with pytest.raises(gp.GradientError):
        check(layer, X, against=lambda x: (jnp.sin(x), x.sum()))


def test_a_function_that_needs_values_runs_eagerly():
    result = gp.check(lambda x: sine()(x) if x[0, 0] < 0 else x, X, probes=["jit"])
    assert "TracerBoolConversionError" in result.not_checked["jit"]
    assert check(lambda x, mask: x[mask], X[0], X[0] < -1.5).truth == "a float64 replay"


def test_a_rule_that_closes_over_an_argument_fails_under_jit():
    def layer(x, signs):
        return jax.jit(with_rule(lambda x: x * signs, lambda dy, x: (dy * signs,)))(x)

    with pytest.raises(gp.GradientError, match="raises"):
        gp.check(jax.jit(layer), X, np.array([1, -1, 1, 1]), probes=["jit"])


def test_a_gradient_of_another_shape_fails():
    with pytest.raises(gp.GradientError, match="the backward pass raises"):
        check(with_rule(lambda x: 2 * x, lambda dy, x: (2 * dy.T,)), X)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: check(sine(), torch.ones(3)), "must be JAX or NumPy arrays"),
        (lambda: jax.jit(lambda x: check(sine(), x))(X), "call it outside jit"),
        (lambda: check(lambda x: lax.while_loop(lambda y: y < 3, lambda y: y * 2, x), 0.5), "Reverse-mode"),
        (lambda: gp.trace(sine(), X), "reads only PyTorch"),
        (lambda: gp.prove(sine(), X, max_examples=2, probes=[]), "reads only PyTorch"),
    ],
)
def test_what_cannot_be_checked_says_why(call, message):
    with pytest.raises(gp.UsageError, match=message):
        call()


def test_explore_finds_a_size_and_prints_a_call_that_fails_again():
    layer = with_rule(lambda x: 2 * x, lambda dy, x: ((2 * dy).at[4:].set(0),))
    with pytest.raises(gp.GradientError, match="N=5") as raised:
        gp.explore(layer, shapes="N", sizes={"N": range(1, 9)}, dtypes=[jnp.bfloat16], probes=[])
    (call,) = [note.removeprefix("reproduce: ") for note in raised.value.result.notes if "reproduce" in note]
    with pytest.raises(gp.GradientError, match="bfloat16"):
        eval(call)


def test_explore_compiles_a_bounded_number_of_shapes(monkeypatch):
    shapes, compile = set(), Program._compiled.func
    monkeypatch.setattr(compiling, "MOST_SHAPES", 3)
    monkeypatch.setattr(Program._compiled, "func", lambda self: shapes.add(self.like[0].shape) or compile(self))
    result = gp.explore(lambda x: x * x, inputs=lambda N: jnp.asarray(np.random.randn(N)), probes=[], max_examples=20)
    assert result.draws == {"passed": 20}
    assert "further shapes" in result.not_checked
    assert len(shapes) <= 3 + 2  # Finding what the layer takes comes first.
