"""The recorder: the operators that a function runs, as a tape."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gradproof.checking.layers.pytorch.tape.operators import (
    KINKED,
    PRODUCTS,
    OperatorMode,
    by_name,
    each,
    is_freed,
    memory_of,
    poison,
    tensors_among,
    traits,
)
from gradproof.checking.numerics.precision import DOUBLE, NINE_DIGITS, TF32, Precision, coarsest, precision_of
from gradproof.checking.numerics.tensors import identical, is_inexact


class Value(int):
    """The number of a tensor on a tape."""


class Step(NamedTuple):
    operator: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    results: list[Value]
    rounding: Precision = DOUBLE
    """What it rounded its results to."""
    selected: Sequence[tuple[Value, Tensor]] = ()
    """For an operator with kinks or jumps, the floating operands as they were: they say which side it took."""


@dataclass
class Tape:
    inputs: list[Value] = field(default_factory=list)
    constants: dict[Value, Tensor] = field(default_factory=dict)
    """Tensors that came from elsewhere, and random draws."""
    steps: list[Step] = field(default_factory=list)
    outputs: list[Value] = field(default_factory=list)
    precisions: list[Precision] = field(default_factory=list)
    """For each floating output, the coarsest format on the path to it."""
    coarsest: Precision = DOUBLE
    shapes: list[torch.Size] = field(default_factory=list)
    """Of each value."""
    branches: int = 0
    """How often the code read a boolean tensor to choose its path."""
    leaks: bool = False
    """Whether a floating value was seen to leave: read as a number, taken for the bits of another dtype, or freed."""

    @property
    def may_hide(self) -> bool:
        """Whether any floating value on it came from elsewhere."""
        numbers = (value for step in self.steps for value in (*step.args, *step.kwargs.values()))
        return any(map(is_inexact, self.constants.values())) or any(type(value) is float for value in numbers)


class Recorder(OperatorMode):
    """Tensors are known by the memory that they cover, so `detach`, `.data` and saved tensors are the identity."""

    def __init__(self) -> None:
        super().__init__()
        self.tape = Tape()
        self.tensors: list[Tensor] = []
        """By number. Holding them also keeps their addresses from being used again."""
        self._numbers: dict[object, Value] = {}
        self._varying: set[int] = set()
        """The memory of what depends on the floating inputs."""
        self._precisions: dict[int, Precision] = {}

    def record(self, function: Callable[[], list[Tensor]], inputs: Sequence[Tensor]) -> list[Tensor]:
        self.tape.inputs = [self._new(x) for x in inputs]
        self._varying = {id(memory_of(x)) for x in inputs if x.requires_grad}
        with self:
            outputs = function()
        self.tape.leaks |= any(map(is_freed, self.tensors))
        self.tape.outputs = [self._number(y) for y in outputs]
        self.tape.precisions = [self.precision(y) for y in outputs if is_inexact(y)]
        return outputs

    def _key(self, tensor: Tensor) -> object:
        if (memory := memory_of(tensor)) is tensor:
            return id(tensor)
        layout = tensor.storage_offset(), tensor.shape, tensor.stride()
        return id(memory), layout, tensor.dtype, tensor.is_conj(), tensor.is_neg()

    def _new(self, tensor: Tensor) -> Value:
        number = self._numbers[self._key(tensor)] = Value(len(self.tensors))
        # A detached tensor keeps its shape, whatever is done to that of the original.
        self.tensors.append(tensor if memory_of(tensor) is tensor else tensor.detach())
        self.tape.shapes.append(tensor.shape)
        return number

    def _number(self, tensor: Any) -> Any:
        if not isinstance(tensor, Tensor):
            return tensor
        if (number := self._numbers.get(self._key(tensor))) is None:
            self.tape.constants[number := self._new(tensor)] = tensor.detach().clone()
        return number

    def precision(self, tensor: Tensor) -> Precision:
        return self._precisions.get(id(memory_of(tensor)), DOUBLE)

    def lower(self, tensor: Tensor, precision: Precision) -> None:
        """Take note of rounding that happened out of sight, as on another rank."""
        self._precisions[id(memory_of(tensor))] = self.precision(tensor).join(precision)
        self.tape.coarsest = self.tape.coarsest.join(precision)
        self._number(tensor)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, known = kwargs or {}, traits(func)
        operands = tensors_among(args, *kwargs.values())
        if func.namespace not in ("aten", "prims"):
            return self.inside(func, args, kwargs)  # Its own derivative is the claim, so a replay must not use it.
        if known.name in ("detach", "lift_fresh"):
            return func(*args, **kwargs)
        step = Step(
            known.view or func, each(self._number, args), {k: each(self._number, v) for k, v in kwargs.items()}, []
        )
        selected = self._selected(operands) if known.name in KINKED else ()
        returned = func(*args, **kwargs)
        results = tensors_among(returned)
        if draws(func, args, kwargs):
            return self._drawn(step, known.writes, returned)
        if not results and not known.writes:
            self.tape.branches += isinstance(returned, bool)
            self.tape.leaks |= isinstance(returned, float | complex) and id(memory_of(args[0])) in self._varying
            return returned
        if not known.is_factory and results and not is_inexact(results[0]):
            selected = self._selected(operands)
        self.tape.leaks |= known.name == "view" and is_inexact(args[0]) and results[0].dtype != args[0].dtype
        poison(known, returned)
        rounding = self._track(known.name, [] if known.is_factory else operands, results, known.is_exact)
        if not known.is_factory and any(id(memory_of(x)) in self._varying for x in operands):
            self._varying.update(id(memory_of(y)) for y in results if is_inexact(y))
        numbers = [self._new(y) for y in results]
        self.tape.steps.append(step._replace(results=numbers, rounding=rounding, selected=selected))
        return returned

    def _selected(self, operands: list[Tensor]) -> list[tuple[Value, Tensor]]:
        dense = [x for x in operands if x.is_floating_point() and x.layout == torch.strided]
        return [(self._number(x), x.detach().clone()) for x in dense]

    def _drawn(self, step: Step, writes: bool, returned: Any) -> Any:
        """Random numbers are constants."""
        aten, steps = torch.ops.aten, self.tape.steps
        if step.operator is aten.native_dropout.default:
            scale = 1 / (1 - step.args[1]) if step.args[1] < 1 else 0.0
            kept = (step.args[0], self._number(returned[1]), scale)
            steps.append(Step(aten.native_dropout_backward.default, kept, {}, [self._new(returned[0])]))
        elif writes and isinstance(returned, Tensor):
            target = self._number(returned)
            steps.append(Step(aten.copy_.default, (target, self._number(returned.clone())), {}, [self._new(returned)]))
        return returned

    def _track(self, name: str, operands: list[Tensor], results: list[Tensor], is_exact: bool) -> Precision:
        """Pass the precision of the operands on to the results. Returns the rounding that this operator adds."""
        inherited, rounding = coarsest(DOUBLE, *map(self.precision, operands)), DOUBLE
        for y in results:
            if not is_inexact(y):
                continue
            own = precision_of(y.dtype)
            if name in ("_to_copy", "copy"):
                own = own if _loses(operands[-1], y) else DOUBLE
            elif is_exact:
                own = DOUBLE
            elif name in PRODUCTS and _uses_tf32(name, y):
                own = TF32
            elif name in ("digamma", "polygamma"):  # Forward mode takes the slope of the first unseen.
                own = own.join(NINE_DIGITS)
            rounding = rounding.join(own)
            passed = inherited.join(own)
            # Zeros, such as the cotangent of an unused output, are exact. It matters where the format changes.
            changes = passed != inherited or passed.eps > precision_of(y.dtype).eps
            covers = y.layout == torch.strided and y.nbytes >= y.untyped_storage().nbytes()
            if changes and y.element_size() > 1 and covers and not y.any():
                passed = DOUBLE
            self._precisions[id(memory_of(y))] = passed
            self.tape.coarsest = self.tape.coarsest.join(passed)
        return rounding


def draws(func: Any, args: Any, kwargs: dict[str, Any]) -> bool:
    if torch.Tag.nondeterministic_seeded not in func.tags:
        return False
    given = {argument.name: argument.default_value for argument in func._schema.arguments}
    given |= by_name(func, args, kwargs)
    # Attention and recurrent kernels are tagged so whether or not their dropout is on.
    return all(given.get(switch, True) is not False for switch in ("train", "training")) and given.get("dropout_p") != 0


def _loses(source: Tensor, cast: Tensor) -> bool:
    if source.dtype == cast.dtype or source.layout != torch.strided or not is_inexact(source):
        return False
    if source.is_complex() != cast.is_complex():
        source, cast = source.real, cast.real
    return not identical(cast.to(source), source.expand_as(cast))


def _uses_tf32(name: str, result: Tensor) -> bool:
    if result.dtype != torch.float32 or not result.is_cuda:
        return False
    backend: Any = torch.backends.cudnn.conv if name.startswith("convolution") else torch.backends.cuda.matmul  # type: ignore[attr-defined]
    return bool(backend.fp32_precision == "tf32")
