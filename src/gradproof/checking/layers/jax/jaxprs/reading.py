"""What a jaxpr says without being run."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Literal, Primitive, jaxprs_in_params, primitives

from gradproof.checking.layers.jax.arrays import is_inexact

RULES = ("custom_jvp_call", "custom_vjp_call")
RANDOM = ("random_", "rng_", "threefry")
STOCK = {
    each.name
    for module in (jax.lax, jax.lax.linalg, primitives)
    for each in vars(module).values()
    if isinstance(each, Primitive)
}
"""The primitives whose rules are all JAX's own."""


def equations(jaxpr: Any) -> Iterator[Any]:
    """At any depth."""
    for equation in jaxpr.eqns:
        yield equation
        for inner in jaxprs_in_params(equation.params):
            yield from equations(inner)


def draws(jaxpr: Any) -> bool:
    return any(each.primitive.name.startswith(RANDOM) for each in equations(jaxpr))


def mutates(jaxpr: Any) -> bool:
    """Whether it uses a `jax.Ref`, outside a kernel. Values then travel by other ways than results."""
    return any(
        any(isinstance(name.aval, jax.ref.AbstractRef) for name in each.invars)
        or (each.primitive.name != "pallas_call" and any(map(mutates, jaxprs_in_params(each.params))))
        for each in jaxpr.eqns
    )


def counts(test: Any) -> bool:
    """Whether the test of a loop compares only integers."""
    compared = [name.aval.dtype for each in test.eqns for name in each.invars]
    return bool(compared) and all(jnp.issubdtype(dtype, jnp.integer) for dtype in compared)


def iterates(jaxpr: Any) -> bool:
    """Whether values decide how often a loop runs."""
    return any(each.primitive.name == "while" and not counts(each.params["cond_jaxpr"]) for each in equations(jaxpr))


def batches_itself(jaxpr: Any) -> bool:
    """Whether it has a primitive whose rule for `vmap` is the user's, or runs the user's kernel or callback."""
    names = {each.primitive.name for each in equations(jaxpr)}
    return any(name not in STOCK and not name.startswith(RANDOM) for name in names)


def own_rules(jaxpr: Any) -> list[Any]:
    """The calls of functions with a derivative rule, less those of JAX itself, such as `jax.nn.relu`."""
    found = [each for each in equations(jaxpr) if each.primitive.name in RULES]
    places = [each.params["call_jaxpr"].jaxpr.debug_info.func_filename or "" for each in found]
    return [each for each, place in zip(found, places, strict=True) if Path(jax.__path__[0]) not in Path(place).parents]


def tracked(jaxpr: Any, inputs: Sequence[bool]) -> list[bool]:
    """For each output, whether these inputs reach it other than through `stop_gradient`."""
    reached = {variable for variable, is_tracked in zip(jaxpr.invars, inputs, strict=True) if is_tracked}

    def among(variables: Sequence[Any]) -> list[bool]:
        return [not isinstance(each, Literal) and each in reached for each in variables]

    for equation in jaxpr.eqns:
        name, operands = equation.primitive.name, among(equation.invars)
        passes = [any(operands) and name != "stop_gradient"] * len(equation.outvars)
        if name == "jit":
            passes = tracked(equation.params["jaxpr"].jaxpr, operands)
        reached.update(y for y, on in zip(equation.outvars, passes, strict=True) if on and is_inexact(y.aval.dtype))
    return among(jaxpr.outvars)
