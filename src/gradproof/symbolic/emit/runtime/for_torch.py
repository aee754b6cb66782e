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
    if isinstance(results, tuple):
        return tuple(None if each is None else each.detach() for each in results)
    return results.detach()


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
