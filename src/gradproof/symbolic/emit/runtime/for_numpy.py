"""The helpers of generated NumPy code."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .shapes import Axis, _Shapes

Array = NDArray[Any]


class _Call(_Shapes):
    """Checks the arguments, and brings them to one dtype: float32 if no array is wider, else float64."""

    def __init__(self, given: dict[str, Any], sizes: dict[str, int] | None = None, integers: Any = ()) -> None:
        arrays = {name: np.asarray(value) for name, (value, *_) in given.items()}
        super().__init__({name: (arrays[name].shape, axes) for name, (_, *axes) in given.items()}, sizes or {})
        for name, array in arrays.items():
            if array.dtype.kind not in ("iu" if name in integers else "biuf"):
                raise TypeError(
                    f"{name} must hold {'integers' if name in integers else 'real numbers'}, not {array.dtype}"
                )
        floats = [
            arrays[name] for name in given if arrays[name].dtype.kind == "f" and type(given[name][0]) is not float
        ]
        widths = [array.itemsize for array in floats if array.ndim] or [array.itemsize for array in floats]
        self.dtype = np.float32 if max(widths, default=8) <= 4 else np.float64
        self.arrays: list[Any] = [
            (self.integer if name in integers else self.real)(array).reshape(self.inner_shape(self.shapes[name][1]))
            for name, array in arrays.items()
        ]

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
        return np.asarray(value).reshape(self.outer_shape(list(axes)))


def _keep(mask: Any, values: Any, out: Any = None) -> Any:
    """`np.where(mask, values, 0)`, several times faster: multiplying the bits needs no branch, and drops NaN too."""
    bits = f"i{values.itemsize}"
    return np.multiply(values.view(bits), mask, out=None if out is None else out.view(bits)).view(values.dtype)


def _sigmoid(x: Any, out: Any = None) -> Any:
    out = np.negative(x, out=np.empty_like(x) if out is None else out)
    np.exp(out, out=out)
    out += 1
    return np.divide(1, out, out=out)


def _logaddexp(a: Any, b: Any, out: Any = None) -> Any:
    return np.logaddexp(a, b, out=out)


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


def _scatter(base: Any, values: Any, *subscripts: Any, out: Any = None) -> Any:
    """`base`, with the values added at the subscripts. Repeats accumulate, and what is off the array is dropped."""
    total = np.array(base, order="C", copy=None if out is base else True)
    row, inside = _inside(total, subscripts)
    rest = total.shape[len(subscripts) :]
    values = np.broadcast_to(values, row.shape + rest)
    if not inside.all():
        row, values = row[inside], values[inside]
    width = math.prod(rest)
    # add.at is fast on flat arrays only.
    np.add.at(total.reshape(-1), (row[..., None] * width + np.arange(width)).reshape(-1), values.reshape(-1))
    return total
