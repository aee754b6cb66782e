"""A layer with its arguments, as a function from real tensors to real tensors that is safe to call many times."""

import copy
import itertools
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, Self

import optree
import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.autograd.graph import _engine_run_backward

from gradproof.checking.state import State, Undo
from gradproof.checking.tensors import Cotangents, Tensors, as_native, as_real, is_inexact

Arrange = Callable[[int, Tensor], Tensor]
"""Makes the copy of the tensor at a position that the layer is given, in some memory layout."""

# Copies reuse addresses. Each gets a version of its own, so that a cache keyed on address and version stays valid.
_versions = itertools.count(1 << 16, 4)
_set_versions = torch._C._autograd._unsafe_set_version_counter


class LayerError(Exception):
    """The layer raised. The original exception is the `__cause__`."""

    def __init__(self, stage: str, error: Exception) -> None:
        first_line = next(iter(str(error).strip().splitlines()), "")
        super().__init__(f"{stage} raised {type(error).__name__}" + (f": {first_line[:200]}" if first_line else ""))
        self.stage, self.error = stage, error


class WrongShape(ValueError):
    """A gradient that does not have its argument's shape. We raise it, but it is no refusal: the layer is wrong."""


@dataclass(frozen=True)
class Slot:
    """One distinct tensor of the call."""

    name: str
    tensor: Tensor
    """The user's tensor. It is only read."""
    varies: bool
    """Whether its gradient is checked."""
    captured: bool = False
    """The layer holds it itself, as a module does its parameters, so its data is swapped for each pass."""


@dataclass
class Pass:
    """One forward pass, with its graph."""

    leaves: Tensors
    """What gradients are taken with respect to: one per variable."""
    fed: Tensors
    """The tensors that the layer was given: one per slot."""
    returned: Tensors
    """All tensors that it returned."""
    versions: Sequence[int] = ()
    """The version of each fed tensor before the pass."""

    def __post_init__(self) -> None:
        self.native = [y for y in self.returned if is_inexact(y)]
        self.outputs = [as_real(y.detach()) for y in self.native]
        """The floating outputs. They alias what the layer returned."""
        self.sent: list[Tensor | None] = []
        """The cotangents that the last backward pass was given."""
        self.missing: set[int] = set()
        """The variables for which the last backward pass gave None."""

    def backward(
        self, cotangents: Cotangents, *, retain: bool = False, create: bool = False, arrange: Arrange | None = None
    ) -> Tensors:
        """The gradient of each variable; zeros where there is none."""
        self.sent, outputs, seeds = [], [], []
        for k, (v, y) in enumerate(zip(cotangents, self.native, strict=True)):
            self.sent.append(None if v is None or not y.requires_grad else _send(k, as_native(v, y), y, arrange))
            if (seed := self.sent[-1]) is not None:
                outputs.append(y)
                seeds.append(seed)
        wanted = tuple([leaf for leaf in self.leaves if leaf.requires_grad])
        found: Sequence[Tensor | None] = [None] * len(wanted)
        if outputs and wanted:
            # What `torch.autograd.grad` calls, less its checks of the seeds: they cost as much as a small pass.
            try:
                found = _engine_run_backward(
                    tuple(outputs), tuple(seeds), retain or create, create, wanted, True, accumulate_grad=False
                )
            except Exception as error:
                raise LayerError("backward", error) from error
        remaining, gradients, self.missing = iter(found), [], set()
        for k, leaf in enumerate(self.leaves):
            if (gradient := next(remaining) if leaf.requires_grad else None) is None:
                self.missing.add(k)
            gradients.append(as_real(torch.zeros_like(leaf) if gradient is None else gradient))
        return gradients


def _send(position: int, cotangent: Tensor, output: Tensor, arrange: Arrange | None) -> Tensor:
    if output.layout != torch.strided:
        return cotangent.to_sparse(layout=output.layout)
    return arrange(position, cotangent) if arrange else cotangent.clone(memory_format=torch.contiguous_format)


