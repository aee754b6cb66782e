"""The helpers of generated NumPy code that move entries along axes: products, windows, scans, gathers and scatters."""

import functools
import math
from typing import Any

import numpy as np

from .plans import _forwards, _in_pairs, _layers, _listed, _span


def _stack(axes: str, layout: Any, batch: str, rows: str, columns: str) -> tuple[Any, Any, bool]:
    """How to transpose and reshape an array to a stack of matrices, and whether these are then transposed.

    If that takes a copy, its inner loop is long and dense.
    """
    length, strides = dict(zip(axes, layout[0], strict=True)), layout[1]
    densest = min(rows + columns, key=lambda axis: (length[axis] < 8, abs(strides[axes.index(axis)])))
    groups = (columns, rows) if densest in rows else (rows, columns)
    order = [axes.index(axis) for axis in batch + "".join(groups) if axis in axes]
    return order, [math.prod(length.get(axis, 1) for axis in group) for group in (*batch, *groups)], densest in rows


@functools.lru_cache(maxsize=256)
def _as_matrices(path: str, *layouts: Any) -> Any:
    """How to do an einsum of two arrays of these shapes and strides by `matmul`. None if that gains nothing."""
    left, right, result = path.replace("->", ",").split(",")
    length = dict(zip(left + right, layouts[0][0] + layouts[1][0], strict=True))

    def size(axes: str) -> int:
        return int(math.prod(length[axis] for axis in axes))

    rows, columns = ("".join(axis for axis in result if axis not in other) for other in (right, left))
    inner = "".join(axis for axis in max(left, right, key=size) if axis not in result)
    if not inner or set(left) - set(rows) != set(right) - set(columns) or size(rows + columns) < 2:
        return None
    is_swapped = bool(rows and columns) and result.index(rows[-1]) > result.index(columns[-1])
    if is_swapped:
        left, right, rows, columns, layouts = right, left, columns, rows, layouts[::-1]
    # Columns that come before the rows are a batch, if the matrices stay wide: the result then needs no transposing.
    late = "".join(axis for axis in columns if not rows or result.index(axis) > result.index(rows[0]))
    columns = late if size(late) >= 128 else columns
    batch = "".join(axis for axis in result if axis not in rows + columns)
    if not (rows and columns) and size(rows + inner + columns) < 256:
        return None
    stacks = _stack(left, layouts[0], batch, rows, inner), _stack(right, layouts[1], batch, inner, columns)
    axes = batch + rows + columns
    return is_swapped, stacks, [length[axis] for axis in axes], [axes.index(axis) for axis in result]


def _product(path: str, a: Any, b: Any) -> Any:
    """An einsum of two arrays, through BLAS where it is a product of matrices."""
    if (plan := _as_matrices(path, (a.shape, a.strides), (b.shape, b.strides))) is None:
        return np.einsum(path, a, b)
    is_swapped, stacks, shape, order = plan
    matrices = []
    for x, (axes, lengths, is_transposed) in zip((b, a) if is_swapped else (a, b), stacks, strict=True):
        x = x.transpose(axes).reshape(lengths)
        is_dense = x.strides[-2] >= x.strides[-1] * lengths[-1] == x.itemsize * lengths[-1]
        x = x if is_dense or x.mT.flags.c_contiguous else np.ascontiguousarray(x)
        matrices.append(x.mT if is_transposed else x)
    return (matrices[0] @ matrices[1]).reshape(shape).transpose(order)


def _dots(path: str, a: Any, b: Any) -> Any:
    """An einsum of two arrays with the same axes. Their last ones go through BLAS, if they are summed and dense."""
    axes, _, result = path.replace("->", ",").split(",")
    kept = max((axes.index(axis) for axis in result), default=0) + 1
    length = math.prod(a.shape[kept:])
    if length < 128 or not (a.flags.c_contiguous and b.flags.c_contiguous):
        return np.einsum(path, a, b)
    return np.einsum(f"{axes[:kept]}->{result}", np.vecdot(*(x.reshape(*x.shape[:kept], length) for x in (a, b))))


