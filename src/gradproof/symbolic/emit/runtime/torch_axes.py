"""The helpers of generated torch code that move entries along axes: products, windows, scans, gathers and scatters."""

import functools
import math
from typing import Any

import torch

from .plans import _forwards, _in_pairs, _layers, _listed, _span


def _contract(path: str, *operands: Any) -> Any:
    return _in_pairs(torch.einsum, path, *operands)


def _unleaked(total: Any, path: str, *operands: Any) -> Any:
    """`total`, the einsum of masks and factors, without the NaN that a hidden entry times zero gives.

    It cannot first look whether there is one: under vmap, no branch may depend on values.
    """
    usable = [each if each.dtype == torch.bool else each.isfinite() for each in operands]
    clean = [torch.where(mask, each, False) for mask, each in zip(usable, operands, strict=True)]
    shown = [each if each.dtype == torch.bool else torch.ones_like(each) for each in operands]
    clean_total, usable_terms, terms = (
        _contract(path, *(each.to(total.dtype) for each in group)) for group in (clean, usable, shown)
    )
    return torch.where(total.isfinite() | (usable_terms < terms), total, clean_total)


def _window(array: Any, fill: Any, *places: Any) -> Any:
    """The entries at `start + step * i + ...` for each place `(start, (step, length), ...)`, padded."""
    lines, shape, reversed_axes = _forwards(array.shape, places)
    if 0 in shape:
        return array.new_zeros(shape)

    def margin(axis: int, width: int) -> Any:
        return array.new_full((*array.shape[:axis], width, *array.shape[axis + 1 :]), fill)

    lines = list(lines)
    for axis, (start, runs) in enumerate(lines):
        if listed := _listed(array.shape[axis], start, runs):
            array = torch.cat([array, margin(axis, 1)], axis).movedim(axis, 0)[listed].movedim(0, axis)
            lines[axis] = 0, [(math.prod(n for _, n in runs[k + 1 :]), run[1]) for k, run in enumerate(runs)]
            continue
        span, size = _span(runs), array.shape[axis]
        low, high = (min(max(end, 0), size) for end in (start, start + span))
        array, before = array.narrow(axis, low, high - low), min(max(-start, 0), span)
        if high - low < span:
            array = torch.cat([margin(axis, before), array, margin(axis, span - before - high + low)], axis)
    for axis, (_, runs) in reversed(list(enumerate(lines))):
        for k, (step, _) in enumerate(runs):  # A step of 0 leaves an axis of one entry, which is expanded below.
            array = array.unfold(axis + k, _span(runs[k + 1 :]), step or 1).movedim(-1, axis + k + 1)
        array = array.squeeze(axis + len(runs))
    return (array.flip(reversed_axes) if reversed_axes else array).expand(shape)


def _shifted(x: Any, by: int, fill: Any, axis: int) -> Any:
    """Entry `i` along the axis is entry `i - by` of `x`, or `fill` if there is none."""
    count = min(abs(by), x.shape[axis])
    parts = torch.full_like(x.narrow(axis, 0, count), fill), x.narrow(axis, count * (by < 0), x.shape[axis] - count)
    return torch.cat(parts if by > 0 else parts[::-1], axis)


def _overlay(base: Any, values: Any, *places: Any) -> Any:
    """`base`, with each value added where `_window` would read it. What is off the array is dropped."""
    total = base + values.new_zeros(())  # Under vmap, this has a batch axis if either has one.
    lines, shape, reversed_axes = _forwards(base.shape, places)
    values = values.expand(shape).flip(reversed_axes) if reversed_axes else values.expand(shape)
    for target, source in _layers(base.shape, lines):
        total[target].add_(values[source])
    return total


def _running(how: Any, x: Any, dim: int, backwards: bool) -> Any:
    found = how(x.flip(dim) if backwards else x, dim)
    found = found if isinstance(found, torch.Tensor) else found.values
    return found.flip(dim) if backwards else found


def _inside(array: Any, subscripts: tuple[Any, ...]) -> tuple[tuple[Any, ...], Any]:
    """Subscripts that are safe to use, and whether each entry was on the array, with an axis for each one left."""
    tests = [(each >= 0) & (each < size) for each, size in zip(subscripts, array.shape, strict=False)]
    inside = functools.reduce(torch.logical_and, tests)
    return tuple(each * inside for each in subscripts), inside[(..., *[None] * (array.ndim - len(subscripts)))]


def _gather(array: Any, fill: Any, *subscripts: Any) -> Any:
    """`array[subscripts]`, and `fill` for an entry off the array."""
    safe, inside = _inside(array, subscripts)
    picked = array[safe] if array.numel() else array.new_zeros(safe[0].shape + array.shape[len(safe) :])
    return torch.where(inside, picked, fill)


def _scatter(base: Any, values: Any, *subscripts: Any) -> Any:
    """`base`, with the values added at the subscripts. Repeats accumulate, and what is off the array is dropped."""
    safe, inside = _inside(base, subscripts)
    return base.index_put(safe, torch.where(inside, values, 0), accumulate=True) if base.numel() else base


def _scatter_max(base: Any, values: Any, *subscripts: Any) -> Any:
    if not base.numel():
        return base
    safe, inside = _inside(base, subscripts)
    places = torch.arange(base.numel(), device=base.device).view(base.shape)[safe]
    values = torch.where(inside, values, -torch.inf).expand(places.shape)
    return base.flatten().scatter_reduce(0, places.flatten(), values.flatten(), "amax").view(base.shape)


def _rows(x: Any, dim: int) -> Any:
    return x.movedim(dim, 0)
