"""The helpers of generated torch code."""

import functools
from typing import Any

import torch

from .shapes import Axis, _matched

Array = torch.Tensor


def _tensors(*values: Any) -> list[Any]:
    """Numbers become tensors beside the first tensor."""
    device = next((value.device for value in values if isinstance(value, torch.Tensor)), None)
    dtypes = [value.dtype for value in values if isinstance(value, torch.Tensor) and value.is_floating_point()]
    dtype = functools.reduce(torch.promote_types, dtypes or [torch.float64])
    return [
        value
        if isinstance(value, torch.Tensor)
        else torch.tensor(value, dtype=None if type(value) is int else dtype, device=device)
        for value in values
    ]


class _Call:
    """Checks the arguments, and brings them to one dtype. Half precision is widened to float32 until the end."""

    def __init__(self, given: dict[str, Any], sizes: Any = (), integers: Any = ()) -> None:
        arrays = dict(zip(given, _tensors(*(entry[0] for entry in given.values())), strict=True))
        self.shapes = _matched(tuple((name, tuple(arrays[name].shape), given[name][1:]) for name in given), sizes)
        for name, array in arrays.items():
            if array.is_complex() or (name in integers and array.is_floating_point()):
                raise TypeError(f"{name} must hold {'integers' if name in integers else 'reals'}, not {array.dtype}")
        floats = [array for array in arrays.values() if array.is_floating_point()]
        dtypes = [array.dtype for array in floats if array.ndim] or [array.dtype for array in floats]
        self.result_dtype = functools.reduce(torch.promote_types, dtypes or [torch.float64])
        self.dtype = torch.promote_types(self.result_dtype, torch.float32)
        self.device = max(arrays.values(), key=lambda array: array.ndim).device
        self.arrays: list[Any] = [
            (self.integer if name in integers else self.real)(array).reshape(shape)
            for (name, array), shape in zip(arrays.items(), self.shapes.inner, strict=True)
        ]

    number = float

    def real(self, value: Any) -> Any:
        return torch.as_tensor(value, dtype=self.dtype, device=self.device)

    def integer(self, value: Any) -> Any:
        return torch.as_tensor(value, dtype=torch.int64, device=self.device)

    def range(self, size: int) -> Any:
        return torch.arange(size, device=self.device)

    def filled(self, value: Any, *shape: int) -> Any:
        return self.real(value).expand(shape).clone(memory_format=torch.contiguous_format)

    def result(self, value: Any, *axes: Axis) -> Array:
        return torch.reshape(value, self.shapes.outer_shape(axes)).to(self.result_dtype)


def _detached(results: Any) -> Any:
    """Autograd forbids writing to a view that a Function has made."""
    return tuple(each.detach() for each in results) if isinstance(results, tuple) else results.detach()


class _Last(torch.autograd.Function):
    """Runs a derivative that has none of its own, so that differentiating it is an error and never a silent zero."""

    generate_vmap_rule = True

    @staticmethod
    def forward(function: Any, *tensors: Any) -> Any:
        return function(*tensors)

    @staticmethod
    def setup_context(ctx: Any, given: Any, output: Any) -> None:
        pass

    @staticmethod
    def backward(ctx: Any, *seeds: Any) -> Any:
        raise NotImplementedError("a generated layer has backward, double backward and jvp, and no further derivative")

    jvp = backward


def _last(function: Any, constants: dict[str, Any], *tensors: Any) -> Any:
    return _Last.apply(functools.partial(function, **constants), *tensors)  # type: ignore[no-untyped-call]


def _finite(x: Any) -> Any:
    return torch.nan_to_num(x, nan=0.0, posinf=0.0, neginf=0.0)


def _inside(array: Any, subscripts: tuple[Any, ...]) -> tuple[tuple[Any, ...], Any]:
    """Subscripts that are safe to use, and whether each entry was on the array, with an axis for each one left."""
    tests = [(each >= 0) & (each < size) for each, size in zip(subscripts, array.shape, strict=False)]
    inside = functools.reduce(torch.logical_and, tests)
    return tuple(each * inside for each in subscripts), inside[(..., *[None] * (array.ndim - len(subscripts)))]


def _gather(array: Any, *subscripts: Any) -> Any:
    """`array[subscripts]`. An entry off the array is undefined: NaN, or -1 among integers."""
    safe, inside = _inside(array, subscripts)
    return torch.where(inside, array[safe], torch.nan if array.is_floating_point() else -1)


def _scatter(base: Any, values: Any, *subscripts: Any) -> Any:
    """`base`, with the values added at the subscripts. Repeats accumulate, and what is off the array is dropped."""
    safe, inside = _inside(base, subscripts)
    return base.index_put(safe, torch.where(inside, values, 0), accumulate=True)


def _scatter_max(base: Any, values: Any, *subscripts: Any) -> Any:
    safe, inside = _inside(base, subscripts)
    places = torch.arange(base.numel(), device=base.device).view(base.shape)[safe]
    values = torch.where(inside, values, -torch.inf).expand(places.shape)
    return base.flatten().scatter_reduce(0, places.flatten(), values.flatten(), "amax").view(base.shape)
