"""Functions that torch takes apart before any operator runs, in a way that would test or fix many sizes."""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from gradproof.checking.layers.pytorch.tape.operators import tensors_among
from gradproof.checking.layers.pytorch.tracing.rewrites import lengths_of


def _chunk(x: Tensor, chunks: int, dim: int = 0) -> Any:
    size = x.shape[dim]
    return tuple(
        x.split([size // chunks] * chunks if size % chunks == 0 else lengths_of(size, size // chunks + 1), dim)
    )


def _one_hot(tensor: Tensor, num_classes: Any = -1) -> Tensor:
    if isinstance(num_classes, int) and num_classes < 0:
        num_classes = tensor.max().item() + 1
    classes = torch.arange(num_classes, device=tensor.device)
    labels = classes.expand(*tensor.shape, -1).gather(-1, tensor[..., None])  # It too refuses a label off the axis.
    return (labels == classes).long()


def _matmul(input: Tensor, other: Tensor) -> Tensor:
    if other.ndim == 1:
        return _matmul(input, other[:, None])[..., 0]
    torch._check(input.shape[-1] == other.shape[-2])
    return (input[..., None] * (other if input.ndim == 1 else other.unsqueeze(-3))).sum(-2)


def _linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return _matmul(input, weight.t()) if bias is None else _matmul(input, weight.t()) + bias


def _einsum(equation: str, *operands: Any) -> Tensor:
    tensors = tensors_among(operands)
    given, arrow, wanted = equation.replace(" ", "").partition("->")
    batch = "".join(map(chr, range(ord("α"), ord("ω"))))
    pairs = list(zip(given.split(","), tensors, strict=True))
    labels = [own.replace("...", batch[len(batch) - (x.ndim - len(own) + 3) :]) for own, x in pairs]
    every = "".join(sorted(set("".join(labels))))
    spread = "".join(each for each in every if each in batch)
    once = "".join(each for each in every if given.count(each) == 1)
    kept = wanted.replace("...", spread) if arrow else spread + once
    if any(len(set(own)) < len(own) for own in labels):
        return torch.einsum(equation, *tensors)
    order = kept + "".join(each for each in every if each not in kept)
    factors = [
        x.permute([own.index(each) for each in order if each in own])[
            tuple(slice(None) if each in own else None for each in order)
        ]
        for own, x in zip(labels, tensors, strict=True)
    ]
    product = functools.reduce(torch.mul, factors)
    return product.sum(list(range(len(kept), len(order)))) if order != kept else product


def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    if enable_gqa:
        key, value = (x.repeat_interleave(query.shape[-3] // x.shape[-3], -3) for x in (key, value))
    scores = _matmul(query, key.mT) * (query.shape[-1] ** -0.5 if scale is None else scale)
    if is_causal:
        attn_mask = scores.new_ones(scores.shape[-2:], dtype=torch.bool).tril()
    if attn_mask is not None:
        scores = scores.where(attn_mask, -torch.inf) if attn_mask.dtype == torch.bool else scores + attn_mask
    return _matmul(torch.dropout(scores.softmax(-1), dropout_p, True), value)


def _dropout(input: Tensor, p: float, train: bool) -> Tensor:
    """With nothing to drop, the real one returns no copy."""
    return torch.dropout(input, p, train) if train and p else input


def _given_data(x: Tensor, data: Tensor) -> None:
    """`x.data = data` keeps the gradient of `x`, as a write to a copy of it does."""
    if x.requires_grad:
        with torch.enable_grad():
            data = x.to(data.dtype, copy=True).view(data.shape).detach().copy_(data.detach())
    x.data = data


OWN: dict[Any, Callable[..., Any]] = {
    **dict.fromkeys([torch.chunk, Tensor.chunk], _chunk),
    **dict.fromkeys([torch.matmul, Tensor.matmul, Tensor.__matmul__], _matmul),
    torch._C._nn.linear: _linear,
    torch._C._nn.one_hot: _one_hot,
    torch._C._nn.scaled_dot_product_attention: _attention,
    torch.einsum: _einsum,
    torch.dropout: _dropout,
    F.dropout: lambda input, p, training, inplace: F.dropout(input, p, True, inplace) if training and p else input,
}


class Functions(TorchFunctionMode):
    """Sees every function that the code calls, also those that run no operator."""

    error: Exception | None = None
    """The last that was raised. Code that catches one takes a path that it may never take with real tensors."""
    has_hooks = False
    is_running = False

    def __init__(self, as_autograd: bool) -> None:
        super().__init__()
        self._own = OWN | ({vars(torch._C.TensorBase)["data"].__set__: _given_data} if as_autograd else {})

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.has_hooks |= func is Tensor.register_hook
        self.is_running = True
        try:
            return (func if kwargs and "out" in kwargs else self._own.get(func, func))(*args, **kwargs or {})
        except Exception as error:
            self.error = self.error if isinstance(error, AttributeError) else error
            raise
        finally:
            self.is_running = False
