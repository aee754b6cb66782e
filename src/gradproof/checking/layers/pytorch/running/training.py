"""Gradients that a backward pass adds to `.grad` or `main_grad` itself, in place of returning them."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction

from gradproof.checking.layers.pytorch.values.subclasses import MAIN_GRAD, plain
from gradproof.checking.numerics.tensors import Tensors


def nodes_of(outputs: Sequence[Tensor]) -> Iterator[Any]:
    """Of the graph behind these."""
    pending: list[Any] = [y.grad_fn for y in outputs]
    seen = {None}
    while pending:
        if (node := pending.pop()) not in seen:
            seen.add(node)
            pending += [edge[0] for edge in node.next_functions]
            yield node


def leaves_among(nodes: Sequence[Any]) -> Tensors:
    return [node.variable for node in nodes if not node.next_functions and hasattr(node, "variable")]


def is_hand_written(node: Any) -> bool:
    """An `autograd.Function`, in Python or C++, or a custom op."""
    return isinstance(node, BackwardCFunction) or type(node).__name__ == "CppFunction"


def step_backward(outputs: Tensors, seeds: Tensors, retain: bool, create: bool, ours: Tensors) -> None:
    """`.backward()`, as a training step calls it. Only our own leaves keep what it gives them."""
    kept = set(map(id, ours))
    others = [(leaf, leaf.grad) for leaf in leaves_among(list(nodes_of(outputs))) if id(leaf) not in kept]
    for leaf, _ in others:
        leaf.grad = None if leaf.grad is None else leaf.grad.clone()
    try:
        torch.autograd.backward(outputs, seeds, retain, create)
    finally:
        for leaf, gradient in others:
            leaf.grad = gradient


def zero_grad(leaf: Tensor, fed: Tensor) -> None:
    if leaf.is_leaf and leaf.grad is not None:
        leaf.grad = torch.zeros_like(plain(leaf))
    if isinstance(main := vars(fed).get(MAIN_GRAD), Tensor):
        main.zero_()  # In place: a forward pass may have kept hold of it.


def accumulated(leaf: Tensor, fed: Tensor, returned: Tensor | None) -> Tensor | None:
    """Add what was returned to `.grad`, as autograd would, and give the sum with `main_grad`. None if there is none."""
    own, marks = leaf.grad if leaf.is_leaf else None, vars(fed)
    # By the convention that comes with `main_grad`, what is returned beside this mark is only there to fire hooks.
    if returned is not None and not (marks.get("grad_added_to_main_grad") and not marks.get("zero_out_wgrad")):
        own = returned.clone() if own is None else own + returned
        if leaf.is_leaf:
            leaf.grad = own.detach().to_dense()
    parts = [plain(part).to_dense() for part in (own, marks.get(MAIN_GRAD)) if isinstance(part, Tensor)]
    if not any(part.any() for part in parts):
        return None if returned is None else torch.zeros_like(returned)
    return sum(parts[1:], parts[0].clone()).to(leaf.dtype)


def may_accumulate(leaf: Tensor, fed: Tensor) -> bool:
    return (leaf.is_leaf and leaf.grad is not None) or MAIN_GRAD in vars(fed)