def _contract(path: str, *operands: Any) -> Any:
    return _in_pairs(_product, path, *operands) if operands[2:] else _product(path, *operands)


def _unleaked(total: Any, path: str, *operands: Any) -> Any:
    """`total`, the einsum of masks and factors, without the NaN that a hidden entry times zero gives."""
    if np.isfinite(total).all():
        return total.copy()
    usable = [each if each.dtype == bool else np.isfinite(each) for each in operands]
    clean = [np.where(mask, each, False) for mask, each in zip(usable, operands, strict=True)]
    shown = [each if each.dtype == bool else np.ones_like(each) for each in operands]
    signs, clean_signs = ([1.0 * (each > 0) - (each < 0) for each in group] for group in (operands, clean))
    clean_total, usable_terms, terms, balance, clean_balance = (
        _contract(path, *(np.asarray(each, np.float64) for each in group))
        for group in (clean, usable, shown, signs, clean_signs)
    )
    # The terms that are not finite add up to an infinity only if each is that infinity.
    count, lean = terms - usable_terms, balance - clean_balance
    unbounded = np.where(abs(lean) == count, np.copysign(np.inf, lean), np.nan)
    return np.where(count > 0, unbounded, clean_total).astype(total.dtype)


def _window(array: Any, fill: Any, *places: Any) -> Any:
    """A view of the entries at `start + step * i + ...` for each place `(start, (step, length), ...)`, padded."""
    lines, shape, reversed_axes = _forwards(array.shape, places)
    if 0 in shape:
        return np.empty(shape, array.dtype)
    lines = list(lines)
    for axis, (start, runs) in enumerate(lines):
        if listed := _listed(array.shape[axis], start, runs):
            edge = np.full((*array.shape[:axis], 1, *array.shape[axis + 1 :]), fill, array.dtype)
            array = np.concatenate([array, edge], axis).take(listed, axis)
            lines[axis] = 0, [(math.prod(n for _, n in runs[k + 1 :]), run[1]) for k, run in enumerate(runs)]
    spans = tuple(_span(runs) for _, runs in lines)
    part = array[tuple(slice(max(start, 0), max(start + _span(runs), 0)) for start, runs in lines)]
    if part.shape != spans:
        inner = [slice(max(-start, 0), max(-start, 0) + n) for (start, _), n in zip(lines, part.shape, strict=True)]
        part, known = np.empty(spans, array.dtype), part
        part[tuple(inner)] = known
        for axis, kept in enumerate(inner):
            part[(*inner[:axis], slice(kept.start))] = part[(*inner[:axis], slice(kept.stop, None))] = fill
    strides = [step * stride for (_, runs), stride in zip(lines, part.strides, strict=True) for step, _ in runs]
    view = np.lib.stride_tricks.as_strided(part, shape, strides, writeable=False)
    return np.flip(view, reversed_axes) if reversed_axes else view


def _shifted(x: Any, by: int, fill: Any, axis: int) -> Any:
    """Entry `i` along the axis is entry `i - by` of `x`, or `fill` if there is none."""
    shifted = np.empty_like(x)
    source, target = (each.swapaxes(0, axis)[:: 1 if by >= 0 else -1] for each in (x, shifted))
    target[: abs(by)], target[abs(by) :] = fill, source[: max(len(source) - abs(by), 0)]
    return shifted


def _packed(x: Any) -> Any:
    """`x`, copied with its short axes outermost if one of them would be NumPy's inner loop."""
    loops = [(abs(stride), length) for stride, length in zip(x.strides, x.shape, strict=True) if length > 1]
    if len(loops) < 2 or min(loops)[1] >= 8:
        return x
    order = sorted(range(x.ndim), key=lambda axis: x.shape[axis] >= 8)
    return x.transpose(order).copy().transpose(np.argsort(order))


