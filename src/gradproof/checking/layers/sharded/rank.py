"""What runs on each rank: forward and backward passes on its parts, as a training step takes them."""

import datetime
import itertools
import os
import pickle
import socket
import sys
import traceback
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from multiprocessing.connection import Connection
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from gradproof.checking.layers.pytorch.running import training
from gradproof.checking.layers.pytorch.running.layouts import NoRoom
from gradproof.checking.layers.pytorch.running.refusals import is_refusal
from gradproof.checking.layers.pytorch.state.isolation import autocasting
from gradproof.checking.layers.pytorch.state.snapshot import set_versions
from gradproof.checking.layers.pytorch.tape.operators import is_freed, tensors_among
from gradproof.checking.layers.pytorch.tape.record import Recorder
from gradproof.checking.layers.pytorch.values.subclasses import MAIN_GRAD, give_attributes, is_wrapper, plain
from gradproof.checking.layers.sharded import wire
from gradproof.checking.layers.sharded.collectives import CalledOff, Collective, announce_to, place_among
from gradproof.checking.layers.sharded.local import Local
from gradproof.checking.numerics.precision import DOUBLE, coarsest, precision_of
from gradproof.checking.numerics.tensors import Tensors, identical, is_inexact
from gradproof.errors import UsageError

ELSEWHERE = ("MASTER_ADDR", "MASTER_PORT", "NCCL_COMM_ID", "GLOO_DEVICE_TRANSPORT")
"""Settings of a job that the driver may be part of."""


def serve(rank: int, connection: Connection) -> None:
    """Answer requests until the driver hangs up."""
    worker = Worker(rank, connection)
    with suppress(EOFError, ConnectionError):
        while True:
            request, unused = connection.recv()
            for graph in unused:
                worker.graphs.pop(graph, None)
            try:
                wire.send(connection, getattr(worker, type(request).__name__.lower())(request))
            except Exception as error:
                wire.send(connection, _raised(error))


def _raised(error: Exception) -> wire.Raised:
    return wire.Raised(
        [kind.__name__ for kind in type(error).__mro__],
        str(error),
        place_among(reversed(list(traceback.walk_tb(error.__traceback__)))),
        "".join(traceback.format_exception(error)),
        isinstance(error, NoRoom) or is_refusal(error),
        error.name if isinstance(error, ModuleNotFoundError) else None,
    )


