"""One forward pass with its graph, and backward passes through it."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import _engine_run_backward

from gradproof.checking.layers.base import LayerError
from gradproof.checking.layers.pytorch.running import training
from gradproof.checking.layers.pytorch.values.subclasses import is_wrapper, plain
from gradproof.checking.numerics.tensors import Cotangents, Tensors, as_native, as_real, is_inexact, narrow
from gradproof.errors import UsageError

Arrange = Callable[[int, Tensor], Tensor]
"""Makes the copy of the tensor at a position that the layer is given, in some memory layout."""
Within = Callable[[Tensors], AbstractContextManager[Any]]
"""Makes a context for a backward pass from the seeds that it starts with."""


class WrongShape(ValueError):
    """A gradient that does not have its argument's shape. We raise it, but it is no refusal: the layer is wrong."""


@dataclass
class Pass:
    leaves: Tensors
    """What gradients are taken with respect to: one per variable."""
    fed: Tensors
    """The tensors that the layer was given: one per slot."""
    varied: Sequence[int]
    """The slot of each variable."""
    returned: Tensors
    """All tensors that it returned."""
    versions: Sequence[int] = ()
    """The version of each fed tensor before the pass."""
    as_step: bool = False
    """Whether the backward pass is the whole one of a training step, which reentrant code needs."""
    only_reads: bool = False
    """Whether it is known to write to nothing, and so needs no copies of its cotangents."""

    def __post_init__(self) -> None:
        self.native = [plain(y) for y in self.returned if is_inexact(y)]
        if wrappers := [type(y).__name__ for y in self.native if is_wrapper(y)]:
            raise UsageError(f"the layer returns a {wrappers[0]}, which wraps other tensors; return a plain tensor")
        self.outputs = [as_real(y.detach()) for y in self.native]
        """The floating outputs. They alias what the layer returned."""
        self.sent: list[Tensor | None] = []
        """The cotangents that the last backward pass was given."""
        self.missing: set[int] = set()
        """The variables for which the last backward pass gave None."""
        self.accumulated: set[int] = set()
        """Those that it gave a gradient without returning one."""
        self.strangers: Tensors = []
        """The leaves of the graph that are none of the call's tensors."""

    @cached_property
    def nodes(self) -> list[Any]:
        return list(training.nodes_of(self.native))

    def list_strangers(self) -> None:
        """This has to be done while what stands in for a closed-over tensor still does."""
        ours = {*map(id, self.leaves), *map(id, self.fed)}
        self.strangers = [leaf for leaf in training.leaves_among(self.nodes) if id(leaf) not in ours]

    def backward(
        self,
        cotangents: Cotangents,
        *,
        retain: bool = False,
        create: bool = False,
        arrange: Arrange | None = None,
        within: Within | None = None,
        micro_batch: int | None = None,
    ) -> Tensors:
        """The gradient of each variable; zeros where there is none. Micro-batches count from 0, and add up."""
        self.sent, outputs, seeds = [], [], []
        for k, (v, y) in enumerate(zip(cotangents, self.native, strict=True)):
            self.sent.append(self._send(k, v, arrange) if v is not None and y.requires_grad else None)
            if (seed := self.sent[-1]) is not None:
                outputs.append(y)
                seeds.append(seed)
        pairs = [(leaf, self.fed[slot]) for leaf, slot in zip(self.leaves, self.varied, strict=True)]
        for pair in () if micro_batch else pairs:
            training.zero_grad(*pair)
        try:
            with within(seeds) if within else nullcontext():
                found = iter(self._run(outputs, seeds, retain or create, create))
        except Exception as error:
            raise LayerError("backward", error) from error
        gradients, self.missing, self.accumulated = [], set(), set()
        for k, (leaf, fed) in enumerate(pairs):
            gradient = returned = next(found, None) if leaf.requires_grad else None
            if micro_batch is not None or training.may_accumulate(leaf, fed):
                gradient = training.accumulated(leaf, fed, returned)
            if returned is None:
                (self.missing if gradient is None else self.accumulated).add(k)
            gradients.append(as_real(torch.zeros_like(plain(leaf)) if gradient is None else plain(gradient)))
        return gradients

    def _run(self, outputs: Tensors, seeds: Tensors, retain: bool, create: bool) -> Sequence[Tensor | None]:
        """What is returned for the leaves that require grad."""
        wanted = tuple([leaf for leaf in self.leaves if leaf.requires_grad])
        if not (outputs and wanted):
            return ()
        if self.as_step:
            training.step_backward(outputs, seeds, retain, create, self.leaves)
            return ()
        # What `torch.autograd.grad` calls, less its checks of the seeds: they cost as much as a small pass.
        return _engine_run_backward(tuple(outputs), tuple(seeds), retain, create, wanted, True, accumulate_grad=False)

    def _send(self, position: int, cotangent: Tensor, arrange: Arrange | None) -> Tensor:
        output = self.native[position]
        cotangent = as_native(narrow(cotangent, self.outputs[position]), output)
        if output.layout != torch.strided:
            return cotangent.to_sparse(layout=output.layout)
        if arrange:
            return arrange(position, cotangent)
        return cotangent.contiguous() if self.only_reads else cotangent.clone(memory_format=torch.contiguous_format)
