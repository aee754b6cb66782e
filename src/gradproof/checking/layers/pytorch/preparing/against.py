"""From the user's `against` to a `Call` in float64 over the same tensors as the layer's."""

import copy
import inspect
import os
import sys
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from gradproof.checking.layers.pytorch.preparing.prepare import LayerCall, prepare
from gradproof.checking.layers.pytorch.running.call import Call
from gradproof.checking.layers.pytorch.state.isolation import State, without_autocast
from gradproof.checking.layers.pytorch.state.reach import Reach
from gradproof.checking.layers.pytorch.values.names import accepts, name_of
from gradproof.checking.layers.pytorch.values.sparse import densified, with_pattern
from gradproof.checking.numerics.tensors import Tensors, wide_device
from gradproof.errors import UsageError

if TYPE_CHECKING:
    from gradproof.symbolic.derivation import Derivation


class ReferenceCall(Call):
    def __init__(self, name: str, function: Callable[[Tensors], Any], call: LayerCall, holder: object) -> None:
        slots = call.float64_slots()
        state = State(Reach([("", holder), *call.arguments.others()]), (slot.tensor.device for slot in slots))
        super().__init__(name, partial(without_autocast, function), slots, state)
        self.reusable = True
        self.formula: Derivation | None = None
        self.formula_names: dict[int, str] = {}
        """For each slot that the formula takes, its name there."""
        self.sizes: dict[str, Any] = {}
        self.fixed: set[int] = set()
        """The variables whose slope at a kink is fixed by a `surrogate`."""
        self.draws_noise = False
        """The call omits the formula's noise, so only means can be compared."""
        self.other_conventions: list[Callable[[Tensors], Any]] = []
        """The same function with other valid slopes at its kinks."""

    @property
    def conventions(self) -> list[Call]:
        """Itself, and then the others."""
        return [self, *(self.with_function(partial(without_autocast, each)) for each in self.other_conventions)]


def as_formula(against: Any, kwargs: Mapping[str, Any] | None = None) -> "Derivation | None":
    """The formula that `against` names, with the constants among `kwargs` set. None for a function or a module."""
    module = sys.modules.get("gradproof.symbolic.derivation")
    if not isinstance(against, str | os.PathLike) and not (module and isinstance(against, module.Derivation)):
        return None
    from gradproof.symbolic.derivation import derive

    formula = derive(against)  # type: ignore[arg-type, unused-ignore]
    constants = {name: value for name, value in (kwargs or {}).items() if name in formula.constants}
    changed = any(formula.constants[name] != value for name, value in constants.items())
    return derive(formula, **constants) if changed else formula


def prepare_against(
    against: Any,
    formula: "Derivation | None",
    layer: Any,
    args: Sequence[Any],
    kwargs: Mapping[str, Any] | None,
    wrt: Sequence[Any] | None,
) -> LayerCall:
    """`prepare`, with a default for `wrt` that the reference can serve. `formula` describes the arguments."""
    call = prepare(layer, args, kwargs, wrt, [argument.name for argument in formula.arguments] if formula else ())
    if against is not None and call.closed_over and not _takes_closed_over(call, against):
        names = [call.slots[k].name for k in call.closed_over]
        if wrt is not None:
            raise UsageError(
                f"wrt has {names[0]}, which the layer closes over; against must take it after the arguments"
            )
        call = call.without(dict.fromkeys(names, "closed over by the layer, and the reference does not take it"))
    if formula and wrt is None and not all(slot.tensor.requires_grad for slot in call.variables):
        inputs = _inputs_of(call, formula)
        call = call.without({slot.name: "" for slot in call.variables if slot.name not in inputs})
    return call


def _takes_closed_over(call: LayerCall, against: Any) -> bool:
    """Whether the reference fits the call only with those tensors. If so, they are put in its order."""
    formula = as_formula(against)

    def fits(held: list[int]) -> bool:
        if formula:
            return _binding(call, formula, held) is not None
        return not isinstance(against, nn.Module) and _spreading(call, against, held) is not None

    if fits(call.parameters) or not fits(_held(call)):
        return False
    theirs = [each.name for each in formula.arguments] if formula else list(inspect.signature(against).parameters)
    paths = {k: call.slots[k].name.split(".") for k in call.closed_over}
    if len({path[-1] for path in paths.values()} & set(theirs)) == len(paths):
        call.closed_over.sort(key=lambda k: theirs.index(paths[k][-1]))
        return True
    return (
        len({path[0] for path in paths.values()}) == 1
    )  # Only the parameters of one module have an order of their own.


