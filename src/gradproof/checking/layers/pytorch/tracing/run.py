"""One forward and backward pass of a call with symbolic sizes."""

import logging
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch.fx.experimental._config as shape_settings
from torch import Tensor
from torch._dispatch.python import enable_python_dispatcher
from torch._guards import Source as Origin
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.autograd.graph import _engine_run_backward
from torch.fx.experimental.symbolic_shapes import DimDynamic, GuardOnDataDependentSymNode, ShapeEnv
from torch.utils._sympy.numbers import int_oo

from gradproof.checking.layers.pytorch.running import training
from gradproof.checking.layers.pytorch.running.call import Call
from gradproof.checking.layers.pytorch.state.snapshot import without_a_trace
from gradproof.checking.layers.pytorch.tracing import frames
from gradproof.checking.layers.pytorch.tracing.functions import Functions
from gradproof.checking.layers.pytorch.tracing.tracer import Tracer, like, plain
from gradproof.checking.layers.pytorch.values.nests import tensors_in
from gradproof.checking.numerics.tensors import Tensors, is_inexact
from gradproof.symbolic.reading.program import Guard, Program, Source, Unreadable, Value
from gradproof.symbolic.reading.selections import without_selections

MAX_ANSWERS = 6
Shapes = Callable[[Mapping[str, Any]], Sequence[Sequence[Any]]]
"""The shape of each slot, from the sizes."""


@dataclass(frozen=True)
class _Named(Origin):
    size: str

    @property
    def _name_template(self) -> str:
        return self.size


class _Guards(list[Any]):
    """A shape environment's own list, which also tells of each guard."""

    def __init__(self, tell: Callable[[Any], None]) -> None:
        self._tell = tell

    def append(self, guard: Any) -> None:
        self._tell(guard.expr)
        super().append(guard)


def traced(call: Call, shapes: Shapes, sizes: Mapping[str, int], order: int, *, as_autograd: bool) -> Program:
    """The code along the path that it takes at these sizes. `order` 0 is the forward pass alone.

    With `as_autograd`, what autograd does not follow gets no gradient; otherwise only the values count.

    The call must be isolated, and must have run at these sizes: a cache that it fills then holds real tensors.
    """
    namespaces: dict[int, dict[str, Any]] = {}

    def run(*answers: bool) -> Program:
        with ExitStack() as stack:
            for namespace in namespaces.values():
                stack.enter_context(frames.keeping_sizes(namespace))
            program, seen = _run(call, shapes, sizes, order, as_autograd, answers)
        # Stand-ins for `len` and the like go only into the modules of code that fixed a number, or asked for a type.
        is_settled = seen.keys() <= namespaces.keys()
        namespaces.update(seen)
        return program if is_settled else run(*answers)

    answers: tuple[bool, ...] = ()
    program = run()
    # A test of values that only guards an error is no branch: the code goes on in one way.
    while program.is_asking and len(answers) < MAX_ANSWERS:
        sides = {answer: run(*answers, answer) for answer in (True, False)}
        if len(going_on := [answer for answer, side in sides.items() if side.is_asking or not side.is_rejected]) != 1:
            break
        answers, program = (*answers, *going_on), sides[going_on[0]]
    return program


def _run(
    call: Call, shapes: Shapes, sizes: Mapping[str, int], order: int, as_autograd: bool, answers: Sequence[bool]
) -> tuple[Program, dict[int, dict[str, Any]]]:
    program, fixing = Program(is_second_order=order == 2), dict[int, dict[str, Any]]()
    tracer, functions, here = Tracer(program, as_autograd, answers), Functions(as_autograd), sys._getframe()

    def guard(expr: Any) -> None:
        program.guards.append(Guard(expr, tracer.place(), functions.is_running and not program.outputs))
        if expr.is_Equality and expr.rhs.is_number:
            fixing.update((id(each.f_globals), each.f_globals) for each in frames.users(frames.stack(here))[:1])

    negatives = [() if is_inexact(x) else tuple(x[x < 0].unique()[:2].tolist()) for x in call.given]
    call.state.rewind()
    # Under this setting torch never asks whether a size is 1 just to take a short cut.
    with shape_settings.patch(backed_size_oblivious=True), enable_python_dispatcher(), _without_logs():  # type: ignore[attr-defined]
        env = ShapeEnv(specialize_zero_one=False, duck_shape=False)
        symbols = {name: _symbol(env, name, size) for name, size in sizes.items()}
        program.symbols = {plain(symbol): name for name, symbol in symbols.items()}
        env.guards = _Guards(guard)
        try:
            with (
                FakeTensorMode(shape_env=env, allow_non_fake_inputs=True, allow_fallback_kernels=False),
                without_a_trace(call.state.reach),
            ):
                _passes(call, shapes(symbols), negatives, order, tracer, functions)
        except Exception as error:
            if isinstance(error, GuardOnDataDependentSymNode):
                fixing.update((id(each.f_globals), each.f_globals) for each in frames.raised_in(error)[-1:])
            program.error = _unreadable(error, frames.place_of(error))
            # Any other error may come only of the tensors having no values, in a branch that real ones go through.
            is_own = frames.is_raised_by(error, tracer.askers) and functions.error is None
            program.is_rejected = is_own and not program.outputs and tracer.guards_at_answer == len(program.guards)
    asking = (each for each in tracer.frames if {"isinstance", "type"} & {*each.f_code.co_names})
    fixing.update((id(each.f_globals), each.f_globals) for each in asking)
    return program if program.error else without_selections(program), fixing


