"""Copies between JAX arrays and tensors."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch
from torch import Tensor

from gradproof.checking.numerics.tensors import dtype_name


def is_key(dtype: Any) -> bool:
    return bool(jnp.issubdtype(dtype, jax.dtypes.prng_key))


def is_inexact(dtype: Any) -> bool:
    return bool(jnp.issubdtype(dtype, jnp.inexact))


def torch_dtype(dtype: Any) -> torch.dtype | None:
    """None where torch has no such tensors, as for PRNG keys."""
    found = getattr(torch, dtype.name, None)
    return found if isinstance(found, torch.dtype) and jax.dtypes.itemsize_bits(dtype) >= 8 else None


def jax_dtype(dtype: torch.dtype) -> np.dtype[Any]:
    return jnp.dtype(dtype_name(dtype))


def as_tensor(array: Any) -> Tensor:
    values = np.array(array, order="C")
    if values.dtype.isbuiltin == 1:
        return torch.from_numpy(values)
    return torch.from_numpy(values.astype(np.float32)).to(torch_dtype(values.dtype))  # NumPy itself has no bfloat16.


def as_array(tensor: Tensor, dtype: Any) -> np.ndarray:
    is_foreign = tensor.is_floating_point() and tensor.itemsize < 4
    return (tensor.detach().float() if is_foreign else tensor).numpy(force=True).astype(dtype, order="C")
