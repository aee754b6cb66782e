"""Operators in terms of simpler ones, where torch's own way would fix a size, or pass over a size of 1.

Each Python test on a size here is a guard, so both of its sides get followed.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._decomp import decomposition_table

from gradproof.checking.layers.pytorch.tape.operators import traits

aten = torch.ops.aten


def on_axis(position: Any, size: Any) -> Any:
    """As a slice takes its ends."""
    if position < 0:
        return position + size if position + size >= 0 else 0
    return size if (isinstance(position, int) and position >= 2**62) or position > size else position


def slice_options(x: Tensor, dim: int = 0, start: Any = None, end: Any = None, step: Any = 1) -> tuple[Any, ...]:
    size = x.shape[dim]
    start, end = (
        on_axis(start or 0 if isinstance(start, int | None) else start, size),
        size if end is None else on_axis(end, size),
    )
    return x, dim, start, end if end >= start else start, step


def select_options(x: Tensor, dim: int, index: Any) -> tuple[Any, ...]:
    if not -x.shape[dim] <= index < x.shape[dim]:
        raise IndexError(f"index {index} is out of range")
    return x, dim, index + x.shape[dim] if index < 0 else index


def _squeeze(x: Tensor, dim: int | Sequence[int] | None = None) -> Tensor:
    dims = (
        range(x.ndim) if dim is None else [each % max(x.ndim, 1) for each in ([dim] if isinstance(dim, int) else dim)]
    )
    for n in reversed(range(x.ndim)):
        x = x.select(n, 0) if n in dims and x.shape[n] == 1 else x
    return aten.alias(x)  # type: ignore[no-any-return]


def _pieces(x: Tensor, split_sizes: Sequence[Any], dim: int = 0) -> list[Tensor]:
    if sum(split_sizes) != x.shape[dim]:
        raise RuntimeError("the pieces do not add up to the axis")
    return [aten.slice(x, dim, sum(split_sizes[:n]), sum(split_sizes[: n + 1])) for n in range(len(split_sizes))]


def lengths_of(total: Any, longest: Any) -> list[Any]:
    lengths = []
    while total > longest > 0:
        lengths.append(longest)
        total = total - longest
    return [*lengths, total]


def _written(view: Any) -> Callable[..., Tensor]:
    def scatter(x: Tensor, src: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        view(result := x.clone(), *args, **kwargs).copy_(src)
        return result

    return scatter


def _repeat(x: Tensor, repeats: Sequence[Any]) -> Tensor:
    shape = [*[1] * (len(repeats) - x.ndim), *x.shape]
    pairs = list(zip(repeats, shape, strict=True))
    tiles = x.reshape([each for size in shape for each in (1, size)]).expand([each for pair in pairs for each in pair])
    return tiles.clone(memory_format=torch.contiguous_format).view([times * size for times, size in pairs])


def _roll(x: Tensor, shifts: Sequence[Any], dims: Sequence[int] = ()) -> Tensor:
    if not dims:
        return _roll(x.reshape(-1), shifts, [0]).reshape(x.shape)
    for shift, dim in zip(shifts, dims, strict=True):
        size = x.shape[dim]
        cut = size - shift if 0 <= shift < size else -shift if 0 < -shift < size else -shift % size
        x = torch.cat(_pieces(x, [cut, size - cut], dim)[::-1], dim)
    return x


def _eye(n: Any, m: Any = None, dtype: torch.dtype | None = None, device: Any = None, **_: Any) -> Tensor:
    rows, columns = (torch.arange(size, device=device) for size in (n, n if m is None else m))
    return (rows[:, None] == columns).to(dtype or torch.get_default_dtype())


REWRITES: dict[str, Callable[..., Any]] = {
    "squeeze": _squeeze,
    "split_with_sizes": _pieces,
    "split": lambda x, size, dim=0: _pieces(x, lengths_of(x.shape[dim], size), dim),
    "unbind": lambda x, dim=0: [x.select(dim, n) for n in range(x.shape[dim])],
    "slice_scatter": _written(aten.slice),
    "select_scatter": _written(aten.select),
    "diagonal_scatter": _written(aten.diagonal),
    "copy": lambda x, src, non_blocking=False: aten._to_copy(src.expand(x.shape), dtype=x.dtype, device=x.device),
    "fill": lambda x, value: aten.copy(x, value) if isinstance(value, Tensor) else torch.full_like(x, value),
    "zero": torch.zeros_like,
    "eye": _eye,
    "repeat": _repeat,
    "roll": _roll,
}


def _convolved(x: Tensor, weight: Tensor, bias: Tensor | None, *options: Any) -> Tensor:
    *steps, transposed, extra, groups = options
    torch._check(x.shape[1] == (weight.shape[0] if transposed else weight.shape[1] * groups))
    torch._check(weight.shape[0] % groups == 0)
    shape = [x.shape[0], weight.shape[1] * groups if transposed else weight.shape[0]]
    torch._check(bias is None or bias.shape[0] == shape[1])
    for axis, (size, width) in enumerate(zip(x.shape[2:], weight.shape[2:], strict=True)):
        stride, padding, dilation, more = (each[axis % len(each)] for each in (*steps, extra))
        reach = dilation * (width - 1) + 1 - 2 * padding
        shape.append((size - 1) * stride + reach + more if transposed else (size - reach) // stride + 1)
        torch._check(shape[-1] >= 1 if transposed else size >= reach)
    return x.new_empty(shape)


def _convolved_back(dy: Tensor, x: Tensor, weight: Tensor, *options: Any) -> tuple[Tensor | None, ...]:
    shapes = x.shape, weight.shape, dy.shape[1:2]
    return tuple(
        dy.new_empty(shape) if is_wanted else None for shape, is_wanted in zip(shapes, options[-1], strict=True)
    )


RESULTS: dict[str, Callable[..., Any]] = {"convolution": _convolved, "convolution_backward": _convolved_back}
"""Empty results, where torch would test many sizes to choose a kernel."""


def functional(func: Any, kwargs: dict[str, Any]) -> Any:
    """The operator that returns what this one writes."""
    if torch.Tag.inplace_view in func.tags or not ("out" in kwargs or func.overloadpacket.__name__.endswith("_")):
        return None
    return getattr(aten, traits(func).name, None)


def in_simpler_terms(func: Any) -> Any:
    name = traits(func).name
    if name in REWRITES and func.namespace == "aten" and not traits(func).writes:
        return REWRITES[name]
    return decomposition_table.get(func) or getattr(func, "impl_aten", None) or func.decompose
