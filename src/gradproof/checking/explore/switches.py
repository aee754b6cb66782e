"""The arguments that are not tensors and yet vary: flags and axes."""

import functools
import inspect
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from torch import nn

from gradproof.checking.explore.caller import Caller
from gradproof.checking.explore.draw import Draw, Position
from gradproof.checking.explore.sizes import small_sizes
from gradproof.checking.explore.sources import Outside
from gradproof.checking.layers.pytorch.preparing.prepare import LayerCall
from gradproof.checking.layers.pytorch.tape.operators import OperatorMode
from gradproof.checking.layers.pytorch.values.names import accepts, argument_names


def words(pattern: str) -> re.Pattern[str]:
    return re.compile(rf"(?<![a-z])({pattern})(?![a-z])", re.I)


# Behaviour cannot tell a flag that asks for another gradient from one that breaks it, so the usual names decide.
ABOUT_GRADIENT = words(r"(detach|stop|grad|straight)\w*|freeze|frozen|ste|hard|surrogate|inference|differentiable")
PROMISE = words(r"assume\w*|(pre)?sorted|unique")
"""Such a flag says something of the tensors, which drawn ones would belie."""
AXIS = re.compile(r"(dim|axis|axes)s?_?\d*", re.I)
ANONYMOUS = re.compile(r"arg\d+")
MAYBE_AXIS = words(r"dims?|ax|axis|axes|d|arg")


class Argument(NamedTuple):
    name: str
    given: Any
    label: str
    """The name that says most: that in the reference, if the layer has none."""
    unshared: str
    """Why the truth would not receive another value, if so."""

    @property
    def otherwise(self) -> str:
        return f"{self.name} other than {self.given!r}"


class Switch(NamedTuple):
    name: str
    given: Position
    others: Sequence[Position]
    label: str

    @property
    def is_flag(self) -> bool:
        return isinstance(self.given, bool)


def _defaults(function: Any) -> dict[str, Any]:
    """What a `partial` has fixed stays fixed."""
    with suppress(TypeError, ValueError):
        parameters = inspect.signature(function.forward if isinstance(function, nn.Module) else function).parameters
        fixed = function.keywords if isinstance(function, functools.partial) else ()
        by_name = [each for each in parameters.values() if each.kind != each.POSITIONAL_ONLY and each.name not in fixed]
        return {each.name: each.default for each in by_name if each.default is not each.empty}
    return {}


def arguments_of(caller: Caller, call: LayerCall) -> Iterator[Argument]:
    request, against = caller.space.request, caller.options.against
    args, kwargs = call.arguments.fill(call.given)
    named = request.named(args)
    ours, theirs = list(named)[: len(args)], argument_names(against, len(args))
    # A function that does not take all positional arguments is given only the tensors.
    whole = [*args, *call.parameters, *call.closed_over]
    gets_positions = not callable(against) or isinstance(against, nn.Module) or accepts(against, whole, kwargs)
    # A default that the user never chose varies only if the reference declares it too, and so gives it a meaning.
    declared = {name: repr(value) for name, value in _defaults(against).items()}
    shared = {name: value for name, value in _defaults(request.layer).items() if declared.get(name) == repr(value)}
    for name, given in (named | {name: shared[name] for name in shared if name not in {*named, *theirs}}).items():
        is_anonymous = name in ours and gets_positions and ANONYMOUS.fullmatch(name)
        is_unshared = bool(request.formula or (name in ours and not gets_positions))
        why = f"the {'formula' if request.formula else 'reference'} does not take it"
        yield Argument(name, given, theirs[ours.index(name)] if is_anonymous else name, why * is_unshared)


def _other_axes(given: Any, call: LayerCall) -> list[Position]:
    """First the same axes, counted from the other end."""
    axes = list(given) if type(given) in (tuple, list) else [given]
    if not axes or any(type(axis) is not int for axis in axes):
        return []
    ranks = (slot.tensor.ndim for slot in call.variables if not slot.captured)
    if not (rank := next((rank for rank in ranks if all(-rank <= axis < rank for axis in axes)), 0)):
        return []
    found = []
    for shift in range(rank):
        moved = [(axis + shift) % rank for axis in axes]
        found += [moved, [axis - rank for axis in moved], moved[::-1]]
    others = [each for k, each in enumerate(found) if each != axes and each not in found[:k]]
    return [each[0] if type(given) is int else each for each in others]