class _Formats(Recorder):
    """Follows the casts through collectives too, which write to their arguments."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if any(issubclass(kind, Tensor) and kind is not Tensor for kind in types):
            return NotImplemented  # A wrapper goes first, and its plain tensors come back here.
        moved = list(filter(is_inexact, tensors_among(args))) if func.namespace == "c10d" else []
        found = coarsest(DOUBLE, *map(self.precision, moved), *(precision_of(x.dtype) for x in moved))
        for x in moved:
            self.lower(x, found)
        return super().__torch_dispatch__(func, types, args, kwargs)


@dataclass
class Graph:
    formats: _Formats
    leaves: Tensors
    fed: Tensors
    values: Tensors
    """Of what was fed, when it was last looked at."""
    outputs: Tensors
    restores: list[Callable[[], None]]
    """For the parameters of a module, which other passes change."""


class Worker:
    def __init__(self, rank: int, connection: Connection) -> None:
        self.rank, self.graphs = rank, dict[int, Graph]()
        self._connection, self._defers = connection, False
        self._own_grads: set[int] = set()
        """The positions of the leaves whose `.grad` the last backward pass set itself."""
        self._announcing = announce_to(self._announce)
        self._versions = itertools.count(1 << 16, 4)  # Parts reuse addresses, and a cache may go by the two.

    def _announce(self, collective: Collective) -> bool:
        wire.send(self._connection, collective)
        if not self._connection.recv():
            raise CalledOff
        return self._defers

    def start(self, request: wire.Start) -> wire.Started:
        os.chdir(request.folder)
        sys.path[:] = request.path
        os.environ.clear()
        os.environ.update({name: value for name, value in request.environment.items() if name not in ELSEWHERE})
        self._join(request)
        layer, build = pickle.loads(request.code)
        self.local = Local(build() if build else layer)
        return self.local.described(request.arguments)

    def _join(self, request: wire.Start) -> None:
        loopback = next(name for _, name in socket.if_nameindex() if name in ("lo", "lo0"))
        os.environ.update(GLOO_SOCKET_IFNAME=loopback, NCCL_SOCKET_IFNAME=f"={loopback}", NCCL_NET="Socket")
        os.environ.update(dict.fromkeys(("RANK", "LOCAL_RANK"), str(self.rank)))
        os.environ.update(dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE"), str(request.ranks)))
        torch.set_num_threads(1)
        # Or gloo's thread, once woken, spins on a lock that is held by the thread which it displaced.
        with suppress(AttributeError, OSError):
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
        torch.manual_seed(0)
        if has_gpus := dist.is_nccl_available() and torch.cuda.device_count() >= request.ranks:
            torch.cuda.set_device(self.rank)
        dist.init_process_group(
            "cpu:gloo,cuda:nccl" if has_gpus else "gloo",
            init_method=f"file://{request.store}",  # A TCP store would listen on every interface.
            rank=self.rank,
            world_size=request.ranks,
            timeout=datetime.timedelta(seconds=2 * request.timeout),  # The driver gives up first.
        )

    def forward(self, request: wire.Forward) -> wire.Outputs:
        self._defers = request.setting.defers
        local, values = self.local, list(map(_values, request.parts))
        count = len(values) - len(local.weights)
        pairs = [self._feed(part, x, request.as_leaves) for part, x in zip(request.parts[:count], values, strict=False)]
        for weight, part, x in zip(local.weights, request.parts[count:], values[count:], strict=True):
            held = weight.hold(part.layout.copy(x), part.requires_grad, next(self._versions), _attributes(part))
            pairs.append((held, held))
        leaves, fed = [leaf for leaf, _ in pairs], [x for _, x in pairs]
        before = [(x.grad_fn, x._version) for x in fed]
        *args, kwargs = wire.put_together(request.frame, fed)
        local.rewind(request.seed, {x.device for x in values if x.is_cuda})
        formats = _Formats()
        with _within(request.setting, formats), torch.set_grad_enabled(request.graph is not None):
            returned = local.layer(*args, **kwargs)
            frame, outputs, _ = wire.take_apart([returned])
            outputs = list(map(_own_part, outputs))
        local.state.observe()
        graph = Graph(formats, leaves, fed, values, outputs, [weight.saved() for weight in local.weights])
        declared = [
            k
            for k, (x, (node, version)) in enumerate(zip(fed, before, strict=True))
            if (x.grad_fn is not node if node else x._version != version and not x.requires_grad)
        ]
        written = {k: x for k, x in _changed(fed, values).items() if k not in declared}
        if request.graph is not None:
            self.graphs[request.graph] = graph
        reached = {id(x): x for x in training.leaves_among(list(training.nodes_of(outputs)))}
        each = returned.values() if isinstance(returned, dict) else returned
        return wire.Outputs(
            frame,
            [y.to_dense() for y in outputs],
            wire.take_apart(list(each))[2] if isinstance(returned, dict | list | tuple) else [len(outputs)],
            [y.requires_grad for y in outputs],
            written,
            declared,
            local.state.is_random,
            [list(reached[key].shape) for key in reached.keys() - map(id, leaves)],
            {k for k, leaf in enumerate(leaves) if id(leaf) in reached},
            list(map(formats.precision, outputs)),
        )

    def backward(self, request: wire.Backward) -> wire.Gradients:
        self._defers = request.setting.defers
        graph = self.graphs[request.graph] if request.retain else self.graphs.pop(request.graph)
        for restore in graph.restores:
            restore()
        given = {k: _values(part) for k, part in enumerate(request.cotangents) if part}
        sent = {k: part.layout.copy(given[k]) for k, part in enumerate(request.cotangents) if part}
        used = [k for k in sent if graph.outputs[k].requires_grad]
        pairs, formats = list(zip(graph.leaves, graph.fed, strict=True)), graph.formats
        for leaf, fed in pairs:
            leaf.grad = None
            training.zero_grad(leaf, fed)
        if used:
            with self._accumulating(graph, request.earlier), _within(request.setting, formats):
                outputs, seeds = [graph.outputs[k] for k in used], [sent[k] for k in used]
                training.step_backward(outputs, seeds, request.retain, False, graph.leaves)
        gradients, precisions = [], []
        for leaf, fed in pairs:
            returned, leaf.grad = leaf.grad, None
            sums = tensors_among(returned, vars(fed).get(MAIN_GRAD))
            precisions.append(coarsest(DOUBLE, *map(formats.precision, sums)))
            gradients.append(training.accumulated(leaf, fed, returned) if leaf.requires_grad else None)
        written = {k: x for k, x in sent.items() if not identical(x, given[k])}
        adds_itself = bool(self._own_grads) or any(MAIN_GRAD in vars(x) for x in graph.fed)
        return wire.Gradients(gradients, _changed(graph.fed, graph.values), written, adds_itself, precisions)

    @contextmanager
    def _accumulating(self, graph: Graph, earlier: dict[int, Tensor]) -> Iterator[None]:
        """Where a backward pass adds up a gradient itself, it finds what earlier micro-batches left. A hook that
        reduces `.grad` does not, since a trainer runs it for the last micro-batch only."""
        delivered: set[int] = set()

        def note(k: int, gradient: Tensor | None) -> None:
            delivered.update([] if gradient is None else [k])

        def sum_of(k: int) -> Tensor | None:
            return vars(graph.fed[k]).get(MAIN_GRAD, graph.leaves[k].grad)

        kept = {k: x for k, x in earlier.items() if k in self._own_grads or MAIN_GRAD in vars(graph.fed[k])}
        for k, x in kept.items():
            if (total := sum_of(k)) is None:
                total = graph.leaves[k].grad = torch.empty_like(graph.leaves[k])
            total.copy_(x)
        with ExitStack() as hooks:
            for k, leaf in enumerate(graph.leaves):
                if leaf.requires_grad:
                    hooks.enter_context(leaf.register_hook(partial(note, k)))
            yield
        self._own_grads = {k for k, leaf in enumerate(graph.leaves) if leaf.grad is not None} - delivered
        for k, x in kept.items():
            if (total := sum_of(k)) is not None:
                total.sub_(x.to(total.device))

    def _feed(self, part: wire.Part, values: Tensor, as_leaf: bool) -> tuple[Tensor, Tensor]:
        """The leaf, and what the layer is given. Only a copy of a leaf may be worked on in place."""
        if part.requires_grad and not as_leaf:
            fed = part.layout.copy(leaf := values.detach().requires_grad_())
        else:
            fed = part.layout.copy(values)
            leaf = fed = (nn.Parameter(fed, False) if part.is_parameter else fed).requires_grad_(part.requires_grad)
        set_versions((fed,), (next(self._versions),))
        give_attributes(fed, _attributes(part))
        return leaf, fed


@contextmanager
def _within(setting: wire.Setting, formats: _Formats) -> Iterator[None]:
    torch.set_default_dtype(setting.default_dtype)
    if torch.backends.cuda.matmul.fp32_precision != setting.matmul_precision:
        torch.backends.cuda.matmul.fp32_precision = setting.matmul_precision
    with ExitStack() as stack, warnings.catch_warnings(action="ignore"):  # The user did not make these calls.
        for context in (
            autocasting(setting.autocast),
            *(mode() for mode in setting.modes),
            *[formats] * setting.records,
        ):
            stack.enter_context(context)
        yield


def _values(part: wire.Part) -> Tensor:
    return part.values.cuda() if part.is_cuda else part.values


def _attributes(part: wire.Part) -> dict[str, Any]:
    return pickle.loads(part.attributes) if part.attributes else {}


def _own_part(output: Tensor) -> Tensor:
    """Of a `DTensor`, or of what a functional collective has yet to deliver."""
    local: Tensor = output.to_local() if hasattr(output, "to_local") else output
    return plain(local.clone() if is_wrapper(local) else local)


def _changed(fed: Tensors, values: Tensors) -> dict[int, Tensor]:
    """By position, those that differ from the values, which are brought up to date."""
    if any(map(is_freed, fed)):
        raise UsageError("the layer frees the memory of a tensor that it is given; check it with that turned off")
    changed = {k: x.detach().clone() for k, x in enumerate(fed) if not identical(x.detach(), values[k])}
    values[:] = [changed.get(k, x) for k, x in enumerate(values)]
    return changed
