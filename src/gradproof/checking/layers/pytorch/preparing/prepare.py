"""From what the user passed to a `Call`: find the tensors, name them, and choose those whose gradient is checked."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from gradproof.checking.layers.base import Bridge
from gradproof.checking.layers.pytorch.preparing.rehearsal import Rehearsal, has_peers, rehearse
from gradproof.checking.layers.pytorch.running.call import Call, Slot
from gradproof.checking.layers.pytorch.state.isolation import State
from gradproof.checking.layers.pytorch.state.reach import Reach
from gradproof.checking.layers.pytorch.values.arguments import Arguments
from gradproof.checking.layers.pytorch.values.names import argument_names, name_of
from gradproof.checking.layers.pytorch.values.nests import tensors_in
from gradproof.checking.layers.pytorch.values.sparse import densified, is_sparse, stored
from gradproof.checking.layers.pytorch.values.subclasses import PLAIN, is_wrapper, plain
from gradproof.checking.numerics.tensors import all_finite, as_real, is_inexact
from gradproof.errors import UsageError

Slots = dict[int, Slot]
"""By the identity of the user's object: a tensor passed twice is one variable."""


class LayerCall(Call):
    """The user's own call, which also knows how its tensors were passed."""

    def __init__(self, layer: Callable[..., Any], arguments: Arguments, found: Slots, reach: Reach) -> None:
        slots, count = list(found.values()), len(arguments.leaves)
        sparse = {k: x for k, x in arguments.patterns.items() if slots[k].varies and not slots[k].captured}
        for k in (k for k in sparse if is_sparse(slots[k].tensor)):
            slots[k] = replace(slots[k], tensor=stored(slots[k].tensor).requires_grad_(slots[k].tensor.requires_grad))
        _require_checkable(slots)
        is_plain = arguments.is_flat and not sparse and list(arguments.slot_of.values()) == list(range(count))

        def function(tensors: Sequence[Tensor]) -> Any:
            if is_plain:
                return layer(*tensors[:count])
            args, kwargs = arguments.fill(tensors)
            returned = layer(*args, **kwargs)
            return list(map(densified, tensors_in(returned))) if sparse else returned

        super().__init__(name_of(layer), function, slots, State(reach, (x.tensor.device for x in slots)))
        self.layer, self.arguments, self._found = layer, arguments, found
        self.sparse = sparse
        self.bridge = layer if isinstance(layer, Bridge) else None
        order = {key: position for position, key in enumerate(found)}
        self.parameters = [order[key] for key in map(id, _parameters(layer).values()) if key in order]
        """The slots of the module's parameters, in `named_parameters()` order."""
        self.closed_over = sorted(set(order.values()) - {*self.parameters, *arguments.slot_of.values()})
        """The other slots that are not arguments."""
        self.omitted = dict(self.bridge.omitted) if self.bridge else {}
        """The tensors whose gradient a user may take to be checked, and why it is not."""
        self.rehearsal: Rehearsal | None = None

    def without(self, reasons: Mapping[str, str]) -> "LayerCall":
        """With these names no longer variables. One with a reason is listed as not checked."""
        found = {
            key: replace(slot, varies=False) if slot.name in reasons else slot
            for position, (key, slot) in enumerate(self._found.items())
            if not (slot.name in reasons and position in self.closed_over)
        }
        call = LayerCall(self.layer, self.arguments, found, self.state.reach)
        call.omitted = self.omitted | {name: why for name, why in reasons.items() if why}
        call.rehearsal = self.rehearsal
        return call

    def with_values(self, tensors: Sequence[Tensor]) -> "LayerCall":
        """With other tensors passed, and other values of the variables that the layer holds."""
        pairs = zip(self._found.items(), tensors, strict=True)
        found = {
            key: slot if slot.captured else replace(slot, tensor=x.requires_grad_(slot.tensor.requires_grad))
            for (key, slot), x in pairs
        }
        call = LayerCall(self.layer, self.arguments, found, self.state.reach)
        return call.at([as_real(tensors[k].detach()) for k in call.varied])