class _Axes(OperatorMode):
    """Notes the numbers that torch's operators are given as axes."""

    def __init__(self) -> None:
        super().__init__()
        self.seen: set[int] = set()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        declared = getattr(func, "_schema", None)
        defaults = {each.name: each.default_value for each in declared.arguments} if declared else {}
        for name, value in (defaults | dict(zip(defaults, args, strict=False)) | (kwargs or {})).items():
            if AXIS.fullmatch(name) and isinstance(value, int | list):
                self.seen.update(value if isinstance(value, list) else [value])
        return func(*args, **(kwargs or {}))


class Switches:
    """Those of a call that may vary. `left_out` says why each of the other flags and axes does not."""

    def __init__(self, caller: Caller, draw: Draw) -> None:
        self.caller = caller
        self.left_out: dict[str, str] = {}
        self.all: dict[str, Switch] = {}
        self.axes: set[str] = set()
        """The integers that `taken` found to be axes."""
        if caller.space.request.inputs is None:
            with suppress(Outside), caller.call(draw.as_given()) as call:
                self.all = {switch.name: switch for switch in self._among(call)}

    def _among(self, call: LayerCall) -> Iterator[Switch]:
        against = self.caller.options.against
        for argument in arguments_of(self.caller, call):
            name, given, label, why = argument
            is_flag = isinstance(given, bool)
            others = [not given] if is_flag else _other_axes(given, call) if MAYBE_AXIS.search(label) else []
            if not others:
                continue
            if not why and is_flag and against is None and ABOUT_GRADIENT.search(label):
                why = "by its name it may ask for another gradient; pass a reference that takes it as against="
            if not why and is_flag and not given and PROMISE.search(label):
                why = "by its name it promises something of the tensors"
            if not why:
                yield Switch(name, given, others, label)
            elif is_flag or AXIS.fullmatch(label):
                self.left_out[argument.otherwise] = why

    def allows(self, draw: Draw) -> bool:
        return all(name in self.all and value in self.all[name].others for name, value in draw.switches.items())

    def taken(self, base: Draw, equal: Draw) -> tuple[list[Draw], list[Draw]]:
        """`base` with each change that the layer and the truth take, and `equal` or the example with the others.

        Where an axis argument has to match the shape of a weight, equal sizes or broadcasting could let a call through
        that was never meant. So the first are tried at sizes that all differ.
        """
        caller, example, free, tied = self.caller, self.caller.space.example, list[Draw](), list[Draw]()
        distinct = base.with_sizes(small_sizes(caller.space.maker.axes))
        distinct = distinct if self.all and caller.takes(distinct) else base
        for switch in self.all.values():
            if not switch.is_flag and not self._is_axis(switch, distinct):
                continue
            self.axes |= set() if switch.is_flag else {switch.name}
            # A flag may bring a tensor into use whose drawn values are outside its domain, as a running variance is.
            refused, special = [], [equal, example] if switch.is_flag and example else [equal]
            for change in ({switch.name: value} for value in switch.others):
                usual = [distinct, base] if switch.is_flag else [distinct]
                if any(caller.takes(draw.with_switches(change)) for draw in usual):
                    free.append(base.with_switches(change))
                elif found := next(filter(caller.takes, (each.with_switches(change) for each in special)), None):
                    tied.append(found)
                else:
                    refused.append(str(change[switch.name]))
            if refused:
                self.left_out[f"{switch.name}={' or '.join(refused)}"] = "the layer or the reference refuses it"
        return free, tied

    def _is_axis(self, switch: Switch, draw: Draw) -> bool:
        """Whether the truth treats the number as an axis: the same from either end, and unlike some other.

        A number that may as well be a size is made negative only once an operator was seen to get it as an axis.
        """
        caller, watch, is_named = self.caller, _Axes(), AXIS.fullmatch(switch.label)
        if is_named and caller.options.against is None:
            return True
        usual, mirrored = caller.truth(draw, watch), switch.others[0]
        if usual is None or not (is_named or any(axis in watch.seen for axis in _flat(switch.given, mirrored))):
            return False
        glances = (caller.truth(draw.with_switches({switch.name: value})) for value in switch.others)
        same = (each is not None and each.equals(usual) for each in glances)
        if not (next(same) or is_named):
            return False
        if len(switch.others) > 2 and all(same):
            if is_named:
                self.left_out[f"{switch.name} other than {switch.given}"] = "the reference ignores it"
            return False
        return bool(is_named) or len(switch.others) > 2


def _flat(*positions: Position) -> list[int]:
    return [axis for each in positions for axis in ([each] if isinstance(each, int) else each)]
