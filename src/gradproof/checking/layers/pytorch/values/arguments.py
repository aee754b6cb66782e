"""The arguments of a call, with the tensors taken out."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import optree
from torch import Tensor

from gradproof.checking.layers.pytorch.values.nests import ATOMS, Holder
from gradproof.checking.layers.pytorch.values.sparse import is_sparse, with_pattern
from gradproof.checking.layers.pytorch.values.subclasses import dressed, is_special, is_wrapper

NAMESPACE = "gradproof"


class Step(str):
    """A part of the path to a leaf that is already spelt out, such as ".weight"."""


class Arguments:
    """Positional and keyword arguments, nested in containers and in other objects."""

    def __init__(self, args: Sequence[Any], kwargs: Mapping[str, Any], names: Sequence[str]) -> None:
        self.count, self.keywords = len(args), list(kwargs)
        self.leaves: list[Any] = []
        """All that is in a container, and the tensors in any other object."""
        self.names: list[str] = []
        """The name of each leaf."""
        self._specs: list[optree.PyTreeSpec | None] = []
        self._starts: list[int] = []
        self._holders: list[tuple[int, Holder]] = []
        for name, value in zip(names, args, strict=True):
            self._add(name, value)
        self.positional_leaves = len(self.leaves)
        for name, value in kwargs.items():
            self._add(name, value)
        self._special = [
            k
            for k, leaf in enumerate(self.leaves)
            if isinstance(leaf, Tensor) and is_special(leaf) and not is_wrapper(leaf)
        ]
        self.is_flat = not (kwargs or self._special or any(spec is not None for spec in self._specs))
        """Whether there are only plain positional tensors."""
        self.slot_of: dict[int, int] = {}
        """For each leaf that is a tensor, its slot."""
        self.patterns: dict[int, Tensor] = {}
        """By slot, the user's sparse tensors. Their stored values may stand for them."""

    def _add(self, name: str, value: Any) -> None:
        self._starts.append(len(self.leaves))
        if isinstance(value, Tensor):
            self._specs.append(None)
            self.leaves.append(value)
            self.names.append(name)
            return
        with optree.dict_insertion_ordered(True, namespace=NAMESPACE):
            paths, leaves, spec = optree.tree_flatten_with_path(value, none_is_leaf=True, namespace=NAMESPACE)
        self._specs.append(spec)
        for path, leaf in zip(paths, leaves, strict=True):
            named = {(whole := name + "".join(step if type(step) is Step else f"[{step!r}]" for step in path)): leaf}
            if type(leaf) not in ATOMS and not isinstance(leaf, Tensor) and (holder := Holder(leaf, whole)).tensors:
                self._holders.append((len(self.leaves), holder))
                named = holder.tensors
            self.leaves += named.values()
            self.names += named

    @property
    def in_objects(self) -> set[int]:
        """The identities of the tensors that are not simply in containers."""
        return {id(x) for _, holder in self._holders for x in holder.tensors.values()}

    def leaves_of(self, position: int) -> range:
        """Of a positional argument."""
        return range(*[*self._starts, len(self.leaves)][position : position + 2])

    def others(self) -> list[tuple[str, object]]:
        """By name, what the layer is given beside the slots: modules, generators, functions and the like."""
        found = [(self.names[k], leaf) for k, leaf in enumerate(self.leaves) if k not in self.slot_of]
        found += [
            (f"{self.names[k]}.{name}", held) for k in self._special for name, held in vars(self.leaves[k]).items()
        ]
        return found + [each for _, holder in self._holders for each in holder.others.items()]

    def fill(self, tensors: Sequence[Any]) -> tuple[list[Any], dict[str, Any]]:
        """The arguments with these tensors, one per slot, in place of the user's."""
        tensors, leaves = list(tensors), list(self.leaves)
        for slot, like in {self.slot_of[leaf]: leaves[leaf] for leaf in self._special}.items():
            tensors[slot] = dressed(tensors[slot], like) if isinstance(tensors[slot], Tensor) else tensors[slot]
        for slot, like in self.patterns.items():
            if isinstance(tensors[slot], Tensor) and not is_sparse(tensors[slot]):
                tensors[slot] = with_pattern(tensors[slot], like)
        for leaf, slot in self.slot_of.items():
            leaves[leaf] = tensors[slot]
        return self.rebuilt(leaves)

    def rebuilt(self, leaves: Sequence[Any]) -> tuple[list[Any], dict[str, Any]]:
        """The arguments with other leaves."""
        leaves = list(leaves)
        for start, holder in reversed(self._holders):
            inside = slice(start, start + len(holder.tensors))
            leaves[inside] = [holder.holding(leaves[inside])]
        rest = iter(leaves)
        values = [
            next(rest) if spec is None else spec.unflatten(itertools.islice(rest, spec.num_leaves))
            for spec in self._specs
        ]
        return values[: self.count], dict(zip(self.keywords, values[self.count :], strict=True))
