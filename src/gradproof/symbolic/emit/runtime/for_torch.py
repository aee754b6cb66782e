"""The helpers of generated torch code."""

import functools
from typing import Any

import torch

Array = torch.Tensor


def _dtype(*values: Any) -> torch.dtype:
    """That of the results. Scalars count only among themselves, and Python's numbers not at all."""
    floats = [value for value in values if isinstance(value, torch.Tensor) and value.is_floating_point()]
    dtypes = [value.dtype for value in floats if value.ndim] or [value.dtype for value in floats]
    return functools.reduce(torch.promote_types, dtypes or [torch.float64])


def _tensors(*values: Any) -> list[Any]:
    """Numbers become tensors beside the others, and are never rounded to half precision."""
    device = next((value.device for value in values if isinstance(value, torch.Tensor)), None)
    dtype = torch.promote_types(_dtype(*values), torch.float32)
    return [
        value
        if isinstance(value, torch.Tensor)
        else torch.tensor(value, dtype=None if type(value) is int else dtype, device=device)
        for value in values
    ]


def _floats(**given: Any) -> list[Any]:
    """The arguments in one dtype, on one device. Half precision is widened to float32 until the end."""
    tensors = _tensors(*given.values())
    for name, tensor in zip(given, tensors, strict=True):
        if tensor.is_complex():
            raise TypeError(f"{name} must hold reals, not {tensor.dtype}")
    device = max(tensors, key=lambda tensor: tensor.ndim).device
    return [tensor.to(device, torch.promote_types(_dtype(*given.values()), torch.float32)) for tensor in tensors]


def _integers(name: str, value: Any, device: Any) -> Any:
    if (tensor := torch.as_tensor(value, device=device)).is_floating_point() or tensor.is_complex():
        raise TypeError(f"{name} must hold integers, not {tensor.dtype}")
    return tensor.long()


def _maker(dtype: Any, device: Any) -> Any:
    return functools.partial(torch.as_tensor, dtype=dtype, device=device)


def _filled(shape: Any, value: Any) -> Any:
    return value.expand(shape).clone(memory_format=torch.contiguous_format)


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


def _shift(largest: Any) -> Any:
    """What to subtract from exponents, so that none overflows."""
    return torch.nan_to_num(largest, nan=0.0, posinf=0.0, neginf=0.0)


def _sign(x: Any) -> Any:
    """torch's turns NaN into 0."""
    return torch.where(x.isnan(), x, x.sign())


def _amax(x: Any, dim: Any) -> Any:
    return x.amax(dim) if x.numel() else x.sum(dim) - torch.inf


def _amin(x: Any, dim: Any) -> Any:
    return x.amin(dim) if x.numel() else x.sum(dim) + torch.inf


def _unleaked(total: Any, path: str, *operands: Any) -> Any:
    """`total`, the einsum of masks and factors, without the NaN that a hidden entry times zero gives.

    It cannot first look whether there is one: under vmap, no branch may depend on values.
    """
    usable = [each if each.dtype == torch.bool else each.isfinite() for each in operands]
    clean = [torch.where(mask, each, False) for mask, each in zip(usable, operands, strict=True)]
    shown = [each if each.dtype == torch.bool else torch.ones_like(each) for each in operands]
    clean_total, usable_terms, terms = (
        torch.einsum(path, *(each.to(total.dtype) for each in group)) for group in (clean, usable, shown)
    )
    return torch.where(total.isfinite() | (usable_terms < terms), total, clean_total)


def _prod(x: Any, dims: Any) -> Any:
    for dim in reversed(dims) if isinstance(dims, tuple) else [dims]:
        x = x.prod(dim)
    return x


def _product_of_others(x: Any, dims: tuple[int, ...]) -> Any:
    """For each entry, the product of all others along the axes: those before it times those after it."""
    last = tuple(range(-len(dims), 0))
    moved = x.movedim(dims, last)
    rows = moved.flatten(-len(dims))
    one = torch.ones_like(rows[..., :1])
    before, after = (torch.cat([one, each[..., :-1]], -1).cumprod(-1) for each in (rows, rows.flip(-1)))
    return (before * after.flip(-1)).reshape(moved.shape).movedim(last, dims)


def _logdet(matrices: Any) -> Any:
    return torch.where(matrices.isfinite().all(-1).all(-1), torch.linalg.slogdet(matrices).logabsdet, torch.nan)


def _inverse(matrices: Any) -> Any:
    """That of a singular matrix is NaN, and no error: it may stand in a branch not taken."""
    inverses, failures = torch.linalg.inv_ex(matrices)
    usable = matrices.isfinite().all(-1).all(-1) & (failures == 0)
    return torch.where(usable[..., None, None], inverses, torch.nan)


def _wide(x: Any) -> Any:
    """Apple's GPUs have no float64."""
    return x if x.device.type == "mps" else x.double()


def _whole(subscript: Any) -> Any:
    """As integers. What is not a number, or too large for one, is off every axis."""
    return torch.where(subscript.abs() < 2**53, subscript, -1).long()


def _inside(array: Any, subscripts: tuple[Any, ...]) -> tuple[tuple[Any, ...], Any]:
    """Subscripts that are safe to use, and whether each entry was on the array, with an axis for each one left."""
    tests = [(each >= 0) & (each < size) for each, size in zip(subscripts, array.shape, strict=False)]
    inside = functools.reduce(torch.logical_and, tests)
    return tuple(each * inside for each in subscripts), inside[(..., *[None] * (array.ndim - len(subscripts)))]


def _gather(array: Any, *subscripts: Any) -> Any:
    """`array[subscripts]`. An entry off the array is NaN; among integers, 0."""
    safe, inside = _inside(array, subscripts)
    picked = array[safe] if array.numel() else array.new_zeros(safe[0].shape + array.shape[len(safe) :])
    return torch.where(inside, picked, torch.nan if array.is_floating_point() else 0)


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
