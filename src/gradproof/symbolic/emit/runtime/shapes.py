"""Matching the shapes of arguments to a formula's sizes, for both targets."""

import functools
import math
import numbers
from typing import Any

Axis = str | int | tuple[str | int, ...]

Described = tuple[str, tuple[int, ...], tuple[Axis, ...]]


class _Shapes:
    """Reads the sizes off each argument's name, shape and axes, and refuses arguments that disagree."""

    def __init__(self, arguments: tuple[Described, ...], constants: tuple[tuple[str, int], ...]) -> None:
        self.sizes = dict(constants)
        self.origins = {size: f"the constant {size} is {value}" for size, value in constants}
        self.batch: tuple[int, ...] = ()
        self.outer: dict[tuple[Axis, ...], tuple[int, ...]] = {}
        for size, value in constants:
            self.require(isinstance(value, numbers.Integral) and value > 0, f"{size} to be a positive whole number")
        splits = []
        for name, shape, axes in arguments:
            what = f"{name}{list(axes) or ''} has shape {shape}".replace("'", "")
            lengths, extra = list(shape), len(shape) - len(axes)
            if extra < -1 if "..." in axes else extra:
                raise ValueError(f"{what}, which is the wrong number of axes")
            if "..." in axes:
                start = axes.index("...")
                batch = shape[start : start + extra + 1]
                if "..." in self.sizes and batch != self.batch:
                    raise ValueError(f"the axes in ... disagree: {self.origins['...']}, but {what}")
                self.batch, lengths[start : start + extra + 1] = batch, [math.prod(batch)]
            for axis, length in zip(axes, lengths, strict=True):
                if isinstance(axis, tuple):
                    splits.append((what, axis, length))
                else:
                    self._match(what, axis, length)
        for what, parts, length in sorted(splits, key=lambda split: len(split[1])):
            last = next((part for part in parts if isinstance(part, str) and part not in self.sizes), parts[-1])
            others = math.prod(self._size(part) for n, part in enumerate(parts) if n != parts.index(last))
            if not others or length % others:
                raise ValueError(f"{what}, but {length} is not a multiple of {others}")
            self._match(what, last, length // others)
        self.inner = [self._inner_shape(axes) for _, _, axes in arguments]

    def _size(self, size: str | int) -> int:
        return self.sizes[size] if isinstance(size, str) else size

    def _match(self, what: str, size: str | int, length: int) -> None:
        if isinstance(size, int):
            if size != length:
                raise ValueError(f"{what}, but {length} should be {size}")
        elif self.sizes.setdefault(size, length) == length:
            self.origins.setdefault(size, what)
        else:
            raise ValueError(f"the size {size} disagrees: {self.origins[size]}, but {what}")

    def _inner_shape(self, axes: tuple[Axis, ...]) -> tuple[int, ...]:
        """With one axis for each subscript."""
        return tuple(self._size(size) for axis in axes for size in (axis if isinstance(axis, tuple) else [axis]))

    def outer_shape(self, axes: tuple[Axis, ...]) -> tuple[int, ...]:
        """As the caller sees it."""
        if axes not in self.outer:
            lengths = [self.batch if axis == "..." else (math.prod(self._inner_shape((axis,))),) for axis in axes]
            self.outer[axes] = sum(lengths, ())
        return self.outer[axes]

    def require(self, holds: bool, what: str) -> None:
        if not holds:
            raise ValueError(f"the formula needs {what}, but the sizes are {self.sizes}")

    def computed(self, size: str, value: int) -> None:
        self.require(value >= 0, f"{size} >= 0")
        self._match(f"the other sizes make it {value}", size, value)

    def require_range(self, name: str, values: Any, size: str | int, sentinel: int | None = None) -> None:
        outside = (values < 0) | (values >= self._size(size))
        outside = outside if sentinel is None else outside & (values != sentinel)
        if outside.any():
            raise ValueError(f"{name} holds {int(values[outside][0])}, which is not in range({self._size(size)})")


@functools.lru_cache(maxsize=64)
def _matched(arguments: tuple[Described, ...], constants: tuple[tuple[str, int], ...]) -> _Shapes:
    return _Shapes(arguments, constants)
