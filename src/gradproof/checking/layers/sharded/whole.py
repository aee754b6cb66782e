"""The layer on whole tensors: it cuts them up, has the ranks take each pass, and joins what they return."""

import itertools
import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.distributed.tensor import Partial, Placement, Replicate, Shard
from torch.utils._python_dispatch import _disable_current_modes, _get_current_dispatch_mode_stack

from gradproof.checking.layers.pytorch.tape.operators import tensors_among
from gradproof.checking.layers.pytorch.tape.record import Recorder
from gradproof.checking.layers.pytorch.values.names import argument_names
from gradproof.checking.layers.pytorch.values.subclasses import MAIN_GRAD, is_wrapper, plain
from gradproof.checking.layers.replicas import Breakdown, Habits, replicas
from gradproof.checking.layers.sharded import placements, wire
from gradproof.checking.layers.sharded.group import Group
from gradproof.checking.layers.sharded.placements import Placements
from gradproof.checking.numerics.precision import DOUBLE, coarsest
from gradproof.checking.numerics.tensors import Tensors, dtype_name, identical, is_inexact
from gradproof.errors import UsageError

IN_PLACE = "leaf Variable"
"""How autograd refuses a write to a leaf."""
STRANGER = "it requires grad on the ranks, but is no argument; pass it in, or return its module from build="
_graphs = itertools.count()


class Whole:
    """A sharded layer as one function of whole tensors."""

    def __init__(
        self, group: Group, source: object, inputs: Placements, outputs: Placements, grads: Placements
    ) -> None:
        self._group, self._inputs, self._outputs, self._grads = group, inputs, outputs, grads
        self._as_leaves = True
        self.made_from = source
        started = group.start()
        self._parameters = [each.parameters for each in started]
        if any(list(each) != list(self._parameters[0]) for each in self._parameters):
            raise UsageError(f"the ranks' modules have different parameters: {[list(p) for p in self._parameters]}")
        self.__name__ = started[0].name
        self.__signature__ = started[0].signature

    def __deepcopy__(self, memo: object) -> Self:
        return self

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        use = _Use(self, args, kwargs)
        outputs = _OnRanks.apply(use, *use.tensors)  # type: ignore[no-untyped-call]
        use.tensors = []
        return wire.put_together(use.returned, outputs)[0]