def prepare(
    layer: Callable[..., Any],
    args: Sequence[Any],
    kwargs: Mapping[str, Any] | None = None,
    wrt: Sequence[Any] | None = None,
    names: Sequence[str] = (),
) -> LayerCall:
    """The call `layer(*args, **kwargs)`. `names` serve for arguments that the layer's signature does not name."""
    if isinstance(layer, type) and issubclass(layer, torch.autograd.Function):
        layer = layer.apply
    if not callable(layer) or (isinstance(layer, type) and issubclass(layer, nn.Module)):
        raise UsageError(f"the layer must be a function or a module instance, not {_describe(layer)}")
    if kwargs is not None and not isinstance(kwargs, Mapping):
        raise UsageError(f"kwargs must be a dictionary, not {_describe(kwargs)}")
    positional = argument_names(layer, len(args), names)
    arguments = Arguments(args, kwargs or {}, positional)
    found = _passed(layer, arguments)
    reach = Reach([("self", layer), *arguments.others()])
    for key in found.keys() & reach.names.keys():  # The layer may use its own reference to a parameter that is passed.
        if type(found[key].tensor) is nn.Parameter and id(found[key].tensor) == key:
            found[key] = replace(found[key], captured=True)
    held = _closed_over(reach, found)
    if wrt is not None:
        chosen, doubtful = _resolve_wrt(wrt, found, held, positional), set[int]()
        found |= {key: slot for key, slot in held.items() if key in chosen}
    else:
        chosen, doubtful = _default_wrt(found, arguments.in_objects)
        if (declared := getattr(layer, "gradients_for", None)) is not None:
            chosen, doubtful = chosen & {id(arg) for k, arg in enumerate(args) if k in declared}, set()
        elif hasattr(layer, "gradients_for") and any(not found[key].name.isidentifier() for key in chosen):
            # NumPy code keeps its parameters in a dictionary, and often gives the data beside it no gradient.
            doubtful = {key for key in chosen if found[key].name.isidentifier() and not found[key].tensor.requires_grad}
        found |= (held := {key: slot for key, slot in held.items() if slot.tensor.requires_grad})
        doubtful |= held.keys()
    found = {
        key: replace(slot, varies=True) if key in chosen or key in doubtful else slot for key, slot in found.items()
    }
    call = LayerCall(layer, arguments, found, reach)
    return _rehearsed(call, {found[key].name for key in doubtful}) if doubtful or has_peers() else call


def _parameters(layer: object) -> dict[str, nn.Parameter]:
    owner = layer if isinstance(layer, nn.Module) else getattr(layer, "__self__", None)
    return dict(owner.named_parameters()) if isinstance(owner, nn.Module) else {}


def _passed(layer: object, arguments: Arguments) -> Slots:
    """The tensors among the arguments, and then the module's parameters."""
    found: Slots = {}
    parameters = _parameters(layer)
    own = set(map(id, parameters.values()))
    for position, (name, leaf) in enumerate(zip(arguments.names, arguments.leaves, strict=True)):
        if isinstance(leaf, np.ndarray) and leaf.dtype.kind in "biufc":
            tensor = torch.from_numpy(leaf.astype(leaf.dtype.newbyteorder("=")))
        elif isinstance(leaf, Tensor) and _is_readable(name, leaf):
            tensor = leaf if type(leaf) in PLAIN or id(leaf) in own else _undressed(leaf)
        else:
            continue
        found.setdefault(id(leaf), Slot(name, tensor, False, id(leaf) in own))
        arguments.slot_of[position] = list(found).index(id(leaf))
        if tensor.layout is not torch.strided and is_sparse(tensor):
            arguments.patterns[arguments.slot_of[position]] = tensor
    for name, parameter in parameters.items():
        name = name.removeprefix("_orig_mod.")  # The wrapper of torch.compile.
        if _is_readable(name, parameter):
            found.setdefault(
                id(parameter), Slot(f"self.{name}" if name in arguments.names else name, parameter, False, True)
            )
    return found


def _is_readable(name: str, tensor: Tensor) -> bool:
    """A quantised tensor, or one that wraps others, goes to the layer as it is."""
    if nn.parameter.is_lazy(tensor):
        raise UsageError(f"the parameter {name} is not initialised yet; call the module once first")
    if is_wrapper(tensor) and tensor.requires_grad:
        kind = type(tensor).__name__
        raise UsageError(f"{name} is a {kind}, which wraps other tensors; pass those, and build it inside the layer")
    return not (is_wrapper(tensor) or tensor.is_quantized)


def _undressed(tensor: Tensor) -> Tensor:
    values = plain(tensor).detach()
    return (
        nn.Parameter(values, tensor.requires_grad)
        if isinstance(tensor, nn.Parameter)
        else values.requires_grad_(tensor.requires_grad)
    )


def _closed_over(reach: Reach, found: Slots) -> Slots:
    """The other floating tensors that the layer can reach and that could be varied."""
    held: Slots = {}
    taken = {slot.name for slot in found.values()}
    for x in reach.of_type(Tensor):
        if (
            id(x) not in found
            and not (nn.parameter.is_lazy(x) or is_wrapper(x) or x.retains_grad or _objection(x, True))
            and is_inexact(x)
        ):
            name = reach.names[id(x)]
            while name in taken:
                name += "'"
            taken.add(name)
            held[id(x)] = Slot(name, x, False, True)
    return held


