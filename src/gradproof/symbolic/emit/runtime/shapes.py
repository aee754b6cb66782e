"""Matching the shapes of arguments to a formula's sizes, for both targets."""

import math
import numbers
from typing import Any

Axis = str | int | tuple[str | int, ...]


class _Shapes:
    """Reads the sizes off the arguments, and refuses arguments that disagree."""

    def __init__(self, shapes: dict[str, tuple[tuple[int, ...], list[Axis]]], sizes: dict[str, int]) -> None:
        self.shapes, self.sizes = shapes, dict(sizes)
        self.origins = {size: f"the constant {size} is {value}" for size, value in sizes.items()}
        self.batch: tuple[int, ...] = ()
        for size, value in sizes.items():
            self.require(isinstance(value, numbers.Integral) and value > 0, f"{size} to be a positive whole number")
        splits = []
        for name, (shape, axes) in shapes.items():
            lengths, extra = list(shape), len(shape) - len(axes)
            if extra < -1 if "..." in axes else extra:
                raise ValueError(f"{self._describe(name)}, which is the wrong number of axes")
            if "..." in axes:
                start = axes.index("...")
                batch = shape[start : start + extra + 1]
                if "..." in self.sizes and batch != self.batch:
                    raise ValueError(
                        f"the axes in ... disagree: {self._describe(name)}, but {self._describe(self.origins['...'])}"
                    )
                self.batch, lengths[start : start + extra + 1] = batch, [math.prod(batch)]
            for axis, length in zip(axes, lengths, strict=True):
                if isinstance(axis, tuple):
                    splits.append((len(axis), name, axis, length))
                else:
                    self._match(name, axis, length)
        for _, name, parts, length in sorted(splits, key=lambda split: split[0]):
            last = next((part for part in parts if isinstance(part, str) and part not in self.sizes), parts[-1])
            others = math.prod(self._size(part) for n, part in enumerate(parts) if n != parts.index(last))
            if not others or length % others:
                raise ValueError(f"{self._describe(name)}, but {length} is not a multiple of {others}")
            self._match(name, last, length // others)

    def _size(self, size: str | int) -> int:
        return self.sizes[size] if isinstance(size, str) else size

    def _describe(self, name: str) -> str:
        shape, axes = self.shapes[name]
        return f"{name}{axes} has shape {shape}".replace("'", "")

    def _match(self, name: str, size: str | int, length: int) -> None:
        if isinstance(size, str) and size not in self.sizes:
            self.sizes[size], self.origins[size] = length, name
        elif self._size(size) != length:
            origin = self.origins[size] if isinstance(size, str) else "that size is fixed"
            origin = self._describe(origin) if origin in self.shapes else origin
            raise ValueError(f"the size {size} disagrees: {self._describe(name)}, but {origin}")

    def require(self, holds: bool, what: str) -> None:
        if not holds:
            raise ValueError(f"the formula needs {what}, but the sizes are {self.sizes}")

    def computed(self, size: str, value: int) -> None:
        self.require(value >= 0 and self.sizes.setdefault(size, value) == value, f"{size} to be the length of an axis")

    def require_range(self, name: str, values: Any, size: str | int, sentinel: int | None = None) -> None:
        outside = (values < 0) | (values >= self._size(size))
        outside = outside if sentinel is None else outside & (values != sentinel)
        if outside.any():
            raise ValueError(f"{name} holds {int(values[outside][0])}, which is not in range({self._size(size)})")

    def inner_shape(self, axes: list[Axis]) -> tuple[int, ...]:
        """With one axis for each subscript."""
        return tuple(self._size(size) for axis in axes for size in (axis if isinstance(axis, tuple) else [axis]))

    def outer_shape(self, axes: list[Axis]) -> tuple[int, ...]:
        """As the caller sees it."""
        lengths = [self.batch if axis == "..." else (math.prod(self.inner_shape([axis])),) for axis in axes]
        return tuple(length for part in lengths for length in part)
