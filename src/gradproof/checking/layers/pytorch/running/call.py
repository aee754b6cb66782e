"""A layer with its arguments, as a function from real tensors to real tensors that is safe to call many times."""

import copy
import itertools
from collections.abc import Callable, Collection, Sequence
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor
from torch.autograd import forward_ad

from gradproof.checking.layers.base import Bridge, LayerError
from gradproof.checking.layers.pytorch.running.passes import Arrange, Pass, Within
from gradproof.checking.layers.pytorch.state.isolation import State, Undo
from gradproof.checking.layers.pytorch.state.snapshot import refill, set_versions
from gradproof.checking.layers.pytorch.values.nests import tensors_in
from gradproof.checking.layers.pytorch.values.subclasses import give_attributes, plain
from gradproof.checking.numerics.tensors import Cotangents, Tensors, as_native, as_real, narrow, wide_device, widen

# Copies reuse addresses. Each gets a version of its own, so that a cache keyed on address and version stays valid.
_versions = itertools.count(1 << 16, 4)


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


class _Marks(NamedTuple):
    """Of a user's tensor, before any pass."""

    requires_grad: bool
    has_grad: bool
    attributes: dict[str, Any]


class Call:
    """`function` takes one tensor per slot. `variables` are the slots whose gradients are checked, and `point`
    their values."""

    def __init__(self, name: str, function: Callable[[Tensors], Any], slots: Sequence[Slot], state: State) -> None:
        self.name, self.function, self.slots, self.state = name, function, list(slots), state
        self.variables = [slot for slot in slots if slot.varies]
        self.varied = [position for position, slot in enumerate(slots) if slot.varies]
        self.given = [plain(slot.tensor).detach() for slot in slots]
        self._marks: list[_Marks] = []
        self._plain = list(map(_is_plain, self.given))
        self.point = [as_real(x) for slot, x in zip(slots, self.given, strict=True) if slot.varies]
        self.takes_leaves = False
        """Whether the layer is taken not to work in place, which autograd forbids on a leaf."""
        self.as_step = False
        """Whether it needs all to be as in a training step: `.backward()`, and the user's `requires_grad`."""
        self.only_reads = False
        """Whether it is known to write to nothing, and so needs no copies."""
        self.reusable = False
        """Whether a graph is known to give the same gradient twice."""
        self.dtype: torch.dtype | None = None
        """What the buffers of its modules are widened to."""
        self.sparse: dict[int, Tensor] = {}
        """By slot, the sparse variables. The slot has their stored values."""
        self.bridge: Bridge | None = None
        """The layer, if it is of another framework."""
        self._graph: tuple[int, Pass] | None = None

    def _but(self, **changes: Any) -> Self:
        other = copy.copy(self)
        vars(other).update(changes, _graph=None)
        return other

    def at(self, point: Tensors) -> Self:
        """The same call with other values of its variables."""
        return self._but(point=point)

    def with_function(self, function: Callable[[Tensors], Any]) -> Self:
        return self._but(function=function)

    def within(self, context: Callable[[], AbstractContextManager[Any]]) -> Self:
        """The same call with its forward pass in a context."""

        def function(tensors: Tensors) -> Any:
            with context():
                return self.function(tensors)

        return self.with_function(function)

    def widened(self, dtype: torch.dtype) -> Self:
        """The same call with its floating tensors and buffers in at least this precision."""
        given, point = ([widen(x, dtype) for x in tensors] for tensors in (self.given, self.point))
        return self._but(given=given, point=point, dtype=dtype, reusable=False)

    def float64_slots(self) -> list[Slot]:
        """Its slots at the point, for another function that is passed them all in float64."""
        point = iter(self.point)
        values = [
            as_native(next(point), x) if slot.varies else x for slot, x in zip(self.slots, self.given, strict=True)
        ]
        return [
            Slot(slot.name, widen(x.to(wide_device(x.device))), slot.varies)
            for slot, x in zip(self.slots, values, strict=True)
        ]

    def isolate(self, seed: int, undo: Undo) -> None:
        """Prepare for passes. `undo` gets what puts the user's tensors, modules and generators back as they were."""
        self._marks[:] = [
            _Marks(x.requires_grad, x.is_leaf and x.grad is not None, dict(vars(x)))
            for x in (slot.tensor for slot in self.slots)
        ]
        captured = [(slot.tensor, x) for slot, x in zip(self.slots, self.given, strict=True) if slot.captured]
        for held, data in captured:
            if not held.is_leaf:  # A leaf stands in for it, so that no pass enters the user's own graph.
                undo.append(swap := partial(torch._C._swap_tensor_impl, held, data.clone().requires_grad_()))
                swap()
        self.state.isolate(seed, undo, [held for held, _ in captured])
        undo += [partial(_hold, held, data, held.requires_grad, held._version, {}) for held, data in captured]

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
            wanted = k not in frozen if slot.varies else self.as_step and self._marks[position].requires_grad
            if slot.captured and follow_on:
                leaf = passed = slot.tensor
            elif self.only_reads and self._plain[position] and value.is_contiguous() and tangents is None:
                leaf = passed = value.detach().requires_grad_(wanted)
            elif slot.captured:
                data = arrange(position, value) if arrange else _copy(value, given)
                leaf = passed = _hold(slot.tensor, data, wanted, next(_versions), self._marks[position].attributes)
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
                set_versions((passed,), (next(_versions),))
            if slot.varies:
                leaves.append(leaf)
                if wanted and self.as_step and self._marks[position].has_grad:  # A fused kernel may count on it.
                    leaf.grad = torch.zeros_like(value)
                if tangents is not None and (tangent := tangents[k]) is not None:
                    with torch.no_grad():
                        passed.copy_(forward_ad.make_dual(value, as_native(narrow(tangent, values[k]), given).clone()))
            fed.append(passed)
        return leaves, fed

    def run(self, leaves: Tensors, fed: Tensors, draw: int = 0, follow_on: bool = False) -> Pass:
        """Run the layer on these very tensors."""
        versions = [x._version for x in fed]
        self.state.rewind(draw, keep_modules=follow_on, dtype=self.dtype)
        try:
            returned = self.function(fed)
        except Exception as error:
            raise LayerError("forward", error) from error
        self.state.observe()
        return Pass(leaves, fed, self.varied, tensors_in(returned), versions, self.as_step, self.only_reads)

    def graph(self) -> Pass:
        """A pass at the point: the last one, if it can be used again."""
        if not (self.reusable and self._graph and (self.state.is_pure or self._graph[0] == self.state.passes)):
            run = self.forward()
            self._graph = (self.state.passes, run)
        return self._graph[1]

    def backward(self, cotangents: Cotangents, arrange: Arrange | None = None, within: Within | None = None) -> Tensors:
        """The gradients at the point."""
        return self.graph().backward(cotangents, retain=self.reusable, arrange=arrange, within=within)

    def tangents(self, point: Tensors | None, tangents: Cotangents) -> Tensors:
        """The derivative of each output along `tangents`, by forward mode."""
        with forward_ad.dual_level():
            outputs = self.forward(point, tangents=tangents).native
            found = [forward_ad.unpack_dual(y).tangent for y in outputs]
            dense = [torch.zeros_like(y.detach()) if t is None else t for y, t in zip(outputs, found, strict=True)]
            return [as_real(t.detach() if t.requires_grad else t) for t in dense]  # A batch cannot be detached.


