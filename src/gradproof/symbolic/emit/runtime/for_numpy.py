"""The helpers of generated NumPy code."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .shapes import Axis, _matched

Array = NDArray[Any]


class _Call:
    """Checks the arguments, and brings them to one dtype: float32 if no array is wider, else float64."""

    def __init__(self, given: dict[str, Any], sizes: Any = (), integers: Any = ()) -> None:
        arrays, described, widest = [], [], (False, 0)
        for name, entry in given.items():
            array = np.asarray(entry[0])
            kind = array.dtype.kind
            if kind not in ("iu" if name in integers else "biuf"):
                raise TypeError(f"{name} must hold {'integers' if name in integers else 'reals'}, not {array.dtype}")
            if kind == "f" and type(entry[0]) is not float:  # scalars count only where there is nothing else
                widest = max(widest, (array.ndim > 0, array.itemsize))
            arrays.append(array)
            described.append((name, array.shape, entry[1:]))
        self.shapes = _matched(tuple(described), sizes)
        self.dtype = np.float32 if 0 < widest[1] <= 4 else np.float64
        self.arrays: list[Any] = [
            np.asarray(array, np.int64 if name in integers else self.dtype).reshape(shape)
            for name, array, shape in zip(given, arrays, self.shapes.inner, strict=True)
        ]
        # With the default, broadcasting copies each row through a buffer. The caller's errstate undoes this.
        np.setbufsize(256)

    number = float

    def real(self, value: Any) -> Any:
        return np.asarray(value, self.dtype)

    def integer(self, value: Any) -> Any:
        return np.asarray(value, np.int64)

    def range(self, size: int) -> Any:
        return np.arange(size)

    def filled(self, value: Any, *shape: int) -> Any:
        return np.full(shape, value, self.dtype)

    def result(self, value: Any, *axes: Axis) -> Array:
        return np.asarray(value).reshape(self.shapes.outer_shape(axes))


def _sum_rows(matrix: Any) -> Any:
    """`matrix.sum(axis=0)`, which BLAS does faster."""
    return np.ones(len(matrix), matrix.dtype) @ matrix


def _keep(mask: Any, values: Any, out: Any = None) -> Any:
    """`np.where(mask, values, 0)`, several times faster: multiplying the bits needs no branch, and drops NaN too."""
    bits = f"i{values.itemsize}"
    return np.multiply(values.view(bits), mask, out=None if out is None else out.view(bits)).view(values.dtype)


def _sigmoid(x: Any, out: Any = None) -> Any:
    out = np.negative(x, out=np.empty_like(x) if out is None else out)
    np.exp(out, out=out)
    out += 1
    return np.divide(1, out, out=out)


def _finite(x: Any, out: Any = None) -> Any:
    return _keep(np.isfinite(x), x, out)


def _inside(array: Any, subscripts: tuple[Any, ...]) -> tuple[Any, Any]:
    """The row that the subscripts name, counting the leading axes as one, and whether there is such a row."""
    row, inside = 0, np.True_
    for subscript, size in zip(subscripts, array.shape, strict=False):
        row, inside = row * size + subscript, inside & (subscript >= 0) & (subscript < size)
    return np.asarray(row * inside), np.asarray(inside)


def _gather(array: Any, *subscripts: Any) -> Any:
    """`array[subscripts]`. An entry off the array is undefined: NaN, or -1 among integers."""
    _, inside = _inside(array, subscripts)
    picked = np.asarray(array[tuple(np.asarray(subscript * inside) for subscript in subscripts)])
    picked[~inside] = np.nan if array.dtype.kind == "f" else -1
    return picked


def _scatter(base: Any, values: Any, *subscripts: Any, out: Any = None, how: Any = np.add) -> Any:
    """`base`, with the values added at the subscripts. Repeats accumulate, and what is off the array is dropped."""
    total = np.array(base, order="C", copy=None if out is base else True)
    row, inside = _inside(total, subscripts)
    rest = total.shape[len(subscripts) :]
    values = np.broadcast_to(values, row.shape + rest)
    if not inside.all():
        row, values = row[inside], values[inside]
    width = math.prod(rest)
    # ufunc.at is fast on flat arrays only.
    how.at(total.reshape(-1), (row[..., None] * width + np.arange(width)).reshape(-1), values.reshape(-1))
    return total
