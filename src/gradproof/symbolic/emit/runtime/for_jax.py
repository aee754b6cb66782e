"""The helpers of generated JAX code."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp

from .shapes import _require_range

Array = jax.Array


def _is_float(array: Any) -> bool:
    return bool(jnp.issubdtype(array.dtype, jnp.floating))


def _dtype(*values: Any) -> Any:
    """That of the results. Scalars count only among themselves, and Python's numbers not at all."""
    floats: list[Any] = [array for array in map(jnp.asarray, values) if _is_float(array)]
    counted: list[Any] = [array for array in floats if array.ndim] or floats or [float]
    return jnp.result_type(*counted)


def _floats(**given: Any) -> list[Any]:
    """The arguments in one dtype. Half precision is widened to float32 until the end."""
    for name, value in given.items():
        if jnp.iscomplexobj(value):
            raise TypeError(f"{name} must hold reals, not {jnp.result_type(value)}")
    dtype = jnp.promote_types(_dtype(*given.values()), jnp.float32)
    return [jnp.asarray(value, dtype) for value in given.values()]


def _integer(value: Any) -> Any:
    """JAX's widest, which has 32 bits unless 64 are enabled."""
    return jnp.asarray(value, int)


def _integers(name: str, value: Any) -> Any:
    if not jnp.issubdtype(dtype := jnp.result_type(value), jnp.integer):
        raise TypeError(f"{name} must hold integers, not {dtype}")
    return _integer(value)


def _require_range_if_known(name: str, values: Any, *limits: int) -> None:
    """Under jit and vmap, no branch may depend on values."""
    if not isinstance(values + 0, jax.core.Tracer):
        _require_range(name, values, *limits)


def _maker(dtype: Any) -> Any:
    return getattr(jnp, dtype.name)


def _with_rule(function: Any, backward: Any) -> Any:
    """`backward` takes the cotangents and then the arguments, and gives each position's gradient in a dictionary."""

    def rule(arguments: Any, cotangents: Any) -> Any:
        found = backward(*jax.tree.leaves(cotangents), *arguments)
        return tuple(found[n].astype(x.dtype) if n in found and _is_float(x) else None for n, x in enumerate(arguments))

    layer = jax.custom_vjp(lambda *arguments: function(*arguments))
    layer.defvjp(lambda *arguments: (layer(*arguments), arguments), rule)
    return layer


def _refuse(*given: Any) -> Any:
    raise NotImplementedError("a generated layer has backward and double backward, and no further derivative")


def _layer(functions: Any, inputs: Any, outputs: int, constants: dict[str, Any], *arguments: Any) -> Any:
    """A `custom_vjp` whose backward pass is one too. To differentiate further is an error, and never a silent zero."""
    forward, backward, double_backward = (functools.partial(each, **constants) for each in functions)
    second = _with_rule(double_backward, _refuse)
    places = [*range(outputs), *(outputs + n for n in inputs)]
    first = _with_rule(backward, lambda *given: dict(zip(places, second(*given), strict=True)))
    layer = _with_rule(forward, lambda *given: dict(zip(inputs, first(*given), strict=True)))
    return layer(*map(jnp.asarray, arguments))


def _sigmoid(x: Any) -> Any:
    return jax.nn.sigmoid(x)


def _shift(largest: Any) -> Any:
    """What to subtract from exponents, so that none overflows."""
    return jnp.where(jnp.isfinite(largest), largest, 0)


def _product_of_others(x: Any, axes: tuple[int, ...]) -> Any:
    """For each entry, the product of all others along the axes: those before it times those after it."""
    last = tuple(range(-len(axes), 0))
    moved = jnp.moveaxis(x, axes, last)
    rows = moved.reshape(*moved.shape[: -len(axes)], math.prod(moved.shape[-len(axes) :]))
    one = jnp.ones_like(rows[..., :1])
    before, after = (jnp.concatenate([one, each[..., :-1]], -1).cumprod(-1) for each in (rows, rows[..., ::-1]))
    return jnp.moveaxis((before * after[..., ::-1]).reshape(moved.shape), last, axes)


def _logdet(matrices: Any) -> Any:
    return jnp.where(jnp.isfinite(matrices).all((-2, -1)), jnp.linalg.slogdet(matrices).logabsdet, jnp.nan)


def _inverse(matrices: Any) -> Any:
    """That of a singular matrix is NaN."""
    inverses = jnp.linalg.inv(matrices)
    usable = (jnp.isfinite(matrices) & jnp.isfinite(inverses)).all((-2, -1), keepdims=True)
    return jnp.where(usable, inverses, jnp.nan)


def _wide(x: Any) -> Any:
    return jnp.asarray(x, float)


def _whole(subscript: Any) -> Any:
    """As integers. What is not a number, or too large for one, is off every axis."""
    most = 2.0**53 if jnp.result_type(int).itemsize == 8 else 2.0**30
    return _integer(jnp.where(abs(subscript) < most, subscript, -1))