class GradientCall(Call):
    """The backward pass of a call as a layer of its own, taking the call's variables and then its cotangents.

    If it is `differentiable`, checking it checks the double backward.
    """

    def __init__(self, inner: Call, cotangents: Cotangents, differentiable: bool) -> None:
        count, used = len(inner.slots), [v is not None for v in cotangents]

        def function(tensors: Tensors) -> Tensors:
            slots, seeds = list(zip(inner.slots, tensors, strict=False)), iter(tensors[count:])
            fed = [x if slot.captured else _copy(x, x.detach()) for slot, x in slots]
            run = Pass([tensors[k] for k in inner.varied], fed, inner.varied, tensors_in(inner.function(fed)))
            try:
                return run.backward([next(seeds) if each else None for each in used], create=differentiable)
            except LayerError as error:
                raise error.error from None

        names = ["dy" if len(cotangents) == 1 else f"dy{k}" for k in range(len(cotangents))]
        extra = [Slot(name, v.clone(), True) for name, v in zip(names, cotangents, strict=True) if v is not None]
        super().__init__(inner.name, function, [*inner.slots, *extra], inner.state)
        self.given[:count], self.point[: len(inner.point)], self.dtype = inner.given, inner.point, inner.dtype
        self._marks, self.bridge = inner._marks, inner.bridge


def _hold(held: Tensor, data: Tensor, requires_grad: bool, version: int, attributes: dict[str, Any]) -> Tensor:
    held.grad, held.data = None, data
    set_versions((held,), (version,))
    if attributes or vars(held):
        refill(vars(held), {})
        give_attributes(held, attributes)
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
