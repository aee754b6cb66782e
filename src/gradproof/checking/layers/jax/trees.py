"""Pytrees of arrays as nests of tensors."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
import optree
from torch import Tensor

from gradproof.checking.layers.jax.arrays import as_tensor, is_inexact, torch_dtype
from gradproof.checking.layers.pytorch.values.arguments import NAMESPACE, Step
from gradproof.errors import UsageError

ARRAYS = jax.Array | np.ndarray | np.generic


@dataclass
class Node:
    """Stands for a node that only JAX can open, as long as there are tensors in it."""

    structure: Any
    steps: tuple[Step, ...]
    leaves: list[Any]


def _node(held: Any, children: Iterable[Any]) -> Any:
    (structure, steps), leaves = held, list(children)
    is_held = structure.num_nodes > 1 and any(isinstance(leaf, Tensor) for leaf in leaves)
    return Node(structure, steps, leaves) if is_held else structure.unflatten(leaves)


def _children(node: Any) -> Any:
    return node.leaves, (node.structure, node.steps), node.steps


optree.register_pytree_node(Node, _children, _node, namespace=NAMESPACE)  # type: ignore[arg-type]


def _is_values(leaf: Any) -> bool:
    """A PRNG key, also in its raw form, is passed on as it is: no other value of it is more telling."""
    if not isinstance(leaf, jax.Array | np.ndarray | np.floating | np.complexfloating):
        return False
    return bool(torch_dtype(leaf.dtype)) and not (leaf.dtype == np.uint32 and leaf.shape[-1:] == (2,))


def as_tensors(tree: Any, made: list[tuple[Any, Tensor]]) -> Any:
    """The tree with a tensor for each array, in the dtype that JAX would give it. `made` gets each such pair."""

    def convert(leaf: Any) -> Any:
        if not _is_values(leaf):
            return leaf
        dtype = leaf.dtype if isinstance(leaf, jax.Array) else jax.dtypes.canonicalize_dtype(leaf.dtype)
        made.append((leaf, tensor := as_tensor(np.asarray(leaf, dtype))))
        return tensor

    def opened(value: Any) -> Any:
        pairs, structure = jax.tree.flatten_with_path(value)
        steps, leaves = [Step(jax.tree_util.keystr(path)) for path, _ in pairs], [convert(leaf) for _, leaf in pairs]
        return _node((structure, tuple(steps)), leaves)

    return jax.tree.map(opened, tree, is_leaf=lambda value: type(value) not in (tuple, list, dict))


def named_leaves(tree: Any, name: str) -> Iterator[tuple[str, Any]]:
    return ((name + jax.tree_util.keystr(path), leaf) for path, leaf in jax.tree.leaves_with_path(tree))


def is_variable(leaf: Any) -> bool:
    return _is_values(leaf) and is_inexact(leaf.dtype)


def objection(leaf: Any) -> str | None:
    """Why the floating arrays that this leaf is or holds cannot be tensors."""
    if _is_floating(leaf):
        return None if _is_values(leaf) else f"{leaf.dtype} is too coarse to check; cast it wider"
    if any(map(_is_floating, jax.tree.leaves(getattr(leaf, "__dict__", None)))):
        return f"JAX cannot see the arrays in a {type(leaf).__name__}; register that class as a pytree"
    return None


def _is_floating(leaf: Any) -> bool:
    return isinstance(leaf, jax.Array) and is_inexact(leaf.dtype)


def arrays_in(returned: Any) -> list[Any]:
    """What a function returned, in JAX's order."""
    leaves = jax.tree.leaves(returned)
    for why in filter(None, map(objection, leaves)):
        raise UsageError(f"in what it returns, {why}")
    return [leaf for leaf in leaves if isinstance(leaf, ARRAYS) and torch_dtype(leaf.dtype)]
