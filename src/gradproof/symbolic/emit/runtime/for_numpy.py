"""The helpers of generated NumPy code."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]


def _floats(**given: Any) -> list[Any]:
    """The arguments in one dtype: float32 if no array is wider, else float64. Scalars count only among themselves."""
    np.setbufsize(1024)  # Broadcasting is a third faster. The caller's errstate undoes this.
    if {value.dtype.str if type(value) is np.ndarray else "" for value in given.values()} in ({"<f4"}, {"<f8"}):
        return list(given.values())
    arrays, widest = {name: np.asarray(value) for name, value in given.items()}, (False, 0)
    for name, array in arrays.items():
        if array.dtype.kind not in "biuf":
            raise TypeError(f"{name} must hold reals, not {array.dtype}")
        if array.dtype.kind == "f" and type(given[name]) is not float:
            widest = max(widest, (array.ndim > 0, array.itemsize))
    return [np.asarray(array, np.float32 if 0 < widest[1] <= 4 else np.float64) for array in arrays.values()]


def _integers(name: str, value: Any) -> Any:
    if (array := np.asarray(value)).dtype.kind not in "iu":
        raise TypeError(f"{name} must hold integers, not {array.dtype}")
    return np.asarray(array, np.int64)


def _sum_rows(matrix: Any) -> Any:
    """`matrix.sum(axis=0)`, which BLAS does in little over half the time."""
    return np.ones(len(matrix), matrix.dtype) @ matrix


def _keep(mask: Any, values: Any, out: Any = None) -> Any:
    """`np.where(mask, values, 0)`, which is four times slower on an irregular mask."""
    kept = np.multiply(values, mask, out=out)
    kept += 0  # turns -0.0 into 0.0
    return np.where(mask, kept, 0) if np.isnan(kept.max(initial=0)) else kept


def _keep_if(holds: Any, values: Any, spare: Any) -> Any:
    """`np.where(holds, values, 0)` for a regular mask, with no copy if `values` is the array that can be spared."""
    if values is not spare:
        return np.where(holds, values, 0)
    if not holds.all():
        np.copyto(values, 0, where=~holds)
    return values


def _sigmoid(x: Any, out: Any = None) -> Any:
    """`1 / (1 + exp(-x))`, in one array."""
    out = np.negative(x, out=np.empty_like(x) if out is None else out)
    np.exp(out, out=out)
    out += 1
    return np.divide(1, out, out=out)


def _shift(largest: Any) -> Any:
    """What to subtract from exponents, so that none overflows."""
    return np.where(np.isfinite(largest), largest, 0)


def _product_of_others(x: Any, axes: tuple[int, ...]) -> Any:
    """For each entry, the product of all others along the axes: those before it times those after it."""
    last = range(-len(axes), 0)
    moved = np.moveaxis(x, axes, last)
    rows = moved.reshape(*moved.shape[: -len(axes)], math.prod(moved.shape[-len(axes) :]))
    others = np.ones_like(rows)
    np.cumprod(rows[..., :-1], axis=-1, out=others[..., 1:])
    others[..., :-1] *= np.cumprod(rows[..., :0:-1], axis=-1)[..., ::-1]
    return np.moveaxis(others.reshape(moved.shape), last, axes)


def _logdet(matrices: Any) -> Any:
    return np.where(np.isfinite(matrices).all(axis=(-2, -1)), np.linalg.slogdet(matrices).logabsdet, np.nan)


def _inverse(matrices: Any) -> Any:
    """That of a singular matrix is NaN, and no error: it may stand in a branch not taken."""
    usable = np.isfinite(matrices).all(axis=(-2, -1))
    try:
        inverses = np.linalg.inv(matrices)
    except np.linalg.LinAlgError:
        usable = np.isfinite(_logdet(matrices))
        identity = np.eye(matrices.shape[-1], dtype=matrices.dtype)
        inverses = np.linalg.inv(np.where(usable[..., None, None], matrices, identity))
    inverses[~usable] = np.nan
    return inverses


def _whole(subscript: Any) -> Any:
    """As integers. What is not a number, or too large for one, is off every axis."""
    return np.where(abs(subscript) < 2**53, subscript, -1).astype(np.int64)