def reference_for(call: LayerCall, against: Any) -> ReferenceCall:
    if formula := as_formula(against, call.arguments.fill(call.given)[1]):
        return _from_formula(call, formula)
    if isinstance(against, type) and issubclass(against, torch.autograd.Function):
        against = against.apply
    if isinstance(against, nn.Module):
        return _from_module(call, against)
    if not callable(against) or isinstance(against, type):
        raise UsageError(f"against must be a function, a module instance or a formula, not {against!r:.60}")
    if call.bridge:
        against = call.bridge.reference(against, [x.dtype for x in call.given])
    return _from_function(call, against)


def _held(call: LayerCall) -> list[int]:
    return [*call.parameters, *call.closed_over]


def _passed(call: LayerCall) -> list[int]:
    """The slots of the call's tensors, then of those that the layer holds."""
    return [*call.arguments.slot_of.values(), *_held(call)]


def _listed(call: LayerCall, slots: Sequence[int]) -> str:
    return ", ".join(f"{call.slots[k].name}{list(call.given[k].shape)}" for k in slots)


Spread = Callable[[Tensors], tuple[list[Any], dict[str, Any]]]


def _spreading(call: LayerCall, plain: Callable[..., Any], held: list[int]) -> Spread | None:
    """How a function takes the tensors of the call, followed by those in `held`."""
    arguments = call.arguments

    def as_called(tensors: Tensors) -> tuple[list[Any], dict[str, Any]]:
        args, kwargs = arguments.fill(tensors)
        return [*args, *(tensors[k] for k in held)], kwargs

    def tensors_only(tensors: Tensors) -> tuple[list[Any], dict[str, Any]]:
        slots = [slot for leaf, slot in arguments.slot_of.items() if leaf < arguments.positional_leaves]
        return [tensors[k] for k in (*slots, *held)], arguments.fill(tensors)[1]

    return next((way for way in (as_called, tensors_only) if accepts(plain, *way(call.given))), None)


def _from_function(call: LayerCall, plain: Callable[..., Any]) -> ReferenceCall:
    if (spread := _spreading(call, plain, _held(call))) is None:
        given = ", ".join([_listed(call, _passed(call)), *(f"{keyword}=" for keyword in call.arguments.keywords)])
        raise UsageError(f"{name_of(plain)} takes {inspect.signature(plain)}, but the call has ({given})")

    def function(tensors: Tensors) -> Any:
        args, kwargs = spread(tensors)
        return plain(*args, **kwargs)

    return ReferenceCall(f"reference {name_of(plain)}", function, call, plain)


def _from_module(call: LayerCall, module: nn.Module) -> ReferenceCall:
    twin = copy.deepcopy(module)
    layer = call.layer if isinstance(call.layer, nn.Module) else getattr(call.layer, "__self__", None)
    slot_of: dict[str, int] = {}
    if isinstance(layer, nn.Module):
        layer = getattr(layer, "_orig_mod", layer)
        ours, theirs = layer.state_dict(), twin.state_dict()
        sides = [", ".join(f"{k}{list(getattr(v, 'shape', ()))}" for k, v in sorted(s.items())) for s in (ours, theirs)]
        if sides[0] != sides[1]:
            raise UsageError(f"the layer's state_dict has ({sides[0]}), but that of against has ({sides[1]})")
        slots = {id(call.slots[k].tensor): k for k in call.parameters}
        slot_of = {name: slots[id(parameter)] for name, parameter in layer.named_parameters(remove_duplicate=False)}
    twin.to(wide_device(call.given[0].device)).double()
    if isinstance(layer, nn.Module):
        twin.load_state_dict(layer.state_dict())
        twin.train(layer.training)

    def function(tensors: Tensors) -> Any:
        args, kwargs = call.arguments.fill(tensors)
        parameters = {name: tensors[k] for name, k in slot_of.items()}
        return torch.func.functional_call(twin, parameters, tuple(args), kwargs, tie_weights=False)

    return ReferenceCall(f"reference {name_of(module)}", function, call, twin)