def _overlay(base: Any, values: Any, *places: Any, out: Any = None) -> Any:
    """`base`, with each value added where `_window` would read it. What is off the array is dropped."""
    total = base if out is base and not np.may_share_memory(base, values) else base.copy()
    lines, shape, reversed_axes = _forwards(base.shape, places)
    values = values if np.shape(values) == shape else np.broadcast_to(values, shape)
    values = np.flip(values, reversed_axes) if reversed_axes else values
    for target, source in _layers(base.shape, lines):
        total[target] += values[source]
    return total


def _running(how: Any, x: Any, axis: int, backwards: bool) -> Any:
    """`how.accumulate` from either end. It is carried in float64, or its error would grow with the length."""
    result = np.empty(x.shape, x.dtype)
    terms, totals = (np.moveaxis(each, axis, 0)[:: -1 if backwards else 1] for each in (x, result))
    if math.prod(x.shape[axis + 1 :]) < 16 or x.size < 512 * max(len(terms), 1):
        how.accumulate(terms, 0, np.float64, totals)
        return result
    totals[0] = carried = terms[0].astype(np.float64)  # NumPy's own loop would jump from row to row.
    for step in range(1, len(terms)):
        totals[step] = how(carried, terms[step], out=carried)
    return result


def _inside(array: Any, subscripts: tuple[Any, ...]) -> tuple[Any, Any]:
    """The row that the subscripts name, counting the leading axes as one, and whether there is such a row."""
    row, inside = 0, np.True_
    for subscript, size in zip(subscripts, array.shape, strict=False):
        row, inside = row * size + subscript, inside & (subscript >= 0) & (subscript < size)
    return np.asarray(row * inside), np.asarray(inside)


def _gather(array: Any, fill: Any, *subscripts: Any) -> Any:
    """`array[subscripts]`, and `fill` for an entry off the array."""
    row, inside = _inside(array, subscripts)
    rest = array.shape[len(subscripts) :]
    if not array.size:
        return np.full(row.shape + rest, fill, array.dtype)
    if array.flags.c_contiguous or row.size * math.prod(rest) >= array.size:  # The faster way may copy the array.
        picked = np.asarray(array.reshape(-1, *rest).take(row, 0))
    else:
        picked = np.asarray(array[tuple(np.asarray(subscript * inside) for subscript in subscripts)])
    if not inside.all():
        picked[~inside] = fill
    return picked


def _scatter(base: Any, values: Any, *subscripts: Any, out: Any = None, how: Any = np.add) -> Any:
    """`base`, with the values added at the subscripts. Repeats accumulate, and what is off the array is dropped."""
    total = np.array(base, order="C", copy=None if out is base and not np.may_share_memory(base, values) else True)
    row, inside = _inside(total, subscripts)
    rest = total.shape[len(subscripts) :]
    values = np.broadcast_to(values, row.shape + rest)
    width = math.prod(rest)
    table, chosen = total.reshape(math.prod(total.shape[: len(subscripts)]), width), ... if inside.all() else inside
    rows = row[chosen].reshape(-1)
    # ufunc.at is fast on flat arrays only: a column at a time if the values lie so, or else a few rows.
    if width < len(rows) and (not rest or values.strides[-1] > values.itemsize):
        for column, at in enumerate(np.ndindex(rest)):
            how.at(table[:, column], rows, values[(..., *at)][chosen].reshape(-1))
        return total
    values, count = values[chosen].reshape(len(rows), width), 2**14 // max(width, 1) + 1
    for first in range(0, len(rows), count):
        places = rows[first : first + count, None] * width + np.arange(width)
        how.at(total.reshape(-1), places.reshape(-1), values[first : first + count].reshape(-1))
    return total


def _rows(x: Any, axis: int) -> Any:
    """`x` with the axis of the steps first. It is copied, tile by tile, if the entries of a step lie far apart."""
    rows = np.moveaxis(x, axis, 0)
    if rows.ndim < 2 or abs(rows.strides[0]) > x.itemsize or len(rows) < 64:
        return rows
    packed = np.empty(rows.shape, x.dtype)
    for first in range(0, rows.shape[-1], 8):
        packed[..., first : first + 8] = rows[..., first : first + 8]
    return packed
