"""Building and registering a faulty layer, its twin, and the call that tells them apart."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

import torch
from torch.autograd import Function
from torch.autograd.function import once_differentiable

from tests.corpus.case import Case
from tests.corpus.unseen.pairs import kernel
from tests.corpus.unseen3.calls import once


@dataclass(frozen=True)
class Witness:
    """Where a fault shows: other arguments (by default the example's), another way of calling, or both."""

    args: Callable | None = None
    call: Callable = once


@dataclass
class Registry:
    """One set of cases."""

    cases: list[Case] = field(default_factory=list)
    forwards: dict[str, Callable] = field(default_factory=dict)
    """Each case's forward code, by name: plain PyTorch, so autograd can confirm the label."""
    witnesses: dict[str, Witness] = field(default_factory=dict)

    def pair(self, name, forward, *, wrong, why, witness, against=True, stateful=False, **shared):
        """Register "<layer>/<fault>" and its twin.

        Decorates a backward that takes `faulty`, the cotangents, then the arguments. With `stateful`, it decorates
        a factory instead, which takes `faulty` and returns a forward and a backward that take `ctx`.
        """

        def register(code):
            title = name.partition("/")[0].title().replace("-", "")

            def build(faulty):
                if stateful:
                    return function(title, *map(without_autocast, code(faulty)))
                return kernel(title, without_autocast(forward), without_autocast(partial(code, faulty)))

            common = {"against": forward if against else None, **shared}
            self.cases.append(Case(name, build(True), wrong=wrong, why=why, **common))
            self.cases.append(Case(f"{name}/fixed", build(False), why="The fault is removed.", **common))
            self.forwards[name] = self.forwards[f"{name}/fixed"] = forward
            self.witnesses[name] = self.witnesses[f"{name}/fixed"] = witness
            return code

        return register


REGISTRY = Registry()
CASES, pair = REGISTRY.cases, REGISTRY.pair


def function(title, forward, backward):
    methods = {"forward": staticmethod(forward), "backward": staticmethod(once_differentiable(backward))}
    return type(title, (Function,), methods).apply


def without_autocast(code):
    """Autocast does not reach inside a compiled kernel."""

    def run(*args):
        with torch.autocast("cpu", enabled=False):
            return code(*args)

    return run


def require(condition, message):
    if not condition:
        raise ValueError(message)


def sized(shapes, *tensors):
    """Refuse tensors that are empty or do not have the named shapes."""
    sizes = {}
    for names, x in zip(map(str.split, shapes.split(",")), tensors, strict=True):
        fits = x.dim() == len(names) and all(sizes.setdefault(a, n) == n for a, n in zip(names, x.shape, strict=True))
        require(fits and x.numel() > 0, f"expected non-empty shapes {shapes}, got {[tuple(t.shape) for t in tensors]}")


def wide(x):
    return x.to(torch.promote_types(x.dtype, torch.float32))


def as_if_contiguous(x):
    """What a kernel that ignores strides reads, with zeros standing in for memory past the allocation."""
    count = min(x.numel(), x.untyped_storage().nbytes() // x.element_size() - x.storage_offset())
    return torch.cat([x.as_strided((count,), (1,)), x.new_zeros(x.numel() - count)]).view(x.shape)


def draw(dtype, *shapes):
    """One normal tensor that requires grad for each shape."""
    return tuple(torch.randn(shape, dtype=dtype, requires_grad=True) for shape in shapes)
