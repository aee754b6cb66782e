"""What a forward pass shows of the calls that it was written for. Each is a context to take a glance in."""

from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from gradproof.checking.layers.pytorch.tape.operators import OperatorMode, tensors_among, traits
from gradproof.checking.numerics.tensors import all_finite

GROWING = {"cosh", "cumprod", "exp", "exp2", "expm1", "mul", "prod", "sinh"}
"""From finite operands these give infinity only by overflow, and never at a pole."""
MERGING = {"flatten", "reshape", "view"}


class Overflows(OperatorMode):
    """A value overflows and then multiplies a tensor, so the chain rule has an infinite factor.

    An infinity that is only divided by or selected away, as in a sigmoid, leaves a careful backward pass finite.
    """

    seen = _has_overflowed = False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = traits(func).name
        finite = [all_finite(torch.as_tensor(x)) for x in args[:2]] if name in GROWING else [False]
        result = func(*args, **(kwargs or {}))
        self.seen |= self._has_overflowed and name == "mul" and len(tensors_among(args)) == 2 and not all(finite)
        self._has_overflowed |= all(finite) and not all(map(all_finite, tensors_among(result)))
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

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, name = func(*args, **(kwargs or {})), getattr(func, "__name__", "")
        asks = name in ("dim", "ndimension") or getattr(func, "__self__", None) is Tensor.ndim
        self.seen |= asks or bool(name in MERGING and args and result.ndim < args[0].ndim)
        return result


Sign = Overflows | Collisions | RankAware
