"""The tensors and attributes that a layer can reach, as they were."""

import operator
from collections import deque
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from gradproof.checking.layers.pytorch.state.reach import Binding, Reach
from gradproof.checking.layers.pytorch.values.nests import tensors_in
from gradproof.checking.layers.pytorch.values.subclasses import is_wrapper, plain
from gradproof.checking.numerics.tensors import identical

set_versions = torch._C._autograd._unsafe_set_version_counter


class _Values:
    """Values are compared, because kernels write without telling the version counter."""

    def __init__(self, held: Tensor | np.ndarray) -> None:
        self.held = held
        self.memory = plain(held).detach() if isinstance(held, Tensor) else torch.from_numpy(held)
        self.saved, self.version = self.memory.clone(), self.memory._version

    def has_changed(self) -> bool:
        return self._has_moved() or not identical(self.memory, self.saved)

    def _has_moved(self) -> bool:
        return isinstance(self.held, Tensor) and not plain(self.held).is_set_to(self.memory)

    def restore(self) -> None:
        if not identical(self.memory, self.saved):
            self.memory.copy_(self.saved)
        if isinstance(self.held, Tensor) and self._has_moved():
            self.held.data = self.memory
        set_versions((self.memory,), (self.version,))


def _is_writable(held: Any) -> bool:
    if isinstance(held, np.ndarray):
        is_native = held.dtype.kind in "bifc" and held.dtype.isnative and held.dtype.char not in "gG"
        return is_native and held.flags.writeable and min(held.strides, default=0) >= 0 and held.flags.aligned
    if not isinstance(held, Tensor) or nn.parameter.is_lazy(held) or is_wrapper(held):
        return False
    return held.layout == torch.strided and not (
        held.is_meta or held.is_nested or held.is_quantized or held.is_inference()
    )


def _contents(container: Any) -> list[Any]:
    return [*container, *container.values()] if isinstance(container, dict) else list(container)


def _saved(container: Any) -> Any:
    return dict(container) if isinstance(container, dict) else list(container)


def refill(container: Any, saved: Any) -> None:
    container.clear()
    (container.extend if isinstance(container, list | deque) else container.update)(saved)


def _holds_values(value: Any) -> bool:
    return isinstance(value, np.ndarray) or bool(tensors_in(value))


class Snapshot:
    """A module is put back whole. Anything else is if a tensor was stored in it. What a layer only notes stays: a count
    of its calls, or what it appends to a list and does not read back."""

    def __init__(self, reach: Reach, copied: Collection[int]) -> None:
        """`copied` has the identities of the tensors whose own memory the layer never gets."""
        self._values = [_Values(each) for each in reach.objects if id(each) not in copied and _is_writable(each)]
        self._bound = [(binding, binding.get()) for binding in reach.bindings]
        containers = list(reach.containers)
        self._whole: set[int] = set()
        for own in map(vars, reach.of_type(nn.Module)):
            containers += [own, own["_buffers"]] if isinstance(own["_buffers"], dict) else [own]
            self._whole.update([id(own), *map(id, own.values())])
        self._containers = [(each, _saved(each)) for each in containers]

    def _rebound(self) -> list[tuple[Binding, Any]]:
        changed = [(binding, was) for binding, was in self._bound if binding.get() is not was]
        owners = {id(binding.owner) for binding, _ in changed if _holds_values(binding.get())}
        return [(binding, was) for binding, was in changed if id(binding.owner) in owners]

    def _refilled(self, with_logs: bool) -> Iterator[tuple[Any, Any]]:
        for container, saved in self._containers:
            now, was = _contents(container), _contents(saved)
            is_log = isinstance(container, list | deque) and not with_logs and id(container) not in self._whole
            if (len(now) == len(was) or (is_log and len(now) > len(was))) and all(map(operator.is_, now, was)):
                continue
            kept = set(map(id, now)) & set(map(id, was))
            if id(container) in self._whole or any(_holds_values(each) for each in now + was if id(each) not in kept):
                yield container, saved

    def has_changed(self) -> bool:
        return bool(self._rebound() or list(self._refilled(True)) or any(each.has_changed() for each in self._values))

    def restore_notes(self) -> None:
        """Put back also what the layer only noted."""
        for binding, was in self._bound:
            if binding.get() is not was:
                binding.set(was)
        for container, was in self._containers:
            if len(now := _contents(container)) != len(_contents(was)) or not all(
                map(operator.is_, now, _contents(was))
            ):
                refill(container, was)

    def restore(self, with_logs: bool) -> None:
        for values in self._values:
            values.restore()
        for binding, was in self._rebound():
            binding.set(was)
        for container, was in list(self._refilled(with_logs)):
            refill(container, was)


@contextmanager
def without_a_trace(reach: Reach) -> Iterator[None]:
    """For a pass whose tensors are not real: it changes no values, and none of its notes may stay."""
    before, classes = Snapshot(reach, set(map(id, reach.objects))), [(each, dict(vars(each))) for each in reach.classes]
    try:
        yield
    finally:
        before.restore_notes()
        for owner, was in classes:
            for name in [name for name, value in vars(owner).items() if value is not was.get(name)]:
                setattr(owner, name, was[name]) if name in was else delattr(owner, name)
