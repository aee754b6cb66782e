"""JAX code as libraries write it: weak types, state, named axes, and arguments that get no gradient."""

import itertools
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import gradproof as gp
from tests.in_jax.test_calls import X, check, sine


def test_a_weakly_typed_argument_widens_nothing():
    assert check(lambda x, gain: lax.add(x * gain, x), jnp.asarray(X, "bfloat16"), jnp.asarray(0.5)).passed


def test_an_argument_that_the_rule_declares_constant_is_not_judged():
    layer = jax.custom_vjp(lambda gain, x: gain * x, nondiff_argnums=(0,))
    layer.defvjp(lambda gain, x: (gain * x, None), lambda gain, _, dy: (gain * dy,))
    assert list(check(layer, jnp.asarray(3.0), jnp.asarray(X)).findings) == ["x"]


@dataclass
class Unregistered:
    weight: jax.Array


def test_what_jax_would_differentiate_or_cannot_see_is_listed():
    x = jnp.asarray(X)
    listed = check(lambda x, gain, held: x * gain * held.weight, x, 2.0, Unregistered(x)).not_checked
    assert [("Python number" in why, "register that class" in why) for why in listed.values()] == [(1, 0), (0, 1)]
    with pytest.raises(gp.UsageError, match="register that class"):
        check(lambda x: (x, Unregistered(sine(2)(x))), x)


@pytest.mark.parametrize("factor", [1, 2])
def test_a_value_that_travels_through_a_ref_is_followed(factor):
    def layer(x):
        held = jax.new_ref(jnp.zeros_like(x))
        held[...] = sine(factor)(x)
        return x * x, held[...]

    if factor == 1:
        assert not check(layer, X).not_checked
    else:
        with pytest.raises(gp.GradientError):
            check(layer, X)


def test_a_collective_over_a_named_axis_is_replayed():
    layer = jax.vmap(lambda row: row * lax.psum(jnp.sin(row), "rows"), axis_name="rows")
    assert check(layer, X).truth == "a float64 replay"


def test_a_tangent_rule_that_is_not_linear_fails():
    layer = jax.custom_jvp(lambda x: jnp.sin(x))
    layer.defjvp(lambda primals, tangents: (jnp.sin(*primals), jnp.cos(*tangents)))
    with pytest.raises(gp.GradientError, match="applies cos to a tangent"):
        check(layer, X)


def test_a_function_that_changes_from_call_to_call_is_inconclusive():
    calls = itertools.count(1)
    with pytest.raises(gp.Inconclusive):
        gp.check(lambda x: jnp.sin(x) + next(calls), X, probes=["value_under_vjp"])


@jax.tree_util.register_dataclass
@dataclass
class Tracking:
    mean: jax.Array

    def __call__(self, x):
        self.mean = x.mean(0)
        return x - self.mean


def test_a_model_that_updates_its_state_is_as_it_was():
    model = Tracking(jnp.zeros(4))
    assert check(model, jnp.asarray(X)).passed
    np.testing.assert_array_equal(model.mean, 0)


@pytest.mark.parametrize("setting", [jax.disable_jit, lambda: jax.transfer_guard("disallow")])
def test_debugging_settings_change_no_verdict(setting):
    x = jnp.asarray(X)
    with setting():
        assert check(sine(), x).truth == "a float64 replay"
