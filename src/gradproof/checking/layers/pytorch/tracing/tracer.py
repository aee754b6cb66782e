"""The operators that run on fake tensors, as a `Program` of those that the table has a row for."""

import re
import sys
from collections.abc import Sequence
from types import FrameType
from typing import Any

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensor

from gradproof.checking.layers.pytorch.tape.operators import (
    RESHAPING,
    OperatorMode,
    by_name,
    each,
    memory_of,
    tensors_among,
    traits,
)
from gradproof.checking.layers.pytorch.tape.record import draws
from gradproof.checking.layers.pytorch.tracing import frames
from gradproof.checking.layers.pytorch.tracing.dtypes import keeps_values, kind_of
from gradproof.checking.layers.pytorch.tracing.rewrites import (
    RESULTS,
    functional,
    in_simpler_terms,
    select_options,
    slice_options,
)
from gradproof.checking.numerics.tensors import dtype_name
from gradproof.symbolic.reading.operators import ROWS
from gradproof.symbolic.reading.program import Layout, Program, Source, Step, Unreadable, Value

aten = torch.ops.aten
MAX_STEPS = 2000
MAX_LISTED = 32
"""A constant with no more entries than this is read as its numbers, and a larger one as any array."""
FILLED = re.compile(r"(new_)?(zeros|ones|full)(_like)?|scalar_tensor|_efficientzerotensor")
NO_MEANING = frozenset(
    ["dtype", "layout", "device", "pin_memory", "memory_format", "non_blocking", "implicit", "sparse_grad"]
)
"""Options that do not change the numbers, or only as the dtype of the result shows."""
QUESTIONS = ("aten::size", "aten::sym_", "aten::is_contiguous", "aten::is_same_size")
"""Operators that only ask about a tensor, as those in `prim` do."""


def plain(number: Any) -> Any:
    return number.node.expr if isinstance(number, frames.SYMBOLIC) else number


