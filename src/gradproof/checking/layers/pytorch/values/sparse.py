"""A sparse variable is its stored values. The pattern is fixed, and what a gradient has outside it does not count."""

import torch
from torch import Tensor

BY_ROWS = (torch.sparse_csr, torch.sparse_bsr)
LAYOUTS = (torch.sparse_coo, *BY_ROWS, torch.sparse_csc, torch.sparse_bsc)


def is_sparse(value: object) -> bool:
    return isinstance(value, Tensor) and value.layout in LAYOUTS


def stored(tensor: Tensor) -> Tensor:
    """The values that it holds in memory, outside any graph."""
    if not is_sparse(tensor):
        return tensor.detach()
    return (tensor.detach()._values() if tensor.is_sparse else tensor.detach().values()).detach()


def with_pattern(values: Tensor, like: Tensor) -> Tensor:
    """The inverse of `stored`, under autograd. The indices are copies, since a layer may write to them."""
    like, values = like.detach(), values.contiguous()
    if like.is_sparse:
        indices = like._indices().to(values.device, copy=True)
        return torch.sparse_coo_tensor(
            indices, values, like.shape, check_invariants=False, is_coalesced=like.is_coalesced()
        )
    by_rows = like.layout in BY_ROWS
    pair = (like.crow_indices(), like.col_indices()) if by_rows else (like.ccol_indices(), like.row_indices())
    compressed, plain = (each.to(values.device, copy=True) for each in pair)
    return torch.sparse_compressed_tensor(
        compressed, plain, values, like.shape, layout=like.layout, device=values.device, check_invariants=False
    )


def densified(output: Tensor) -> Tensor:
    """A sparse one gets its cotangent on its own pattern, as it would from torch's operators."""
    return output.to_dense(masked_grad=True) if is_sparse(output) else output
