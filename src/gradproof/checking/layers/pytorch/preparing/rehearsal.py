"""A pass before the check, where only running the layer can tell what there is to check."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
import torch.distributed as dist

from gradproof.checking.layers.base import LayerError
from gradproof.checking.layers.pytorch.running.call import Call
from gradproof.checking.layers.pytorch.running.refusals import is_refusal, require_memory
from gradproof.checking.layers.pytorch.running.training import is_hand_written, leaves_among
from gradproof.checking.layers.pytorch.state.isolation import isolated
from gradproof.checking.layers.pytorch.tape.operators import OperatorMode, memory_of, tensors_among
from gradproof.checking.numerics.tensors import Cotangents, Draws, Tensors, narrow
from gradproof.errors import UsageError


@dataclass(frozen=True)
class Rehearsal:
    """Tensors go by the names of their slots."""

    SEED: ClassVar = 0
    read: set[str]
    tracked: set[str]
    """Those that autograd knows of: they are in the graph, or got a gradient."""
    is_hand_written: bool
    outputs: Tensors
    cotangents: Cotangents
    gradients: dict[str, torch.Tensor] | None
    """Without those that are missing. None if the backward pass crashed."""


def has_peers() -> bool:
    return dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1


class _Watcher(OperatorMode):
    """Notes the memory that is read, and stops a collective before it starts."""

    def __init__(self) -> None:
        super().__init__()
        self.read: dict[int, object] = {}
        self.collective = ""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if "c10d" in func.namespace and _ranks(func, args, kwargs) > 1:
            self.collective = self.collective or func.overloadpacket.__name__.strip("_")
            raise NotImplementedError(self.collective)
        self.read.update((id(memory), memory) for memory in map(memory_of, tensors_among(args, *kwargs.values())))
        return func(*args, **kwargs)


def _ranks(func: Any, args: Any, kwargs: dict[str, Any]) -> int:
    given = dict(zip((argument.name for argument in func._schema.arguments), args, strict=False)) | kwargs
    group = given.get("process_group", given.get("group_name"))
    groups: Any = dist.distributed_c10d
    if isinstance(group, str):
        group = groups._resolve_process_group(group)
    elif isinstance(group, torch.ScriptObject):
        group = groups.ProcessGroup.unbox(group)
    return 1 if group is None else group.size()


def rehearse(call: Call, frozen: Collection[int] = ()) -> Rehearsal | None:
    """None if the layer refuses the call."""
    watcher = _Watcher()
    call.state.rewinds_all = True  # It is not known yet whether the layer reads back what it logs.
    with isolated(Rehearsal.SEED, call):
        found = _rehearse(watched := call.within(lambda: watcher), frozen, watcher)
        if not (found and found.gradients is not None) and not watcher.collective:
            watched.as_step = True
            found = _rehearse(watched, frozen, watcher)
    call.state.rewinds_all = False
    if watcher.collective:
        raise UsageError(
            f"{call.name} calls the collective {watcher.collective} on more than one rank. Each rank would check with "
            "values and passes of its own, so no verdict would hold; check it from one process, through gp.sharded"
        )
    return found


def _rehearse(call: Call, frozen: Collection[int], watcher: _Watcher) -> Rehearsal | None:
    call.takes_leaves = True
    try:
        run = call.forward(frozen=frozen)
    except LayerError:
        return None
    require_memory(call.name, run)
    outputs, draws, gradients = [y.clone() for y in run.outputs], Draws(0), None
    cotangents = [narrow(draws.signed(y), y) for y in outputs]
    reached = set(map(id, leaves_among(run.nodes)))
    try:
        found = run.backward(cotangents, within=lambda _: watcher)
        gradients = {call.variables[k].name: g.detach().clone() for k, g in enumerate(found) if k not in run.missing}
    except LayerError as error:
        if is_refusal(error.error):
            return None
    fed = {slot.name: x for slot, x in zip(call.slots, run.fed, strict=True)}
    read = {name for name, x in fed.items() if id(memory_of(x)) in watcher.read}
    tracked = {name for name, x in fed.items() if id(x) in reached or name in (gradients or ())}
    return Rehearsal(read, tracked, any(map(is_hand_written, run.nodes)), outputs, cotangents, gradients)