def _default_wrt(found: Slots, in_objects: Collection[int]) -> tuple[set[int], set[int]]:
    """What requires grad, and all floating arguments unless one of them does. And apart from these, the floating
    arguments beside a parameter: that it requires grad does not say that they should not. Nor does an object's."""
    chosen = {key for key, slot in found.items() if slot.tensor.requires_grad}
    floating = {key for key, slot in found.items() if is_inexact(slot.tensor) and not slot.captured}
    constants = (
        {key for key in floating - chosen if isinstance(found[key].tensor, nn.Parameter)}
        if chosen & floating
        else set()
    )
    possible = {key for key in floating - constants if key not in in_objects or not _objection(found[key].tensor, True)}
    asking = [found[key].tensor for key in chosen & floating if key not in in_objects]
    if not asking:
        return chosen | possible or {key for key, slot in found.items() if is_inexact(slot.tensor)}, set()
    is_implied = all(isinstance(x, nn.Parameter) for x in asking)
    return chosen, {key for key in possible - chosen if is_implied and not _objection(found[key].tensor, True)}


def _rehearsed(call: LayerCall, doubtful: Collection[str]) -> LayerCall:
    """Keep those of the doubtful variables that get a gradient."""
    arguments = {k for k, slot in enumerate(call.variables) if slot.name in doubtful and not slot.captured}
    rehearsal = rehearse(call)
    if arguments and not rehearsal:  # It may refuse a gradient for some, as for running statistics.
        rehearsal = rehearse(call, {k for k in arguments if not rehearse(call, arguments - {k})})
    if rehearsal is None:
        return call
    reasons, gradients = {}, rehearsal.gradients
    for slot in (slot for slot in call.variables if slot.name in doubtful):
        if slot.captured and slot.name not in rehearsal.tracked | rehearsal.read:
            reasons[slot.name] = ""
        elif gradients is None:
            continue
        elif slot.captured and slot.name not in rehearsal.tracked:
            reasons[slot.name] = (
                "the layer closes over it, and uses it outside autograd; if it should get one, pass wrt="
            )
        elif not slot.captured and slot.name not in gradients:
            reasons[slot.name] = "it gets none, and does not require grad"
        elif not (slot.captured or rehearsal.is_hand_written or all_finite(gradients[slot.name])):
            reasons[slot.name] = "torch gives it none that is finite, and it does not require grad"
    call.rehearsal = rehearsal
    return call.without(reasons)


def _resolve_wrt(wrt: Sequence[Any], found: Slots, held: Slots, positional: Sequence[str]) -> set[int]:
    """Each entry is a name, a position or the tensor itself. A tensor that is not known yet joins `held`."""
    chosen: set[int] = set()
    for entry in [wrt] if isinstance(wrt, str | int | Tensor | np.ndarray) else wrt:
        if isinstance(entry, Tensor) and id(entry) not in found:
            held.setdefault(id(entry), Slot(f"wrt{len(chosen)}", entry, False, True))
        name = positional[entry] if isinstance(entry, int) and -len(positional) <= entry < len(positional) else entry
        known = {key: slot.name for key, slot in found.items() if is_inexact(slot.tensor)}
        known |= {key: slot.name for key, slot in held.items() if slot.tensor.requires_grad or key == id(entry)}
        keys = {key for key, each in known.items() if key == id(entry) or _is_within(each, name)}
        if not keys:
            listed = ", ".join(known.values())
            raise UsageError(f"wrt has {_describe(entry)}, which is none of the floating tensors of the call: {listed}")
        chosen |= keys
    return chosen


def _is_within(name: str, container: object) -> bool:
    return isinstance(container, str) and (name == container or name.startswith((f"{container}[", f"{container}.")))


def _objection(tensor: Tensor, varies: bool) -> str | None:
    if varies and is_sparse(tensor):
        return "is sparse and held by the layer; pass it as an argument, or leave it out with wrt="
    if tensor.is_meta or tensor.is_nested or (varies and tensor.layout != torch.strided):
        return "must be a dense tensor with values; convert it inside the layer"
    if varies and tensor.element_size() < 2:
        return f"is {tensor.dtype}, too coarse to check; pass it wider and cast in the layer"
    return None


def _require_checkable(slots: Sequence[Slot]) -> None:
    if not any(slot.varies for slot in slots):
        raise UsageError("there is no gradient to check: the call has no floating tensor or parameter to vary")
    for slot in slots:
        if objection := _objection(slot.tensor, slot.varies):
            raise UsageError(f"{slot.name} {objection}")


def _describe(value: object) -> str:
    return repr(value) if isinstance(value, str | int | type | None) else f"a {type(value).__name__}"