class Call:
    """`function` takes one tensor per slot. `variables` are the slots whose gradients are checked, and `point`
    their values."""

    def __init__(self, name: str, function: Callable[[Tensors], Any], slots: Sequence[Slot], state: State) -> None:
        self.name, self.function, self.slots, self.state = name, function, list(slots), state
        self.variables = [slot for slot in slots if slot.varies]
        self.given = [slot.tensor.detach() for slot in slots]
        self._plain = list(map(_is_plain, self.given))
        self.point = [as_real(x) for slot, x in zip(slots, self.given, strict=True) if slot.varies]
        self.takes_leaves = False
        """Whether the layer is known not to work in place, which autograd forbids on a leaf. Leaves are faster."""

    def at(self, point: Tensors) -> Self:
        """The same call with other values of its variables."""
        moved = copy.copy(self)
        moved.point = point
        return moved

    def isolate(self, seed: int, undo: Undo) -> None:
        """Prepare for passes. `undo` gets what puts the user's tensors, modules and generators back as they were."""
        self.state.isolate(seed, undo)
        for slot, data in zip(self.slots, self.given, strict=True):
            if slot.captured:
                undo.append(partial(_hold, slot.tensor, data, slot.tensor.requires_grad, slot.tensor._version))

    def forward(
        self,
        point: Tensors | None = None,
        *,
        frozen: Collection[int] = (),
        arrange: Arrange | None = None,
        draw: int = 0,
        tangents: Cotangents | None = None,
        follow_on: bool = False,
    ) -> Pass:
        """Run the layer on copies.

        `frozen` variables do not require grad. `tangents` need a dual level. With `follow_on`, parameters and
        buffers stay as the last pass left them.
        """
        values = self.point if point is None else point
        if self.takes_leaves and tangents is None:
            with suppress(LayerError):  # It may work in place at these values only.
                return self.run(*self._feed(values, frozen, arrange, None, follow_on, True), draw, follow_on)
        return self.run(*self._feed(values, frozen, arrange, tangents, follow_on, False), draw, follow_on)

    def _feed(
        self,
        values: Tensors,
        frozen: Collection[int],
        arrange: Arrange | None,
        tangents: Cotangents | None,
        follow_on: bool,
        as_leaves: bool,
    ) -> tuple[Tensors, Tensors]:
        """The leaves of a pass, and the tensors that the layer is given."""
        leaves: Tensors = []
        fed: Tensors = []
        for position, slot in enumerate(self.slots):
            k, given = len(leaves), self.given[position]
            value = as_native(values[k], given) if slot.varies else given
            wanted = slot.varies and k not in frozen
            if slot.captured and follow_on:
                leaf = passed = slot.tensor
            elif slot.captured:
                leaf = passed = _hold(slot.tensor, _copy(value, given), wanted, next(_versions))
            else:
                leaf = value
                if wanted and not as_leaves:  # The copy is then no leaf, so the layer may work on it in place.
                    leaf = (value.clone() if value.is_inference() else value.detach()).requires_grad_()
                if arrange:
                    passed = arrange(position, leaf)
                elif self._plain[position]:
                    passed = leaf.clone(memory_format=torch.contiguous_format)
                else:
                    passed = _copy(leaf, given)
                if wanted and as_leaves:
                    leaf = passed.requires_grad_()
                _set_versions((passed,), (next(_versions),))
            if slot.varies:
                leaves.append(leaf)
                if tangents is not None and (tangent := tangents[k]) is not None:
                    with torch.no_grad():
                        passed.copy_(forward_ad.make_dual(value, as_native(tangent, given).clone()))
            fed.append(passed)
        return leaves, fed

    def run(self, leaves: Tensors, fed: Tensors, draw: int = 0, follow_on: bool = False) -> Pass:
        """Run the layer on these very tensors."""
        versions = [x._version for x in fed]
        self.state.rewind(draw, keep_modules=follow_on)
        try:
            returned = self.function(fed)
        except Exception as error:
            raise LayerError("forward", error) from error
        self.state.observe()
        found: list[Any] = [returned] if isinstance(returned, Tensor) else tensors_in(returned)
        return Pass(leaves, fed, found, versions)

    def values(self, point: Tensors, seeds: Cotangents = ()) -> Tensors:
        return self.forward(point).outputs

    def gradients(self, point: Tensors, cotangents: Cotangents) -> Tensors:
        return self.forward(point).backward(cotangents)

    def tangents(self, point: Tensors, tangents: Cotangents) -> Tensors:
        """The derivative of each output along `tangents`, by forward mode."""
        with forward_ad.dual_level():
            outputs = self.forward(point, tangents=tangents).native
            found = [forward_ad.unpack_dual(y).tangent for y in outputs]
            pairs = zip(outputs, found, strict=True)
            return [as_real((torch.zeros_like(y) if t is None else t).detach()) for y, t in pairs]


