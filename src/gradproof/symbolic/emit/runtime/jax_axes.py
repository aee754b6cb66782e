"""The helpers of generated JAX code that move entries along axes: products, windows, loops, gathers and scatters."""

import contextlib
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from .plans import _in_pairs


def _contract(path: str, *operands: Any) -> Any:
    return _in_pairs(jnp.einsum, path, *operands)


def _unleaked(total: Any, path: str, *operands: Any) -> Any:
    """`total`, the einsum of masks and factors, without the NaN that a hidden entry times zero gives."""

    def mended() -> Any:
        usable = [each if each.dtype == bool else jnp.isfinite(each) for each in operands]
        clean = [jnp.where(mask, each, False) for mask, each in zip(usable, operands, strict=True)]
        shown = [each if each.dtype == bool else jnp.ones_like(each) for each in operands]
        clean_total, usable_terms, terms = (
            _contract(path, *(each.astype(total.dtype) for each in group)) for group in (clean, usable, shown)
        )
        return jnp.where(jnp.isfinite(total) | (usable_terms < terms), total, clean_total)

    return jax.lax.cond(jnp.isfinite(total).all(), lambda: total, mended)


def _window(array: Any, fill: Any, *places: Any) -> Any:
    """The entries at `start + step * i + ...` for each place `(start, (step, length), ...)`, padded."""
    for axis, place in reversed(list(enumerate(places))):
        if place is not None:
            (start, *runs), size = place if isinstance(place, tuple) else (place,), array.shape[axis]
            steps = (step * np.arange(length) for step, length in runs)
            positions = functools.reduce(np.add.outer, steps, np.int64(0)) + start
            edge = jnp.full((*array.shape[:axis], 1, *array.shape[axis + 1 :]), fill, array.dtype)
            array = jnp.concatenate([array, edge], axis).take(positions.clip(-1, size), axis, mode="wrap")
    return array


def _shifted(x: Any, by: int, fill: Any, axis: int) -> Any:
    """Entry `i` along the axis is entry `i - by` of `x`, or `fill` if there is none."""
    by = max(-x.shape[axis], min(by, x.shape[axis]))
    return jax.lax.pad(x, jnp.asarray(fill, x.dtype), [(by * (n == axis), -by * (n == axis), 0) for n in range(x.ndim)])


def _overlay(base: Any, values: Any, *places: Any) -> Any:
    """`base`, with each value added where `_window` would read it. What is off the array is dropped."""
    window, spread = jax.vjp(lambda array: _window(array, 0, *places), base)
    return base + spread(jnp.full_like(window, values))[0]


def _loop(step: Any, count: int, backwards: bool, *state: Any) -> Any:
    """One compiled loop. It is unrolled if the number of the step sets a shape, which a traced number cannot."""
    with contextlib.suppress(TypeError, IndexError):
        return jax.lax.fori_loop(0, count, lambda n, state: step(count - 1 - n if backwards else n, *state), state)
    for t in range(count)[:: -1 if backwards else 1]:
        state = step(t, *state)
    return state


def _row(rows: Any, t: Any, otherwise: Any) -> Any:
    return jnp.where((t >= 0) & (t < len(rows)), rows[jnp.clip(t, 0, len(rows) - 1)], otherwise)


def _inside(array: Any, subscripts: tuple[Any, ...]) -> tuple[Any, ...]:
    """JAX would count a negative subscript from the end, and cut a vast one to 32 bits."""
    pairs = zip(subscripts, array.shape, strict=False)
    return tuple(jnp.where((each >= 0) & (each < size), each, size) for each, size in pairs)


def _gather(array: Any, fill: Any, *subscripts: Any) -> Any:
    """`array[subscripts]`, and `fill` for an entry off the array."""
    if not array.size:
        shape = jnp.broadcast_shapes(*map(jnp.shape, subscripts)) + array.shape[len(subscripts) :]
        return jnp.full(shape, fill, array.dtype)
    return array.at[_inside(array, subscripts)].get(mode="fill", fill_value=fill)


def _scatter(base: Any, values: Any, *subscripts: Any) -> Any:
    """`base`, with the values added at the subscripts. Repeats accumulate, and what is off the array is dropped."""
    return base.at[_inside(base, subscripts)].add(values, mode="drop") if base.size else base


def _scatter_max(base: Any, values: Any, *subscripts: Any) -> Any:
    return base.at[_inside(base, subscripts)].max(values, mode="drop") if base.size else base


def _rows(x: Any, axis: int) -> Any:
    return jnp.moveaxis(x, axis, 0)