@contextmanager
def _without_logs() -> Iterator[None]:
    """torch logs each operator that refuses its sizes, which is how a path ends here."""
    log = logging.getLogger(FakeTensorMode.__module__)
    was_disabled, log.disabled = log.disabled, True
    try:
        yield
    finally:
        log.disabled = was_disabled


def _symbol(env: ShapeEnv, name: str, size: int) -> Any:
    symbol = env.create_symbol(size, _Named(name), DimDynamic.DYNAMIC, do_not_specialize_zero_one=True)
    env.constrain_symbol_range(symbol, 1, int_oo)
    return env.create_symintnode(symbol, hint=size)


def _passes(
    call: Call,
    shapes: Sequence[Sequence[Any]],
    negatives: Sequence[tuple[int, ...]],
    order: int,
    tracer: Tracer,
    functions: Functions,
) -> None:
    program, fed, leaves = tracer.program, list[Tensor](), dict[Value, Tensor]()
    if call.state.draws_outside_torch:
        raise Unreadable("it draws random numbers outside torch")
    for slot, given, shape, negative in zip(call.slots, call.given, shapes, negatives, strict=True):
        fake = like(given, shape).requires_grad_(slot.varies)
        source = Source(slot.name, "input" if slot.varies else "data", negatives=negative)
        value = tracer.add(fake, source, slot.tensor if slot.captured else None)
        fed.append(slot.tensor.requires_grad_(slot.varies) if slot.captured else fake)
        leaves |= {value: fed[-1]} if slot.varies else {}
    with tracer, functions:
        # Copies are no leaves, so the layer may work on them in place.
        passed = [x if slot.captured else x.clone() for slot, x in zip(call.slots, fed, strict=True)]
        outputs = [y for y in tensors_in(call.function(passed)) if is_inexact(y)]
        program.has_own_rule |= functions.has_hooks or any(map(training.is_hand_written, training.nodes_of(outputs)))
        if tracer.as_autograd:  # A copy gives one that was only detached its stop.
            outputs = [y if tracer.follows(y) else y.clone() for y in outputs]
        if order == 2:
            seeds = _cotangents(tracer, outputs, "input")
            found = _gradients(outputs, seeds, list(leaves.values()), create=True)
            outputs, leaves = [g for g in found if g is not None], leaves | {tracer.number(v): v for v in seeds}
        program.outputs = list(map(tracer.number, outputs))
        tracer.take_names()
        if order:
            tracer.steps = program.backward
            program.cotangents = list(map(tracer.number, seeds := _cotangents(tracer, outputs, "cotangent")))
            found = _gradients(outputs, seeds, list(leaves.values()), create=False)
            program.gradients = dict(zip(leaves, map(tracer.number, found), strict=True))
    if functions.error:
        raise functions.error


def _cotangents(tracer: Tracer, outputs: Tensors, role: Any) -> Tensors:
    seeds = [like(y, y.shape).requires_grad_(role == "input") for y in outputs]
    for position, seed in enumerate(seeds):
        name = "dy" if len(seeds) == 1 else f"dy{position}"
        tracer.program.sources[tracer.number(seed)] = Source(name if role == "input" else "cotangent", role)
    return seeds


def _gradients(outputs: Tensors, seeds: Tensors, leaves: Tensors, create: bool) -> Sequence[Tensor | None]:
    pairs = [(y, v) for y, v in zip(outputs, seeds, strict=True) if y.requires_grad]
    if not pairs:
        return [None] * len(leaves)
    return _engine_run_backward(*zip(*pairs, strict=True), create, create, tuple(leaves), True, accumulate_grad=False)


def _unreadable(error: Exception, place: str) -> Unreadable:
    if isinstance(error, Unreadable):
        return error
    if isinstance(error, GuardOnDataDependentSymNode):
        return Unreadable("a branch or a size depends on values", place)
    first_line = str(error).strip().partition("\n")[0][:120]
    return Unreadable(
        f"on tensors without values it raises {type(error).__name__}: {first_line}", place, is_raised=True
    )
