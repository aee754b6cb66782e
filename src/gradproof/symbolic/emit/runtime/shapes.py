"""Matching the shapes of arguments to a formula's sizes, for all targets."""

import functools
import numbers
from typing import Any

_range = range  # for a formula that takes the name


@functools.lru_cache(maxsize=256)
def _matched(declarations: tuple[str, ...], *shapes: Any) -> dict[str, Any]:
    found: dict[str, tuple[Any, str]] = {}
    for declared, shape in zip(declarations, shapes, strict=True):
        axes = declared[:-1].split("[")[1].split(", ") if "[" in declared else []
        lengths, what = list(shape), f"{declared} has shape {tuple(shape)}"
        if "..." in axes and len(lengths) >= len(axes) - 1:
            batch = slice(axes.index("..."), axes.index("...") + len(lengths) - len(axes) + 1)
            lengths[batch] = [tuple(lengths[batch])]
        if len(lengths) != len(axes):
            raise ValueError(f"{what}, which is the wrong number of axes")
        for axis, length in zip(axes, lengths, strict=True):
            known, origin = found.setdefault(axis, (int(axis), f"it is {axis}") if axis.isdigit() else (length, what))
            if length != known:
                raise ValueError(f"the size {axis} disagrees: {origin}, but {what}")
    return {axis: length for axis, (length, _) in found.items()}


def _sizes(arrays: dict[str, Any]) -> dict[str, Any]:
    """The length of each named axis, on which the arrays must agree. That of `...` is a shape."""
    shapes = [array.shape for array in arrays.values()]
    try:
        return _matched(tuple(arrays), *shapes)
    except TypeError:  # A symbolic length has no hash.
        return _matched.__wrapped__(tuple(arrays), *shapes)


def _require(holds: Any, what: str, sizes: dict[str, Any]) -> None:
    if not holds:
        raise ValueError(f"the formula needs {what}, but the sizes are {sizes}")


def _count(name: str, value: Any, least: int = 1) -> int:
    if not isinstance(value, numbers.Integral) or int(value) < least:
        kind = "a positive whole number" if least else "0 or a positive whole number"
        raise ValueError(f"the formula needs {name} to be {kind}, not {value!r}")
    if int(value) >= 2**63:
        raise ValueError(f"the formula needs {name} to fit in int64, not {value!r}")
    return int(value)


def _wanted(names: Any, *inputs: str) -> set[str]:
    """The inputs whose gradients are asked for: all, one name, or several."""
    wanted = set(inputs if names is None else [names] if isinstance(names, str) else names)
    if unknown := wanted.difference(inputs):
        raise ValueError(f"{unknown.pop()!r} has no gradient: the inputs are {', '.join(inputs)}")
    return wanted


def _split(sizes: dict[str, Any], axis: str, others: int) -> int:
    """The last unknown size of a split axis, given the product of the others."""
    if not others or sizes[axis] % others:
        raise ValueError(f"the axis {axis} cannot be split: {sizes[axis]} is not a multiple of {others}")
    return int(sizes[axis] // others)


def _require_range(name: str, values: Any, size: int, sentinel: int | None = None) -> None:
    outside = (values < 0) | (values >= size)
    outside = outside if sentinel is None else outside & (values != sentinel)
    if outside.any():
        raise ValueError(f"{name} holds {int(values[outside][0])}, which is not in range({size})")
