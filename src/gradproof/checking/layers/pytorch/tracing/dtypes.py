"""What a dtype means for exact arithmetic."""

from typing import Any

import torch
from torch import Tensor

from gradproof.symbolic.reading.program import Kind

MOVING = frozenset(["clone", "where", "masked_fill", "cat", "flip", "gather", "index", "full", "arange"])


def kind_of(dtype: torch.dtype) -> Kind:
    if dtype.is_complex:
        return "other"
    return "real" if dtype.is_floating_point else "boolean" if dtype == torch.bool else "integer"


def keeps_values(name: str, operands: list[Any], result: Tensor, is_cast: bool) -> bool:
    """False for whole numbers that may have wrapped round, or been cut from floats inside the operator."""
    if (
        result.is_floating_point()
        or name.startswith("arg")
        or (name in ("max", "min", "topk", "sort") and result.dtype == torch.int64)
    ):
        return True
    dtypes = {x.dtype if isinstance(x, Tensor) else torch.float64 for x in operands}
    if result.dtype == torch.bool:
        return name in MOVING or not is_cast
    if result.dtype.itemsize < 4:
        return name in MOVING - {"arange"} and dtypes <= {result.dtype, torch.bool}
    return name == "to_integer" or not any(dtype.is_floating_point for dtype in dtypes)