class _Use:
    """One call: where each of its tensors goes."""

    def __init__(self, whole: Whole, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        self.whole, self.group, self.has_graph = whole, whole._group, torch.is_grad_enabled()
        held = whole._parameters[0]
        count = len(args) - len(held)
        if count < 0 or not all(isinstance(x, Tensor) for x in args[count:]):
            raise UsageError(f"after the module's arguments, pass its whole parameters: {', '.join(held)}")
        self.frame, tensors, (*counts, in_keywords) = self.group.take_apart([*args[:count], kwargs])
        counts, passed = [*counts, *[1] * len(held)], sum(counts)
        self.tensors = [*tensors, *args[count:]]

        def arranged(positional: list[Any], keyword: Any) -> list[Any]:
            return [*positional[:passed], *[keyword] * in_keywords, *positional[passed:]]

        names = zip(argument_names(whole, len(args)), counts, strict=True)
        self.names: list[str] = arranged([name for name, each in names for _ in range(each)], "a keyword argument")
        self.inputs: list[Placement] = [
            each or Replicate() for each in arranged(placements.by_tensor("inputs", whole._inputs, counts), None)
        ]
        grads = arranged(placements.by_tensor("grads", whole._grads, counts), None)
        self.grads = list(map(placements.of_gradient, self.names, self.inputs, grads))
        for name, x, *each in zip(self.names, self.tensors, self.inputs, self.grads, strict=True):
            _require_sendable(name, x, self.group.ranks)
            for placement in each:
                placements.require_axis(name, x, placement)
        self.device = next((x.device for x in self.tensors if not x.is_cpu), torch.device("cpu"))
        self.returned = b""


def _require_sendable(name: str, x: Tensor, ranks: int) -> None:
    if is_wrapper(x) or x.layout != torch.strided or x.is_nested or x.device.type not in ("cpu", "cuda"):
        raise UsageError(f"{name} must be a plain dense tensor on the CPU or a GPU to be sent to the ranks")
    if x.is_cuda and torch.cuda.device_count() < ranks:
        raise UsageError(f"NCCL needs a GPU for each of the {ranks} ranks, but there are {torch.cuda.device_count()}")


@contextmanager
def _unseen(use: _Use) -> Iterator[wire.Setting]:
    """Cutting and joining are no part of the layer, so what watches its operators is set aside, or sent along."""
    modes = [type(mode) for mode in _get_current_dispatch_mode_stack() if getattr(mode, "acts_on_ranks", False)]
    records = bool(_recorders())
    kinds = {"cpu", use.device.type}
    autocast = {kind: torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else None for kind in kinds}
    seen = replicas()
    seen.ranks = use.group.ranks
    if seen.breakdown:
        raise seen.breakdown.with_traceback(None)
    try:
        with _disable_current_modes():
            yield wire.Setting(
                autocast,
                modes,
                seen.defers,
                records,
                torch.get_default_dtype(),
                torch.backends.cuda.matmul.fp32_precision,
            )
    except Breakdown as breakdown:
        seen.breakdown = breakdown
        raise


def _recorders() -> list[Recorder]:
    return [mode for mode in _get_current_dispatch_mode_stack() if isinstance(mode, Recorder)]


def _note_formats(results: Sequence[Tensor | None], answers: Sequence[Any], sources: Sequence[Tensor | None]) -> None:
    """Tell a recorder in the driver what the ranks rounded each result to."""
    for recorder in _recorders():
        inherited = coarsest(DOUBLE, *map(recorder.precision, tensors_among(list(sources))))
        for result, *found in zip(results, *(answer.precisions for answer in answers), strict=True):
            if result is not None and is_inexact(result):
                with _disable_current_modes():
                    recorder.lower(result, coarsest(inherited, *found))


def _attributes(x: Tensor) -> bytes:
    """Those that mean the same of a part. Of `main_grad` that is only the dtype."""
    marks = {name: value for name, value in vars(x).items() if not isinstance(value, Tensor)}
    if isinstance(main := vars(x).get(MAIN_GRAD), Tensor):
        marks[MAIN_GRAD] = torch.empty(0, dtype=main.dtype)
    return wire.pack(marks) if marks else b""


def _parts(whole: Tensor, values: Tensors, *marks: Any) -> list[wire.Part]:
    return [wire.Part(x, placements.layout_like(whole, x), whole.is_cuda, *marks) for x in values]


def _unsummed(placement: Placement) -> Placement:
    return placement if isinstance(placement, Shard) else Replicate()


def _joined(stage: str, name: str, parts: Tensors, placement: Placement, shown: int) -> Tensor:
    if isinstance(placement, Shard | Partial):
        return placements.join(name, parts, placement)
    first = parts[0]
    for rank, part in enumerate(parts[1:], 1):
        is_alike = (part.dtype, part.shape) == (first.dtype, first.shape)
        if is_alike and identical(first, part):
            continue
        if not (is_alike and is_inexact(part)):
            theirs, ours = (f"{dtype_name(x.dtype)}{list(x.shape)}" for x in (part, first))
            how = "other integers" if is_alike else f"{theirs}, not {ours},"
            detail = f"rank {rank} has {how} where each rank must hold the whole of {name}"
            raise Breakdown(stage, f"rank {rank} disagrees with rank 0 on {name}", detail)
        replicas().apart.add(rank)
    return parts[shown % len(parts)].clone()  # Another layer of the same check may have more ranks.


def _mirror(tensors: Sequence[Any], places: Sequence[Placement], parts: Any, written: list[dict[int, Tensor]]) -> None:
    for k in {k for each in written for k in each}:
        after = {rank: each[k] for rank, each in enumerate(written) if k in each}
        placements.write_back(plain(tensors[k]), places[k], [part.values for part in parts[k]], after)


@dataclass
class _Graph:
    """A forward pass that the ranks hold."""

    use: _Use
    tensors: Tensors
    number: int | None
    parts: list[list[wire.Part]] = field(default_factory=list)
    """By tensor, and then by rank."""
    places: list[Placement] = field(default_factory=list)
    shapes: list[list[torch.Size]] = field(default_factory=list)
    """Of each output, by rank."""
    shown: int = field(default_factory=lambda: replicas().shown)
    habits: Habits = field(default_factory=Habits)
    reached: set[int] = field(default_factory=set)

    def forward(self, setting: wire.Setting) -> list[wire.Outputs]:
        use, group = self.use, self.use.group
        for x, placement in zip(self.tensors, use.inputs, strict=True):
            values = placements.cut(plain(x).detach().clone(), placement, group.ranks)
            marks = (x.requires_grad and self.number is not None, isinstance(x, nn.Parameter), _attributes(x))
            self.parts.append(_parts(plain(x), values, *marks))
        self._require_fitting_parameters()
        state = torch.get_rng_state()
        self._seed, self._setting = int(torch.randint(2**31, (), device="cpu")), setting
        if self.number is not None:
            weakref.finalize(self, group.unused.append, self.number)
        try:
            answers = self._build()
        except RuntimeError as error:
            if not (use.whole._as_leaves and IN_PLACE in str(error)):
                raise
            use.whole._as_leaves = False
            answers = self._build()
        if not any(answer.is_random for answer in answers):
            torch.set_rng_state(state)
        return answers

    def _require_fitting_parameters(self) -> None:
        for rank, held in enumerate(self.use.whole._parameters):
            for (name, shape), parts in zip(reversed(held.items()), reversed(self.parts), strict=False):
                if (given := list(parts[rank].values.shape)) != shape:
                    raise UsageError(f"rank {rank} has {name}{shape}, but its part of what was passed is {given}")

    def _build(self) -> list[wire.Outputs]:
        use, group = self.use, self.use.group
        requests = [
            wire.Forward(
                self.number,
                use.frame,
                [each[rank] for each in self.parts],
                use.whole._as_leaves,
                self._seed,
                self._setting,
            )
            for rank in range(group.ranks)
        ]
        answers = group.ask("forward", requests)
        self._starts = group.starts
        return answers

    def outputs(self, answers: list[wire.Outputs]) -> Tensors:
        if unlike := [rank for rank, answer in enumerate(answers) if answer.counts != answers[0].counts]:
            found = f"{len(answers[0].tensors)} tensors, and rank {unlike[0]} {len(answers[unlike[0]].tensors)}"
            raise UsageError(f"the ranks must return alike, but rank 0 returns {found}")
        given = placements.by_tensor("outputs", self.use.whole._outputs, answers[0].counts)
        self.places = [each or Replicate() for each in given]
        outputs = []
        for k, parts in enumerate(zip(*(answer.tensors for answer in answers), strict=True)):
            self.shapes.append([part.shape for part in parts])
            name = "y" if len(given) == 1 else f"y{k}"
            outputs.append(_joined("forward", name, list(parts), self.places[k], self.shown).to(self.use.device))
        return outputs

    def backward(self, cotangents: Sequence[Tensor | None], setting: wire.Setting) -> list[wire.Gradients]:
        use, group, number = self.use, self.use.group, self.number
        assert number is not None
        group.ready()
        if self._starts != group.starts:
            self._build()
        sent = [
            None if v is None else _parts(v, placements.cut_cotangent(v, self.places[k], self.shapes[k]))
            for k, v in enumerate(cotangents)
        ]
        # The last micro-batch has left its gradient here, and so must have there.
        earlier = {
            k: placements.cut(x.grad, _unsummed(use.inputs[k]), group.ranks)
            for k, x in enumerate(self.tensors)
            if x.is_leaf and x.grad is not None and x.grad.layout == torch.strided
        }
        retain = torch._C._autograd._get_current_graph_task_keep_graph()
        requests = [
            wire.Backward(
                number,
                [each[rank] if each else None for each in sent],
                {k: each[rank] for k, each in earlier.items()},
                retain,
                setting,
            )
            for rank in range(group.ranks)
        ]
        answers: list[wire.Gradients] = group.ask("backward", requests)
        self.habits.adds_itself = any(answer.adds_itself for answer in answers)
        _mirror(self.tensors, use.inputs, self.parts, [answer.written for answer in answers])
        _mirror(cotangents, list(map(_unsummed, self.places)), sent, [answer.written_cotangents for answer in answers])
        return answers

    def gradient(self, k: int, answers: list[wire.Gradients]) -> Tensor | None:
        found = [answer.tensors[k] for answer in answers]
        if all(each is None for each in found):
            return None
        if k not in self.reached:
            self.habits.reentered.append(self.tensors[k])
        use, pairs = self.use, zip(found, self.parts[k], strict=True)
        parts = [torch.zeros_like(part.values, device="cpu") if each is None else each for each, part in pairs]
        if isinstance(use.grads[k], Shard) and not isinstance(use.inputs[k], Shard):  # Each answers for its own chunk.
            parts = [placements.cut(each, use.grads[k], len(parts))[rank] for rank, each in enumerate(parts)]
        joined = _joined("backward", f"the gradient of {use.names[k]}", parts, use.grads[k], self.shown)
        return joined.to(self.tensors[k].device)


class _OnRanks(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, use: _Use, *tensors: Tensor) -> tuple[Tensor, ...]:
        graph = ctx.graph = _Graph(use, list(tensors), next(_graphs) if use.has_graph else None)
        with _unseen(use) as setting:
            answers = graph.forward(setting)
            outputs = graph.outputs(answers)
            _mirror(tensors, use.inputs, graph.parts, [answer.written for answer in answers])
        torch.autograd.graph.increment_version([tensors[k] for k in {k for each in answers for k in each.declared}])
        for shape in (shape for answer in answers for shape in answer.strangers):
            replicas().not_checked[f"the gradient of a tensor{shape}"] = STRANGER
        use.returned = answers[0].frame
        _note_formats(outputs, answers, tensors)
        ctx.habits, graph.reached = graph.habits, {k for answer in answers for k in answer.reached}
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(*(y for k, y in enumerate(outputs) if not any(a.tracked[k] for a in answers)))
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor | None) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise NotImplementedError("a sharded layer is judged at first order only; leave out order=2")
        if any(v is not None and not torch._C._has_storage(v) for v in cotangents):
            raise NotImplementedError("a sharded layer takes one cotangent at a time; leave out batched=True")
        graph: _Graph = ctx.graph
        with _unseen(graph.use) as setting:
            answers = graph.backward(cotangents, setting)
            gradients = [graph.gradient(k, answers) for k in range(len(graph.tensors))]
        _note_formats(gradients, answers, [*cotangents, *graph.tensors])
        return None, *gradients

    @staticmethod
    def jvp(ctx: Any, *tangents: Tensor | None) -> Any:
        raise NotImplementedError("a sharded layer is judged in reverse mode only; leave out jvp=True")