Quantity = Callable[[Call, Tensors, Cotangents], Tensors]
"""`Call.values`, `Call.gradients` or `Call.tangents`."""


class GradientCall(Call):
    """The backward pass of a call as a layer of its own, taking the call's variables and then its cotangents.

    Checking it checks the double backward.
    """

    def __init__(self, inner: Call, cotangents: Cotangents) -> None:
        self.inner, self.used = inner, [v is not None for v in cotangents]
        names = ["dy" if len(cotangents) == 1 else f"dy{k}" for k in range(len(cotangents))]
        extra = [Slot(name, v, True) for name, v in zip(names, cotangents, strict=True) if v is not None]
        super().__init__(inner.name, inner.function, [*inner.slots, *extra], inner.state)
        self.point[: len(inner.point)] = inner.point

    def forward(self, point: Tensors | None = None, **how: Any) -> Pass:
        values, count = self.point if point is None else point, len(self.inner.point)
        first = self.inner.forward(values[:count], draw=how.get("draw", 0))
        leaves = [v.detach().requires_grad_() for v in values[count:]]
        remaining = iter(leaves)
        gradients = first.backward([next(remaining) if used else None for used in self.used], create=True)
        return Pass([*first.leaves, *leaves], [*first.fed, *leaves], gradients)


def tensors_in(nest: Any) -> Tensors:
    """The tensors in nested containers and dataclasses; dictionaries go by sorted key."""
    found: Tensors = []
    for leaf in optree.tree_leaves(nest):
        if isinstance(leaf, Tensor):
            found.append(leaf)
        elif isinstance(leaf, dict):
            found += tensors_in(dict(leaf))
        elif hasattr(leaf, "__dataclass_fields__") and not isinstance(leaf, type):
            found += tensors_in([getattr(leaf, name) for name in leaf.__dataclass_fields__])
    return found


def _hold(held: Tensor, data: Tensor, requires_grad: bool, version: int) -> Tensor:
    held.data = data
    _set_versions((held,), (version,))
    return held.requires_grad_(requires_grad)


def _is_plain(tensor: Tensor) -> bool:
    return tensor.layout == torch.strided and tensor.is_contiguous() and not tensor.storage_offset()


def _copy(value: Tensor, given: Tensor) -> Tensor:
    """A copy of `value` laid out in memory as `given` is."""
    if given.layout != torch.strided:
        return value.clone()
    if _is_plain(given) or given.dtype != value.dtype or overlaps(given):
        return value.clone(memory_format=torch.contiguous_format)
    whole = given.as_strided((given.untyped_storage().nbytes() // given.element_size(),), (1,), 0).clone()
    return whole.as_strided(given.shape, given.stride(), given.storage_offset()).detach().copy_(value)


def overlaps(tensor: Tensor) -> bool:
    """Whether two entries may share memory, as in an expanded tensor."""
    reach = 1
    for stride, size in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if size > 1:
            if stride < reach:
                return True
            reach += stride * (size - 1)
    return False