class Tracer(OperatorMode):
    """Tensors are known by the memory that they cover, as on a tape. Every write becomes a `copy_`."""

    def __init__(self, program: Program, as_autograd: bool, answers: Sequence[bool]) -> None:
        """With `as_autograd`, what autograd does not follow gets a `stop`. `answers` are for tests of values."""
        super().__init__()
        self.program, self.steps, self.as_autograd = program, program.forward, as_autograd
        self.frames: dict[FrameType, None] = {}
        """The user's, which are held for the variables that they end with."""
        self._entry, self._place = sys._getframe(1), ""
        self._numbers: dict[object, Value] = {}
        self._held: dict[int, tuple[Tensor, Value]] = {}
        self._stand_ins: dict[object, tuple[Tensor, Tensor]] = {}
        self.guards_at_answer: int | None = None
        """How many guards there were when the last answer was given."""
        self.askers: list[FrameType] = []
        """The frames that were waiting for it."""
        self._answers = list(answers)
        self._sources: set[int] = set()
        self._changed: set[int] = set()
        self._within: list[Any] = []

    def add(self, fake: Tensor, source: Source, real: Tensor | None = None) -> Value:
        """A tensor that no step makes. `real` is the one that the code holds in its place."""
        if real is not None:
            self._stand_ins[_key(real)] = real, fake
        self._sources.add(id(fake))
        self.program.sources[value := self._new(fake)] = source
        return value

    def number(self, tensor: Any) -> Any:
        if not isinstance(tensor, Tensor):
            return plain(tensor)
        if (value := self._numbers.get(_key(tensor := self._fake(tensor)))) is None:
            raise Unreadable("a tensor was made outside torch's operators", self.place())
        return value

    def follows(self, x: Tensor) -> bool:
        """Whether autograd does. A leaf that the code made, or a view taken without a graph, leads to no input."""
        if not (x.requires_grad and torch.is_grad_enabled()):
            return False
        if x.grad_fn is None:
            return id(self._fake(x)) in self._sources
        return x._base is None or self.follows(x._base)

    def place(self) -> str:
        """The line of the user's code that is running. Its variables give their names."""
        running = frames.users(frames.stack(self._entry))
        self.frames |= dict.fromkeys(running)
        return frames.line(running[0].f_code.co_filename, running[0].f_lineno) if running else ""

    def take_names(self) -> None:
        for frame in self.frames:
            for name, held in frame.f_locals.items():
                if id(held) in self._held and (value := self._held[id(held)][1]) not in self.program.sources:
                    self.program.names.setdefault(value, name)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func.namespace == "prim" or func.name().startswith(QUESTIONS):
            return func(*args, **kwargs)
        if not self._within:
            self._place = self.place()
            self.take_names()
        if len(self.program.tensors) > MAX_STEPS:
            raise Unreadable(f"it runs over {MAX_STEPS} operators", self._place)
        known = traits(func)
        if known.name == "_local_scalar_dense":
            return self._item(args[0])
        args, kwargs = each(self._fake, args), {name: each(self._fake, value) for name, value in kwargs.items()}
        if known.name in ("detach", "alias", "lift_fresh"):
            return self._recorded("alias", aten.detach.default, args, {})
        stops = self._may_stop
        self._within.append(func)
        try:
            return self._run(func, args, kwargs, stops)
        finally:
            self._within.pop()

    @property
    def _may_stop(self) -> bool:
        """Not in the forward pass of a `Function`, which is read as the mathematics that it computes."""
        return self.as_autograd and not self._within and torch._C._is_fwd_grad_enabled()

    def _run(self, func: Any, args: Any, kwargs: dict[str, Any], stops: bool) -> Any:
        known = traits(func)
        if func.namespace not in ("aten", "prims"):
            return self.inside(func, args, kwargs)
        if known.name in RESHAPING and known.writes:
            with self:
                view = getattr(aten, known.name)(*args, **kwargs)
            return args[0].as_strided_(view.shape, view.stride(), view.storage_offset())
        if known.name == "embedding" and (by_name(func, args, kwargs).get("padding_idx", -1) >= 0 or any(args[3:4])):
            self.program.has_own_rule = True
        if known.writes and (twin := functional(func, kwargs)):
            return self._written(func, twin, args, kwargs, stops)
        if stops and not (func.is_view or known.is_factory):
            args, kwargs = each(self._stopped, args), {name: each(self._stopped, x) for name, x in kwargs.items()}
        if known.is_factory and not known.writes and (made := self._made(func, args, kwargs)) is not None:
            return made
        if known.name == "_to_copy":
            kinds = kind_of(args[0].dtype), kind_of(kwargs.get("dtype") or args[0].dtype)
            return self._recorded("to_integer" if kinds == ("real", "integer") else "clone", func, args, kwargs)
        if known.name in ("slice", "select"):
            args, kwargs = (slice_options if known.name == "slice" else select_options)(*args, **kwargs), {}
        if known.name in ROWS and func.namespace == "aten" and not known.writes:
            return self._recorded(known.name, func, args, kwargs)
        if func not in self._within[:-1] and (simpler := in_simpler_terms(func)):
            with self:
                if (returned := simpler(*args, **kwargs)) is not NotImplemented:
                    return returned
        if known.writes:
            raise Unreadable(f"{known.name}: it has no rule", self._place)
        if draws(func, args, kwargs):
            return self._local(func(*args, **kwargs), "draw")
        return self._recorded(known.name, func, args, kwargs)

    def _recorded(self, name: str, func: Any, args: Any, kwargs: dict[str, Any], options: Any = None) -> Any:
        """Run it as one step. `options` stand in place of its own arguments."""
        given = by_name(func, args, kwargs)
        operands = tensors_among(args, *kwargs.values()) if options is None else []
        first = () if options else (each(self.number, args[0]),) if args else ()
        options = options or {
            key: value
            for key, value in list(given.items())[len(first) :]
            if key not in NO_MEANING or (key == "dtype" and func.is_view)
        }
        options = {key: each(self.number, value) for key, value in options.items()}
        memories = {id(memory_of(x)) for x in operands}
        returned = RESULTS.get(name, func)(*args, **kwargs)
        results = tensors_among(returned)
        is_view = bool(results) and id(memory_of(results[0])) in memories
        if is_view and len(results) > 1:
            raise Unreadable(f"{name}: it has no rule", self._place)
        if is_view and (value := self._numbers.get(_key(results[0]))) is not None:
            self._held[id(results[0])] = results[0], value
        elif results:
            numbers = [*operands, *(value for value in given.values() if isinstance(value, float | torch.SymFloat))]
            values = [self._new(y, is_view or keeps_values(name, numbers, y, "dtype" in kwargs)) for y in results]
            part_of = traits(self._within[0]).name if self._within[1:] else ""
            self.steps.append(Step(name, first, options, values, self._place, is_view, part_of))
        else:
            raise Unreadable(f"{name}: it has no rule", self._place)
        return returned

    def _made(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        name = traits(func).name
        given = by_name(func, args, kwargs)
        if FILLED.fullmatch(name):
            value = given.get("fill_value", given.get("s", int("ones" in name)))
            return self._recorded("full", func, args, kwargs, {"fill_value": value})
        if name == "arange":
            return self._recorded(
                name, func, args, kwargs, {"start": given.get("start", 0), "step": given.get("step", 1)}
            )
        if "empty" in name or draws(func, args, kwargs):
            return self._local(func(*args, **kwargs), "unwritten" if "empty" in name else "draw")
        return None

    def _local(self, returned: Any, name: str) -> Any:
        for fake in tensors_among(returned):
            self.add(fake, Source(name, "local"))
        return returned

    def _written(self, func: Any, twin: Any, args: Any, kwargs: dict[str, Any], stops: bool) -> Tensor:
        target: Tensor = kwargs["out"] if (is_out := "out" in kwargs) else args[0]
        kwargs = {name: value for name, value in kwargs.items() if name != "out"}
        operands = tensors_among(args[0 if is_out else 1 :], *kwargs.values())
        aliases = [self.number(x) for x in operands if memory_of(x) is memory_of(target)]
        keeps_gradient = stops and not self.follows(target)
        if keeps_gradient and any(map(self.follows, tensors_among(args))):
            keeps_gradient = False
            if any(memory_of(x) is memory_of(target) and self.follows(x) for x, _ in self._held.values()):
                raise Unreadable("it gives a gradient to memory that is detached from another", self._place)
        if stops:
            args, kwargs = each(self._stopped, args), {name: each(self._stopped, x) for name, x in kwargs.items()}
        with self:
            if draws(func, args, kwargs):
                new = aten.empty_like(target)
                self.program.sources[self.number(new)] = Source("draw", "local")
            else:
                new = twin(*args, **kwargs)
            new = new if twin is aten.copy else aten.copy(target, new)
        if keeps_gradient and target.is_floating_point():
            new = self._recorded("surrogate", aten.add.Tensor, (new, target), {})
        self._changed.add(id(memory_of(target)))
        is_entrywise = torch.Tag.pointwise in func.tags or twin is aten.copy
        options = {"src": self.number(new), "aliases": aliases, "is_entrywise": is_entrywise}
        self.steps.append(Step("copy_", (self.number(target),), options, [], self._place))
        return target

    def _stopped(self, x: Any) -> Any:
        if not isinstance(x, Tensor) or not x.is_floating_point() or self.follows(x):
            return x
        return self._recorded("stop", aten.clone.default, (x,), {})

    def _item(self, x: Tensor) -> Any:
        value = self.number(x)
        source = self.program.sources.get(value)
        if source and source.values and id(memory_of(self._fake(x))) not in self._changed:
            return source.values[0]
        if x.dtype == torch.bool and self._answers:
            self.guards_at_answer, self.askers = len(self.program.guards), list(frames.stack(self._entry))
            return self._answers.pop(0)
        if x.dtype == torch.bool:
            self.program.is_asking = True
            raise Unreadable("a branch depends on values", self._place)
        copy = self._recorded("stop" if self._may_stop else "clone", aten.clone.default, (self._fake(x),), {})
        if isinstance(number := aten._local_scalar_dense(copy), frames.SYMBOLIC):
            self.program.scalars[plain(number)] = self.number(copy)
        return number

    def _fake(self, x: Any) -> Any:
        """A tensor that the code holds is never touched."""
        if not isinstance(x, Tensor) or isinstance(x, FakeTensor):
            return x
        if (key := _key(x)) not in self._stand_ins:
            with (
                torch._subclasses.fake_tensor.unset_fake_temporarily(),
                torch.utils._python_dispatch._disable_current_modes(),
            ):
                values = x.detach().flatten().tolist() if x.numel() <= MAX_LISTED and not x.is_complex() else None
            eps = torch.finfo(x.dtype).eps if x.is_floating_point() else 0.0
            self.add(like(x, x.shape), Source("constant", "local", values, eps), x)
        return self._stand_ins[key][1]

    def _new(self, fake: Tensor, is_sound: bool = True) -> Value:
        value = self._numbers[_key(fake)] = Value(len(self.program.tensors))
        self._held[id(fake)] = fake, value
        kind = kind_of(fake.dtype) if is_sound and fake.layout == torch.strided else "other"
        self.program.tensors.append(Layout(tuple(map(plain, fake.shape)), kind, dtype_name(fake.dtype)))
        return value


def like(real: Tensor, shape: Any) -> Tensor:
    with torch.no_grad():
        return torch.empty(shape, dtype=real.dtype, device=real.device)


def _key(x: Tensor) -> object:
    layout = (x.storage_offset(), *x.shape, *x.stride()) if x.layout == torch.strided else ()
    # Unlike `expr`, `_expr` does not change as guards are added.
    return id(memory_of(x)), x.dtype, x.is_neg(), *(n if isinstance(n, int) else n.node._expr for n in layout)