def _from_formula(call: LayerCall, formula: "Derivation") -> ReferenceCall:
    bound = _bind(call, formula)

    def given(tensors: Tensors) -> list[Any]:
        tensors = [with_pattern(x, call.sparse[k]) if k in call.sparse else x for k, x in enumerate(tensors)]
        tensors = list(map(densified, tensors))
        return [None if (way := bound.get(argument.name)) is None else way(tensors) for argument in formula.arguments]

    try:
        sizes = formula.sizes_of(*given(call.given))
    except ValueError as error:
        raise UsageError(f"the call ({_listed(call, _passed(call))}) does not fit {formula.name}: {error}") from None
    shapes = formula.shapes(sizes)

    def function(convention: "Derivation", tensors: Tensors) -> Any:
        draw = partial(torch.rand, dtype=torch.float64, device=tensors[0].device)
        pairs = zip(formula.arguments, given(tensors), strict=True)
        return convention.apply(*(draw(shapes[each.name]) if value is None else value for each, value in pairs))

    name = "formula" if formula.name == "formula" else f"formula {formula.name}"
    reference = ReferenceCall(name, partial(function, formula), call, None)
    reference.other_conventions = [partial(function, each) for each in formula.clip_conventions]
    reference.formula, reference.sizes = formula, {k: list(n) if isinstance(n, tuple) else n for k, n in sizes.items()}
    reference.draws_noise = len(bound) < len(formula.arguments)
    reference.formula_names = {way.slot: name for name, way in bound.items() if way.slot is not None}
    reference.fixed = {
        index for index, k in enumerate(call.varied) if reference.formula_names.get(k) in formula.surrogate_inputs
    }
    return reference


def bound_arguments(call: LayerCall, formula: "Derivation") -> dict[str, str | float]:
    """For each argument of the formula that the call gives, the name of its tensor, or the number."""
    bound = _bind(call, formula).items()
    return {name: source.number if source.slot is None else call.slots[source.slot].name for name, source in bound}


def _inputs_of(call: LayerCall, formula: "Derivation") -> list[str]:
    """The names of the call's variables that are inputs of the formula, not its data or noise."""
    inputs = {argument.name for argument in formula.arguments if argument.kind == "input"}
    slots = [source.slot for name, source in _bind(call, formula).items() if name in inputs]
    return [slot.name for position, slot in enumerate(call.slots) if position in slots and slot.varies]


class _Source:
    """Where a formula's argument comes from: a slot of the call, or a number in it."""

    def __init__(self, slot: int | None, number: float = 0.0) -> None:
        self.slot, self.number = slot, number

    def __call__(self, tensors: Tensors) -> Any:
        return self.number if self.slot is None else tensors[self.slot]


def _bind(call: LayerCall, formula: "Derivation") -> dict[str, _Source]:
    if (bound := _binding(call, formula, _held(call))) is None:
        declared, passed = ", ".join(argument.name for argument in formula.arguments), _listed(call, _passed(call))
        raise UsageError(f"the formula {formula.name} takes ({declared}), but the call has ({passed})")
    return bound


def _binding(call: LayerCall, formula: "Derivation", held: list[int]) -> dict[str, _Source] | None:
    """Keywords go by name and the rest by position. Noise may be left out, and numbers stand for scalars."""
    arguments = call.arguments
    sources = {
        leaf: _Source(arguments.slot_of.get(leaf), value)
        for leaf, value in enumerate(arguments.leaves)
        if leaf in arguments.slot_of or type(value) in (int, float)
    }
    declared = [argument.name for argument in formula.arguments]
    by_name = {
        arguments.names[leaf]: sources.pop(leaf)
        for leaf in list(sources)
        if leaf >= arguments.positional_leaves and arguments.names[leaf] in (*declared, *formula.constants)
    }
    by_name = {name: source for name, source in by_name.items() if name in declared}
    with_numbers = [*sources.values(), *map(_Source, held)]
    noise = {argument.name for argument in formula.arguments if argument.kind == "noise"}
    tensors = [source for source in with_numbers if source.slot is not None]
    for omitted, offered in ((set(), tensors), (noise, tensors), (set(), with_numbers), (noise, with_numbers)):
        wanted = [name for name in declared if name not in by_name and name not in omitted]
        if len(wanted) == len(offered):
            return by_name | dict(zip(wanted, offered, strict=True))
    return None
