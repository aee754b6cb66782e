"""What a check leaves out that its user may take to be covered, and what to try when the layer refuses the call."""

from collections.abc import Sequence
from typing import Any

from gradproof.checking.layers.base import LayerError
from gradproof.checking.layers.pytorch.preparing.against import ReferenceCall
from gradproof.checking.layers.pytorch.preparing.prepare import LayerCall
from gradproof.checking.layers.pytorch.running.passes import Pass
from gradproof.checking.numerics.tensors import is_inexact

MAX_LISTED, MAX_TRIED = 5, 16
IS_OFF = "requires_grad is off here and on for another argument; set it, or pass wrt="


def left_out(call: LayerCall, first: Pass, reference: ReferenceCall | None) -> dict[str, str]:
    """The gradients that the default of `wrt` does not cover, with reasons."""
    reasons, arguments = dict(call.omitted), call.arguments
    if len(call.variables) < len(call.slots):
        has_none = _without_gradient(call, reference)
        for position, slot in enumerate(call.slots):
            if is_inexact(slot.tensor) and not (slot.varies or slot.captured or position in has_none):
                reasons.setdefault(slot.name, IS_OFF)
    for held in first.strangers:
        name = call.state.reach.names.get(id(held), f"a tensor{list(held.shape)}")
        reasons.setdefault(
            name, "the layer reaches it, but it cannot be varied from there; pass it, or list it in wrt="
        )
    found = {
        _gradient_of(sorted(name for name in reasons if reasons[name] == why)): why
        for why in dict.fromkeys(reasons.values())
    }
    for leaf, position in arguments.slot_of.items():
        slot = call.slots[position]
        if slot.varies and slot.name != arguments.names[leaf]:
            pair = f"the gradients of {slot.name} and {arguments.names[leaf]} apart"
            found[pair] = "one tensor is passed for both, so only their sum was judged"
    return found


def _gradient_of(names: list[str]) -> str:
    more = f" and {len(names) - MAX_LISTED} more" * (len(names) > MAX_LISTED)
    return f"the gradient of {', '.join(names[:MAX_LISTED])}{more}"


def _without_gradient(call: LayerCall, reference: ReferenceCall | None) -> set[int]:
    """The slots that a formula or a NumPy layer declares to have no gradient."""
    slots: set[int] = set()
    if reference and reference.formula:
        inputs = {argument.name for argument in reference.formula.arguments if argument.kind == "input"}
        slots |= {position for position, name in reference.formula_names.items() if name not in inputs}
    if (declared := getattr(call.layer, "gradients_for", None)) is not None:
        slots |= {position for leaf, position in call.arguments.slot_of.items() if leaf not in declared}
    return slots


def advice(call: LayerCall, args: Sequence[Any]) -> str:
    """What may help, as a clause for the message of a refusal. The call must be isolated."""
    indices = set(range(len(call.variables)))
    if _runs(call, frozen=indices):
        accepted = [call.variables[k].name for k in sorted(indices)[:MAX_TRIED] if _runs(call, frozen=indices - {k})]
        if 0 < len(accepted) < len(indices) <= MAX_TRIED:
            return f"; it accepts a gradient for some arguments only: pass wrt={accepted}"
    elif len(args) == 1 and isinstance(args[0], tuple | list):
        return "; if the one sequence holds its arguments, unpack it: check(layer, *inputs)"
    return ""


def _runs(call: LayerCall, frozen: set[int]) -> bool:
    try:
        run = call.forward(frozen=frozen)
        run.backward(run.outputs)
    except LayerError:
        return False
    return True
