"""What a forward pass shows of the calls that it was written for. Each is a context to take a glance in."""

from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from gradproof.checking.layers.pytorch.tape.operators import OperatorMode, tensors_among, traits

GROWING = {"cosh", "cumprod", "exp", "exp2", "expm1", "mul", "prod", "sinh"}
"""These give vast values by growth, and never at a pole."""
MERGING = {"flatten", "reshape", "view"}


def _is_vast(x: Tensor) -> bool:
    """Whether the square of an entry overflows, in the dtype that kernels compute in."""
    return not x.to(torch.promote_types(x.dtype, torch.float32)).abs().square().isfinite().all()


class Overflows(OperatorMode):
    """A value grows vast and then multiplies a tensor, so the chain rule has factors at both ends of the range.

    One that is only divided by or selected away, as in a sigmoid, leaves a careful backward pass finite.
    """

    seen = _has_overflowed = False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = traits(func).name
        is_moderate = name in GROWING and not any(map(_is_vast, tensors_among(args)))
        result = func(*args, **(kwargs or {}))
        self.seen |= self._has_overflowed and name == "mul" and len(tensors_among(args)) == 2 and not is_moderate
        self._has_overflowed |= is_moderate and any(map(_is_vast, tensors_among(result)))
        return result


def _writes(name: str, target: Tensor, rest: Any) -> Tensor | None:
    """How often an operator that overwrites by index writes to each entry."""
    counts = torch.zeros_like(target, dtype=torch.float32)
    ones = [torch.ones_like(x, dtype=torch.float32) if isinstance(x, Tensor) else None for x in rest]
    if name in ("scatter", "index_copy") and len(rest) == 3 and ones[2] is not None:
        return (counts.scatter_add if name == "scatter" else counts.index_add)(rest[0], rest[1], ones[2])
    if name in ("put", "index_put") and not any(rest[2:3]):
        return getattr(torch.ops.aten, name)(counts, rest[0], ones[1], True)  # type: ignore[no-any-return]
    return None


class Collisions(OperatorMode):
    """Two values are written to one place. Torch leaves it open which stays, and gives both a gradient."""

    seen = False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, name = func(*args, **(kwargs or {})), traits(func).name
        if name in ("scatter", "index_copy", "put", "index_put") and not kwargs and args[0].is_floating_point():
            counts = _writes(name, args[0], args[1:])
            self.seen |= counts is not None and bool((counts > 1).any())
        return result


class RankAware(TorchFunctionMode):
    """The code asks how many axes a tensor has, or merges some. Broadcasting alone takes any number by accident."""

    seen = False
    could_merge = False
    """It reshapes to as many axes as there are, as `x.view(-1, H)` does to a matrix."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, name = func(*args, **(kwargs or {})), getattr(func, "__name__", "")
        asks = name in ("dim", "ndimension") or getattr(func, "__self__", None) is Tensor.ndim
        is_merging = name in MERGING and bool(args)
        self.seen |= asks or (is_merging and result.ndim < args[0].ndim)
        self.could_merge |= is_merging and result.ndim == args[0].ndim
        return result


Sign = Overflows | Collisions | RankAware
